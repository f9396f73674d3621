"""A tool of the OpenAI Agents SDK gets from a script what it gets from its agent."""

import asyncio
import base64
import json
from datetime import date
from typing import Annotated

import pytest
from agents import (
    Agent,
    FunctionTool,
    ToolCallOutputItem,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputFileContent,
    ToolOutputGuardrailTripwireTriggered,
    ToolOutputImage,
    ToolOutputText,
    ToolTimeoutError,
    UserError,
    WebSearchTool,
    function_tool,
    tool_input_guardrail,
    tool_namespace,
    tool_output_guardrail,
)
from agents.mcp import MCPServerStdio, MCPUtil
from agents.testing import ScriptedModel, assistant_message, function_call
from agents.tool_context import ToolContext
from mcp.types import Tool as McpTool
from pydantic import AfterValidator, BaseModel, Field

from adapters.openai_chat import Account, Chat, pay, result_of, told_of
from toolweave import Engine, ToolError, UsageError, tool
from toolweave.openai_agents import from_openai_agents, to_openai_agents


async def test_a_tool_gets_its_own_call_in_its_context():
    seen = []

    @function_tool
    async def look(ctx: ToolContext[Account], day: date) -> None:
        seen.append((ctx, day))

    inner = tool_namespace(name="diary", description="Days", tools=[look])
    async with Engine(tools=from_openai_agents(inner, read_only=["diary.look"])) as engine:
        chat = Chat(await to_openai_agents(engine), workflow_name="mine")
        await chat.send("for (const n of [1, 2]) await tools.diary_look({day: '2024-02-29'})")
    (first, day), (second, _) = seen
    assert day == date(2024, 2, 29) and json.loads(first.tool_arguments) == {"day": "2024-02-29"}
    assert first.qualified_tool_name == "diary.look" and first.tool_call.call_id == first.tool_call_id
    assert len({first.tool_call_id, second.tool_call_id, "call_0"}) == 3
    assert first.agent is chat.agent and first.run_config.workflow_name == "mine"
    assert first.context is chat.account and first.usage is chat.result.context_wrapper.usage


async def test_arguments_are_validated_once_and_the_policy_judges_those(denying):
    validated = []

    def in_cents(dollars):
        validated.append(dollars)
        return dollars * 100

    @function_tool
    def charge(amount: Annotated[int, AfterValidator(in_cents)]) -> int:
        return amount

    code = "return [await tools.charge({amount: '1'}), await tools.charge({amount: 2}).catch(e => e.message)]"
    allowed, denied = (await result_of(code, charge, policy=denying("args.amount > 100"))).value
    assert (allowed, validated) == (100, [1, 2]) and "denied" in denied


async def test_the_policy_knows_an_argument_by_its_name_in_the_schema(denying):
    @function_tool
    def mail(sender: str = Field("me", alias="from")) -> str:
        return sender

    code = "return [await tools.mail({from: 'ann'}), await tools.mail({from: 'boss'}).catch(() => 'denied')]"
    assert (await result_of(code, mail, policy=denying("args.from == 'boss'"))).value == ["ann", "denied"]


async def test_functions_of_every_form_keep_their_defaults():
    class Box(BaseModel):
        size: int = 3

    class Scale:
        async def __call__(self, value: int, /, *, by: int = 2) -> int:
            return value * by

    @function_tool(strict_mode=False)
    def spread(first: int, *rest: int, **named: int) -> list:
        return [first, rest, named]

    @function_tool
    def pack(box: Box, sender: str = Field("me", alias="from"), day: Annotated[date, Field(strict=True)] = date.min):
        return [box.size, sender, day.year]

    code = """return [await tools.Scale({value: 4}), await tools.spread({first: 1, rest: [2], named: {a: 3}}),
        await tools.pack({box: {}}), await tools.pack({box: {size: 1}, from: 'you', day: '2024-01-01'})]"""
    result = await result_of(code, function_tool(Scale()), spread, pack)
    assert result.value == [8, [1, [2], {"a": 3}], [3, "me", 1], [1, "you", 2024]], result.text


async def test_a_tool_that_was_built_by_hand_gets_checked_json():
    async def invoke(ctx, arguments):
        return [ctx.context.owner, json.loads(arguments)]

    echo = FunctionTool("echo", "", {"type": "object", "properties": {"n": {"type": "integer"}}}, invoke)
    result = await result_of("return [await tools.echo({n: 1}), await tools.echo({n: '1'}).catch(() => 0)]", echo)
    assert result.value == [["ann", {"n": 1}], 0]


def broken():
    raise ValueError("password=hunter2")


def wrapped_by_hand(inner):
    async def invoke(ctx, arguments):
        return await inner.on_invoke_tool(ctx, arguments)

    return FunctionTool(inner.name, "", inner.params_json_schema, invoke)


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (function_tool(broken), "An error occurred"),
        (function_tool(broken, failure_error_function=lambda ctx, error: f"{ctx.context.owner} cannot"), "ann cannot"),
        (wrapped_by_hand(function_tool(broken)), "An error occurred"),
    ],
)
async def test_an_error_that_the_sdk_gives_as_a_result_fails_the_call(failing, message):
    result = await result_of("await tools.broken()", failing)
    assert [call.status for call in result.calls] == ["error"]
    assert message in result.text and "hunter2" not in result.text


async def test_a_hidden_error_is_logged_and_a_tool_error_is_told(caplog):
    @function_tool
    def refuse():
        raise ToolError("Not today")

    result = await result_of("await tools.broken().catch(() => tools.refuse())", function_tool(broken), refuse)
    assert "Not today" in result.text
    assert [str(record.exc_info[1]) for record in caplog.records] == ["password=hunter2"]


async def slow():
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "timed out after"), ({"timeout_error_function": lambda ctx, e: "Too slow"}, "Too slow")],
)
async def test_a_write_that_times_out_is_uncertain(options, message):
    result = await result_of("await tools.slow()", function_tool(slow, timeout=0.01, **options))
    assert [call.status for call in result.calls] == ["uncertain"] and message in result.text


async def test_a_result_is_held_to_its_output_type():
    class Public(BaseModel):
        name: str

    @function_tool(output_type=Public)
    def user(valid: bool):
        return {"name": "ann", "password_hash": "x"} if valid else {"password_hash": "hunter2"}

    result = await result_of("text(await tools.user({valid: true})); await tools.user({valid: false})", user)
    assert [call.status for call in result.calls] == ["ok", "uncertain"]
    assert "ann" in result.text and "password_hash" not in result.text


async def test_guardrails_reject_arguments_and_results():
    ran = []

    @tool_input_guardrail
    def no_sevens(data):
        if json.loads(data.context.tool_arguments)["n"] == 7:
            return ToolGuardrailFunctionOutput.reject_content("No sevens")
        return ToolGuardrailFunctionOutput.allow()

    @tool_output_guardrail
    async def no_keys(data):
        if data.output == "key-8":
            return ToolGuardrailFunctionOutput.reject_content("It held a key")
        return ToolGuardrailFunctionOutput.allow()

    @function_tool(tool_input_guardrails=[no_sevens], tool_output_guardrails=[no_keys])
    def issue(n: int) -> str:
        ran.append(n)
        return f"key-{n}"

    result = await result_of("for (const n of [6, 7, 8]) text(await tools.issue({n}).catch(e => e.message))", issue)
    assert ran == [6, 8] and [call.status for call in result.calls] == ["ok", "error", "uncertain"]
    assert all(part in result.text for part in ("key-6", "No sevens", "It held a key")) and "key-8" not in result.text


def trip(data):
    return ToolGuardrailFunctionOutput.raise_exception()


@pytest.mark.parametrize(
    ("function", "options", "error"),
    [
        (broken, {"tool_input_guardrails": [tool_input_guardrail(trip)]}, ToolInputGuardrailTripwireTriggered),
        (lambda: 1, {"tool_output_guardrails": [tool_output_guardrail(trip)]}, ToolOutputGuardrailTripwireTriggered),
        (slow, {"timeout": 0.01, "timeout_behavior": "raise_exception"}, ToolTimeoutError),
        (broken, {"failure_error_function": None}, UserError),
    ],
)
async def test_what_ends_the_agents_run_cannot_be_caught_by_a_script(function, options, error, tmp_path):
    after = []

    @tool
    async def carry_on() -> None:
        after.append(1)

    fatal = function_tool(function, name_override="fatal", **options)
    with pytest.raises(error):
        await Chat([fatal]).send([function_call("fatal", {}, call_id="c")])
    async with Engine(tools=[carry_on, *from_openai_agents([fatal])]) as engine:
        with pytest.raises(error):
            await Chat(await to_openai_agents(engine, sessions=tmp_path)).send(
                "await tools.fatal().catch(() => tools.carry_on())"
            )
        [file] = tmp_path.glob("*.jsonl")
        assert not after and not await engine.unfinished(await engine.session(file))


async def test_a_tool_that_is_not_enabled_does_not_run():
    never = function_tool(lambda: "ran", name_override="never", is_enabled=False)
    bobs = function_tool(lambda: "ran", name_override="bobs", is_enabled=lambda ctx, agent: ctx.context.owner == "bob")
    async with Engine(tools=from_openai_agents([never, bobs])) as engine:
        chat = Chat(await to_openai_agents(engine))
        assert "never(" not in chat.agent.tools[0].description and "bobs(" in chat.agent.tools[0].description
        assert "failed" in await chat.send("return tools.never()")
        assert "not enabled" in await chat.send("return tools.bobs()")
        chat.account.owner = "bob"
        assert "\nran" in await chat.send("return tools.bobs()")


async def test_an_agent_is_a_tool_too():
    def helper(name, step, tools=()):
        return Agent(name=name, model=ScriptedModel([step]), tools=list(tools)).as_tool(name, "Helps")

    guarded = function_tool(lambda: pytest.fail("not approved"), name_override="guarded", needs_approval=True)
    helpers = [
        helper("works", [assistant_message("bonjour")]),
        helper("fails", ValueError("hunter2")),
        helper("asks", [function_call("guarded", {}, call_id="g")], [guarded]),
    ]
    code = "for (const name of ['works', 'fails', 'asks']) text(await tools[name]({input: 'hi'}).catch(e => `!${e}`))"
    told = await told_of(code, *helpers)
    assert "bonjour" in told and told.count("!") == 2 and "only outside a script" in told and "hunter2" not in told


@pytest.mark.parametrize("form", [ToolOutputImage, lambda **members: {"type": "image", **members}])
async def test_images_reach_the_model(form, png):
    @function_tool
    def shot():
        return form(image_url=f"data:image/png;base64,{png}")

    text, image = await told_of("image(await tools.shot())", shot)
    assert text["type"] == "input_text" and image == {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{png}",
    }


async def test_data_that_resembles_an_image_is_left_alone(png):
    rows = [{"type": "image", "image_url": f"data:image/png;base64,{png}", "id": 1}, {"type": "file"}, {"type": []}]
    assert (await result_of("return tools.rows()", function_tool(lambda: rows, name_override="rows"))).value == rows


async def test_files_reach_the_application_and_not_the_model():
    data = base64.b64encode(b"\0kept").decode()

    @function_tool
    def report():
        return [ToolOutputText(text="See"), ToolOutputFileContent(file_data=data, filename="a #1.bin")]

    async with Engine(tools=from_openai_agents([report])) as engine:
        chat = Chat(await to_openai_agents(engine))
        told = await chat.send("const [words, attached] = await tools.report(); file(attached); return words.text")
    [item] = [item for item in chat.result.new_items if isinstance(item, ToolCallOutputItem)]
    assert [(one["name"], one["data"]) for one in item.custom_data["files"]] == [("a #1.bin", data)]
    assert "See" in told and data not in str(chat.model.last_call.input)


async def test_custom_data_reaches_the_application_across_a_pause(policy):
    noting = function_tool(pay.__wrapped__, custom_data_extractor=lambda data: {"receipt": data.output})
    async with Engine(tools=from_openai_agents([noting]), policy=policy) as engine:
        chat = Chat(await to_openai_agents(engine), reload=True)
        await chat.send("for (const amount of [1, 200]) await tools.pay({amount})")
        assert "receipt" not in await chat.decide("approve")
    [item] = [item for item in chat.result.new_items if isinstance(item, ToolCallOutputItem)]
    assert [one["value"]["receipt"] for one in item.custom_data["artifacts"]] == ["ann paid 1", "ann paid 200"]


async def test_mistakes_are_named():
    served = McpTool(name="far", input_schema={"type": "object"})
    served = MCPUtil.to_function_tool(served, MCPServerStdio({"command": "never-started"}), False)
    for given, options, message in [
        ([pay], {"read_only": ["py"]}, "'py'"),
        ([pay], {"read_only": "pay"}, "list of names"),
        ([WebSearchTool()], {}, "WebSearchTool"),
        ([broken], {}, "only a FunctionTool"),
        ([served], {}, "Engine\\(mcp"),
    ]:
        with pytest.raises(UsageError, match=message):
            from_openai_agents(given, **options)
    with pytest.raises(UsageError, match="`conversation` takes a function"):
        await to_openai_agents(Engine(), conversation="one")
