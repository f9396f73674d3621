"""What checks a call's JSON arguments, and turns them into the handler's keyword arguments."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from toolweave_bridge.slicing import checkpoint

NOT_AN_OBJECT = "pass one object of named arguments, such as { name: value }"
# Within these, no validator takes long, even to list every fault. Each fault may hold a copy of a long key.
_FEW_MEMBERS, _FEW_COPIED_BYTES = 300, 1 << 18


class InvalidArguments(Exception):
    """The arguments do not fit the tool."""


class Validator(ABC):
    """Checks one tool's arguments, in time and memory that grow no faster than they do."""

    @abstractmethod
    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> dict[str, Any]:
        """Give the handler's keywords, or raise `InvalidArguments`."""

    @abstractmethod
    async def refuse_rounded(self, arguments: dict[str, Any], *, is_large: bool) -> None:
        """Raise `InvalidArguments` if valid arguments hold a double of 2^53 or more in place of an integer."""

    @property
    def renamed_fields(self) -> Mapping[str, Collection[str]]:
        """For each name in the schema, the other names under which the handler may find that member."""
        return {}

    def secret_names(self, declared: Collection[str]) -> Collection[str]:
        """List the secret arguments: those that are declared, and any that only the validator knows."""
        return declared


def is_large(json: bytes | bytearray) -> bool:
    """Say whether checking these arguments could hold up the event loop."""
    if len(json) > _FEW_COPIED_BYTES:
        return True
    members = json.count(b",") + 1
    return members > _FEW_MEMBERS or members * len(json) > _FEW_COPIED_BYTES


def containers_in(arguments: dict[str, Any]) -> Iterator[dict[str, Any] | list[Any]]:
    """Give the arguments, and each object and array in them."""
    yield arguments
    waiting = [iter(arguments.values())]
    while waiting:
        for value in waiting[-1]:
            checkpoint()
            if isinstance(value, dict | list):
                yield value
                waiting.append(iter(value.values() if isinstance(value, dict) else value))
                break
        else:
            waiting.pop()
