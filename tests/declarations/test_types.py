"""Each JSON Schema construct, and the TypeScript that it becomes."""

import pytest

from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.tools.tool import Tool

STRING, NUMBER, NULL = {"type": "string"}, {"type": "number"}, {"type": "null"}


def result_type(schema):
    declared = declare_tools({"t": Tool(name="t", handler=print, output_schema=schema)})
    return " ".join(declared.partition("Promise<")[2].rpartition(">;")[0].split())


def record(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (None, "unknown"),
        ({}, "unknown"),
        ({"type": ["string", "boolean", "null"]}, "string | boolean | null"),
        ({"type": "string", "nullable": True}, "string | null"),
        ({"type": "string", "enum": ["a", "b", "a"]}, '"a" | "b"'),
        ({"enum": [1, True, None, -2.5, [1], {"a": "b"}]}, '1 | true | null | -2.5 | [1] | {"a":"b"}'),
        ({"const": None}, "null"),
        ({"const": 2**53 + 1}, "9007199254740993n"),
        ({"oneOf": [{"const": 1, "title": "Low"}, {"const": 2, "title": "High"}]}, "/** Low */ 1 | /** High */ 2"),
    ],
)
def test_scalars(schema, expected):
    assert result_type(schema) == expected


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "array"}, "unknown[]"),
        ({"items": {"anyOf": [STRING, NUMBER]}}, "(string | number)[]"),
        ({"type": "array", "items": {"type": "integer"}}, "/** each: integer */ number[]"),
        ({"prefixItems": [STRING, NUMBER], "items": False}, "[string, number]"),
        ({"prefixItems": [STRING], "items": NUMBER}, "[string, ...number[]]"),
        ({"items": [STRING], "additionalItems": NUMBER}, "[string, ...number[]]"),
        (
            {"prefixItems": [STRING, {"type": ["number", "null"]}], "minItems": 1, "maxItems": 2},
            "/** min items 1, max items 2 */ [string, (number | null)?]",
        ),
    ],
)
def test_arrays(schema, expected):
    assert result_type(schema) == expected


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "object"}, "Record<string, unknown>"),
        ({"type": "object", "additionalProperties": False}, "{}"),
        ({**record(a=STRING, b=NUMBER), "required": ["b", "c"]}, "{ a?: string; b: number; c: unknown }"),
        (record(yes=True, no=False), "{ yes?: unknown; no?: never }"),
        (record(**{"a-b": STRING, "": STRING, "1": STRING}), '{ "a-b"?: string; ""?: string; "1"?: string }'),
        (record(type=STRING, properties=NUMBER), "{ type?: string; properties?: number }"),
        ({"additionalProperties": NUMBER}, "{ [key: string]: number }"),
        ({**record(a=STRING), "additionalProperties": True}, "{ a?: string; [key: string]: unknown }"),
        ({**record(a=STRING), "additionalProperties": NUMBER}, "{ a?: string } & { [key: string]: number }"),
        ({"patternProperties": {"^x-": STRING}}, '{ /** keys matching "^x-" */ [key: string]: string }'),
    ],
)
def test_objects(schema, expected):
    assert result_type(schema) == expected


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"allOf": [record(a=STRING)], **record(b=NUMBER)}, "{ a?: string } & { b?: number }"),
        ({"type": "object", "oneOf": [record(a=STRING), record(b=NUMBER)]}, "{ a?: string } | { b?: number }"),
        ({"anyOf": [STRING, NUMBER], "oneOf": [STRING, NULL]}, "(string | number) & (string | null)"),
        ({"items": {"allOf": [record(a=STRING), record(b=NUMBER)]}}, "({ a?: string } & { b?: number })[]"),
        (
            {"$ref": "#/$defs/A", **record(b=NUMBER), "$defs": {"A": record(a=STRING)}},
            "{ a?: string } & { b?: number }",
        ),
        (
            {"if": {"required": ["k"]}, "then": record(a=STRING), "else": record(b=NUMBER)},
            '/** if {"required":["k"]} */ { a?: string } | { b?: number }',
        ),
        ({"dependentSchemas": {"k": record(a=STRING)}}, '/** with "k" */ { a?: string } | {}'),
        ({**record(k=STRING), "dependencies": {"k": ["a"]}}, '/** "k" needs ["a"] */ { k?: string }'),
    ],
)
def test_combinations_keep_every_field(schema, expected):
    assert result_type(schema) == expected


@pytest.mark.parametrize(
    ("schema", "remark"),
    [
        ({"description": "Page\n  size.", "type": "integer", "default": 0}, "Page size. (integer, default 0)"),
        ({"minimum": 0, "exclusiveMaximum": 1}, ">= 0, < 1"),
        ({"minimum": 0, "exclusiveMinimum": True}, "> 0"),
        ({"format": "date", "deprecated": True, "default": "a  b"}, 'date, deprecated, default "a  b"'),
        ({"anyOf": [{"type": "string", "maxLength": 9}, NULL], "default": None}, "max length 9"),
        ({"title": "Rows in a page"}, "Rows in a page"),
        ({"title": "Page Size", "default": False}, "default false"),
        ({"default": "x" * 1000}, f'default "{"x" * 299}…'),
    ],
)
def test_facts_become_the_comment_of_a_property(schema, remark):
    declared = declare_tools({"t": Tool(name="t", handler=print, input_schema=record(page_size=schema))})
    assert f"/** {remark} */ page_size?:" in declared


@pytest.mark.parametrize(
    "broken",
    [
        7,
        "string",
        None,
        [STRING],
        {"type": "text"},
        {"type": [{}]},
        {"enum": "ab"},
        {"const": float("nan")},
        {"const": object()},
        {"const": 10**5000},
        {"anyOf": {"a": 1}},
        {"$ref": 7},
        {"description": 7, "minimum": "1"},
    ],
    ids=lambda _: "",
)
def test_a_malformed_schema_spoils_only_its_own_spot(broken):
    assert result_type(record(bad=broken, good=STRING)) == "{ bad?: unknown; good?: string }"
