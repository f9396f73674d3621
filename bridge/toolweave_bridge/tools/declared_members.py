"""Finding the members of a result that its tool's return type does not declare.

A function that is declared to return `Public` may return a subclass, a row or a dictionary that also has a
`password_hash`. The JSON is compared with the type's schema, which covers all of these in one way.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from toolweave_bridge.errors import describe
from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.values.encoding import decode_start, encode
from toolweave_bridge.values.memory import decode_in_slices

# Only so much of a result is searched for the warning's sake, which bounds what that costs a call.
_WATCHED_BYTES = 1 << 16


class _Shape:
    """What a schema says of the members in a value. A union has several objects or arrays."""

    __slots__ = ("arrays", "is_open", "objects")

    def __init__(self) -> None:
        self.objects: list[_Object] = []
        # For each, the shapes of its first items, and of the rest.
        self.arrays: list[tuple[list[_Shape], _Shape]] = []
        # Whether one alternative allows anything.
        self.is_open = False


class _Object(NamedTuple):
    members: dict[str, _Shape]
    # The shape of any other member, if others are declared.
    others: _Shape | None
    required: frozenset[str]
    constants: dict[str, Any]


# An object, and the name of a member of it.
_Place = tuple[dict[str, Any], str]


class DeclaredMembers:
    """Holds a tool's results to its return type."""

    def __init__(self, output_schema: object, read_type: Callable[[], Mapping[str, Any] | None]) -> None:
        """`read_type` gives the type's schema. It is called for the first result, when more names are defined."""
        self.output_schema, self._read_type = output_schema, read_type
        self._definitions: Mapping[str, Any] = {}
        self._shapes: dict[str, _Shape] = {}
        self._has_warned = False

    @cached_property
    def _shape(self) -> _Shape | str | None:
        """The type's shape, or why it cannot be read, or None if it declares no object's members."""
        try:
            schema = self._read_type()
        except Exception as error:
            return describe(error).splitlines()[0]
        if not (schema and has_members(schema)):
            return None
        self._definitions = schema.get("$defs", {})
        return self._add(_Shape(), schema)

    @cached_property
    def has_members(self) -> bool:
        """Whether there may be anything to enforce."""
        return self._shape is not None

    async def enforce(self, tool: str, json: bytes, *, drop: bool) -> bytes:
        """Give the result without its undeclared members, or else as it is, with a warning about the first ones."""
        if not isinstance(self._shape, _Shape):
            if drop and self._shape and not self._has_warned:
                self._warn(
                    f"Nothing is dropped from the results of {tool}, whose return type is unknown: {self._shape}"
                )
            return json
        if drop:
            value = await decode_in_slices(json)
            places = await sliced(_undeclared, self._shape, value)
            for holder, name in places:
                del holder[name]
            return encode(value) if places else json
        if not self._has_warned and (places := _undeclared(self._shape, decode_start(json[:_WATCHED_BYTES]))):
            names = ", ".join(repr(name[:80]) for name in list(dict.fromkeys(name for _, name in places))[:8])
            self._warn(
                f"{tool} returned members that its return type does not declare, and scripts can read them: {names}. "
                "Declare them, or pass drop_undeclared=True to the engine"
            )
        return json

    def _warn(self, message: str) -> None:
        # In this order, so that where warnings are errors every such call fails.
        warnings.warn(message, stacklevel=1)
        self._has_warned = True

    def _add(self, shape: _Shape, schema: Any) -> _Shape:
        """Add what a schema allows to a shape, and give that."""
        if not isinstance(schema, Mapping):
            shape.is_open = True
        elif "$ref" in schema:
            self._add(shape, self._definitions.get(schema["$ref"].rpartition("/")[2]))
        elif alternatives := schema.get("anyOf") or schema.get("oneOf"):
            for alternative in alternatives:
                self._add(shape, alternative)
        elif schema.get("type") == "object":
            shape.objects.append(self._object(schema))
        elif schema.get("type") == "array":
            first = [self._shape_of(item) for item in schema.get("prefixItems", ())]
            shape.arrays.append((first, self._shape_of(schema.get("items"))))
        elif not schema.keys() & {"type", "enum", "const"}:
            shape.is_open = True
        return shape

    def _shape_of(self, schema: Any) -> _Shape:
        """Give a schema's shape. Each is made once, so that a recursive type leads back to its own."""
        if (key := repr(schema)) not in self._shapes:
            self._add(self._shapes.setdefault(key, _Shape()), schema)
        return self._shapes[key]

    def _object(self, schema: Mapping[str, Any]) -> _Object:
        properties = schema.get("properties", {})
        # An object with no `properties` is a dictionary. A model that allows extra members says so.
        others = schema.get("additionalProperties", "properties" not in schema)
        return _Object(
            {name: self._shape_of(member) for name, member in properties.items()},
            None if others is False else self._shape_of(others),
            frozenset(schema.get("required", ())),
            {name: member["const"] for name, member in properties.items() if "const" in member},
        )


def has_members(schema: Mapping[str, Any]) -> bool:
    """Say whether a schema declares the members of some object."""
    return "'properties'" in repr(schema)


def _undeclared(shape: _Shape, value: Any) -> list[_Place]:
    """List the undeclared members in a value."""
    return _Search().within(shape, value)


class _Search:
    """One search for undeclared members. Of a union's alternatives, the one that leaves the fewest counts."""

    def __init__(self) -> None:
        # Without this, alternatives that nest would be tried in every combination.
        self._of_unions: dict[tuple[_Shape, int], list[_Place]] = {}

    def within(self, shape: _Shape, value: Any) -> list[_Place]:
        if shape.is_open or type(value) not in (dict, list):
            return []
        if type(value) is dict and len(shape.objects) == 1:
            return self._in_object(shape.objects[0], value)
        if (key := (shape, id(value))) not in self._of_unions:
            if type(value) is dict:
                fitting = [one for one in shape.objects if _fits(one, value)] or shape.objects
                found = [self._in_object(one, value) for one in fitting]
            else:
                found = [self._in_array(first, rest, value) for first, rest in shape.arrays]
            self._of_unions[key] = min(found, key=len, default=[])
        return self._of_unions[key]

    def _in_object(self, declared: _Object, value: dict[str, Any]) -> list[_Place]:
        checkpoint()
        members, others, places = declared.members, declared.others, list[_Place]()
        for name, member in value.items():
            if not (shape := members.get(name, others)):
                places.append((value, name))
            elif shape.objects or shape.arrays:
                places += self.within(shape, member)
        return places

    def _in_array(self, first: list[_Shape], rest: _Shape, value: list[Any]) -> list[_Place]:
        places = [place for shape, item in zip(first, value, strict=False) for place in self.within(shape, item)]
        if rest.objects or rest.arrays:
            # Most results are flat rows, and this passes over the sound ones several times quicker.
            flat = _flat_members(rest)
            for item in value[len(first) :]:
                checkpoint()
                if type(item) is not dict or not flat.issuperset(item):
                    places += self.within(rest, item)
        return places


def _flat_members(shape: _Shape) -> frozenset[str]:
    """Name the members of a shape's only object that hold no object or array."""
    members = shape.objects[0].members if len(shape.objects) == 1 else {}
    return frozenset(name for name, member in members.items() if not (member.objects or member.arrays))


def _fits(declared: _Object, value: dict[str, Any]) -> bool:
    constants = declared.constants.items()
    return declared.required <= value.keys() and all(value.get(name, fixed) == fixed for name, fixed in constants)
