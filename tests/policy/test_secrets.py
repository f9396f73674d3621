"""A secret is masked through every form of type and schema, and in escaped text."""

import html
import json
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote, quote_plus

import pytest
from pydantic import AliasChoices, BaseModel, Field, Json, PlainSerializer, RootModel, Secret, SecretBytes, SecretStr
from typing_extensions import TypeAliasType, TypedDict

from servers.starting import config, plain
from toolweave import Context, Decision, Engine, Policy, Tool, ToolError, tool

SECRET = "hunter2SECRETxyz"
PASSWORD = {"type": "string", "format": "password"}


class Login(BaseModel, populate_by_name=True):
    password: SecretStr = Field(alias="pw")


class Choices(BaseModel):
    token: SecretStr = Field(validation_alias=AliasChoices("key", "apiKey"))


class Keyed(TypedDict):
    key: SecretStr


@dataclass
class Plain:
    key: SecretStr


class Tree(BaseModel):
    children: list["Tree"] = []
    key: SecretStr | None = None


TYPED = {
    "alias": (TypeAliasType("Password", SecretStr), SECRET),
    "root_model": (RootModel[SecretStr], SECRET),
    "optional": (SecretStr | None, SECRET),
    "union": (int | list[SecretStr], [SECRET]),
    "annotated": (Annotated[SecretStr, Field(min_length=3)], SECRET),
    "generic": (Secret[str], SECRET),
    "bytes": (SecretBytes, SECRET),
    "own_serializer": (Annotated[Secret[str], PlainSerializer(str)], SECRET),
    "json_text": (Json[Keyed], json.dumps({"key": SECRET})),
    "tuple": (tuple[str, SecretStr], ["ann", SECRET]),
    "dict": (dict[str, SecretStr], {"a": SECRET}),
    "by_alias": (Login, {"pw": SECRET}),
    "by_field_name": (Login, {"password": SECRET}),
    "alias_choices": (Choices, {"apiKey": SECRET}),
    "typed_dict": (Keyed, {"key": SECRET}),
    "dataclass": (Plain, {"key": SECRET}),
    "recursive": (Tree, {"children": [{"key": SECRET}]}),
}
SCHEMAS = {
    "ref": ({"properties": {"given": {"$ref": "#/$defs/P"}}, "$defs": {"P": PASSWORD}}, SECRET),
    "all_of": ({"properties": {"given": {"allOf": [PASSWORD]}}}, SECRET),
    "one_of": ({"properties": {"given": {"oneOf": [PASSWORD, {"type": "null"}]}}}, SECRET),
    "write_only": ({"allOf": [{"properties": {"given": {"writeOnly": True}}}]}, SECRET),
    "conditional": ({"if": True, "then": {"properties": {"given": PASSWORD}}}, SECRET),
    "prefix_items": ({"properties": {"given": {"prefixItems": [True, PASSWORD]}}}, ["ann", SECRET]),
    "inner_pattern": ({"properties": {"given": {"patternProperties": {"^x": PASSWORD}}}}, {"x-key": SECRET}),
    "pattern": ({"patternProperties": {"^gi": PASSWORD}}, SECRET),
    "additional": ({"properties": {"user": True}, "additionalProperties": PASSWORD}, SECRET),
}
ESCAPINGS = {
    "json": json.dumps,
    "json twice": lambda text: json.dumps(json.dumps(text)),
    "repr": repr,
    "ascii": ascii,
    "bytes": lambda text: repr(text.encode()),
    "url": quote,
    "query": quote_plus,
    "html": html.escape,
    "sql": lambda text: text.replace("'", "''"),
    "url in json": lambda text: json.dumps(quote(text, safe='"\\')),
}


def typed_tool(name, annotation):
    async def refuse(given: annotation) -> None:
        raise ToolError(f"wrong: {SECRET}")

    return tool(refuse, name=name)


def refuse(**arguments):
    raise ToolError(f"wrong: {arguments}")


@tool(secret=["key"])
async def escape(key: str, how: str) -> None:
    raise ToolError(f"before {ESCAPINGS[how](key)} after")


@tool(secret=["key"])
async def pass_on(key: str, to: str, ctx: Context) -> None:
    await ctx.call(to, {"given": f"Bearer {key}", "user": "ann"})


TOOLS = [
    *(typed_tool(name, annotation) for name, (annotation, _) in TYPED.items()),
    *(Tool(name=name, input_schema={"type": "object", **part}, handler=refuse) for name, (part, _) in SCHEMAS.items()),
    *(escape, pass_on, Tool(name="open", handler=refuse)),
]


@pytest.fixture(scope="module")
def requests():
    return []


@pytest.fixture(scope="module")
async def engine(requests):
    def approver(request):
        requests.append(request)
        return Decision("approve")

    async with Engine(tools=TOOLS, policy=Policy(default="ask"), approver=approver) as opened:
        yield opened


@pytest.fixture
def shown_by(engine, requests, tmp_path):
    """Call a tool from a script. Give the result, and all that anyone is shown of it."""

    async def call(name, **arguments):
        requests.clear()
        progress, session = [], await engine.session(tmp_path, id="s")
        code = f"await tools.{name}(inputs)"
        result = await engine.run(code, inputs=arguments, session=session, progress=progress.append)
        return result, repr([result.calls, result.text, requests, progress, (tmp_path / "s.jsonl").read_text()])

    return call


@pytest.mark.parametrize("name", [*TYPED, *SCHEMAS])
async def test_every_form_of_secret_is_masked(shown_by, name):
    result, shown = await shown_by(name, given=(TYPED | SCHEMAS)[name][1])
    assert result.calls[0].status == "error"
    assert "[secret]" in result.calls[0].error and SECRET not in shown


async def test_an_object_that_is_sent_as_text_by_mistake_is_masked(shown_by):
    result, shown = await shown_by("typed_dict", given=json.dumps({"key": SECRET}))
    assert result.calls[0].status == "invalid" and SECRET not in shown


@pytest.mark.parametrize("how", ESCAPINGS)
async def test_an_escaped_secret_is_masked(shown_by, how):
    result, shown = await shown_by("escape", key="é😀\"'\\ <\n&left%41right", how=how)
    assert "left" not in shown and "right" not in shown
    assert result.calls[0].error.strip("befor \"\\'").startswith("[secret]") and result.calls[0].error.endswith("after")


async def test_a_secret_that_a_tool_passes_on_stays_masked(shown_by, requests):
    _, shown = await shown_by("pass_on", key=SECRET, to="open")
    assert SECRET not in shown
    assert requests[-1].calls[0].arguments == {"given": "[secret]", "user": "ann"}


async def test_a_message_is_withheld_when_there_are_too_many_secrets_to_seek(shown_by):
    result, shown = await shown_by("union", given=[f"{SECRET}{number}" for number in range(11_000)])
    assert "withheld" in result.calls[0].error and SECRET not in shown


async def test_a_servers_error_is_masked(tmp_path):
    error = {"isError": True, "content": [{"type": "text", "text": f"bad key {quote(SECRET + ' é')}"}]}
    async with Engine(mcp=config(s=plain(tmp_path, entry={"secret": ["key"]}))) as engine:
        result = await engine.call("mcp__s__act", {"key": SECRET + " é", "result": error})
    assert result.calls[0].error == "bad key [secret]"
