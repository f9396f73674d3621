"""Compile a JSON Schema with the library, and with keywords of our own that keep it exact and interruptible."""

import json
from array import array
from collections.abc import Callable
from typing import Any

import jsonschema_rs

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.rounding import ROUNDED, is_large_double
from toolweave_bridge.tools.schema_graph import with_parts
from toolweave_bridge.tools.schema_patterns import may_match
from toolweave_bridge.tools.schema_shapes import kinds_in

# Keywords of our own, which are added to a copy of the schema.
_CHECKPOINT, _EXACT, LENIENT_PATTERN = "x-toolweave-checkpoint", "x-toolweave-exact", "x-toolweave-pattern"

_APPLIED_TO_MANY = (
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "$defs", "definitions"),
)
_HASHES_PER_BUCKET = 10_000


def with_checkpoints(schema: dict[str, Any]) -> dict[str, Any]:
    """Copy a schema, so that checking a large value against it lets the event loop go on."""
    return _with_keywords(schema, _checkpoint_keyword)


def with_exact_integers(schema: dict[str, Any]) -> dict[str, Any]:
    """Copy a schema, so that no large double passes for an integer."""
    return _with_keywords(schema, _exact_keyword)


def _with_keywords(
    schema: dict[str, Any], keywords_for: Callable[[dict[str, Any], str], dict[str, Any]], held_by: str = ""
) -> dict[str, Any]:
    """Copy a schema, adding to each part the keywords that `keywords_for` gives for it."""

    def change(part: Any, keyword: str) -> Any:
        # The message for `not` quotes its schema.
        return _with_keywords(part, keywords_for, keyword) if isinstance(part, dict) and keyword != "not" else part

    return with_parts(schema, change) | keywords_for(schema, held_by)


def _checkpoint_keyword(schema: dict[str, Any], held_by: str) -> dict[str, Any]:
    """Give the checkpoint keyword for a part that may be applied many times, or that has a pattern."""
    return {_CHECKPOINT: True} if held_by in _APPLIED_TO_MANY or "pattern" in schema else {}


def _exact_keyword(schema: dict[str, Any], held_by: str) -> dict[str, Any]:
    """Give the keyword that refuses large doubles, for a part that takes integers and no other numbers."""
    kinds = kinds_in(schema)
    return {_EXACT: True} if "integer" in kinds and "number" not in kinds else {}


def compile_schema(
    schema: dict[str, Any], kind: Any = jsonschema_rs.validator_for, registry: jsonschema_rs.Registry | None = None
) -> jsonschema_rs.Validator:
    """Give the library's validator, or raise `ValueError`."""
    keywords = {_CHECKPOINT: _Checkpoint, _EXACT: _Exact, LENIENT_PATTERN: _LenientPattern, "uniqueItems": _UniqueItems}
    try:
        compiled: jsonschema_rs.Validator = kind(
            schema, retriever=refuse_to_fetch, registry=registry, mask="the value", keywords=keywords
        )
    except jsonschema_rs.ReferencingError as error:
        raise ValueError(str(error)) from error
    return compiled


def refuse_to_fetch(uri: str) -> Any:
    raise ValueError(f"a schema may not refer to another document ({uri})")


def fits(compiled: jsonschema_rs.Validator, value: Any) -> bool:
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


class _LenientPattern(_Keyword):
    """`pattern` in another program's schema, which refuses only a text that this program would."""

    def validate(self, value: Any) -> None:
        checkpoint()
        if isinstance(value, str) and not may_match(self.setting, value):
            raise ValueError(f"the value does not match {json.dumps(self.setting, ensure_ascii=False)}")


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
