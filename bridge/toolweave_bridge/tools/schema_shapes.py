"""What a JSON Schema says of a value's outline: its kind, its keys, and the tags that tell alternatives apart."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph, list_at, map_at

UNIONS = ("anyOf", "oneOf")
CLOSING_KEYWORDS = ("additionalProperties", "unevaluatedProperties")
# The keywords that apply other schemas to the same value.
APPLYING_KEYWORDS = ("$ref", "allOf", *UNIONS, "if", "then", "else", "dependentSchemas")

_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
# References let a small schema combine its parts in very many ways.
_MOST_COMBINED, _MOST_NAMES_COMPARED, _DEEPEST = 50, 100_000, 32
# Stands among the names of an object that declares members which it does not name.
_UNNAMED = None


def kind_of(value: object) -> str:
    """Give the name of a JSON value's type."""
    return "integer" if isinstance(value, float) and value.is_integer() else _KINDS.get(type(value), "null")


def kinds_in(schema: Schema) -> list[str]:
    """List the names under a schema's `type`."""
    return [kind for kind in list_at(schema, "type") or [schema.get("type")] if isinstance(kind, str)]


def is_among(kind: str, kinds: Sequence[str]) -> bool:
    """Say whether a `type` with these names takes that kind of value. With no names it takes all."""
    return not kinds or kind in kinds or (kind == "integer" and "number" in kinds)


def values_in(schema: Schema) -> Sequence[Any]:
    """List the values under a schema's `const`, or else its `enum`."""
    return [schema["const"]] if "const" in schema else list_at(schema, "enum")


class Shape(NamedTuple):
    """The outline that a schema asks for, together with what it refers to and its `allOf`."""

    parts: list[Schema]
    kinds: list[str]
    values: Sequence[Any]

    @property
    def properties(self) -> dict[str, Any]:
        return {name: member for part in reversed(self.parts) for name, member in map_at(part, "properties").items()}

    @property
    def required(self) -> set[str]:
        return {name for part in self.parts for name in list_at(part, "required") if isinstance(name, str)}


def shape_of(document: SchemaGraph, schema: object) -> Shape:
    """Gather a part's outline. Where several of its parts give a type or values, the nearest counts."""
    checkpoint()
    parts = [schema] if isinstance(schema, Mapping) else []
    for part in parts:
        applied = [*(target for _, target in document.references(part)), *list_at(part, "allOf")]
        parts += [other for other in applied[: _MOST_COMBINED - len(parts)] if isinstance(other, Mapping)]
    values = next(filter(None, map(values_in, parts)), ())
    kinds = list(dict.fromkeys(map(kind_of, values))) or next(filter(None, map(kinds_in, parts)), [])
    if any(part.get("nullable") is True for part in parts):
        return Shape(parts, kinds and [*kinds, "null"], values and [*values, None])
    return Shape(parts, kinds, values)


def tags_of(document: SchemaGraph, shape: Shape) -> dict[str, Sequence[Any]]:
    """Give the values of each member that may hold only listed ones."""
    return {name: values for name, member in shape.properties.items() if (values := shape_of(document, member).values)}


def may_overlap(document: SchemaGraph, alternatives: Sequence[Any]) -> bool:
    """Say whether a value could fit two alternatives, as far as their kinds, values and tags tell."""
    shapes = [shape_of(document, alternative) for alternative in alternatives]
    return not all(_are_apart(document, *pair) for pair in combinations(shapes, 2))


def _are_apart(document: SchemaGraph, first: Shape, second: Shape) -> bool:
    checkpoint()
    if first.values and second.values:
        return not any(value in second.values for value in first.values)
    shared = [
        kind for kind in (*_KINDS.values(), "null") if is_among(kind, first.kinds) and is_among(kind, second.kinds)
    ]
    # Objects are what is meant where no type is given.
    if shared != ["object"] and (first.kinds or second.kinds):
        return not shared
    tags, required = tags_of(document, second), first.required | second.required
    return any(
        name in tags and name in required and not any(value in tags[name] for value in values)
        for name, values in tags_of(document, first).items()
    )


def wrongly_closed(document: SchemaGraph) -> list[Schema]:
    """List the parts that refuse unknown members, although another schema for the same value declares some.

    Read as a type, `{a} & {b}` has both members. As a schema, each half may refuse the other's.
    """
    search = _ClosedSearch(document)
    for part in document.parts:
        search.start_at(part, 0)
    return list(search.found.values())


class _ClosedSearch:
    """Carries the names that are declared for a value to each schema that applies to it."""

    def __init__(self, document: SchemaGraph) -> None:
        self._document, self._work_left = document, _MOST_NAMES_COMPARED
        self.found: dict[int, Schema] = {}

    def start_at(self, part: Schema, depth: int) -> None:
        """Search among the schemas for one value, and among those for each member that several of them declare."""
        self._visit(part, set(), depth)
        if next(self._groups(part), None):
            for key, count in Counter(self._keys(part, depth)).items():
                if count > 1 and self._spend(0, depth):
                    self.start_at(self._for_member(part, key, depth), depth + 1)

    def _keys(self, part: object, depth: int) -> Iterator[str | None]:
        """Give the name of each member that has a schema, once for each such schema. None stands for the items."""
        if isinstance(part, Mapping) and self._spend(len(map_at(part, "properties")), depth):
            yield from map_at(part, "properties")
            yield from [None] if "items" in part else []
            yield from (key for group in self._groups(part) for one in group for key in self._keys(one, depth + 1))

    def _for_member(self, part: object, key: str | None, depth: int) -> Schema:
        """Combine the schemas of one member in the way that those of its container are combined."""
        if not isinstance(part, Mapping) or not self._spend(0, depth):
            return {}
        members = part.get("properties")
        own = part.get("items") if key is None else members.get(key) if isinstance(members, Mapping) else None
        others = [{"anyOf": [self._for_member(one, key, depth + 1) for one in group]} for group in self._groups(part)]
        return {"allOf": [own, *others]}

    def _visit(self, part: object, outside: set[str | None], depth: int) -> None:
        if not isinstance(part, Mapping) or not self._spend(len(outside), depth):
            return
        groups = list(self._groups(part))
        if not groups and not any(part.get(keyword) is False for keyword in CLOSING_KEYWORDS):
            return
        inner = [set[str | None]().union(*(self._names(one, depth + 1) for one in group)) for group in groups]
        counts = Counter(name for names in (outside, self._own_names(part), *inner) for name in names)
        allowed: set[str | None] = {*map_at(part, "properties"), *([_UNNAMED] if "patternProperties" in part else [])}
        if part.get("additionalProperties") is False and counts.keys() - allowed:
            self.found[id(part)] = part
        if part.get("unevaluatedProperties") is False and counts.keys() - allowed.union(*inner):
            self.found[id(part)] = part
        for group, own in zip(groups, inner, strict=True):
            if self._spend(len(counts), depth) and (others := {n for n, count in counts.items() if count > (n in own)}):
                for one in group:
                    self._visit(one, others, depth + 1)

    def _groups(self, part: Schema) -> Iterator[Sequence[Any]]:
        """Give the other schemas for the same value. Those in one group are alternatives."""
        yield from ([target] for _, target in self._document.references(part))
        yield from ([one] for one in (*list_at(part, "allOf"), *map_at(part, "dependentSchemas").values()))
        yield from filter(None, (list_at(part, keyword) for keyword in UNIONS))
        if "if" in part:
            yield [part.get("then"), part.get("else")]

    def _names(self, part: object, depth: int) -> set[str | None]:
        if not isinstance(part, Mapping) or not self._spend(0, depth):
            return set()
        inner = (self._names(one, depth + 1) for group in self._groups(part) for one in group)
        return self._own_names(part).union(*inner)

    def _own_names(self, part: Schema) -> set[str | None]:
        names: set[str | None] = {name for name, member in map_at(part, "properties").items() if member is not False}
        names.update(name for name in list_at(part, "required") if isinstance(name, str))
        if part.get("patternProperties") or any(part.get(keyword, False) is not False for keyword in CLOSING_KEYWORDS):
            names.add(_UNNAMED)
        self._work_left -= len(names) + sum(len(list_at(part, keyword)) for keyword in ("allOf", *UNIONS))
        return names

    def _spend(self, work: int, depth: int) -> bool:
        """Count some work, and say whether the search may go on."""
        checkpoint()
        self._work_left -= work + 1
        return self._work_left > 0 and depth < _DEEPEST


def with_null(schema: Schema) -> dict[str, Any]:
    """Copy a schema so that it also takes null, which is what OpenAPI's `nullable` means."""
    copy = {keyword: value for keyword, value in schema.items() if keyword != "nullable"}
    if (kinds := kinds_in(copy)) and "null" not in kinds:
        copy["type"] = [*kinds, "null"]
    if isinstance(copy.get("enum"), list | tuple) and None not in copy["enum"]:
        copy["enum"] = [*copy["enum"], None]
    others = (*APPLYING_KEYWORDS, "$dynamicRef", "$recursiveRef", "not", "const")
    if moved := {keyword: copy.pop(keyword) for keyword in others if keyword in copy}:
        copy["anyOf"] = [*(moved["anyOf"] if moved.keys() == {"anyOf"} else [moved]), {"type": "null"}]
    return copy
