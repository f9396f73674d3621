"""Whether a tool's schema declares the number at some place in its arguments an `integer` or a `number`."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph, list_at
from toolweave_bridge.tools.validation import Validator

# The numeric types that a schema allows, one for each of its alternatives that allows any.
NumericTypes = frozenset[str]
NOTHING: NumericTypes = frozenset()
INTEGER: NumericTypes = frozenset({"integer"})
REAL: NumericTypes = frozenset({"number"})
UNTYPED: NumericTypes = frozenset({"any"})

_COMBINING = frozenset(("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"))

# With these, which parts of a schema hold depends on the value.
_CHOOSING = frozenset({"anyOf", "oneOf", "if", "dependentSchemas"})
# A script may choose the keys, so few paths are remembered, and only those of few characters.
_REMEMBERED_PATHS, _SHORT_PATH = 256, 200


class PathStep(NamedTuple):
    """One step of a path: an object with a member's name, or an array with an index."""

    container: Any
    key: str | int


class DeclaredNumbers:
    """The numeric types in one tool's input schema."""

    def __init__(self, schema: Schema, typed: Validator | None) -> None:
        """`typed` is given if the schema describes Python types, to which it has converted the arguments."""
        self.schema, self.is_typed = schema, typed is not None
        self.renamed_fields = typed.renamed_fields if typed else {}
        self._by_keys: dict[tuple[str | int, ...], NumericTypes] = {}

    @cached_property
    def document(self) -> SchemaGraph:
        return SchemaGraph(self.schema)

    def at(self, path: Sequence[PathStep]) -> NumericTypes:
        """Give the numeric types that the schema allows at the end of a path."""
        keys = tuple([step.key for step in path])
        if (found := self._by_keys.get(keys)) is None:
            search = _Search(self, path)
            found = search.declared(self.schema, 0, False)
            has_room = len(self._by_keys) < _REMEMBERED_PATHS and len(repr(keys)) < _SHORT_PATH
            if has_room and not search.depends_on_values:
                self._by_keys[keys] = found
        return found


class _Search:
    """Follows one path through a schema. Each part is visited once for each step, however many ways lead to it."""

    __slots__ = ("_found", "_numbers", "_path", "depends_on_values")

    def __init__(self, numbers: DeclaredNumbers, path: Sequence[PathStep]) -> None:
        self._numbers, self._path = numbers, path
        self._found: dict[tuple[int, int, bool], NumericTypes] = {}
        # Whether it has had to choose among alternatives by what the arguments hold.
        self.depends_on_values = False

    def declared(self, schema: Any, depth: int, is_alternative: bool) -> NumericTypes:
        """Give what a schema for the value after `depth` steps says of the value at the path's end."""
        if type(schema) is not dict and not isinstance(schema, Mapping):
            return NOTHING if schema is False else UNTYPED
        if (place := (id(schema), depth, is_alternative)) not in self._found:
            checkpoint()
            # What a cycle of references finds on its way back here.
            self._found[place] = UNTYPED
            self._found[place] = self._search(schema, depth, is_alternative)
        return self._found[place]

    def _search(self, schema: Schema, depth: int, is_alternative: bool) -> NumericTypes:
        if self._numbers.is_typed and "contentSchema" in schema:
            # Pydantic has parsed the text.
            return self.declared(schema["contentSchema"], depth, is_alternative)
        step = self._path[depth] if depth < len(self._path) else None
        if step is None:
            found = _own_types(schema)
        elif is_alternative and not _may_describe(schema, step, self._numbers.renamed_fields):
            return NOTHING
        else:
            found = _all_of([self.declared(child, depth + 1, False) for child in self._children(schema, step.key)])
        if not _COMBINING.isdisjoint(schema):
            found = _all_of([found, *self._combined(schema, depth, is_alternative)])
        if step and found == UNTYPED:
            rest = schema.get("unevaluatedProperties" if isinstance(step.key, str) else "unevaluatedItems")
            return self.declared(rest, depth + 1, False) if rest else found
        return found

    def _combined(self, schema: Schema, depth: int, is_alternative: bool) -> Iterator[NumericTypes]:
        """Give what each of the other schemas for the same value says."""
        step = self._path[depth] if depth < len(self._path) else None
        self.depends_on_values |= step is not None and not _CHOOSING.isdisjoint(schema)
        parts = [*(target for _, target in self._numbers.document.references(schema)), *list_at(schema, "allOf")]
        if step and isinstance(step.key, str):
            parts += [part for name, part in _map_at(schema, "dependentSchemas").items() if name in step.container]
        for part in parts:
            yield self.declared(part, depth, is_alternative)
        choices = [list_at(schema, "anyOf"), list_at(schema, "oneOf")]
        if isinstance(test := schema.get("if"), Mapping):
            choices.append([schema.get(branch) for branch in _possible_branches(test, step)])
        for alternatives in filter(None, choices):
            yield NOTHING.union(*(self.declared(one, depth, True) for one in alternatives))

    def _children(self, schema: Schema, key: str | int) -> list[Any]:
        """List the schemas that apply to one member or item."""
        if isinstance(key, int):
            is_old_tuple = isinstance(schema.get("items"), list | tuple)
            first, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
            leading = list_at(schema, first)
            return [leading[key] if key < len(leading) else schema.get(rest)]
        members = _map_at(schema, "properties")
        renamed = (alias for alias, fields in self._numbers.renamed_fields.items() if key in fields)
        children = [members[name] for name in ([key] if key in members else renamed) if name in members]
        if "patternProperties" in schema:
            children += [one for pattern, one in _map_at(schema, "patternProperties").items() if _matches(pattern, key)]
        # A Python type drops the members that it does not declare, so one that is left goes by another name here.
        return children or [schema.get("additionalProperties", not (members and self._numbers.is_typed))]


def _map_at(schema: Schema, keyword: str) -> Mapping[str, Any]:
    value = schema.get(keyword)
    return value if type(value) is dict or isinstance(value, Mapping) else {}


def _type_names(schema: Schema) -> Sequence[Any]:
    name = schema.get("type")
    return [name] if isinstance(name, str) else list_at(schema, "type")


def _own_types(schema: Schema) -> NumericTypes:
    """Give the numeric types in a schema's own `type`."""
    names = _type_names(schema)
    return (INTEGER | REAL).intersection(names) if names else UNTYPED


def _all_of(parts: Iterable[NumericTypes]) -> NumericTypes:
    """Combine what several schemas say of one value, where all of them apply."""

    def both(first: NumericTypes, second: NumericTypes) -> NumericTypes:
        if first == UNTYPED or second == UNTYPED:
            return second if first == UNTYPED else first
        if not (first and second):
            return NOTHING
        return INTEGER if INTEGER in (first, second) else first | second

    return reduce(both, parts)


def _may_describe(schema: Schema, step: PathStep, renamed: Mapping[str, Collection[str]]) -> bool:
    """Say whether an object or array may fit a schema, going by its type, required members and tags."""
    is_object = isinstance(step.key, str)
    if (names := _type_names(schema)) and ("object" if is_object else "array") not in names:
        return False
    if not is_object:
        return True
    for name, member in _map_at(schema, "properties").items():
        tag = step.container.get(name)
        if not (isinstance(tag, str | int) and isinstance(member, Mapping)):
            continue
        if tag != member.get("const", tag) or ("enum" in member and tag not in list_at(member, "enum")):
            return False
    spellings = ((name, *renamed.get(name, ())) for name in list_at(schema, "required"))
    return all(any(name in step.container for name in names) for names in spellings)


def _possible_branches(test: Schema, step: PathStep | None) -> list[str]:
    """List which of `then` and `else` may apply. An `if` that asks only about tags leaves one."""
    if step is None:
        return ["then", "else"]
    if not _may_describe(test, step, {}):
        return ["else"]
    if not (isinstance(step.key, str) and test.keys() <= {"type", "properties", "required"}):
        return ["then", "else"]
    for name, member in _map_at(test, "properties").items():
        asks_for_tag = isinstance(member, Mapping) and member.keys() <= {"const", "enum"}
        if name in step.container and not (asks_for_tag and isinstance(step.container[name], str | int)):
            return ["then", "else"]
    return ["then"]


def _matches(pattern: str, name: str) -> bool:
    """Say whether a member's name matches a key of `patternProperties`."""
    validator = _pattern_validator(pattern)
    return validator is not None and bool(validator.is_valid(name))


@lru_cache(maxsize=256)
def _pattern_validator(pattern: str) -> Any:
    """Compile a pattern as validation reads it, or give None if it cannot."""
    import jsonschema_rs

    try:
        return jsonschema_rs.validator_for({"pattern": pattern})
    except ValueError:
        return None
