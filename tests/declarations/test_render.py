"""The declaration as a whole: its layout, and that nothing a tool says can break it."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.tools.decorator import tool
from toolweave_bridge.tools.tool import Namespace, Tool

COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|//[^\n\r\u2028\u2029]*|"(?:[^"\\\n\r\u2028\u2029]|\\.)*"', re.DOTALL)


def make(**options):
    return Tool(name="t", handler=print, **options)


def code_of(declared):
    return COMMENT_OR_STRING.sub("", declared)


def test_tools_are_grouped_by_namespace_whatever_their_order():
    crm = Namespace("crm", "Customer records")

    @tool(namespace=crm)
    def lookup(email: str, limit: int = 5) -> list[str]:
        """Find a customer.

        Matches are exact.
        """

    tools = {"lookup": lookup, "ping": make(), "send": make(namespace=Namespace("mail")), "add": make(namespace=crm)}
    assert declare_tools(tools).splitlines() == [
        "declare const tools: {",
        "  ping(args?: Record<string, unknown>): Promise<unknown>;",
        "  // crm: Customer records",
        "  add(args?: Record<string, unknown>): Promise<unknown>;",
        "  /** Find a customer.",
        "   * Matches are exact. */",
        "  lookup(args: { email: string; /** integer, default 5 */ limit?: number }): Promise<string[]>;",
        "  // mail",
        "  send(args?: Record<string, unknown>): Promise<unknown>;",
        "};",
    ]
    assert declare_tools(dict(reversed(tools.items()))) == declare_tools(tools)


def test_no_tools():
    assert declare_tools({}) == "declare const tools: {};"


def test_a_tool_called_new_is_not_a_constructor():
    assert '"new"(args' in declare_tools({"new": make()})


@pytest.mark.parametrize(
    ("schema", "parameter"),
    [
        ({"properties": {"a": {"required": ["b"]}}}, "args?:"),
        ({"required": ["a"]}, "args:"),
        ({"type": "object", "minProperties": 1}, "args:"),
        ({"allOf": [{"required": ["a"]}, {"type": "object"}]}, "args:"),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "args:"),
        ({"anyOf": [{"required": ["a"]}, {"type": "object"}]}, "args?:"),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"required": ["a"]}}}, "args:"),
    ],
)
def test_arguments_are_optional_when_nothing_is_required(schema, parameter):
    assert parameter in declare_tools({"t": make(input_schema=schema)})


@pytest.mark.parametrize("opening", ["*/", "**//", "\n", "\r", "\u2028", "\u2029", '"', '\\"', "\ud800", "\n```\n"])
def test_text_from_a_tool_stays_text(opening):
    text = f"{opening} escaped() {opening}"
    facts = dict.fromkeys(["description", "format", "pattern", "default"], text)
    schema = {
        "properties": {text: facts, "a": {"enum": [text, [text]]}, "b": {"title": text}, "c": {"$ref": "#"}},
        "patternProperties": {text: True},
        "title": text,
    }
    declared = declare_tools({text: make(description=text, input_schema=schema, namespace=Namespace(text, text))})
    assert "escaped()" in declared
    assert "escaped" not in code_of(declared)
    assert all(line.isprintable() and not line.lstrip().startswith("```") for line in declared.split("\n"))


KEYWORDS = st.sampled_from(
    [
        *("type", "enum", "const", "nullable", "required", "default", "description", "title", "minItems", "$ref"),
        *("properties", "patternProperties", "additionalProperties", "items", "prefixItems", "$defs", "a"),
        *("allOf", "anyOf", "oneOf", "if", "then", "else", "dependencies"),
    ]
)
WORDS = st.sampled_from(["object", "array", "integer", "a", "#", "#/$defs/a", "#/properties/a", "#/anyOf/0", "#/items"])
SCHEMAS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=5),
    max_leaves=25,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.dictionaries(KEYWORDS, SCHEMAS, max_size=5), SCHEMAS)
def test_any_json_gives_balanced_code_whose_names_are_declared_once(arguments, result):
    code = code_of(declare_tools({"t": make(input_schema=arguments, output_schema=result)}))
    for opening, closing in ("{}", "[]", "()", "<>"):
        assert code.count(opening) == code.count(closing)
    assert sorted(re.findall(r"type (\$\w+) =", code)) == sorted(set(re.findall(r"\$(?!ref|defs)\w+", code)))
