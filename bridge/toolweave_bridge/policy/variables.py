"""A call's validated arguments and its principal, as a condition sees them. Only what it reads is converted.

It sees what the tool would get, so that "500" cannot pass for less than 500.
"""

import dataclasses
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import AliasChoices, BaseModel, RootModel
from pydantic.fields import FieldInfo

from toolweave_bridge.policy.cel.errors import MissingMember, NotANumber, OutOfRange, Unevaluable
from toolweave_bridge.policy.cel.numbers import MAX_INT, MAX_UINT, MIN_INT
from toolweave_bridge.policy.cel.values import LazyList, Map, Uint, WholeReal, with_checkpoints
from toolweave_bridge.policy.declared_numbers import INTEGER, NOTHING, REAL, UNTYPED, DeclaredNumbers, PathStep
from toolweave_bridge.tools.tool import Tool, backend_of
from toolweave_bridge.values.encoding import NotJson, decode, encode

# A larger object is gone through once for a verdict, and not each time that a condition reads it.
_SMALL_OBJECT = 64

_declared_numbers: WeakKeyDictionary[Tool, DeclaredNumbers] = WeakKeyDictionary()

_Path = tuple[PathStep, ...]


def variables_for(
    tool: Tool | None, keywords: Mapping[str, Any], principal: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Give the variables of a call's conditions: `args` and `principal`. With no tool, no type is declared."""
    numbers = _declared_numbers.get(tool) if tool else DeclaredNumbers({}, None)
    if tool and not numbers:
        backend = backend_of(tool)
        numbers = _declared_numbers[tool] = DeclaredNumbers(backend.input_schema, backend.typed_validator)
    return {"args": _Object(_Reader(numbers), keywords, ()), "principal": _Object(_Reader(None), principal or {}, ())}


def as_cel(json: Any) -> Any:
    """Give decoded JSON as an expression sees it."""
    return _Reader(None).read(json, None)


class _Reader:
    """Converts Python values to CEL's. A path leads to the value in the schema, and None means that it has none."""

    __slots__ = ("_large_objects", "_numbers")

    def __init__(self, numbers: DeclaredNumbers | None) -> None:
        self._numbers = numbers
        # Each entry holds its object, so that no other can take the same id.
        self._large_objects: dict[int, tuple[Any, Mapping[str, Any]]] = {}

    def read(self, value: Any, path: _Path | None) -> Any:
        if isinstance(value, str):
            if "\0" in value:
                # A tool may hand it to a program that sees only the text before it.
                raise Unevaluable("a text holds a NUL character")
            return str.__str__(value)
        if value is None or type(value) is bool:
            return value
        if type(value) in (int, float) or isinstance(value, Decimal):
            return self._number(value, path)
        if isinstance(value, list | tuple | set | frozenset | deque):
            return _Array(self, value, path)
        if isinstance(value, Mapping):
            return _Object(self, value, path)
        if isinstance(value, RootModel):
            return _Root(self, {"root": value.root}, path)
        if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            return _Object(self, self.members_of(value), path)
        try:
            plain = value.get_secret_value() if hasattr(value, "get_secret_value") else decode(encode(value))
        except NotJson:
            raise Unevaluable("an argument has no form in JSON") from None
        return self.read(plain, path)

    def members_of(self, value: Any) -> Mapping[str, Any]:
        """Give the members of a mapping, model or dataclass by their names in JSON, which are all text."""
        if known := self._large_objects.get(id(value)):
            return known[1]
        members: Mapping[str, Any]
        if isinstance(value, BaseModel):
            fields = type(value).model_fields
            members = {_declared_name(name, fields.get(name)): member for name, member in with_checkpoints(value)}
        elif not isinstance(value, Mapping):
            members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif all(type(key) is str for key in with_checkpoints(value)):
            members = value
        else:
            members = {self._key_as_text(key): member for key, member in with_checkpoints(value.items())}
        if len(members) > _SMALL_OBJECT:
            self._large_objects[id(value)] = (value, members)
        return members

    def _key_as_text(self, key: Any) -> str:
        return str(float(key) if isinstance(key, float | Decimal) else self.read(key, None))

    def _number(self, value: int | float | Decimal, path: _Path | None) -> int | float:
        """Give an argument a numeric type that depends on its value and its declaration, and never on its spelling."""
        is_nan = value.is_nan() if isinstance(value, Decimal) else value != value
        if is_nan:
            raise NotANumber
        if not self._numbers and type(value) is float:
            # The host wrote the principal, so its doubles are doubles on purpose.
            return value
        declared = UNTYPED
        if self._numbers and path is not None:
            declared = self._numbers.at(path)
            # A Python float or Decimal is a double even when it is whole.
            if self._numbers.is_typed and (declared == REAL or (declared == NOTHING and type(value) is not int)):
                return _as_double(value)
        if MIN_INT <= value <= MAX_UINT and value == (whole := int(value)):
            if declared >= REAL or isinstance(value, Decimal):
                return WholeReal(whole)
            return whole if whole <= MAX_INT else Uint(whole)
        if declared == INTEGER and not MIN_INT <= value <= MAX_UINT:
            # As a double it would be judged in place of a neighbour.
            raise OutOfRange
        return _as_double(value)


class _Array(LazyList):
    """A Python collection as a CEL list, whose items are converted when they are read."""

    __slots__ = ("_items", "_path", "_reader")

    def __init__(self, reader: _Reader, items: Collection[Any], path: _Path | None) -> None:
        self._reader, self._items, self._path = reader, items, path

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        items = self._items
        return self._read(index, items[index] if isinstance(items, list | tuple) else next(islice(items, index, None)))

    def __iter__(self) -> Iterator[Any]:
        return (self._read(index, item) for index, item in enumerate(self._items))

    def for_comparing(self) -> Iterable[Any]:
        read = self._reader.read
        return (item if type(item) is int and MIN_INT <= item <= MAX_INT else read(item, None) for item in self._items)

    def _read(self, index: int, item: Any) -> Any:
        return self._reader.read(item, None if self._path is None else (*self._path, PathStep(self._items, index)))


class _Object(Map):
    """A Python mapping as a CEL map, whose members are converted when they are read."""

    __slots__ = ("_members", "_path", "_reader")

    def __init__(self, reader: _Reader, members: Mapping[Any, Any], path: _Path | None) -> None:
        self._reader, self._members, self._path = reader, members, path

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, key: Any) -> bool:
        if not isinstance(key, str):
            return False
        if key not in self._members:
            # It may be there as a number or a date.
            self._members = self._reader.members_of(self._members)
        return key in self._members

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise MissingMember
        return self._reader.read(self._members[key], self._path_to(key))

    def __iter__(self) -> Iterator[Any]:
        return (self._reader.read(key, None) for key in self._reader.members_of(self._members))

    def _path_to(self, key: str) -> _Path | None:
        return None if self._path is None else (*self._path, PathStep(self._members, key))


class _Root(_Object):
    """A root model, whose one member `root` is the whole value to the schema."""

    __slots__ = ()

    def _path_to(self, key: str) -> _Path | None:
        return self._path


def _as_double(value: int | float | Decimal) -> float:
    try:
        # The sum turns -0.0 into 0.0.
        return float(value) + 0.0
    except OverflowError:
        raise OutOfRange from None


def _declared_name(name: str, field: FieldInfo | None) -> str:
    """Give the name under which a model's field is in the schema: its first alias, if it has one."""
    alias = field.validation_alias if field else None
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((choice for choice in choices if isinstance(choice, str)), name)
