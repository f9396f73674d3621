"""What a schema says that a type cannot: its description, default, format and bounds."""

import re
from collections.abc import Iterator

from toolweave_bridge.declarations.text import one_line, preview
from toolweave_bridge.tools.schema_graph import Schema

_LONGEST_VALUE = 300

_VALUES = {
    "pattern": "pattern",
    "multipleOf": "multiple of",
    "minLength": "min length",
    "maxLength": "max length",
    "minItems": "min items",
    "maxItems": "max items",
    "contains": "contains",
    "minProperties": "min keys",
    "maxProperties": "max keys",
    "propertyNames": "keys",
    "dependentRequired": "keys that need others",
    "not": "not",
    "default": "default",
    "example": "example",
    "examples": "examples",
}
_WORDS = ("format", "contentEncoding", "contentMediaType")
_FLAGS = {"uniqueItems": "unique", "deprecated": "deprecated", "readOnly": "read-only"}


def descriptions(schema: Schema) -> list[str]:
    """Give a schema's description, in a list that is empty if it has none."""
    # A constant's title is the only thing that tells it from the other choices.
    text = one_line(schema.get("description")) or ("const" in schema and one_line(schema.get("title")))
    return [text] if text else []


def informative_title(schema: Schema, name: str) -> list[str]:
    """Give a property's title, if nothing else describes it and it does more than repeat the name."""
    title = one_line(schema.get("title"))
    return [title] if title and not descriptions(schema) and _letters(title) != _letters(name) else []


def facts(schema: Schema) -> list[str]:
    """List a schema's format, bounds, default and the like, each in a few words."""
    found = [word for keyword in _WORDS if (word := one_line(schema.get(keyword)))]
    found += _bounds(schema)
    found += [flag for keyword, flag in _FLAGS.items() if schema.get(keyword) is True]
    found += [f"{label} {brief(schema[key])}" for key, label in _VALUES.items() if schema.get(key) is not None]
    return found


def brief(value: object) -> str:
    """Give a value's JSON, cut to fit in a comment."""
    return preview(value, _LONGEST_VALUE)


def _bounds(schema: Schema) -> Iterator[str]:
    for sign, inclusive, exclusive in ((">", "minimum", "exclusiveMinimum"), ("<", "maximum", "exclusiveMaximum")):
        if _is_number(schema.get(inclusive)):
            # Draft 4 makes a bound exclusive with a flag beside it.
            yield f"{sign}{'' if schema.get(exclusive) is True else '='} {brief(schema[inclusive])}"
        if _is_number(schema.get(exclusive)):
            yield f"{sign} {brief(schema[exclusive])}"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text).casefold()
