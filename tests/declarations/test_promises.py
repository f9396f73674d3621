"""What a declaration allows, validation accepts. A value is refused only for a reason that a comment shows."""

import copy
import random

import jsonschema
import pytest

from declarations.declared_types import DeclaredType
from toolweave_bridge.tools.tool import Tool, ToolBackend, backend_of
from toolweave_bridge.tools.validation import InvalidArguments

NAMES = ("a", "b", "c")
STRING, NULL = {"type": "string"}, {"type": "null"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
FLAWS = [
    {"description": None},
    {"required": True},
    {"required": None},
    {"properties": []},
    {"type": "int"},
    {"type": "unknown"},
    {"type": ["String", None]},
    {"enum": []},
    {"const": None},
    {"items": [STRING, {"type": "number"}]},
    {"items": []},
    {"$ref": "#/$defs/gone"},
    {"$ref": "other.json"},
    {"allOf": {"required": ["a"]}},
    {"anyOf": [7, STRING]},
    {"format": "email"},
    {"pattern": "("},
    {"minLength": -1},
    {"patternProperties": {"(": {}}},
]


class ForeignBackend(ToolBackend):
    kind = "foreign"
    has_foreign_schema = True


def host_tool(schema):
    return Tool(name="t", handler=dict, input_schema=schema)


def server_tool(schema):
    return Tool(name="t", handler=dict, input_schema=schema, _make_backend=ForeignBackend)


def fault_of(tool, arguments):
    try:
        backend_of(tool).validator.check(arguments)
    except InvalidArguments as error:
        return str(error)
    return None


def random_object(chance, part):
    schema = {"type": "object", "properties": {name: part() for name in chance.sample(NAMES, chance.randrange(3))}}
    extras = [
        {"required": chance.sample(NAMES, 1)},
        {"additionalProperties": chance.choice([False, False, True, STRING])},
        {"unevaluatedProperties": False},
    ]
    for extra, odds in zip(extras, (0.3, 0.5, 0.1), strict=True):
        schema |= extra if chance.random() < odds else {}
    return schema


def random_part(chance, depth, flaws, *, may_refer=True):
    def part():
        return random_part(chance, depth - 1, flaws)

    def same_value():
        return (
            random_object(chance, part)
            if chance.random() < 0.6
            else random_part(chance, depth - 1, flaws, may_refer=may_refer)
        )

    def combination():
        return {chance.choice(["anyOf", "oneOf", "allOf"]): [same_value(), same_value()]}

    leaves = [
        lambda: {"type": chance.choice(["string", "number", "boolean", "null", "object", "array", ["string", "null"]])},
        lambda: {"enum": chance.sample(["a", "b", 7, None], 2), **chance.choice([{}, STRING])},
        lambda: {"const": chance.choice(["a", 7])},
        lambda: {"$ref": "#/$defs/shared"} if may_refer else {},
    ]
    compounds = [
        lambda: random_object(chance, part),
        lambda: {"type": "array", "items": part()},
        lambda: {"type": "array", "prefixItems": [part()], "items": chance.choice([False, STRING])},
        combination,
        lambda: {"type": "object", **combination()},
        lambda: random_object(chance, part) | combination(),
    ]
    schema = chance.choice(compounds if depth > 0 and chance.random() < 0.7 else leaves)()
    schema |= {"nullable": True} if chance.random() < 0.15 else {}
    return schema | copy.deepcopy(chance.choice(flaws)) if flaws and chance.random() < 0.2 else schema


def random_schema(seed, flaws=()):
    chance = random.Random(seed)
    root = {"type": "object", "properties": {"x": random_part(chance, 2, flaws)}, "required": ["x"]}
    if chance.random() < 0.3:
        root = {"type": "object"} | random_part(chance, 2, flaws)
    shared = random_part(chance, 1, flaws, may_refer=False)
    return root | {"$defs": {"shared": shared}} | chance.choice([{}, {"$schema": DRAFT_7}]), chance


def test_a_servers_schema_takes_all_that_its_declaration_allows():
    tried = 0
    for seed in range(1000):
        schema, chance = random_schema(seed, FLAWS)
        declared = DeclaredType(tool := server_tool(schema))
        for value in (*declared.samples(chance, 10), *[{}] * declared.is_optional):
            tried += 1
            assert not fault_of(tool, value), (seed, declared.text, value)
    assert tried > 4000


def test_a_hosts_schema_refuses_a_declared_value_only_by_a_rule_that_is_shown():
    accepted = 0
    for seed in range(1000):
        schema, chance = random_schema(seed)
        declared = DeclaredType(tool := host_tool(schema))
        for value in declared.samples(chance, 10):
            fault = fault_of(tool, value)
            accepted += not fault
            assert not fault or "only the keys" in declared.text or "exactly one" in declared.text, (seed, value)
    assert accepted > 4000


def test_what_a_sound_schema_takes_is_never_refused():
    taken = 0
    for seed in range(500):
        schema, chance = random_schema(seed)
        reference = jsonschema.validators.validator_for(schema)(schema)
        tools = host_tool(schema), server_tool(schema)
        for value in filter(reference.is_valid, DeclaredType(tools[0]).samples(chance, 10)):
            taken += 1
            assert not any(fault_of(tool, value) for tool in tools), (seed, value)
    assert taken > 1500


def test_any_schema_has_a_form_for_providers():
    for seed in range(300):
        schema, _ = random_schema(seed, FLAWS)
        written = copy.deepcopy(schema)
        direct = backend_of(server_tool(schema)).direct_schema()
        jsonschema.Draft202012Validator.check_schema(direct)
        assert direct["type"] == "object" and "properties" in direct
        assert direct.keys().isdisjoint(["anyOf", "oneOf", "allOf", "enum", "const", "not", "$ref"])
        assert ("'$ref'" in str(direct)) == ("shared" in direct.get("$defs", ()))
        assert schema == written


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


@pytest.mark.parametrize(
    ("member", "value"),
    [
        ({"type": "string", "nullable": True}, None),
        ({"enum": ["a"], "nullable": True}, None),
        ({"allOf": [closed(a=STRING)], "nullable": True}, None),
        ({"oneOf": [{"type": "string", "nullable": True}, NULL]}, None),
        ({"type": "string", "enum": ["a", None]}, None),
    ],
)
def test_a_hosts_tool_takes_the_null_that_it_declares(member, value):
    tool = host_tool({"properties": {"x": member}})
    assert "null" in DeclaredType(tool).text
    assert not fault_of(tool, {"x": value})
    assert fault_of(tool, {"x": 5}).startswith("x: ")


@pytest.mark.parametrize(
    ("member", "value", "shown"),
    [
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1, "b": 1}, "must fit exactly one option"),
        (closed(name=True) | {"allOf": [{"properties": {"admin": True}}]}, {"admin": 1}, 'only the keys ["name"]'),
        ({"type": "string", "enum": []}, "a", "x?: never"),
        ({"type": "object", "unevaluatedProperties": False}, {"a": 1}, "x?: {}"),
        ({"type": "object", "anyOf": [closed(), NULL]}, None, "Record<string, unknown> & ({} | null)"),
        ({"contains": STRING, "minContains": 2}, ["a"], "min contained 2"),
    ],
)
def test_a_hosts_rule_still_holds_and_is_shown(member, value, shown):
    tool = host_tool({"properties": {"x": member}})
    assert fault_of(tool, {"x": value})
    assert shown in DeclaredType(tool).text


def test_alternatives_that_cannot_overlap_need_no_comment():
    tagged = [closed(kind={"const": kind}) | {"required": ["kind"]} for kind in "ab"]
    assert "/**" not in DeclaredType(host_tool({"properties": {"x": {"oneOf": [*tagged, STRING]}}})).text
