"""CEL's types and values, and what all values share: equality, membership and size.

A bool, int, double, string, bytes or null is the Python value, and a list is a `list` or a `LazyList`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from toolweave_bridge.policy.cel.errors import MissingMember, OutOfRange, Unevaluable, WrongType
from toolweave_bridge.slicing import checkpoint

# The characters that one made value may hold. Without a cap, `a.replace(b, c)` grows as the square of the arguments.
MAX_SIZE = 2**25
# What an item of a list counts for, beside its own characters.
ITEM_SIZE = 32


@dataclass(frozen=True, slots=True)
class CelType:
    """The type of an expression. With no parameters it is also the value that `type()` gives."""

    name: str
    parameters: tuple["CelType", ...] = ()

    def of(self, *parameters: "CelType") -> "CelType":
        """Give this type with parameters, as in `LIST.of(STRING)`."""
        return CelType(self.name, parameters)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})" if self.parameters else self.name


BOOL, INT, UINT, DOUBLE = CelType("bool"), CelType("int"), CelType("uint"), CelType("double")
STRING, BYTES, NULL, TYPE = CelType("string"), CelType("bytes"), CelType("null_type"), CelType("type")
LIST, MAP = CelType("list"), CelType("map")
TIMESTAMP, DURATION = CelType("google.protobuf.Timestamp"), CelType("google.protobuf.Duration")
# Known only at run time: any type, and any of the three numeric ones.
DYN, NUMBER = CelType("dyn"), CelType("number")
NUMERIC = frozenset((INT, UINT, DOUBLE, NUMBER))


class Uint(int):
    """An unsigned integer."""

    __slots__ = ()


class WholeReal(int):
    """A real number that happens to be whole. It is an int, except that arithmetic on it is real arithmetic."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, order=True)
class Timestamp:
    """A point in time, in nanoseconds since 1970 began in UTC."""

    nanoseconds: int


@dataclass(frozen=True, slots=True, order=True)
class Duration:
    """A length of time, which may be negative."""

    nanoseconds: int


class LazyList(ABC):
    """A list whose items are made when they are read."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def for_comparing(self) -> Iterable[Any]:
        """Give the items, where it does not matter which numeric type each has. That can be much quicker."""
        return self


List = list[Any] | LazyList


class JoinedList(LazyList):
    """Two lists end to end, with neither copied."""

    __slots__ = ("_length", "first", "second")

    def __init__(self, first: List, second: List) -> None:
        self.first, self.second, self._length = first, second, len(first) + len(second)
        check_size(self._length)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self.first[index] if index < len(self.first) else self.second[index - len(self.first)]

    def __iter__(self) -> Iterator[Any]:
        return chain(self.first, self.second)

    def for_comparing(self) -> Iterable[Any]:
        return chain(_for_comparing(self.first), _for_comparing(self.second))


class Map(ABC):
    """A map. Iterating gives its keys, and reading an absent key raises `MissingMember`."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, key: Any) -> Any: ...

    @abstractmethod
    def __contains__(self, key: Any) -> bool: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...


class LiteralMap(Map):
    """The value of a map literal."""

    __slots__ = ("_entries",)

    def __init__(self, entries: Iterable[tuple[Any, Any]]) -> None:
        # Each key is paired with whether it is a bool, since Python takes True for 1.
        self._entries: dict[tuple[bool, Any], Any] = {}
        for key, value in entries:
            if not isinstance(key, str | int):
                raise WrongType
            if key in self:
                raise Unevaluable("a map repeats a key")
            self._entries[type(key) is bool, key] = value

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._entries[type(key) is bool, key]
        except KeyError:
            raise MissingMember from None

    def __contains__(self, key: Any) -> bool:
        return (type(key) is bool, key) in self._entries

    def __iter__(self) -> Iterator[Any]:
        return (key for _, key in self._entries)


_NUMBER_CLASSES = frozenset((int, Uint, WholeReal, float))
_TYPE_OF_CLASS: dict[type, CelType] = {
    bool: BOOL,
    int: INT,
    WholeReal: INT,
    Uint: UINT,
    float: DOUBLE,
    str: STRING,
    bytes: BYTES,
    type(None): NULL,
    CelType: TYPE,
    Timestamp: TIMESTAMP,
    Duration: DURATION,
}


def type_of(value: Any) -> CelType:
    return _TYPE_OF_CLASS.get(type(value)) or (MAP if isinstance(value, Map) else LIST)


def equal(left: Any, right: Any) -> bool:
    """Compare two values of any types. Numbers are equal by value, and other values of two types never are."""
    left_class, right_class = type(left), type(right)
    if left_class in _TYPE_OF_CLASS:
        if left_class is right_class:
            return bool(left == right)
        if left_class in _NUMBER_CLASSES and right_class in _NUMBER_CLASSES:
            return float(left) == float(right) if float in (left_class, right_class) else bool(left == right)
        return False
    if type_of(left) is not type_of(right) or len(left) != len(right):
        return False
    if isinstance(left, Map):
        return all(key in right and equal(left[key], right[key]) for key in with_checkpoints(left))
    return all(map(equal, with_checkpoints(_for_comparing(left)), _for_comparing(right)))


def is_in_list(wanted: Any, items: List) -> bool:
    return any(equal(wanted, item) for item in with_checkpoints(_for_comparing(items)))


def is_in_map(key: Any, entries: Map) -> bool:
    return _as_key(key) in entries


def item_at(items: List, index: int | float) -> Any:
    if not 0 <= index < len(items) or index % 1:
        raise OutOfRange
    return items[int(index)]


def value_at(entries: Map, key: Any) -> Any:
    return entries[_as_key(key)]


def size_of(value: Any) -> int:
    """Estimate the memory that an expression made for a value. What it only reads counts for nothing."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, JoinedList):
        return size_of(value.first) + size_of(value.second)
    if isinstance(value, LiteralMap):
        return sum(ITEM_SIZE + size_of(key) + size_of(value[key]) for key in with_checkpoints(value))
    return sum(ITEM_SIZE + size_of(item) for item in with_checkpoints(value)) if isinstance(value, list) else 0


def check_size(size: int) -> None:
    """Raise `Unevaluable` if an expression may not make a value of this size."""
    if size > MAX_SIZE:
        raise Unevaluable("it makes a value that is too large")


def with_checkpoints(items: Iterable[Any]) -> Iterator[Any]:
    """Iterate with a checkpoint before each item."""
    for item in items:
        checkpoint()
        yield item


def _for_comparing(items: List) -> Iterable[Any]:
    return items if isinstance(items, list) else items.for_comparing()


def _as_key(value: Any) -> Any:
    if not isinstance(value, str | int | float):
        raise WrongType
    return value
