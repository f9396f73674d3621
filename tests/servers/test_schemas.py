"""A server's schema is repaired where its meaning is plain, and never refuses what the server might take."""

import json
import re
import subprocess
from contextlib import suppress

import pytest

from npm import programs
from servers.starting import config, plain
from toolweave import Engine
from toolweave_bridge.tools.provider_schemas import for_providers
from toolweave_bridge.tools.schema_patterns import may_match
from toolweave_bridge.tools.schema_repair import repaired
from toolweave_bridge.tools.schema_validation import SchemaValidator
from toolweave_bridge.tools.validation import InvalidArguments

STRING, NUMBER, GONE = {"type": "string"}, {"type": "number"}, {"$ref": "#/$defs/gone"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def record(**properties):
    return {"type": "object", "properties": properties}


def closed(**properties):
    return record(**properties) | {"additionalProperties": False}


def takes(schema, arguments):
    try:
        SchemaValidator(schema, is_foreign=True).check(arguments)
    except InvalidArguments:
        return False
    return True


@pytest.mark.parametrize(
    ("member", "right", "wrong"),
    [
        ({"type": "object", "properties": [], "additionalProperties": [], "required": None}, {"a": 1}, 1),
        ({"type": "array", "items": []}, [1], 1),
        ({"type": "string", "description": None, "enum": None, "const": None, "not": None, "title": 5}, "a", 1),
        (record(a={"type": "string", "required": True}), {"a": "a"}, {}),
        (record(a=STRING) | {"required": "a"}, {"a": "a"}, {}),
        (record(a=STRING) | {"required": ["a", "a", 1]}, {"a": "a"}, {}),
        (record(a="string"), {"a": "a"}, {"a": 1}),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"maximum": 0, "exclusiveMaximum": False}, 0, 1),
        ({"minimum": "1.5", "maxLength": "2"}, 2, 1),
        ({"type": "string", "minLength": 5, "maxLength": 0}, "a", 1),
        ({"type": "string", "minLength": -1, "multipleOf": 0, "maximum": "many"}, "a", 1),
        (record() | {"additionalProperties": "false"}, {}, {"a": 1}),
        ({"items": [STRING, NUMBER], "additionalItems": False}, ["a", 1], ["a", 1, 2]),
        ({"dependencies": {"a": ["b"], "c": {"required": ["d"]}}}, {"a": 1, "b": 1}, {"c": 1}),
        ({"type": "Int"}, 1, 1.5),
        ({"type": ["str", None, "string"]}, None, 1),
        ({"type": "string | null"}, None, 1),
        ({"allOf": STRING}, "a", 1),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": ["string", "null"], "enum": ["a"]}, None, "b"),
        ({"type": "object", "anyOf": [record(), {"type": "null"}]}, None, 1),
        ({"type": "string", "enum": []}, "a", 1),
        ({"type": "integer", "enum": ["1", "2"]}, 1, 3),
        ({"type": "array", "items": STRING, "enum": ["a", "b"]}, ["a"], ["c"]),
        ({"type": "number", "multipleOf": 0.1}, 0.1 + 0.2, "a"),
        ({"multipleOf": 5}, 10, 11),
        ({"oneOf": [{"type": "integer"}, NUMBER]}, 1, "a"),
        ({"allOf": [closed(a=STRING), closed(b=STRING)]}, {"a": "a", "b": "b"}, {"a": 1}),
        (closed(a=STRING) | {"required": ["b"]}, {"b": 1}, {}),
        ({"anyOf": [closed(a=STRING), closed(b=STRING)]}, {"a": "a"}, {"a": "a", "b": "b"}),
        (record(a={"default": 1}, b={}) | {"required": ["a", "b"]}, {"b": 1}, {"a": 1}),
        ({"pattern": r"^[\w-.]+$"}, "a-b", "a b"),
        ({"$ref": "#/$defs/inner", "$defs": {"inner": STRING}}, "a", 1),
        ({"$ref": "#/components/schemas/inner", "definitions": {"inner": STRING}}, "a", 1),
        ({"$ref": "#word", "$defs": {"a/b": {"$id": "#word", **STRING}}}, "a", 1),
        (record(a=STRING, b={"$ref": "#/properties/x/properties/a"}), {"b": "a"}, {"b": 1}),
        (record(default={"$ref": "#/properties/x/properties/enum"}, enum=STRING), {"default": "a"}, {"default": 1}),
        ({"$id": "urn:a", "$ref": "#/$defs/a", "$defs": {"a": STRING}}, "a", 1),
        ({"not": STRING}, 1, "a"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {}, {"a": 1}),
        ({"patternProperties": {"^x-": STRING}, "additionalProperties": False}, {"x-a": "a"}, {"a": "a"}),
        ({"patternProperties": {r"^\w+$": STRING}, "additionalProperties": False}, {"é": "a"}, {"a": 1}),
    ],
)
@pytest.mark.parametrize("draft", [None, "https://json-schema.org/draft-07/schema", "urn:unheard-of"])
def test_a_flaw_with_a_plain_meaning_is_repaired(member, right, wrong, draft):
    schema = record(x=member) | {"$schema": draft}
    assert takes(schema, {"x": right})
    assert not takes(schema, {"x": wrong})


@pytest.mark.parametrize(
    ("member", "value"),
    [
        (GONE, 1),
        ({"$ref": "file:///schema.json"}, 1),
        ({"$ref": "#/properties/x"}, 1),
        (7, 1),
        ({"type": ["string", "file"]}, 1),
        ({"pattern": "("}, "a"),
        ({"format": "uri"}, "not one"),
        ({"contentEncoding": "base64", "contentMediaType": "application/json"}, "é"),
        ({"not": GONE}, 1),
        ({"not": {"type": "file"}}, 1),
        ({"not": {"pattern": "("}}, "a"),
        ({"not": {"format": "email"}}, "a"),
        ({"not": {"$ref": "#/$defs/a"}, "$defs": {"a": GONE}}, 1),
        ({"oneOf": [GONE, NUMBER]}, 1),
        ({"if": GONE, "then": STRING}, 1),
        ({"if": {"pattern": "("}, "then": {"minLength": 5}, "else": {"maxLength": 1}}, "a"),
        ({"contains": {"pattern": "("}, "maxContains": 1}, ["a", "b"]),
        ({"contains": GONE, "maxContains": 1}, ["a", "b"]),
        ({"patternProperties": {"(": STRING}, "additionalProperties": False}, {"a": "a"}),
        ({"properties": ["a"], "additionalProperties": False}, {"a": 1}),
        ({"allOf": [GONE], "unevaluatedProperties": False}, {"a": 1}),
        ({"allOf": [GONE], "unevaluatedItems": False}, [1]),
        ({"prefixItems": STRING, "items": False}, ["a"]),
    ],
)
@pytest.mark.parametrize("draft", [None, DRAFT_7])
def test_what_cannot_be_checked_is_left_to_the_server_and_the_rest_is_not(member, value, draft):
    schema = record(x=member, y=STRING) | {"$schema": draft}
    assert takes(schema, {"x": value})
    assert not takes(schema, {"x": value, "y": 1})


def test_before_2019_nothing_beside_a_reference_counts():
    schema = record(x={"$ref": "#/definitions/a", "maxLength": 1}) | {"definitions": {"a": STRING}}
    assert takes(schema | {"$schema": DRAFT_7}, {"x": "long"})
    assert not takes(schema, {"x": "long"})


def test_a_sound_schema_needs_no_repair():
    node = closed(name=STRING | {"format": "email", "x-own": 1}, next={"anyOf": [{"$ref": "#/$defs/Node"}, False]})
    schema = record(a={"$ref": "#/$defs/Node"}, b={"default": None}) | {"required": [], "$defs": {"Node": node}}
    assert json.dumps(repaired(schema)) == json.dumps(schema)


def chain_of(length, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return record(x={"$ref": "#/$defs/d0"}, y=STRING) | {"$defs": links}


def nested(depth):
    member = STRING
    for _ in range(depth):
        member = record(x=member)
    return member


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain_of(2500, lambda following: following),
        lambda: chain_of(60, lambda following: closed(x=following) | {"anyOf": [following, dict(following)]}),
        lambda: record(x=nested(2000), y=STRING),
        lambda: record(y=STRING, x={"enum": list(range(100_000))}),
    ],
    ids=["long", "branching", "deep", "wide"],
)
def test_a_vast_schema_is_checked_as_far_as_its_bounds(make):
    assert takes(schema := make(), {"x": {}})
    assert not takes(schema, {"y": 1})


async def test_a_long_circle_of_references_does_not_overflow_the_stack():
    schema = chain_of(1900, lambda following: following)
    schema["$defs"]["d1900"] = record(x={"$ref": "#/$defs/d0"})
    arguments = {}
    for _ in range(90):
        arguments = {"x": arguments}
    assert await SchemaValidator(schema, is_foreign=True).validate(arguments, is_large=False) is arguments


def test_references_that_multiply_a_fault_give_it_once():
    links = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"} for _ in range(20)]} for n in range(3)}
    schema = record(x={"$ref": "#/$defs/d0"}) | {"$defs": links | {"d3": STRING}}
    with pytest.raises(InvalidArguments, match=r'^x: the value is not of type "string"$'):
        SchemaValidator(schema, is_foreign=True).check({"x": 1})


def test_references_at_the_root_do_not_multiply_a_direct_declaration():
    definitions = {name: record(x={"description": name * 100_000}) for name in "ab"}
    schema = {"allOf": [{"$ref": f"#/$defs/{name}"} for name in "ab" * 500], "$defs": definitions}
    assert len(json.dumps(for_providers(schema))) < 6_000_000


PATTERNS = [
    *(r"^[\w-.]+$", r"^[a-\d]+$", r"^\w+$", r"^\W+$", r"^\d+$", r"^\S+$", r"^\s*$", r"^.+$", r"^.{2}$", r"^[^a]{2}$"),
    *(r"^[^]+$", r"^[]a]$", r"^{a}$", r"^a{,2}$", r"^a{$", r"^a]$", r"^\<a\>$", r"^[\<a]+$", r"\Aa\Z", r"a\b", r"^a$"),
    *(r"^(?P<n>a)(?P=n)$", r"^(?<n>a)\k<n>$", r"^(?!b)\w+$", r"(?i)^A$", r"^[[a]+$", r"^[^a&&b]$", r"^\ud83d\ude00$"),
]
TEXTS = [
    *("", "a", "aa", "A", "a-b", "a.b", "a b", "a\n", "a\r", "-", "5", "٣", "é", "aé", "😀", "\x1c", "\x0b", "\u00a0"),
    *("{a}", "a{", "a]", "]", "[", "<a>", "<", "&", "b"),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_text_that_python_matches_passes():
    matched = []
    for pattern in PATTERNS:
        with suppress(re.error):
            matched += [(pattern, text) for text in TEXTS if re.search(pattern, text)]
    assert len(matched) > 100
    assert [pair for pair in matched if not may_match(*pair)] == []


@pytest.mark.slow
def test_a_text_that_javascript_matches_passes():
    script = """
        const [patterns, texts] = JSON.parse(process.argv[1]);
        const matches = (pattern, flags, text) => { try { return RegExp(pattern, flags).test(text) } catch {} };
        console.log(JSON.stringify(patterns.flatMap(
            p => texts.filter(text => matches(p, "", text) || matches(p, "u", text)).map(text => [p, text]))));
    """
    matched = json.loads(subprocess.check_output([programs.node(), "-e", script, json.dumps([PATTERNS, TEXTS])]))
    assert len(matched) > 100
    assert [pair for pair in matched if not may_match(*pair)] == []


@pytest.mark.parametrize(
    "pattern", [r"^[\w-.]+$", r"^{a}$", r"^a{,2}$", r"\Aa\Z", r"^(?P<n>a)(?P=n)$", r"^(?!b)\w+$", r"^\p{L}+$"]
)
def test_a_text_that_no_language_matches_is_refused(pattern):
    assert not may_match(pattern, "b c")


def test_a_match_that_would_take_long_is_left_to_the_server():
    assert may_match(r"^(?!x)(a|aa)+(?=c)$", "a" * 60)
    assert may_match(r"(?=.*x)a", "a" * 100_000)


async def test_a_flawed_tool_is_declared_checked_and_called(tmp_path):
    members = {"n": {"type": "int", "required": True}, "note": STRING | {"nullable": True}, "rest": GONE}
    tools = [
        {"name": "flawed", "inputSchema": {"$schema": "urn:own", "properties": members, "required": None}},
        {"name": "empty", "inputSchema": {"type": None, "properties": []}},
    ]
    code = """
        const call = args => tools.mcp__s__flawed(args).then(result => result.json().arguments, error => error.message);
        return [await api("s"), await call({n: 1, note: null, rest: [1]}), await call({n: "1"})];
    """
    async with Engine(mcp=config(s=plain(tmp_path, tools, entry={"exposure": "direct"}))) as engine:
        declared, sent, refusal = (await engine.run(code)).value
        direct = {one["name"]: one["input_schema"] for one in await engine.definitions()}
    assert "flawed(args: { /** integer */ n: number; note?: string | null; rest?: unknown })" in declared
    assert sent == {"n": 1, "note": None, "rest": [1]}
    assert 'n: the value is not of type "integer"' in refusal
    assert direct["mcp__s__empty"] == record()
    assert direct["mcp__s__flawed"] == record(n={"type": "integer"}, note={"type": ["string", "null"]}, rest={}) | {
        "required": ["n"]
    }


async def test_a_name_that_providers_refuse_is_found_inside_a_union(tmp_path):
    tools = [{"name": "odd", "inputSchema": {"anyOf": [record(**{"a[]": STRING}), record(b=STRING)]}}, "act"]
    async with Engine(mcp=config(s=plain(tmp_path, tools, entry={"exposure": "direct"}))) as engine:
        assert [one["name"] for one in await engine.definitions()] == ["codemode", "mcp__s__act"]
