"""The schemas that arguments are really checked against, which refuse less than the ones that were written."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_compiling import LENIENT_PATTERN
from toolweave_bridge.tools.schema_graph import Schema, at_pointer, list_at, map_at, with_parts
from toolweave_bridge.tools.schema_patterns import exact_spelling
from toolweave_bridge.tools.schema_repair import repaired_arguments, without_condition
from toolweave_bridge.tools.schema_shapes import (
    APPLYING_KEYWORDS,
    UNIONS,
    is_among,
    kind_of,
    kinds_in,
    values_in,
    with_null,
)

# All else only informs. That includes `format`, which no two validators read alike.
_CHECKED = frozenset(
    (
        *("type", "enum", "const", "not", "$defs", *APPLYING_KEYWORDS),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minLength", "maxLength", "pattern"),
        *("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "dependentRequired", "minProperties", "maxProperties"),
    )
)
# The validator compiles each of these at once.
_MOST_KEY_PATTERNS = 100
_LONGEST_CHAIN, _MOST_REFERRED_TO = 16, 100_000
_BEFORE_2019 = re.compile(r"draft-0[3-7]")
_BEFORE_2020 = re.compile(r"draft-0[3-7]|2019-09")


def as_declared(schema: Schema) -> dict[str, Any]:
    """Copy a host's schema so that it takes the values which its declaration shows, such as null if `nullable`."""
    ignores_prefix = bool(_BEFORE_2020.search(str(schema.get("$schema"))))

    def change(part: Any, keyword: str) -> Any:
        if not isinstance(part, Mapping) or keyword in ("not", "if"):
            return part
        copy = _with_listed_values(with_parts(part, change))
        if ignores_prefix and list_at(copy, "prefixItems") and isinstance(copy.get("items"), Mapping | bool):
            copy |= {"items": [{}] * len(copy["prefixItems"]), "additionalItems": copy["items"]}
        return with_null(copy) if copy.get("nullable") is True else copy

    whole: dict[str, Any] = change(schema, "")
    return whole


def checkable(schema: Schema) -> dict[str, Any]:
    """Give the part of another program's schema that this program would surely hold arguments to."""
    whole: dict[str, Any] = _Relaxing(schema).part(repaired_arguments(schema))
    _Chains(whole).cut_within(whole)
    return whole


class _Reach(NamedTuple):
    """How far the schemas for one value lead: their longest chain, and their size with all references written out."""

    length: int
    size: int


class _Chains:
    """Cuts the references that lead too far, in a circle or to too much, without entering the value.

    The validator follows them on the native stack at each level of the value, and reads a target anew for each use.
    """

    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._size_left = root, _MOST_REFERRED_TO
        self._reaches: dict[int, _Reach] = {}

    def cut_within(self, part: Any, keyword: str = "") -> None:
        """Cut the chains that begin at a part, or at any part in it."""
        if isinstance(part, dict):
            self._cut(part, 0)
            with_parts(part, self.cut_within)

    def _cut(self, part: Any, depth: int) -> _Reach:
        """Cut the chains that begin at a part, and measure what is left."""
        if not isinstance(part, dict):
            return _Reach(0, 0)
        if id(part) not in self._reaches:
            checkpoint()
            # What a circle finds on its way back here.
            self._reaches[id(part)] = _Reach(_LONGEST_CHAIN, 0)
            inner = [one for keyword in ("allOf", "anyOf") for one in list_at(part, keyword)]
            inner += (part.get("then"), part.get("else"), *map_at(part, "dependentSchemas").values())
            lengths, sizes = zip(*(self._cut(one, depth + 1) for one in inner), self._follow(part, depth), strict=True)
            own_size = sum(len(part.get(keyword, ())) for keyword in ("properties", "required", "enum"))
            self._reaches[id(part)] = _Reach(1 + max(lengths), 1 + own_size + sum(sizes))
        return self._reaches[id(part)]

    def _follow(self, part: dict[str, Any], depth: int) -> _Reach:
        """Measure what a part refers to, or take its reference out."""
        if "$ref" in part and depth < _LONGEST_CHAIN:
            reach = self._cut(at_pointer(self._root, part["$ref"]), depth + 1)
            if reach.length < _LONGEST_CHAIN and reach.size <= self._size_left:
                self._size_left -= reach.size
                return reach
        part.pop("$ref", None)
        return _Reach(0, 0)


class _Relaxing:
    """Copies a repaired schema, without the rules whose reading varies."""

    def __init__(self, written: Schema) -> None:
        self._references_stand_alone = bool(_BEFORE_2019.search(str(written.get("$schema"))))
        self._key_patterns_left = _MOST_KEY_PATTERNS

    def part(self, schema: Any, keyword: str = "") -> Any:
        checkpoint()
        if not isinstance(schema, dict):
            return schema
        checked = ("$ref", "$defs") if "$ref" in schema and self._references_stand_alone else _CHECKED
        copy = with_parts({key: value for key, value in schema.items() if key in checked}, self.part)
        if "required" in copy:
            # Zod lists a member with a default as required, and yet takes an object without it.
            members = map_at(schema, "properties")
            copy["required"] = [name for name in copy["required"] if not _has_default(members.get(name))]
        if "pattern" in copy:
            copy[LENIENT_PATTERN] = copy.pop("pattern")
        # Validators differ on whether 0.1 + 0.2 is a multiple of 0.1.
        if copy.get("multipleOf", 1) % 1:
            del copy["multipleOf"]
        self._relax_key_patterns(copy)
        _admit_null(copy)
        return _with_listed_values(_relax_combinations(schema, copy))

    def _relax_key_patterns(self, copy: dict[str, Any]) -> None:
        """Spell the patterns of `patternProperties` for the validator, or else let any member fit any of them."""
        if not (members := copy.pop("patternProperties", None)):
            return
        self._key_patterns_left -= len(members)
        if self._key_patterns_left >= 0:
            spelled = {exact_spelling(pattern): member for pattern, member in members.items()}
            if None not in spelled:
                copy["patternProperties"] = spelled
                return
        copy.pop("unevaluatedProperties", None)
        if (others := copy.get("additionalProperties", True)) is not True:
            copy["additionalProperties"] = {"anyOf": [*members.values(), others]}


def _relax_combinations(schema: Schema, copy: dict[str, Any]) -> dict[str, Any]:
    """Take out the rules by which a looser part would make a stricter whole."""
    if any(keyword in copy for keyword in (*APPLYING_KEYWORDS, "contains")):
        copy.pop("unevaluatedProperties", None)
        copy.pop("unevaluatedItems", None)
    if "not" in copy and copy["not"] != schema["not"]:
        del copy["not"]
    if "contains" in copy and copy["contains"] != schema["contains"]:
        copy.pop("maxContains", None)
    if "if" in copy and copy["if"] != schema["if"]:
        copy = without_condition(copy)
    # Most generators write `oneOf` for any union, and their programs take the first alternative that fits.
    if "oneOf" in copy and "anyOf" in copy:
        copy["allOf"] = [*list_at(copy, "allOf"), {"anyOf": copy.pop("oneOf")}]
    elif "oneOf" in copy:
        copy["anyOf"] = copy.pop("oneOf")
    return copy


def _admit_null(copy: dict[str, Any]) -> None:
    """Where one keyword offers null and the one beside it forgot to, let both take it."""
    kinds = kinds_in(copy)
    if "null" in kinds and "enum" in copy and None not in copy["enum"]:
        copy["enum"] = [*copy["enum"], None]
    if not is_among("null", kinds) and any({"type": "null"} in list_at(copy, keyword) for keyword in UNIONS):
        copy["type"] = [*kinds, "null"]


def _with_listed_values(copy: dict[str, Any]) -> dict[str, Any]:
    """Widen `type` to the values of `const` or `enum`, since a declaration shows those in its place."""
    kinds = kinds_in(copy)
    if missing := [kind for kind in dict.fromkeys(map(kind_of, values_in(copy))) if not is_among(kind, kinds)]:
        copy["type"] = [*kinds, *missing]
    if "const" in copy:
        copy.pop("enum", None)
    return copy


def _has_default(member: object) -> bool:
    return isinstance(member, Mapping) and member.get("default") is not None
