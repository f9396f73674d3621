"""The shape of JSON values: the names of their members and their types, with none of the values."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import islice
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from toolweave_bridge.declarations.text import member_name
from toolweave_bridge.learning.names import CallInputs, is_column, is_common, is_name
from toolweave_bridge.slicing import checkpoint

Scalar = Literal["string", "number", "bigint", "boolean", "null"]

MAX_DEPTH, MAX_MEMBERS = 8, 64
# How many of an object's keys are looked at, and of an array's items.
_READ_KEYS, _READ_ITEMS = 200, 12
# More members than this that are all of one type are taken for a map. Records of texts alone are common.
_MOST_ALIKE, _MOST_ALIKE_TEXTS = 8, 16
# Such as `line1` and `line2`, or `p50`, `p95` and `p99`.
_MOST_NUMBERED = 4
_SCALARS: dict[type, Scalar] = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}
_LAST_WORD = re.compile(r".*(?:[_ -]|(?=[A-Z]))(.+)")
_DIGITS = re.compile(r"\d+")


class Shape(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that some values have been. With nothing set, nothing is known of them."""

    scalars: tuple[Scalar, ...] = ()
    # Set if one was an array.
    items: "Shape | None" = None
    # Set if one was an object. `others` is for the members whose keys are not kept.
    members: "dict[str, Shape] | None" = None
    others: "Shape | None" = None
    # Of a member: whether some object lacked it.
    optional: bool = False

    @property
    def kinds(self) -> frozenset[str]:
        """The types that the values had, leaving out null."""
        compound = (kind for kind, part in (("array", self.items), ("object", self.members)) if part is not None)
        return frozenset([*self.scalars, *compound]) - {"null"}


UNKNOWN = Shape()
STRING = Shape(("string",))


def shape_of(value: Any, given: CallInputs, *, is_cut: bool = False) -> Shape:
    """Give a value's shape. If it `is_cut`, it was decoded from the start of longer JSON."""
    return _Reader(given).read(value, MAX_DEPTH, is_cut, ())


class _Reader:
    """Finds the shapes within one result."""

    def __init__(self, given: CallInputs) -> None:
        self._given = given

    def read(self, value: Any, depth: int, is_cut: bool, columns: Collection[str]) -> Shape:
        """`columns` are the keys that several of the value's siblings have."""
        checkpoint()
        if isinstance(value, list):
            return Shape(items=self._read_all(value, depth - 1, is_cut) if depth else UNKNOWN)
        if isinstance(value, dict):
            return self._read_object(value, depth - 1, is_cut, columns) if depth else Shape(members={}, others=UNKNOWN)
        return Shape(("bigint" if type(value) is int and abs(value) >= 2**53 else _SCALARS[type(value)],))

    def _read_all(self, values: Sequence[Any], depth: int, is_cut: bool) -> Shape:
        if is_cut and len(values) > 1:
            # The last may lack members only because it was cut.
            values, is_cut = values[:-1], False
        first = (value for value in values[:_READ_ITEMS] if isinstance(value, dict))
        counts = Counter(key for value in first for key in islice(value, _READ_KEYS))
        columns = {key for key, count in counts.items() if count > 1}
        return merged_all(self.read(value, depth, is_cut, columns) for value in _representatives(values))

    def _read_object(self, value: dict[str, Any], depth: int, is_cut: bool, columns: Collection[str]) -> Shape:
        keys = list(islice(value, _READ_KEYS))
        names = [key for key in keys if self._may_keep(key, columns)]
        if not any(key in columns for key in names) and _is_map(value, keys, names):
            return Shape(members={}, others=self._read_all([value[key] for key in keys], depth, is_cut))
        members = {key: self.read(value[key], depth, is_cut and key == keys[-1], ()) for key in _most_varied(names)}
        if is_cut:
            return Shape(members=members, others=UNKNOWN)
        rest = [value[key] for key in keys if key not in members]
        return Shape(members=members, others=self._read_all(rest, depth, False) if rest else None)

    def _may_keep(self, key: str, columns: Collection[str]) -> bool:
        is_fit = is_column(key) if key in columns else is_name(key) and not self._given.is_argument(key)
        return is_fit and not self._given.is_secret(key)


def _most_varied(names: Sequence[str]) -> Sequence[str]:
    """Choose as many names as may be kept. Those with the commonest ending, such as `_url`, go first."""
    if len(names) <= MAX_MEMBERS:
        return names
    endings = {name: _LAST_WORD.sub(r"\1", name) for name in names}
    counts = Counter(endings.values())
    kept = set(sorted(names, key=lambda name: max(counts[endings[name]], _MOST_ALIKE))[:MAX_MEMBERS])
    return [name for name in names if name in kept]


def _representatives(values: Sequence[Any]) -> list[Any]:
    """Choose a few values that stand for all: the first ones, and those that differ from them at a glance."""
    by_outline = {_outline(value): value for value in reversed(values[3:])}
    return [*values[:3], *islice(reversed(by_outline.values()), _READ_ITEMS)]


def _outline(value: Any) -> object:
    checkpoint()
    return (*value, *map(type, value.values())) if isinstance(value, dict) else (type(value), bool(value))


def _is_map(value: Mapping[str, Any], keys: Sequence[str], names: Sequence[str]) -> bool:
    """Say whether an object's keys are data, though `names` of them look like names. Its values are then alike."""
    values = [value[key] for key in keys if value[key] is not None]
    kinds = {_SCALARS.get(type(one)) or type(one) for one in values}
    if len(keys) < 2 or len(kinds) != 1:
        return False
    is_numbered = len({_DIGITS.sub("", name) for name in names}) == 1 and len(names) > _MOST_NUMBERED
    if is_numbered or (len(names) < len(keys) and not any(map(is_common, names))):
        return True
    if kinds == {dict} and len(values) > 1:
        are_alike = all(_overlap(values[0], other) for other in values[1:])
        return are_alike and (len(keys) > _MOST_ALIKE or not any(map(is_common, names)))
    most = _MOST_ALIKE_TEXTS if kinds == {"string"} else _MOST_ALIKE
    return len(keys) > most and 4 * sum(map(is_common, names)) < len(names)


def _overlap(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Say whether two objects share more than half of their keys."""
    return 2 * len(first.keys() & second.keys()) > max(len(first), len(second))


def merged(first: Shape, second: Shape, *, may_vary: bool = False) -> Shape:
    """Give the shape of the values of both.

    With `may_vary`, objects that have few keys in common are unrelated, and the second replaces the first.
    """
    if first == second:
        return first
    checkpoint()
    either = second if first.members is None else first
    if first.members is not None and second.members is not None:
        either = _merged_objects(first, second, may_vary)
    return Shape(
        tuple(sorted({*first.scalars, *second.scalars}, key=lambda scalar: (scalar == "null", scalar))),
        merged_if_any(first.items, second.items, may_vary=may_vary),
        either.members,
        either.others,
        first.optional or second.optional,
    )


def merged_if_any(first: Shape | None, second: Shape | None, *, may_vary: bool = False) -> Shape | None:
    return merged(first, second, may_vary=may_vary) if first and second else first or second


def merged_all(shapes: Iterable[Shape]) -> Shape:
    return replace(reduce(merged, shapes, UNKNOWN), optional=False)


def _merged_objects(first: Shape, second: Shape, may_vary: bool) -> Shape:
    ours, theirs = first.members or {}, second.members or {}
    others = merged_if_any(first.others, second.others, may_vary=may_vary)
    every = [*ours.values(), *theirs.values(), *filter(None, [others])]
    if may_vary and (ours or first.others) and (theirs or second.others):
        if 2 * len(ours.keys() & theirs.keys()) <= min(len(ours), len(theirs)):
            return second
    elif any(shape.others == UNKNOWN and not shape.members for shape in (first, second)):
        return Shape(members={}, others=UNKNOWN)
    if _are_maps(first, second, every):
        return Shape(members={}, others=merged_all(every))
    members = {
        key: merged(ours[key], theirs[key], may_vary=may_vary)
        if key in ours and key in theirs
        else replace(shape, optional=True)
        for key, shape in (ours | theirs).items()
    }
    return Shape(
        members=dict(islice(members.items(), MAX_MEMBERS)), others=UNKNOWN if len(members) > MAX_MEMBERS else others
    )


def _are_maps(first: Shape, second: Shape, values: Sequence[Shape]) -> bool:
    """Say whether two objects show their keys to be data: both have some, they share none, and the values are alike."""
    ours, theirs = first.members or {}, second.members or {}
    if not (ours or first.others) or not (theirs or second.others) or ours.keys() & theirs.keys():
        return False
    return len({value.kinds for value in values}) == 1 and not any(map(is_common, ours | theirs))


def pruned(shape: Shape, depth: int) -> Shape:
    """Give a shape with nothing below `depth`, and with no more keys, or other ones, than may be kept."""
    items, members, others = shape.items, shape.members, shape.others
    if items:
        items = pruned(items, depth - 1) if depth else UNKNOWN
    if members is not None:
        names = islice(filter(is_column, members), MAX_MEMBERS if depth else 0)
        kept = {name: pruned(members[name], depth - 1) for name in names}
        others = (others and pruned(others, depth - 1)) if depth and len(kept) == len(members) else UNKNOWN
        members = kept
    return Shape(
        tuple(dict.fromkeys(shape.scalars)), items, members, None if members is None else others, shape.optional
    )


def type_text(shape: Shape) -> str:
    """Write a shape as a TypeScript type, on one line."""
    return " | ".join(_options(shape)) or "unknown"


def _options(shape: Shape) -> list[str]:
    options = []
    if shape.members is not None:
        members = [
            f"{member_name(name)}{'?' * member.optional}: {type_text(member)}" for name, member in shape.members.items()
        ]
        if shape.others:
            # TypeScript would hold the named members to the signature too.
            members.append(f"[key: string]: {'unknown' if members else type_text(shape.others)}")
        options.append(f"{{ {'; '.join(members)} }}" if members else "{}")
    if shape.items:
        inner = _options(shape.items) or ["unknown"]
        options.append(f"({' | '.join(inner)})[]" if len(inner) > 1 else f"{inner[0]}[]")
    return [*options, *shape.scalars]
