"""JSON values of which only a part is known. One that is known throughout is a plain value."""

from typing import Any, Final

from toolweave_bridge.slicing import checkpoint

# Stands for a value that a script computes. As a member it may be undefined, and then it is not sent.
UNKNOWN: Final = object()


class PartialObject(dict[str, Any]):
    """An object with an unknown part. If it `is_open`, it may have any other members too."""

    is_open = False

    @property
    def known(self) -> dict[str, Any]:
        """The members that are surely sent."""
        return {name: member for name, member in self.items() if member is not UNKNOWN}


class PartialArray(list[Any]):
    """An array of known length, with an unknown part."""


Partial = PartialObject | PartialArray


def is_literal(value: Any) -> bool:
    """Say whether a value is known throughout."""
    return value is not UNKNOWN and not isinstance(value, Partial)


def from_sketch(sketch: Any) -> Any:
    """Read a value in the form that the guest's `c/sketches.c` gives it."""
    checkpoint()
    if isinstance(sketch, list):
        items = [from_sketch(item) for item in sketch]
        return items if all(map(is_literal, items)) else PartialArray(items)
    if not isinstance(sketch, dict):
        return sketch
    if not sketch:
        return UNKNOWN
    members = {name: from_sketch(member) for name, member in sketch["members"].items()}
    if not sketch["open"] and all(map(is_literal, members.values())):
        return members
    partial = PartialObject(members)
    partial.is_open = sketch["open"]
    return partial


def as_if_undefined(value: Any) -> Any:
    """Give the JSON that is sent if every unknown part turns out to be undefined."""
    checkpoint()
    if isinstance(value, PartialObject):
        return {name: as_if_undefined(member) for name, member in value.known.items()}
    if isinstance(value, PartialArray):
        return [as_if_undefined(item) for item in value]
    return None if value is UNKNOWN else value
