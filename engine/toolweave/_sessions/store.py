"""The values that scripts keep with `store` and `load`."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import msgspec

from toolweave_bridge.values.encoding import NotJson, decode, encode, to_valid_unicode
from toolweave_bridge.values.memory import decode_untrusted

# As in guest/prelude/store.js.
_MAX_VALUE_CHARACTERS = 256 << 10
_MAX_TOTAL_CHARACTERS = 1 << 20

# JSON text by key, or None for a deletion.
StoreChanges = Mapping[str, str | None]


class Store:
    """The stored values at one entry, as JSON text.

    It never changes, so a run reads it as it was when the run began.
    """

    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts

    def updated(self, changes: StoreChanges) -> "Store":
        return Store({key: text for key, text in {**self._texts, **changes}.items() if text is not None})

    def values(self) -> dict[str, Any]:
        return {key: decode(text) for key, text in self._texts.items()}

    @cached_property
    def json(self) -> bytes:
        """All of it as the VM takes it: an object of JSON texts."""
        return encode(self._texts)


EMPTY_STORE = Store({})


def entry_data(changes: StoreChanges) -> dict[str, Any]:
    """Give the data of the `codemode-store` entry that makes these changes."""
    values = {key: msgspec.Raw(text.replace("\n", " ")) for key, text in changes.items() if text is not None}
    return {"set": values, "delete": [key for key, text in changes.items() if text is None]}


def store_changes_of(entries_data: Iterable[Any]) -> StoreChanges:
    """Fold the data of such entries, oldest first. As in Pi, data of another shape changes nothing."""
    deleted = object()
    latest: dict[str, Any] = {}
    for data in entries_data:
        match data:
            case {"set": dict(values), "delete": list(keys)} if all(isinstance(key, str) for key in keys):
                latest |= dict.fromkeys(keys, deleted) | values
    return {
        to_valid_unicode(key): None if value is deleted else encode(value).decode() for key, value in latest.items()
    }


def check_store_changes(changes: StoreChanges) -> None:
    """Raise `NotJson` if changes are too large or malformed. The guest checks this too, but is not trusted to."""
    texts = {key: text for key, text in changes.items() if text is not None}
    sizes = [len(text) for text in texts.values()]
    if max(sizes, default=0) > _MAX_VALUE_CHARACTERS or sum(sizes) + sum(map(len, texts)) > _MAX_TOTAL_CHARACTERS:
        raise NotJson("the store is over its limit")
    for text in texts.values():
        decode_untrusted(text.encode())
