"""Rewrite a schema of any draft, flaws and all, as a valid one of draft 2020-12.

A flaw whose meaning is plain is mended. A part that makes no sense is left out, in such a way that the schema takes
no fewer values for it. A sound schema comes out as it went in, except that all its references lead to `#` or `$defs`.
"""

import json
import math
import re
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph, list_at, map_at
from toolweave_bridge.tools.schema_references import References
from toolweave_bridge.tools.schema_shapes import (
    CLOSING_KEYWORDS,
    UNIONS,
    is_among,
    kind_of,
    kinds_in,
    values_in,
    with_null,
    wrongly_closed,
)

# Whatever lies beyond these takes any value. They bound the work, and the stacks of Python and the validator.
_MOST_PARTS, _DEEPEST, _MOST_DEFINITIONS = 20_000, 48, 2000
# A foreign schema of more JSON values is cut down to so many members, of so many values each.
_MOST_VALUES, _MOST_KEPT_MEMBERS, _MOST_KEPT_VALUES = 50_000, 500, 100

_TYPE_NAMES = {
    spelling: name
    for name, spellings in {
        "string": ("string", "str"),
        "integer": ("integer", "int", "long", "int32", "int64", "uint", "uint32", "uint64", "bigint"),
        "number": ("number", "float", "double", "float32", "float64"),
        "boolean": ("boolean", "bool"),
        "array": ("array", "list", "tuple"),
        "object": ("object", "dict", "map"),
        "null": ("null", "none", "nonetype"),
    }.items()
    for spelling in spellings
}
_TEXTS = ("title", "description", "$comment", "format", "pattern", "contentEncoding", "contentMediaType")
_FLAGS = ("uniqueItems", "deprecated", "readOnly", "writeOnly", "nullable")
_COUNTED = ("Length", "Items", "Properties", "Contains")
_COUNTS = tuple(end + counted for counted in _COUNTED for end in ("min", "max"))
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_HOLDS_ONE = (*CLOSING_KEYWORDS, "unevaluatedItems", "propertyNames", "contentSchema")
# These are rebuilt from several keywords together, or have no use once references are resolved.
_NOT_COPIED = frozenset(
    (
        *("items", "prefixItems", "additionalItems", "contains", "not", "if", "then", "else"),
        *("$ref", "$dynamicRef", "$recursiveRef", "dependencies", "dependentRequired", "dependentSchemas"),
        *("$schema", "$vocabulary", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor"),
        *("$defs", "definitions", "components"),
    )
)
_LONGEST_SCALAR_TEXT = 40
_LONGEST_NAME = 100


def repaired(schema: object) -> dict[str, Any]:
    """Give a valid schema that means what this one plainly does. It shares values such as defaults with it."""
    return _Repair(schema).whole() if isinstance(schema, Mapping) else {}


def repaired_arguments(schema: object) -> dict[str, Any]:
    """Repair the schema of another program's tool. Its arguments are an object, whatever the schema says."""
    if isinstance(schema, Mapping) and not _has_at_most(_MOST_VALUES, schema):
        schema = _small_members(schema)
    whole = repaired(schema)
    if not any(isinstance(value, Mapping) for value in values_in(whole)):
        whole = {keyword: value for keyword, value in whole.items() if keyword not in ("enum", "const")}
    whole["type"] = "object"
    closed: list[Any] = wrongly_closed(SchemaGraph(whole))
    for part in closed:
        for keyword in CLOSING_KEYWORDS:
            part.pop(keyword, None)
    return whole


def _has_at_most(values: int, value: object) -> bool:
    """Say whether a value holds at most so many others, at all depths together."""
    waiting = [value]
    while waiting:
        checkpoint()
        if isinstance(inner := waiting.pop(), Mapping | list | tuple):
            values -= len(inner)
            if values < 0:
                return False
            waiting += inner.values() if isinstance(inner, Mapping) else inner
    return True


def _small_members(schema: Schema) -> dict[str, Any]:
    """Keep of a vast schema only its first members, and the schemas of those that are small."""
    members, required = schema.get("properties"), schema.get("required")
    first = islice(members.items(), _MOST_KEPT_MEMBERS) if isinstance(members, Mapping) else ()
    return {
        "properties": {name: member if _has_at_most(_MOST_KEPT_VALUES, member) else {} for name, member in first},
        "required": required if _has_at_most(_MOST_KEPT_MEMBERS, required) else None,
    }


def without_condition(schema: Schema) -> dict[str, Any]:
    """Copy a schema whose `if` cannot be decided, so that it takes what fits either `then` or `else`."""
    copy = {keyword: value for keyword, value in schema.items() if keyword not in ("if", "then", "else")}
    if "then" in schema or "else" in schema:
        copy["allOf"] = [*list_at(copy, "allOf"), {"anyOf": [schema.get("then", {}), schema.get("else", {})]}]
    return copy


class _Repair:
    """The repair of one document, which visits each part once."""

    def __init__(self, root: Schema) -> None:
        self._root, self._references = root, References(root)
        self._parts_left, self._references_made = _MOST_PARTS, 0
        self._names: dict[int, str] = {}
        self._stems: Counter[str] = Counter()
        self._waiting: deque[tuple[str, Schema]] = deque()

    def whole(self) -> dict[str, Any]:
        whole, definitions = self._keywords(self._root, 0), {}
        while self._waiting:
            name, target = self._waiting.popleft()
            definitions[name] = self._keywords(target, 0) if self._parts_left > 0 else {}
        return whole | {"$defs": definitions} if definitions else whole

    def _part(self, part: object, depth: int) -> dict[str, Any] | bool:
        """Repair what stands in the place of a schema."""
        self._parts_left -= 1
        if isinstance(flag := _from_text(part), bool):
            return flag
        if isinstance(part, str):
            part = {"type": part}
        if not isinstance(part, Mapping) or depth >= _DEEPEST or self._parts_left < 0:
            return {}
        # What is referred to moves into `$defs`, so that no part is there twice.
        return self._reference_to(part) if self._references.name_of(part) else self._keywords(part, depth + 1)

    def _reference_to(self, target: Schema) -> dict[str, Any]:
        self._references_made += 1
        if target is self._root:
            return {"$ref": "#"}
        if id(target) not in self._names:
            if len(self._names) >= _MOST_DEFINITIONS:
                return {}
            stem = re.sub(r"[^A-Za-z0-9_-]", "_", self._references.name_of(target)[:_LONGEST_NAME])
            self._stems[stem] += 1
            self._names[id(target)] = name = stem if self._stems[stem] == 1 else f"{stem}.{self._stems[stem]}"
            self._waiting.append((name, target))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _keywords(self, schema: Schema, depth: int) -> dict[str, Any]:
        mended: dict[str, Any] = {}
        for keyword, value in schema.items():
            checkpoint()
            if keyword in ("const", "default"):
                mended[keyword] = value
            elif value is not None and keyword not in _NOT_COPIED:
                setting = self._setting(keyword, value, depth)
                mended |= {} if setting is None else {keyword: setting}
        mended |= self._items(schema, depth) | self._dependencies(schema, depth)
        self._add_reference(schema, mended)
        mended = self._with_conditions(schema, mended, depth)
        _mend_members(schema, mended)
        _mend_bounds(schema, mended)
        _mend_values(mended)
        # An alternative that made no sense now fits every value, and so would rule out all the others.
        if {} in mended.get("oneOf", ()) and "anyOf" not in mended:
            mended["anyOf"] = mended.pop("oneOf")
        return with_null(mended) if mended.pop("nullable", False) else mended

    def _setting(self, keyword: str, value: Any, depth: int) -> Any:
        """Repair the value of a keyword that stands alone, or give None if it makes no sense."""
        if keyword in _HOLDS_ONE:
            return self._part(value, depth)
        if keyword in ("properties", "patternProperties"):
            if value == []:
                return {}
            if not isinstance(value, Mapping) or len(value) > _MOST_PARTS:
                return None
            return {name: self._part(member, depth) for name, member in value.items() if isinstance(name, str)}
        if keyword in ("allOf", *UNIONS):
            return self._list([value] if isinstance(value, Mapping) else value, depth)
        return _plain_setting(keyword, value)

    def _list(self, parts: object, depth: int) -> list[Any] | None:
        if not isinstance(parts, list | tuple) or not 0 < len(parts) <= self._parts_left:
            return None
        return [self._part(part, depth) for part in parts]

    def _items(self, schema: Schema, depth: int) -> dict[str, Any]:
        """Give `prefixItems` and `items`. Before 2020, a tuple was a list under `items`."""
        leading, rest = schema.get("prefixItems"), schema.get("items")
        if list_at(schema, "items"):
            leading, rest = leading or rest, schema.get("additionalItems")
        found: dict[str, Any] = {}
        if leading:
            if not (parts := self._list(leading, depth)):
                return {}
            found["prefixItems"] = parts
        if rest is not None:
            found["items"] = self._part(rest, depth)
        return found

    def _dependencies(self, schema: Schema, depth: int) -> dict[str, Any]:
        """Give `dependentRequired` and `dependentSchemas`, which were one keyword before 2019."""
        found: dict[str, Any] = {}
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needed in map_at(schema, keyword).items():
                checkpoint()
                if isinstance(needed, Mapping | bool):
                    found.setdefault("dependentSchemas", {})[name] = self._part(needed, depth)
                elif names := _names([needed] if isinstance(needed, str) else needed):
                    found.setdefault("dependentRequired", {})[name] = names
        return found

    def _add_reference(self, schema: Schema, mended: dict[str, Any]) -> None:
        target = self._references.target_of(schema)
        if isinstance(target, Mapping):
            mended |= self._reference_to(target)
        elif target is False:
            mended["allOf"] = [False]
        if isinstance(schema.get("$ref"), str) and "$ref" not in mended:
            # What it refers to may have declared more members.
            for keyword in (*CLOSING_KEYWORDS, "unevaluatedItems"):
                mended.pop(keyword, None)

    def _with_conditions(self, schema: Schema, mended: dict[str, Any], depth: int) -> dict[str, Any]:
        """Add the keywords under which a looser part makes a stricter whole, if their parts need no repair."""
        if schema.get("not") is not None:
            refused, is_sound = self._judged(schema["not"], depth)
            mended |= {"not": refused} if is_sound else {}
        if schema.get("contains") is not None:
            mended["contains"], is_sound = self._judged(schema["contains"], depth)
            if not is_sound:
                mended.pop("maxContains", None)
        if schema.get("if") is None:
            return mended
        mended |= {key: self._part(schema[key], depth) for key in ("then", "else") if schema.get(key) is not None}
        test, is_sound = self._judged(schema["if"], depth)
        return mended | {"if": test} if is_sound else without_condition(mended)

    def _judged(self, part: object, depth: int) -> tuple[dict[str, Any] | bool, bool]:
        """Repair a part, and say whether it was sound: it needed no repair, and refers to none that might."""
        references = self._references_made
        mended = self._part(part, depth)
        return mended, mended == part and references == self._references_made


def _plain_setting(keyword: str, value: Any) -> Any:
    """Repair the value of a keyword that holds no schema, or give None if it makes no sense."""
    if keyword == "type":
        return _type(value)
    if keyword == "required":
        return _names(value)
    if keyword in ("enum", "examples"):
        return list(value) if isinstance(value, list | tuple) and value else None
    if keyword in _TEXTS:
        return value if isinstance(value, str) else None
    if keyword in _FLAGS:
        return flag if isinstance(flag := _from_text(value), bool) else None
    if keyword not in (*_BOUNDS, *_COUNTS, "multipleOf"):
        return value
    number = _from_text(value)
    if type(number) is not int and not (type(number) is float and math.isfinite(number)):
        return None
    if keyword in _COUNTS:
        return int(number) if number >= 0 and number == int(number) else None
    return number if keyword in _BOUNDS or number > 0 else None


def _type(value: object) -> str | list[str] | None:
    """Give the standard names of a `type`. One that we do not know may stand for any value."""
    spellings = value.split("|") if isinstance(value, str) else value
    if not isinstance(spellings, list | tuple) or not 0 < len(spellings) <= len(_TYPE_NAMES):
        return None
    if not all(isinstance(spelling, str | None) for spelling in spellings):
        return None
    names = list(dict.fromkeys(_TYPE_NAMES.get(str(spelling).strip().lower(), "") for spelling in spellings))
    if "" in names:
        return None
    return names[0] if isinstance(value, str) and len(names) == 1 else names


def _names(value: object) -> list[str] | None:
    if not isinstance(value, list | tuple):
        return None
    return list(dict.fromkeys(name for name in value if isinstance(name, str)))


def _from_text(value: object) -> Any:
    """Read a number or flag that was written as text. Any other value is given back."""
    if isinstance(value, str) and len(value) <= _LONGEST_SCALAR_TEXT:
        with suppress(ValueError):
            read = json.loads(value.lower())
            if isinstance(read, int) or (isinstance(read, float) and math.isfinite(read)):
                return read
    return value


def _mend_members(schema: Schema, mended: dict[str, Any]) -> None:
    """Gather `required` from the properties, where draft 3 had it, and open an object whose members were lost."""
    if "required" not in mended and "properties" in mended:
        required = [
            name
            for name, member in map_at(schema, "properties").items()
            if name == schema.get("required") or (isinstance(member, Mapping) and member.get("required") is True)
        ]
        mended |= {"required": required} if required else {}
    if any(schema.get(keyword) and keyword not in mended for keyword in ("properties", "patternProperties")):
        for keyword in CLOSING_KEYWORDS:
            mended.pop(keyword, None)
    if any(schema.get(keyword) and keyword not in mended for keyword in ("allOf", *UNIONS, "prefixItems", "if")):
        for keyword in ("unevaluatedProperties", "unevaluatedItems"):
            mended.pop(keyword, None)


def _mend_bounds(schema: Schema, mended: dict[str, Any]) -> None:
    """Turn draft 4's flags into exclusive bounds, and leave out a pair of bounds that nothing lies between."""
    for low, high in (("minimum", "maximum"), *((f"min{counted}", f"max{counted}") for counted in _COUNTED)):
        if low in mended and high in mended and mended[low] > mended[high]:
            del mended[low], mended[high]
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if inclusive in mended and _from_text(schema.get(exclusive)) is True:
            mended[exclusive] = mended.pop(inclusive)


def _mend_values(mended: dict[str, Any]) -> None:
    """Mend a `const` or `enum` that the `type` beside it contradicts."""
    kinds = kinds_in(mended)
    # Go writes null for each keyword that is not set.
    if mended.get("const", True) is None and not is_among("null", kinds):
        del mended["const"]
    if "enum" not in mended or any(is_among(kind_of(value), kinds) for value in mended["enum"] if value is not None):
        return
    if "array" in kinds and any(mended["enum"]) and isinstance(items := mended.get("items", {}), dict):
        mended["items"] = {"enum": mended.pop("enum"), **items}
    elif all(is_among(kind_of(_from_text(value)), kinds) for value in mended["enum"]):
        mended["enum"] = list(map(_from_text, mended["enum"]))
