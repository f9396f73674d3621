"""Turn one schema's keywords into a type. The caller translates the schemas within it.

What a type cannot say, such as a description, default, format or bound, goes into its comment.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from toolweave_bridge.declarations.expression import (
    ANY_OBJECT,
    EMPTY_OBJECT,
    NEVER,
    NULL,
    UNKNOWN,
    Precedence,
    TsType,
    array_of,
    intersection,
    object_text,
    union,
)
from toolweave_bridge.declarations.text import literal, member_name, one_line, preview
from toolweave_bridge.tools.schema_graph import Schema, list_at, map_at
from toolweave_bridge.tools.schema_shapes import APPLYING_KEYWORDS, kinds_in

Translate = Callable[[object], TsType]

_SCALARS = {
    "string": TsType("string", needs_members=True),
    "number": TsType("number", needs_members=True),
    "integer": TsType("number", facts=("integer",), needs_members=True),
    "boolean": TsType("boolean", needs_members=True),
    "null": NULL,
}
_IMPLIED_BY = {
    "object": ("properties", "required", "additionalProperties", "patternProperties", "unevaluatedProperties"),
    "array": ("items", "prefixItems", "unevaluatedItems"),
}

_LONGEST_VALUE = 300

# The keywords that go into a comment: with a label before their value, as their value alone, or as a flag.
_VALUE_LABELS = {
    "pattern": "pattern",
    "multipleOf": "multiple of",
    "minLength": "min length",
    "maxLength": "max length",
    "minItems": "min items",
    "maxItems": "max items",
    "contains": "contains",
    "minContains": "min contained",
    "maxContains": "max contained",
    "minProperties": "min keys",
    "maxProperties": "max keys",
    "propertyNames": "keys",
    "dependentRequired": "keys that need others",
    "not": "not",
    "default": "default",
    "example": "example",
    "examples": "examples",
}
_FORMAT_KEYWORDS = ("format", "contentEncoding", "contentMediaType")
_FLAGS = {"uniqueItems": "unique", "deprecated": "deprecated", "readOnly": "read-only"}


def type_of(schema: Schema, targets: list[object], *, operand: Translate, member: Translate) -> TsType:
    """Give a schema's type. All of its keywords hold at once, so that is the intersection of theirs.

    `targets` are what it refers to. `operand` translates a schema of the same value, and `member` one of a value within
    it.
    """
    if schema.get("not") in ({}, True) and schema.get("nullable") is not True:
        return NEVER
    parts = [operand(part) for part in (*targets, *list_at(schema, "allOf"))]
    parts.append(_own_type(schema, member))
    for keyword in ("anyOf", "oneOf"):
        if options := list_at(schema, keyword):
            parts.append(union([operand(option) for option in options]))
    parts += _conditions(schema, operand)
    whole = intersection(parts)
    if schema.get("nullable") is True:
        whole = union([whole, NULL])
    return whole.with_comment(_descriptions(schema), _facts(schema))


def _own_type(schema: Schema, member: Translate) -> TsType:
    """Give the type that a schema's `const`, `enum` or `type` states, or that its other keywords imply."""
    values = [schema["const"]] if "const" in schema else list_at(schema, "enum")
    if values:
        return union(TsType(literal(value) or UNKNOWN.text, needs_members=value != {}) for value in values)
    if schema.get("enum") in ([], ()):
        return NEVER
    kinds = dict.fromkeys(kind for kind in kinds_in(schema) if kind in (*_SCALARS, *_IMPLIED_BY))
    if not kinds:
        kinds = dict.fromkeys(kind for kind, hints in _IMPLIED_BY.items() if any(hint in schema for hint in hints))
    compound = {"object": _object, "array": _array}
    options = [_SCALARS[kind] if kind in _SCALARS else compound[kind](schema, member) for kind in kinds]
    return union(options) if options else UNKNOWN


def _object(schema: Schema, member: Translate) -> TsType:
    required = dict.fromkeys((name for name in list_at(schema, "required") if isinstance(name, str)), True)
    properties = dict(map_at(schema, "properties"))
    properties |= {name: True for name in required if name not in properties}
    members = [_property(name, value, name in required, member) for name, value in properties.items()]
    others = _other_properties(schema, member)

    if others == UNKNOWN and not members:
        whole = ANY_OBJECT
    elif others == NEVER:
        is_described = members or "properties" in schema or _is_closed(schema)
        whole = TsType(object_text(members)) if is_described else ANY_OBJECT
    else:
        signature = others.commented(f"[key: string]: {others.text}")
        if members and others.text != UNKNOWN.text:
            # In one pair of braces, TypeScript would hold the named members to the signature too.
            whole = TsType(f"{object_text(members)} & {object_text([signature])}", Precedence.INTERSECTION)
        else:
            whole = TsType(object_text([*members, signature]))
    return replace(whole, needs_members=bool(required or schema.get("minProperties")), is_object=True)


def _is_closed(schema: Schema) -> bool:
    """Say whether an object takes no members but those that it names itself."""
    stands_alone = not any(keyword in schema for keyword in APPLYING_KEYWORDS)
    return schema.get("additionalProperties") is False or (
        schema.get("unevaluatedProperties") is False and stands_alone
    )


def _property(name: str, schema: object, is_required: bool, member: Translate) -> str:
    value = member(schema)
    if isinstance(schema, Mapping):
        value = value.with_comment(_informative_title(schema, name))
    return value.commented(f"{member_name(name)}{'' if is_required else '?'}: {value.text}")


def _other_properties(schema: Schema, member: Translate) -> TsType:
    """Give the type of the properties that the schema allows without naming them."""
    options = [
        member(value).with_comment(facts=[f"keys matching {_brief(pattern)}"])
        for pattern, value in map_at(schema, "patternProperties").items()
    ]
    return union([*options, member(schema.get("additionalProperties", schema.get("unevaluatedProperties", False)))])


def _array(schema: Schema, member: Translate) -> TsType:
    # Before 2020, a tuple was a list under `items`.
    is_old_tuple = isinstance(schema.get("items"), list | tuple)
    leading = [member(item) for item in list_at(schema, "items" if is_old_tuple else "prefixItems")]
    rest = member(schema.get("additionalItems" if is_old_tuple else "items", schema.get("unevaluatedItems", True)))
    if not leading:
        return array_of(rest)
    least, most = schema.get("minItems"), schema.get("maxItems")
    # Tuples seldom state `minItems`, yet mean every position to be filled.
    filled = least if isinstance(least, int) else len(leading)
    elements = [
        item.commented(item.text if index < filled else f"{item.as_operand(Precedence.ATOM)}?")
        for index, item in enumerate(leading)
    ]
    if rest != NEVER and not (isinstance(most, int) and most <= len(leading)):
        elements.append(rest.commented(f"...{rest.as_operand(Precedence.ATOM)}[]"))
    return TsType(f"[{', '.join(elements)}]", needs_members=True)


def _conditions(schema: Schema, operand: Translate) -> Iterator[TsType]:
    """Give a union for each condition, since TypeScript has none on values. A comment says when an option applies."""
    if "if" in schema and ("then" in schema or "else" in schema):
        then, otherwise = (operand(schema[key]) if key in schema else EMPTY_OBJECT for key in ("then", "else"))
        yield union([then.with_comment(facts=[f"if {_brief(schema['if'])}"]), otherwise])
    for keyword in ("dependentSchemas", "dependencies"):
        for name, dependent in map_at(schema, keyword).items():
            if isinstance(dependent, list | tuple):
                yield UNKNOWN.with_comment(facts=[f"{_brief(name)} needs {_brief(dependent)}"])
            else:
                yield union([operand(dependent).with_comment(facts=[f"with {_brief(name)}"]), EMPTY_OBJECT])


def _descriptions(schema: Schema) -> list[str]:
    """Give a schema's description, in a list that is empty if it has none."""
    # A constant's title is the only thing that tells it from the other choices.
    text = one_line(schema.get("description")) or ("const" in schema and one_line(schema.get("title")))
    return [text] if text else []


def _informative_title(schema: Schema, name: str) -> list[str]:
    """Give a property's title, if nothing else describes it and it does more than repeat the name."""
    title = one_line(schema.get("title"))
    return [title] if title and not _descriptions(schema) and _letters(title) != _letters(name) else []


def _facts(schema: Schema) -> list[str]:
    """List a schema's format, bounds, default and the like, each in a few words."""
    found = [word for keyword in _FORMAT_KEYWORDS if (word := one_line(schema.get(keyword)))]
    found += _bounds(schema)
    found += [flag for keyword, flag in _FLAGS.items() if schema.get(keyword) is True]
    found += [f"{label} {_brief(schema[key])}" for key, label in _VALUE_LABELS.items() if schema.get(key) is not None]
    return found


def _brief(value: object) -> str:
    """Give a value's JSON, cut to fit in a comment."""
    return preview(value, _LONGEST_VALUE)


def _bounds(schema: Schema) -> Iterator[str]:
    for sign, inclusive, exclusive in ((">", "minimum", "exclusiveMinimum"), ("<", "maximum", "exclusiveMaximum")):
        if _is_number(schema.get(inclusive)):
            # Draft 4 makes a bound exclusive with a flag beside it.
            yield f"{sign}{'' if schema.get(exclusive) is True else '='} {_brief(schema[inclusive])}"
        if _is_number(schema.get(exclusive)):
            yield f"{sign} {_brief(schema[exclusive])}"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text).casefold()
