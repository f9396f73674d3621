"""Validation against a JSON Schema.

The library decides whether arguments are valid. It is not asked why large or deep ones are not: it would build every
fault of every branch first, each with a copy of its value. So we descend to the first faults ourselves.
"""

from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any
from urllib.parse import quote

import jsonschema_rs

from toolweave_bridge.errors import MAX_LISTED_FAULTS, at_path, list_faults
from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.tools.rounding import ROUNDED, is_large_double, large_doubles, with_integers_but
from toolweave_bridge.tools.schema_graph import SchemaGraph, list_at, map_at
from toolweave_bridge.tools.validation import InvalidArguments, Validator
from toolweave_bridge.values.encoding import MAX_DEPTH, Path

# Keywords of our own, which are added to a copy of the schema.
_CHECKPOINT, _EXACT = "x-toolweave-checkpoint", "x-toolweave-exact"
_ROOT = "json-schema:///arguments"

_APPLIED_TO_MANY = (
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "$defs", "definitions"),
)
_HOLDS_MAP = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
# Not `not`, whose message quotes its schema.
_HOLDS_SCHEMAS = (*_APPLIED_TO_MANY, *_HOLDS_MAP, "allOf", "anyOf", "oneOf", "prefixItems", "if", "then", "else")
# These look only at a container's kind, size and keys.
_OUTLINE_KEYWORDS = ("type", "required", "dependentRequired", "minItems", "maxItems", "minProperties", "maxProperties")
_TEXT_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
# We do not descend into these.
_OTHER_KEYWORDS = ("not", "oneOf", "contains", "propertyNames", "unevaluatedProperties", "unevaluatedItems")

# The library may explain a value this small, or a modest one whose members are known to fit.
_SMALL_VALUES, _SMALL_DEPTH = 100, 3
_MODEST_VALUES = 5000
_CHARACTERS_PER_VALUE = 40
# How much of a container its outline keeps.
_OUTLINE_MEMBERS, _OUTLINE_KEY_CHARACTERS = 2000, 300
_HASHES_PER_BUCKET = 10_000
# So many large doubles are each tried alone, to tell a rounded integer from a large number.
_MAX_DOUBLES_TRIED = 20


class SchemaValidator(Validator):
    """Checks arguments against a JSON Schema, and passes them on as they are."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        """Raise `ValueError` if the schema does not compile."""
        try:
            self._schema = _with_keywords(dict(schema), _checkpoint_keyword)
        except RecursionError:
            raise ValueError("it is nested too deep, or holds itself") from None
        self._compiled = _compile(self._schema)

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> dict[str, Any]:
        await sliced(self.check, arguments)
        return arguments

    def check(self, arguments: dict[str, Any]) -> None:
        """Raise `InvalidArguments` with the first few faults."""
        if not _fits(self._compiled, arguments):
            faults: list[str] = []
            # A schema may lead back to itself, or have a part that cannot be compiled alone.
            with suppress(RecursionError, ValueError):
                faults += islice(self._explainer.faults(self._schema, arguments, ()), MAX_LISTED_FAULTS + 1)
            raise InvalidArguments(list_faults(faults) or "they do not fit the tool's schema")

    async def refuse_rounded(self, arguments: dict[str, Any], *, is_large: bool) -> None:
        await sliced(self._refuse_rounded, arguments)

    def _refuse_rounded(self, arguments: dict[str, Any]) -> None:
        paths = list(islice(large_doubles(arguments), _MAX_DOUBLES_TRIED))
        if paths and not _fits(self._exact, arguments):
            rounded = (path for path in paths if not _fits(self._exact, with_integers_but(arguments, path)))
            path = next(rounded, None)
            raise InvalidArguments(at_path(path or (), ROUNDED))

    @cached_property
    def _exact(self) -> jsonschema_rs.Validator:
        """The same schema, where no large double passes for an integer."""
        return _compile(_with_keywords(self._schema, _exact_keyword))

    @cached_property
    def _explainer(self) -> "_Explainer":
        return _Explainer(self._schema, self._compiled)


class _Explainer:
    """Finds where a value departs from a schema, one fault at a time."""

    def __init__(self, root: dict[str, Any], compiled: jsonschema_rs.Validator) -> None:
        self._document, self._pointers = SchemaGraph(root), dict(_pointers(root, ""))
        self._compiled = {id(root): compiled}
        self._root, self._draft = root, jsonschema_rs.validator_cls_for(root)

    def faults(self, schema: Any, value: Any, path: Path) -> Iterator[str]:
        """Give a message for each place where the value does not fit this part of the schema."""
        if schema is False:
            yield at_path(path, "the schema allows no value here")
        if not isinstance(schema, dict) or self._fits(schema, value):
            return
        if _is_within(value, _SMALL_VALUES, _SMALL_DEPTH):
            found = _library_faults(self._validator_of(schema), value, path)
        else:
            found = chain(self._own_faults(schema, value, path), self._inner_faults(schema, value, path))
        yield next(found, None) or self._other_fault(schema, value, path)
        yield from found

    def _other_fault(self, schema: dict[str, Any], value: Any, path: Path) -> str:
        """Word a fault that no descent found. The members fit, so the library has few faults to build."""
        if _is_within(value, _MODEST_VALUES, MAX_DEPTH):
            fault = next(_library_faults(self._validator_of(schema), value, path), "")
            if fault:
                return fault
        keywords = " or ".join(f"'{keyword}'" for keyword in _OTHER_KEYWORDS if keyword in schema)
        return at_path(path, f"the value does not fit {keywords or 'its schema'}")

    def _fits(self, schema: Any, value: Any) -> bool:
        return _fits(self._validator_of(schema), value) if isinstance(schema, dict) else schema is not False

    def _validator_of(self, schema: dict[str, Any]) -> jsonschema_rs.Validator:
        """Give a validator for one part of the schema, whose references still lead into the whole."""
        if id(schema) not in self._compiled:
            reference = {"$ref": f"{_ROOT}#{quote(self._pointers[id(schema)])}"}
            self._compiled[id(schema)] = _compile(reference, self._draft, self._registry)
        return self._compiled[id(schema)]

    @cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        return jsonschema_rs.Registry([(_ROOT, self._root)], retriever=_refuse_to_fetch)

    def _own_faults(self, schema: dict[str, Any], value: Any, path: Path) -> Iterator[str]:
        """Give the faults of a container itself, or of a long text."""
        outline = _outline(schema, value)
        for keyword in (*_OUTLINE_KEYWORDS, *_TEXT_KEYWORDS, "enum", "const", "uniqueItems"):
            if keyword in schema:
                alone = _compile({keyword: schema[keyword]}, self._draft)
                if not _fits(alone, value):
                    yield from _library_faults(alone, outline, path)
        if schema.get("additionalProperties") is False:
            names = {key: dict.fromkeys(map_at(schema, key), True) for key in ("properties", "patternProperties")}
            yield from _library_faults(_compile(names | {"additionalProperties": False}), outline, path)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema and not any(self._fits(branch, value) for branch in list_at(schema, keyword)):
                yield at_path(
                    path, f"the value is not valid under any of the schemas listed in the '{keyword}' keyword"
                )

    def _inner_faults(self, schema: dict[str, Any], value: Any, path: Path) -> Iterator[str]:
        """Give the faults under the other schemas that apply to a container, and those of its members."""
        applied = [*(target for _, target in self._document.references(schema)), *list_at(schema, "allOf")]
        if "if" in schema:
            applied.append(schema.get("then" if self._fits(schema["if"], value) else "else"))
        if isinstance(value, dict):
            for keyword in ("dependencies", "dependentSchemas"):
                applied += (part for name, part in map_at(schema, keyword).items() if name in value)
        for other in applied:
            yield from self.faults(other, value, path)
        if isinstance(value, dict | list):
            for key, member_schema in _member_schemas(schema, value):
                yield from self.faults(member_schema, value[key], (*path, key))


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
    patterns = [(_compile({"pattern": key}), part) for key, part in map_at(schema, "patternProperties").items()]
    for key in value:
        checkpoint()
        applied = [part for pattern, part in patterns if pattern.is_valid(key)]
        if key in declared:
            applied.append(declared[key])
        yield from ((key, part) for part in applied or [rest])


def _library_faults(compiled: jsonschema_rs.Validator, value: Any, path: Path) -> Iterator[str]:
    """Give the library's own message for each fault, for a value that is small."""
    faults = list(compiled.iter_errors(value))
    checkpoint()
    return (at_path((*path, *fault.instance_path), fault.message[:300]) for fault in faults)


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
    if isinstance(value, str):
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


def _with_keywords(
    schema: Any, keywords_for: Callable[[dict[str, Any], str], dict[str, Any]], held_by: str = ""
) -> Any:
    """Copy a schema, adding to each part the keywords that `keywords_for` gives for it."""
    if isinstance(schema, list | tuple):
        return [_with_keywords(part, keywords_for, held_by) for part in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword in schema.keys() & _HOLDS_SCHEMAS:
        if keyword not in _HOLDS_MAP:
            copy[keyword] = _with_keywords(schema[keyword], keywords_for, keyword)
        elif isinstance(schema[keyword], dict):
            copy[keyword] = {
                name: _with_keywords(part, keywords_for, keyword) for name, part in schema[keyword].items()
            }
    return copy | keywords_for(schema, held_by)


def _checkpoint_keyword(schema: dict[str, Any], held_by: str) -> dict[str, Any]:
    """Give the checkpoint keyword for a part that may be applied many times, or that has a pattern."""
    return {_CHECKPOINT: True} if held_by in _APPLIED_TO_MANY or "pattern" in schema else {}


def _exact_keyword(schema: dict[str, Any], held_by: str) -> dict[str, Any]:
    """Give the keyword that refuses large doubles, for a part that takes integers and no other numbers."""
    kinds = list_at(schema, "type") or [schema.get("type")]
    return {_EXACT: True} if "integer" in kinds and "number" not in kinds else {}


def _compile(
    schema: dict[str, Any], kind: Any = jsonschema_rs.validator_for, registry: jsonschema_rs.Registry | None = None
) -> jsonschema_rs.Validator:
    keywords = {_CHECKPOINT: _Checkpoint, _EXACT: _Exact, "uniqueItems": _UniqueItems}
    try:
        compiled: jsonschema_rs.Validator = kind(
            schema, retriever=_refuse_to_fetch, registry=registry, mask="the value", keywords=keywords
        )
    except jsonschema_rs.ReferencingError as error:
        raise ValueError(str(error)) from error
    return compiled


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError(f"a schema may not refer to another document ({uri})")


def _fits(compiled: jsonschema_rs.Validator, value: Any) -> bool:
    is_valid = compiled.is_valid(value)
    # The library takes an interruption inside a keyword for a fault. This raises it again.
    checkpoint()
    return is_valid


class _Keyword:
    """A keyword as the library makes one. Its `validate` raises for a value that does not fit."""

    def __init__(self, schema: dict[str, Any], setting: Any, path: list[str | int]) -> None:
        self.setting = setting


class _Checkpoint(_Keyword):
    """A keyword that every value fits, and that lets the event loop go on."""

    def validate(self, value: Any) -> None:
        checkpoint()


class _Exact(_Keyword):
    """A keyword that refuses a double which may be a rounded integer."""

    def validate(self, value: Any) -> None:
        if is_large_double(value):
            raise ValueError(ROUNDED)


class _UniqueItems(_Keyword):
    """`uniqueItems`. The library's own cannot be interrupted, and takes quadratic time on large integers."""

    def validate(self, value: Any) -> None:
        if self.setting is not True or not isinstance(value, list):
            return
        # One set of them all would take ten times the memory.
        buckets = [array("q") for _ in range(len(value) // _HASHES_PER_BUCKET + 1)]
        for hashed in map(_hash_of, value):
            buckets[hashed % len(buckets)].append(hashed)
        for bucket in buckets:
            checkpoint()
            if len(set(bucket)) < len(bucket):
                raise ValueError("the value has non-unique elements")


def _hash_of(value: Any) -> int:
    """Give 64 bits that are the same for equal JSON values. Numbers go by their text, as their hashes collide."""
    checkpoint()
    if isinstance(value, str):
        return ~hash(value)
    if isinstance(value, list):
        return hash(b"[" + array("q", map(_hash_of, value)).tobytes())
    if isinstance(value, dict):
        # A sum, since the order of the members does not count.
        total = sum(hash(f"{_hash_of(member)} {hash(key)}") for key, member in value.items())
        return hash("{" + str(total))
    return hash(str(int(value) if isinstance(value, float) and value.is_integer() else value))
