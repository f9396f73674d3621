"""The values that scripts keep with `store` and `load`.

What fits Pi's limits is inline, in the session's `codemode-store` entries. The rest is outside, in blobs. Only an entry
that the engine adds says where, so no stored value is ever taken for a reference.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any

import msgspec

from toolweave._sessions.entries import OUTSIDE_TYPE, STORE_TYPE, Entry
from toolweave._storage.blobs import BlobName, Blobs, blob_name
from toolweave._storage.interface import Chunk
from toolweave_bridge.errors import StorageError
from toolweave_bridge.values.encoding import NotJson, decode, encode, to_valid_unicode
from toolweave_bridge.values.memory import decode_in_slices, decode_untrusted

# As in guest/prelude/store.js.
_MAX_INLINE_VALUE = 256 << 10
_MAX_INLINE_TOTAL = 1 << 20
# Smaller values share blobs of about `_SHARED_BLOB_BYTES`, since each blob costs a file and a sync.
_OWN_BLOB_BYTES = 64 << 10
_SHARED_BLOB_BYTES = 256 << 10

# JSON text by key, or None for a key that is deleted or goes outside.
StoreChanges = Mapping[str, str | None]


class Placement(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Where a value that is outside lies: so many `bytes` of a blob, from `at`."""

    blob: BlobName
    bytes: Annotated[int, msgspec.Meta(gt=0)]
    at: Annotated[int, msgspec.Meta(ge=0)] = 0


Placements = dict[str, Placement]


class _OutsideEntry(msgspec.Struct):
    data: dict[str, Placements]


class Store:
    """The stored values at one entry. It never changes, so a run reads it as it was when the run began."""

    def __init__(self, inline: dict[str, str], outside: Placements) -> None:
        self._inline, self._outside = inline, outside

    def updated(self, entries: Iterable[Entry]) -> "Store":
        """Give the store after these entries, oldest first."""
        inline, outside = dict(self._inline), dict(self._outside)
        for is_inline, run in groupby(entries, lambda entry: entry.is_custom(STORE_TYPE)):
            if not is_inline:
                placed = {key: where for entry in run for key, where in placements_in(entry).items()}
                inline = {key: text for key, text in inline.items() if key not in placed}
                outside |= placed
                continue
            for key, text in _store_changes_of(entry.fields().get("data") for entry in run).items():
                outside.pop(key, None)
                if text is None:
                    inline.pop(key, None)
                else:
                    inline[key] = text
        return Store(inline, outside)

    def changed(self, changes: StoreChanges, placed: Placements) -> "Store":
        """Give the store after one script's changes."""
        inline = {key: text for key, text in {**self._inline, **changes}.items() if text is not None}
        return Store(inline, {key: where for key, where in self._outside.items() if key not in changes} | placed)

    async def values(self, blobs: Blobs) -> dict[str, Any]:
        """Decode every value, inline or outside."""
        values, reader = {key: decode(text) for key, text in self._inline.items()}, ValueReader(blobs)
        for key, placement in self._outside.items():
            try:
                values[key] = await decode_in_slices(bytes(await reader.read(key, placement)))
            except NotJson as error:
                raise StorageError(f"The stored value {key!r} is damaged: {error}") from None
        return values

    @property
    def blob_names(self) -> set[str]:
        """The blobs that hold its values."""
        return {placement.blob for placement in self._outside.values()}

    @cached_property
    def json(self) -> bytes:
        """The inline values as the VM takes them: an object of JSON texts."""
        return encode(self._inline)

    @cached_property
    def outside_json(self) -> bytes:
        """The placements of the other values, or nothing if there are none."""
        return msgspec.json.encode(self._outside) if self._outside else b""

    @cached_property
    def outside_name(self) -> str:
        """The name of the blob that would hold `outside_json`."""
        return blob_name("keys", self.outside_json)


EMPTY_STORE = Store({}, {})


class ValueReader:
    """Reads values that are outside. Neighbours often share a blob, so it keeps the last such one."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._shared: tuple[str, bytearray] | None = None

    async def read(self, key: str, placement: Placement) -> memoryview:
        if self._shared and self._shared[0] == placement.blob:
            blob = self._shared[1]
        else:
            try:
                blob = await self._blobs.read(placement.blob)
            except StorageError as error:
                raise StorageError(f"Cannot load the stored value {key[:100]!r}: {error}") from None
            if placement.bytes < _OWN_BLOB_BYTES:
                self._shared = placement.blob, blob
        return memoryview(blob)[placement.at : placement.at + placement.bytes]


def place_outside(values: Mapping[str, memoryview]) -> tuple[Placements, dict[str, Chunk]]:
    """Give where each value is to lie, and the blobs by name. It hashes them all, so call it in a thread."""
    placements, blobs = Placements(), dict[str, Chunk]()
    groups, size = [list[str]()], 0
    for key, json in values.items():
        if len(json) >= _OWN_BLOB_BYTES:
            groups.insert(-1, [key])
            continue
        if size >= _SHARED_BLOB_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(key)
        size += len(json)
    for keys in filter(None, groups):
        blob = b"".join(values[key] for key in keys) if len(keys) > 1 else values[keys[0]]
        name, at = blob_name("value", blob), 0
        blobs[name] = blob
        for key in keys:
            placements[key] = Placement(name, len(values[key]), at)
            at += len(values[key])
    return placements, blobs


def entry_data(changes: StoreChanges) -> dict[str, Any]:
    """Give the data of the `codemode-store` entry that makes these changes."""
    values = {key: msgspec.Raw(text.replace("\n", " ")) for key, text in changes.items() if text is not None}
    return {"set": values, "delete": [key for key, text in changes.items() if text is None]}


def outside_entry_data(placements: Placements) -> dict[str, Any]:
    """Give the data of the entry that says where these values lie."""
    return {"set": msgspec.Raw(msgspec.json.encode(placements))}


def placements_in(entry: Entry) -> Placements:
    """Give the values that an entry puts outside. As with Pi's entries, data of another shape changes nothing."""
    with suppress(ValueError, KeyError):
        if entry.is_custom(OUTSIDE_TYPE):
            return msgspec.json.decode(entry.line, type=_OutsideEntry).data["set"]
    return {}


def blobs_named_in(entries: Iterable[Entry]) -> list[str]:
    """Name the blobs that hold the values of these entries, each once."""
    return list(dict.fromkeys(where.blob for entry in entries for where in placements_in(entry).values()))


def _store_changes_of(entries_data: Iterable[Any]) -> StoreChanges:
    """Fold the data of `codemode-store` entries, oldest first. As in Pi, data of another shape changes nothing."""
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
    if max(sizes, default=0) > _MAX_INLINE_VALUE or sum(sizes) + sum(map(len, texts)) > _MAX_INLINE_TOTAL:
        raise NotJson("the store is over its limit")
    for text in texts.values():
        decode_untrusted(text.encode())
