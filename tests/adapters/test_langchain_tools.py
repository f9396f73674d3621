"""A LangChain tool is called by LangGraph and by a script, and must not be able to tell the difference."""

import json
from copy import deepcopy
from datetime import date
from typing import Annotated

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import (
    BaseTool,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
    convert_runnable_to_tool,
    tool,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolNode, ToolRuntime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator, v1

from toolweave import Engine, Hooks
from toolweave.langchain import from_langchain, to_langchain

CONFIG = {"configurable": {"thread_id": "one", "region": "eu"}}
validations = []


class State(MessagesState):
    user: dict


def graph_of(tools):
    graph = StateGraph(State).add_node("tools", ToolNode(tools)).add_edge(START, "tools")
    return graph.compile(checkpointer=InMemorySaver(), store=InMemoryStore())


def asking(name, arguments):
    asked = AIMessage("", id="m", tool_calls=[{"id": "1", "name": name, "args": deepcopy(arguments)}])
    return {"messages": [asked], "user": {"name": "ann", "most": "50"}}


async def directly(one, arguments):
    return (await graph_of([one]).ainvoke(asking(one.name, arguments), CONFIG))["messages"][-1]


async def run(one, code, callbacks=None, **options):
    async with Engine(tools=from_langchain([one]), **options) as engine:
        graph = graph_of(await to_langchain(engine))
        state = await graph.ainvoke(asking("codemode", {"code": code}), CONFIG | {"callbacks": callbacks})
    return state["messages"][-1]


async def in_script(one, arguments, **options):
    return await run(one, f"return tools.{one.name}({json.dumps(arguments)})", **options)


def echo(schema):
    return StructuredTool.from_function(lambda **given: repr(given), name="echo", description="x", args_schema=schema)


def in_cents(dollars):
    validations.append(dollars)
    return dollars * 100


class Cents(BaseModel):
    amount: Annotated[int, AfterValidator(in_cents)]


class EditsItsInput(BaseModel):
    amount: int

    @model_validator(mode="before")
    @classmethod
    def convert(cls, given):
        given["amount"], given["unused"] = in_cents(given["amount"]), True
        return given


class Nested(BaseModel):
    lines: list[EditsItsInput]
    day: date = date(2024, 2, 29)
    tags: list[str] = Field(default_factory=lambda: validations.append("factory") or [])


class Tree(BaseModel):
    amount: Annotated[int, AfterValidator(in_cents)]
    children: list["Tree"] = []


class Mail(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, extra="allow")
    sender: str = Field(alias="from")
    to: list[str] = []
    hidden: int = Field(0, exclude=True)

    @field_validator("to", mode="before")
    @classmethod
    def split(cls, value):
        return value.split(",")


class OldLine(v1.BaseModel):
    amount: int = v1.Field(alias="sum")
    convert = v1.validator("amount", allow_reuse=True)(lambda value: in_cents(value))


class Old(v1.BaseModel):
    line: OldLine
    share: float = 1.0


class User(BaseModel):
    name: str
    most: int


class WithinTheUsersLimit(BaseModel):
    amount: int
    user: Annotated[User, InjectedState("user")]

    @model_validator(mode="after")
    def clamp(self):
        self.amount = min(self.amount, self.user.most)
        return self


class OwnValidate(Cents):
    @classmethod
    def model_validate(cls, given):
        return super().model_validate({"amount": given["amount"] + 1})


class Keyed(BaseModel):
    query: str
    key: Annotated[str, InjectedToolArg]


class AddsItsKey(BaseTool):
    name: str = "keyed"
    description: str = "x"
    args_schema: type[BaseModel] = Keyed

    def _run(self, query, key):
        return f"{query} {key}"

    async def arun(self, tool_input, **options):
        return await super().arun({"query": tool_input["query"].upper(), "key": "mine"}, **options)


class Empty(BaseModel):
    pass


@tool
def search(query: str, limit: int = None) -> str:  # noqa: RUF013
    """Search."""
    return f"{query} {limit}"


@tool
async def injected(
    n: int,
    user: Annotated[dict, InjectedState("user")],
    store: Annotated[object, InjectedStore()],
    runtime: ToolRuntime,
    config: RunnableConfig,
    key: Annotated[str, InjectedToolArg] = "none",
) -> str:
    """Tell what was injected."""
    return repr([n, user, user is runtime.state["user"], store is runtime.store, config["configurable"]["region"], key])


class Untyped(BaseTool):
    name: str = "untyped"
    description: str = "x"

    def _run(self, day: date, run_manager=None):
        return repr([day, run_manager is not None])


class OwnParser(BaseTool):
    name: str = "own"
    description: str = "x"
    args_schema: type[BaseModel] = Cents

    def _parse_input(self, tool_input, tool_call_id):
        return {"amount": super()._parse_input(tool_input, tool_call_id)["amount"] + 1}

    def _run(self, amount):
        return repr(amount)


class ParsesToText(OwnParser):
    def _parse_input(self, tool_input, tool_call_id):
        return f"${tool_input['amount']}"


class Redacting(BaseTool):
    name: str = "redacting"
    description: str = "x"

    def _run(self):
        return "the key is abc"

    async def ainvoke(self, *arguments, **keywords):
        message = await super().ainvoke(*arguments, **keywords)
        message.content = message.content.replace("abc", "hidden")
        return message


@pytest.mark.parametrize(
    ("one", "arguments"),
    [
        (echo(Cents), {"amount": "3"}),
        (echo(EditsItsInput), {"amount": 3}),
        (echo(Nested), {"lines": [{"amount": 3}]}),
        (echo(Tree), {"amount": 3, "children": [{"amount": 4}]}),
        (echo(Mail), {"from": " ann ", "to": "a,b", "cc": "c", "hidden": 1}),
        (echo(Old), {"line": {"sum": "3"}}),
        (echo(WithinTheUsersLimit), {"amount": 70}),
        (StructuredTool.from_function(lambda: "none", name="empty", description="x", args_schema=Empty), {}),
        (echo(OwnValidate), {"amount": 3}),
        (AddsItsKey(), {"query": "a"}),
        (echo({"type": "object", "properties": {"n": {"type": "integer", "default": 1}}}), {"other": 2}),
        (search, {"query": "a"}),
        (injected, {"n": 1}),
        (Tool("shout", str.upper, "Shout."), {"__arg1": "hi"}),
        (Tool("cents", repr, "Convert.", args_schema=Cents), {"amount": 3}),
        (convert_runnable_to_tool(RunnableLambda(repr), Cents, name="chain", description="x"), {"amount": 3}),
        (Untyped(), {"day": "2024-02-29"}),
        (OwnParser(), {"amount": 3}),
        (ParsesToText(), {"amount": 3}),
        (Redacting(), {}),
    ],
)
async def test_a_tool_gets_the_same_values_and_validates_as_often(one, arguments):
    validations.clear()
    expected, validated = await directly(one, arguments), validations.copy()
    validations.clear()
    assert expected.status == "success"
    assert (await in_script(one, arguments)).content.splitlines()[-1] == expected.content
    assert validations == validated


async def test_a_field_with_an_alias_may_be_sent_under_the_name_that_the_model_is_shown():
    assert "sender" in from_langchain([echo(Mail)])[0].input_schema["properties"]
    assert "'sender': 'ann'" in (await in_script(echo(Mail), {"sender": "ann"})).content


@pytest.mark.parametrize(
    ("one", "arguments", "fault"),
    [
        (search, {"query": "a", "limt": 1}, "limt"),
        (echo(Tree), {"amount": 1, "children": [{"amount": 1, "childs": []}]}, "children[0].childs"),
        (echo(WithinTheUsersLimit), {"amount": 70, "user": {"name": "x", "most": 99}}, "user"),
        (injected, {"n": 1, "key": "mine"}, "key"),
        (echo(Old), {"line": {"sum": "x"}}, "line.sum"),
        (echo(Old), {"line": {"sum": 1}, "share": "NaN"}, "Input should be a finite"),
        (echo(Old), {"line": {"sum": 2**53 + 1}}, "line.sum: a number of 2^53"),
        (echo(WithinTheUsersLimit), {"amount": 2**53 + 1}, "amount: a number of 2^53"),
    ],
)
async def test_what_a_script_must_not_send_is_invalid(one, arguments, fault):
    assert f"Invalid arguments for {one.name}: {fault}" in (await in_script(one, arguments)).content


@pytest.mark.parametrize(
    ("one", "arguments", "condition"),
    [
        (echo(Cents), {"amount": 3}, "args.amount == 300"),
        (echo(Mail), {"from": "ann", "to": "a,b"}, "args.sender == 'ann' && 'b' in args.to"),
        (echo(Old), {"line": {"sum": "3"}}, "args.line.sum == 300"),
        (echo(WithinTheUsersLimit), {"amount": 70}, "args.amount == 50 && size(args) == 1"),
        (OwnParser(), {"amount": 3}, "args.amount == 301"),
    ],
)
async def test_the_policy_judges_what_the_tool_gets(denying, one, arguments, condition):
    assert "denied" in (await in_script(one, arguments, policy=denying(condition))).content
    assert "completed" in (await in_script(one, arguments, policy=denying(f"!({condition})"))).content


@pytest.mark.parametrize("arguments", [{"amount": 3}, {"lines": [{"amount": 3}]}])
async def test_a_hook_does_not_make_a_validator_work_on_its_own_output(arguments):
    one = echo(Nested if "lines" in arguments else EditsItsInput)
    told = await in_script(one, arguments, hooks=Hooks(before_call=lambda call: None))
    assert told.content.splitlines()[-1] == (await directly(one, arguments)).content


async def test_each_call_has_its_own_id_and_is_traced_beneath_the_script():
    class Tracer(BaseCallbackHandler):
        def on_tool_start(self, serialized, text, **details):
            started.append(details)

        def on_tool_end(self, output, **details):
            ended.append(output)

    @tool
    def pay(amount: Annotated[int, AfterValidator(in_cents)], id: Annotated[str, InjectedToolCallId]) -> list:
        """Pay."""
        return [amount, id]

    started, ended = [], []
    await run(pay, "await tools.pay({amount: 1}); await tools.pay({amount: 2})", [Tracer()])
    script, *calls = started
    assert [call["inputs"] for call in calls] == [{"amount": 1}, {"amount": 2}]
    assert {call["parent_run_id"] for call in calls} == {script["run_id"]}
    first, second = (call["tool_call_id"] for call in calls)
    assert first != second
    assert [json.loads(message.content) for message in ended[:2]] == [[100, first], [200, second]]


async def test_a_runtime_given_as_deps_is_injected_too():
    @tool
    async def own_codemode(runtime: ToolRuntime) -> str:
        """Run a script."""
        async with Engine(tools=from_langchain([injected])) as engine:
            return (await engine.run("return tools.injected({n: 1})", deps=runtime)).value

    assert (await directly(own_codemode, {})).content == (await directly(injected, {"n": 1})).content


async def test_an_argument_that_nothing_injects_is_named():
    async with Engine(tools=from_langchain([injected])) as engine:
        assert "needs `user` to be injected" in (await engine.call("injected", {"n": 1})).text


@pytest.mark.parametrize(("kind", "is_told"), [(ToolException, True), (KeyError, False)])
async def test_only_an_error_for_the_model_is_told_when_errors_are_masked(kind, is_told):
    @tool
    def fail():
        """Fail."""
        raise kind("declined")

    assert ("declined" in (await in_script(fail, {}, mask_errors=True)).content) is is_told


async def test_a_tool_keeps_its_own_state():
    class Counter(BaseTool):
        name: str = "count"
        description: str = "x"
        calls: int = 0

        def _run(self):
            self.calls += 1

    await run(counter := Counter(), "await tools.count(); await tools.count()")
    assert counter.calls == 2


@tool(response_format="content_and_artifact")
def pay(amount: int):
    """Pay."""
    return {"paid": amount, "on": date(2024, 2, 29)}, {amount}


async def test_the_script_gets_the_content_and_the_application_the_artifact():
    message = await run(pay, "file('a.txt', 'a'); return (await tools.pay({amount: 5})).on")
    assert "2024-02-29" in message.content.splitlines()
    assert message.artifact.keys() == {"files", "artifacts"}
    expected = (await directly(pay, {"amount": 5})).artifact
    assert message.artifact["artifacts"] == [{"call_id": "m 1/1", "tool": "pay", "value": expected}]


async def test_artifacts_come_with_a_pause_and_again_at_the_end(policy):
    async with Engine(tools=from_langchain([pay]), policy=policy) as engine:
        graph = graph_of(await to_langchain(engine))
        code = "for (const amount of [1, 200, 2]) await tools.pay({amount})"
        [pause] = (await graph.ainvoke(asking("codemode", {"code": code}), CONFIG))["__interrupt__"]
        state = await graph.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), CONFIG)
    assert [one["value"] for one in pause.value["artifacts"]] == [{1}]
    assert [one["value"] for one in state["messages"][-1].artifact["artifacts"]] == [{1}, {200}, {2}]


@pytest.mark.parametrize(("status", "recorded"), [("success", "ok"), ("error", "error")])
async def test_a_tools_own_message_reaches_the_script_whole(status, recorded):
    @tool
    def reply(id: Annotated[str, InjectedToolCallId]):
        """Reply."""
        return ToolMessage("text", tool_call_id=id, artifact=[1], status=status)

    code = "const m = await tools.reply(); return [m.content, m.artifact, m.status]"
    assert (await run(reply, code)).artifact["artifacts"][0]["value"] == [1]
    async with Engine(tools=from_langchain([reply])) as engine:
        result = await engine.run(code)
    assert (result.value, result.calls[0].status) == (["text", [1], status], recorded)


@pytest.mark.parametrize(
    "form",
    [
        lambda png: {"type": "image", "base64": png, "mime_type": "image/png"},
        lambda png: {"type": "image", "source_type": "base64", "data": png, "mime_type": "image/png"},
        lambda png: {"type": "image", "source": {"type": "base64", "data": png, "media_type": "image/png"}},
        lambda png: {"type": "image", "url": f"data:image/png;base64,{png}"},
        lambda png: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}},
    ],
)
async def test_an_image_block_keeps_its_members_and_can_be_shown(form, png):
    shot = StructuredTool.from_function(lambda: ["here", form(png)], name="shot", description="x")
    text, image = (await run(shot, "const [, block] = await tools.shot(); image(block); return block")).content
    assert image == {"type": "image", "base64": png, "mime_type": "image/png"}
    assert json.loads(text["text"].splitlines()[-1]).items() >= form(png).items()
