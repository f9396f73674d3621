"""Say where a value departs from a JSON Schema.

The library is not asked about a large or deep value: it would build every fault of every branch first, each with a copy
of its value. Of a union it says only that no alternative fits. So we descend to the first faults ourselves.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple
from urllib.parse import quote

import jsonschema_rs

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_compiling import LENIENT_PATTERN, compile_schema, fits, refuse_to_fetch
from toolweave_bridge.tools.schema_graph import REFERENCES, SchemaGraph, list_at, map_at, with_parts
from toolweave_bridge.tools.schema_shapes import UNIONS, Shape, is_among, kind_of, shape_of, tags_of
from toolweave_bridge.values.encoding import MAX_DEPTH, Path

_ROOT = "json-schema:///arguments"

# These look only at a scalar, or at a container's kind, size and keys. Draft 4 needs each pair together.
_OWN_KEYWORDS = (
    *[(keyword,) for keyword in ("type", "required", "dependentRequired", "minItems", "maxItems")],
    *[(keyword,) for keyword in ("minProperties", "maxProperties", "minLength", "maxLength", "pattern", "format")],
    *[(keyword,) for keyword in (LENIENT_PATTERN, "enum", "const", "uniqueItems", "multipleOf")],
    *[("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")],
)
# We do not descend into these.
_OTHER_KEYWORDS = ("not", "oneOf", "contains", "propertyNames", "unevaluatedProperties", "unevaluatedItems")

# The library may explain a value this small, or a modest one whose members are known to fit.
_SMALL_VALUES, _SMALL_DEPTH = 100, 3
_MODEST_VALUES = 5000
_CHARACTERS_PER_VALUE = 40
# How much of a container its outline keeps.
_OUTLINE_MEMBERS, _OUTLINE_KEY_CHARACTERS = 2000, 300
_LONGEST_MESSAGE = 300
# Each alternative is compiled and weighed alone, which takes time and memory.
_MOST_WEIGHED, _MOST_PARTS_COMPILED = 200, 500_000
# So many alternatives that are equally near are each looked into, for so many unions within each other.
_MOST_COMPARED, _MOST_NESTED_COMPARISONS = 4, 2


class Fault(NamedTuple):
    """What is wrong, and where in the arguments."""

    path: Path
    message: str


class Explainer:
    """Finds where a value departs from a schema, one fault at a time."""

    def __init__(self, root: dict[str, Any], compiled: jsonschema_rs.Validator) -> None:
        self._document, self._pointers = SchemaGraph(root), dict(_pointers(root, ""))
        self._compiled = {id(root): compiled}
        self._root, self._draft = root, jsonschema_rs.validator_cls_for(root)
        self._plain: dict[int, bool] = {}
        self._registry: jsonschema_rs.Registry | None = None
        self._parts_compiled = 0

    @property
    def is_worn(self) -> bool:
        """Whether it has compiled so much that the next value should get a new one."""
        return self._parts_compiled > _MOST_PARTS_COMPILED // 2

    def faults(self, schema: Any, value: Any, path: Path = (), comparisons: int = 0) -> Iterator[Fault]:
        """Give each place where the value does not fit this part of the schema.

        `comparisons` counts the unions above whose alternatives are being compared.
        """
        if schema is False:
            yield Fault(path, "the schema allows no value here")
        if not isinstance(schema, dict) or self._fits(schema, value):
            return
        found = self._small_faults(schema, value, path) or chain(
            self._own_faults(schema, value, path),
            self._union_faults(schema, value, path, comparisons),
            self._inner_faults(schema, value, path, comparisons),
        )
        yield next(found, None) or self._other_fault(schema, value, path)
        yield from found

    def _small_faults(self, schema: dict[str, Any], value: Any, path: Path) -> Iterator[Fault] | None:
        """Give the library's faults, if the value is small and the schema has no unions or references."""
        if _is_within(value, _SMALL_VALUES, _SMALL_DEPTH) and self._is_plain(schema):
            return _library_faults(self._validator_of(schema), value, path)
        return None

    def _is_plain(self, part: Any) -> bool:
        """Say whether a part holds no union and no reference. References can multiply one fault without end."""
        if isinstance(part, dict) and id(part) not in self._plain:
            checkpoint()
            inner: list[bool] = []
            with_parts(part, lambda one, _: inner.append(self._is_plain(one)))
            self._plain[id(part)] = all(inner) and part.keys().isdisjoint((*UNIONS, *REFERENCES))
        return self._plain.get(id(part), True)

    def _other_fault(self, schema: dict[str, Any], value: Any, path: Path) -> Fault:
        """Word a fault that no descent found. The members fit, so the library has few faults to build."""
        if _is_within(value, _MODEST_VALUES, MAX_DEPTH):
            fault = next(_library_faults(self._validator_of(schema), value, path), None)
            if fault:
                return fault
        keywords = " or ".join(f"'{keyword}'" for keyword in _OTHER_KEYWORDS if keyword in schema)
        return Fault(path, f"the value does not fit {keywords or 'its schema'}")

    def _fits(self, schema: Any, value: Any) -> bool:
        return fits(self._validator_of(schema), value) if isinstance(schema, dict) else schema is not False

    def _validator_of(self, schema: dict[str, Any]) -> jsonschema_rs.Validator:
        """Give a validator for one part of the schema, whose references still lead into the whole."""
        if id(schema) not in self._compiled:
            # Its references may draw in the whole schema.
            self._parts_compiled += 0 if self._is_plain(schema) else len(self._pointers)
            if self._parts_compiled > _MOST_PARTS_COMPILED:
                raise ValueError("the schema is too large to explain")
            if self._registry is None:
                self._registry = jsonschema_rs.Registry([(_ROOT, self._root)], retriever=refuse_to_fetch)
            reference = {"$ref": f"{_ROOT}#{quote(self._pointers[id(schema)])}"}
            self._compiled[id(schema)] = compile_schema(reference, self._draft, self._registry)
        return self._compiled[id(schema)]

    def _own_faults(self, schema: dict[str, Any], value: Any, path: Path) -> Iterator[Fault]:
        """Give the faults of a scalar, or of a container itself."""
        outline = _outline(schema, value)
        for keywords in _OWN_KEYWORDS:
            if present := {keyword: schema[keyword] for keyword in keywords if keyword in schema}:
                alone = compile_schema(present, self._draft)
                if not fits(alone, value):
                    yield from _library_faults(alone, outline, path)
        if schema.get("additionalProperties") is False:
            names = {key: dict.fromkeys(map_at(schema, key), True) for key in ("properties", "patternProperties")}
            yield from _library_faults(compile_schema(names | {"additionalProperties": False}), outline, path)

    def _inner_faults(self, schema: dict[str, Any], value: Any, path: Path, comparisons: int) -> Iterator[Fault]:
        """Give the faults under the other schemas that apply to a container, and those of its members."""
        applied = [*(target for _, target in self._document.references(schema)), *list_at(schema, "allOf")]
        if "if" in schema:
            applied.append(schema.get("then" if self._fits(schema["if"], value) else "else"))
        if isinstance(value, dict):
            for keyword in ("dependencies", "dependentSchemas"):
                applied += (part for name, part in map_at(schema, keyword).items() if name in value)
        for other in applied:
            yield from self.faults(other, value, path, comparisons)
        if isinstance(value, dict | list):
            for key, member_schema in _member_schemas(schema, value):
                yield from self.faults(member_schema, value[key], (*path, key), comparisons)

    def _union_faults(self, schema: dict[str, Any], value: Any, path: Path, comparisons: int) -> Iterator[Fault]:
        """Give the faults under the alternative that was most likely meant, for each union that the value misses."""
        for keyword in UNIONS:
            alternatives = list_at(schema, keyword)
            if not alternatives or any(self._fits(alternative, value) for alternative in alternatives):
                continue
            shapes = [shape for one in alternatives if (shape := shape_of(self._document, one)).parts]
            candidates = [shape for shape in shapes if not shape.values and self._takes_kind(shape, value)]
            if len(candidates) > _MOST_WEIGHED:
                yield Fault(path, "the value is not valid under any of the alternatives")
            elif not candidates:
                yield Fault(path, _expected(shapes))
            elif unknown_tag := self._unknown_tag(candidates, value, path):
                yield unknown_tag
            else:
                yield from self._nearest_faults(candidates, value, path, comparisons)

    def _takes_kind(self, shape: Shape, value: Any) -> bool:
        """Say whether an alternative, which may be a union itself, takes this kind of value."""
        inner = (shape_of(self._document, one) for part in shape.parts for key in UNIONS for one in list_at(part, key))
        kinds = [is_among(kind_of(value), one.kinds) for one in inner]
        return is_among(kind_of(value), shape.kinds) and (not kinds or any(kinds))

    def _unknown_tag(self, candidates: Sequence[Shape], value: Any, path: Path) -> Fault | None:
        """Give the fault of an object with a member that is a tag in every alternative, and that none of them has."""
        if not isinstance(value, dict) or len(candidates) < 2:
            return None
        tags = [tags_of(self._document, shape) for shape in candidates]
        for name in tags[0]:
            if name in value and all(name in known and value[name] not in known[name] for known in tags):
                listed = _listed(one for known in tags for one in known[name])
                return Fault((*path, name), f"the value is not one of {listed}")
        return None

    def _nearest_faults(self, candidates: Sequence[Shape], value: Any, path: Path, comparisons: int) -> Iterator[Fault]:
        """Give the faults under the nearest alternative. If several are as near, give the first of each."""
        distances = [self._distance(shape, value) for shape in candidates]
        least = min(distances)
        nearest = [shape.parts[0] for shape, distance in zip(candidates, distances, strict=True) if distance == least]
        if len(nearest) == 1 or comparisons >= _MOST_NESTED_COMPARISONS:
            yield from self.faults(nearest[0], value, path, comparisons)
            return
        firsts = [next(self.faults(one, value, path, comparisons + 1)) for one in nearest[:_MOST_COMPARED]]
        farthest = max(firsts, key=_progress).path
        messages = dict.fromkeys(fault.message for fault in firsts if fault.path == farthest)
        yield Fault(farthest, ", or ".join(messages)[:_LONGEST_MESSAGE])

    def _distance(self, shape: Shape, value: Any) -> tuple[int, ...]:
        """Measure how unlike an alternative an object is: by its tags, then the names that it shares or lacks."""
        if not isinstance(value, dict):
            return ()
        tags = tags_of(self._document, shape)
        wrong = [len(values) for name, values in tags.items() if name in value and value[name] not in values]
        shared = sum(name in value for name in {*shape.properties, *shape.required})
        checkpoint()
        return wrong.count(1), -shared, len(wrong), any(name not in value for name in shape.required)


def _progress(fault: Fault) -> list[int]:
    """Order faults by how much of the value fitted before them: a later item, or a deeper member."""
    return [key if isinstance(key, int) else 0 for key in fault.path]


def _expected(shapes: Sequence[Shape]) -> str:
    """Say which values and kinds a union takes, for a value that is none of them."""
    kinds = _listed(kind for shape in shapes if not shape.values for kind in shape.kinds)
    values = _listed(value for shape in shapes for value in shape.values)
    if kinds and not values:
        return f"the value is not of type {kinds}"
    listed = ", or of type ".join(filter(None, (values, kinds)))
    return f"the value is not valid under any of the alternatives{listed and ': '}{listed}"


def _listed(values: Iterable[Any]) -> str:
    """Spell the distinct values, as far as a message has room for them."""
    texts: dict[str, None] = {}
    for value in islice(values, _LONGEST_MESSAGE):
        texts[json.dumps(value, ensure_ascii=False, default=str)] = None
        if len(text := " or ".join(texts)) > _LONGEST_MESSAGE:
            return text[:_LONGEST_MESSAGE] + "…"
    return " or ".join(texts)


def _member_schemas(schema: dict[str, Any], value: Any) -> Iterator[tuple[Any, Any]]:
    """Give each key or index with a schema that applies to it."""
    if isinstance(value, list):
        first = list_at(schema, "prefixItems") or list_at(schema, "items")
        rest = schema.get("additionalItems" if list_at(schema, "items") else "items")
        yield from zip(range(len(value)), first, strict=False)
        if rest not in (None, True):
            yield from ((index, rest) for index in range(len(first), len(value)))
        return
    declared, rest = map_at(schema, "properties"), schema.get("additionalProperties") or None
    checkpoint()
    patterns = [(compile_schema({"pattern": key}), part) for key, part in map_at(schema, "patternProperties").items()]
    for key in value:
        checkpoint()
        applied = [part for pattern, part in patterns if pattern.is_valid(key)]
        if key in declared:
            applied.append(declared[key])
        yield from ((key, part) for part in applied or [rest])


def _library_faults(compiled: jsonschema_rs.Validator, value: Any, path: Path) -> Iterator[Fault]:
    """Give the library's own message for each fault, for a value that is small."""
    errors = list(compiled.iter_errors(value))
    checkpoint()
    return (Fault((*path, *error.instance_path), error.message[:_LONGEST_MESSAGE]) for error in errors)


def _is_within(value: Any, most_values: int, most_depth: int) -> bool:
    """Say whether a value has at most so many values and levels.

    Long texts and keys count for several values, since each fault copies them.
    """
    level, count = [value], 0
    for _ in range(most_depth + 1):
        containers = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        count += sum(map(len, containers))
        if count > most_values:
            return False
        texts = chain(level, *(one for one in level if isinstance(one, dict)))
        count += sum(len(one) // _CHARACTERS_PER_VALUE for one in texts if isinstance(one, str))
        if count > most_values:
            return False
        level = list(chain.from_iterable(containers))
    return not level


def _outline(schema: dict[str, Any], value: Any) -> Any:
    """Give a container of the same kind and keys, with no contents and of a bounded size."""
    if not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [None] * min(len(value), _OUTLINE_MEMBERS)
    required = (key for key in list_at(schema, "required") if key in value)
    return dict.fromkeys(chain(required, (key[:_OUTLINE_KEY_CHARACTERS] for key in islice(value, _OUTLINE_MEMBERS))))


def _pointers(part: Any, pointer: str) -> Iterator[tuple[int, str]]:
    """Give the JSON pointer of each object in a schema, by its identity."""
    if isinstance(part, dict):
        yield id(part), pointer
        for key, member in part.items():
            yield from _pointers(member, f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}")
    elif isinstance(part, list | tuple):
        for index, item in enumerate(part):
            yield from _pointers(item, f"{pointer}/{index}")
