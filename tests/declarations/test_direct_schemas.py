"""A direct tool is declared in a form that model providers take."""

import pytest

from toolweave import Engine, Tool
from toolweave_bridge.tools.provider_schemas import for_providers

STRING, NUMBER = {"type": "string"}, {"type": "number"}


def record(*required, **properties):
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def closed(*required, **properties):
    return record(*required, **properties) | {"additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (None, record()),
        ({"type": "object", "$schema": "http://json-schema.org/draft-04/schema#"}, record()),
        ({"allOf": [record("a", a=STRING), record("b", b=NUMBER)]}, record("a", "b", a=STRING, b=NUMBER)),
        ({"allOf": [record(a=STRING), record(a={"minLength": 1})]}, record(a={"allOf": [STRING, {"minLength": 1}]})),
        (closed(a=True) | {"allOf": [record(a=STRING, admin=STRING)]}, closed(a=STRING)),
        ({"$ref": "#/definitions/A", "definitions": {"A": closed("a", a=STRING)}}, closed("a", a=STRING)),
        ({"anyOf": [record("a", a=STRING), {"type": "null"}]}, record("a", a=STRING)),
        ({"allOf": [{"$ref": "#"}], **record(a=STRING)}, record(a=STRING)),
        (
            record(a=STRING, b=STRING) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
            record(a=STRING, b=STRING) | {"description": "Give at least one of: {a} | {b}."},
        ),
        (
            {"oneOf": [closed("by", "id", by={"const": "id"}, id=NUMBER), closed("by", by={"const": "x"}, id=STRING)]},
            closed("by", by={"type": "string", "enum": ["id", "x"]}, id={"anyOf": [NUMBER, STRING]})
            | {"description": 'Give exactly one of: {by: "id", id} | {by: "x", id?}.'},
        ),
        (
            {"not": {"required": ["a"]}, "enum": [{}]},
            record() | {"description": 'The arguments must not fit {"required": ["a"]}.'},
        ),
    ],
)
def test_the_root_is_one_plain_object(schema, expected):
    assert for_providers(schema) == expected


@pytest.mark.parametrize(
    ("member", "expected"),
    [
        (True, {}),
        (STRING | {"x-mcp-header": "Region"}, STRING),
        ({"type": ["array", "null"]}, {"type": ["array", "null"], "items": {}}),
        ({"items": {"type": "array"}}, {"items": {"type": "array", "items": {}}}),
        ({"items": [STRING], "additionalItems": False}, {"prefixItems": [STRING], "items": {}, "maxItems": 1}),
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"$ref": "#/$defs/gone", "description": "Kept."}, {"description": "Kept."}),
        ({"pattern": r"^(?!a)\w+$"}, {"pattern": r"^(?!a)\w+$"}),
        ({"pattern": r"^\p{L}$", "description": "A."}, {"description": "A.\nMust match the pattern ^\\p{L}$"}),
        (
            {"patternProperties": {r"\p{L}": STRING}, "additionalProperties": False},
            {"additionalProperties": STRING, "description": r"Other keys match \p{L}"},
        ),
    ],
)
def test_a_member_is_said_in_a_way_that_providers_take(member, expected):
    assert for_providers(record(x=member)) == record(x=expected)


def test_a_root_that_holds_itself_keeps_its_definition():
    node = record(next={"$ref": "#/$defs/Node"})
    assert for_providers({"$ref": "#/$defs/Node", "$defs": {"Node": node}}) == node | {"$defs": {"Node": node}}


async def test_a_hosts_tool_is_still_checked_against_its_own_schema():
    schema = record(a=STRING, b=STRING) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    async with Engine(tools=[Tool(name="pick", input_schema=schema, handler=dict, exposure="direct")]) as engine:
        assert "oneOf" not in (await engine.definitions())[-1]["input_schema"]
        assert (await engine.call("pick", {"a": "a"})).ok
        assert (await engine.call("pick", {"a": "a", "b": "b"})).calls[0].status == "invalid"
