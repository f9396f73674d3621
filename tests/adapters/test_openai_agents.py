import asyncio
import base64
import json
import subprocess
import sys
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Annotated

import pytest
from agents import (
    Agent,
    FunctionTool,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunState,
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
    set_tracing_disabled,
    tool_input_guardrail,
    tool_namespace,
    tool_output_guardrail,
)
from agents.mcp import MCPServerStdio, MCPUtil
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from agents.tool_context import ToolContext
from mcp.types import Tool as McpTool
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from toolweave import Context, Decision, Engine, Policy, ToolError, UsageError, tool
from toolweave.openai_agents import from_openai_agents, to_openai_agents

# The SDK would send traces to OpenAI.
set_tracing_disabled(True)

TWO_APPROVALS = "for (const amount of [1, 200, 300]) await tools.pay({amount}); return 'all paid'"
TOGETHER = "await Promise.allSettled([200, 300].map(amount => tools.pay({amount})))"
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@dataclass
class Account:
    owner: str = "ann"
    thread: str | None = None
    paid: list = field(default_factory=list)


@function_tool
def pay(ctx: RunContextWrapper[Account], amount: int) -> str:
    """Pay an amount.

    Args:
        amount: In whole dollars.
    """
    ctx.context.paid.append(amount)
    return f"{ctx.context.owner} paid {amount}"


def script(code, call_id="call_0"):
    return function_call("codemode", {"code": code}, call_id=call_id)


def amount_in(interruption):
    return json.loads(interruption.arguments)["amount"]


class Chat:
    """An agent whose model makes the turns that it is given, and then ends."""

    def __init__(self, tools, *, stream=False, reload=False, **config):
        self.account, self.turns = Account(), []
        self.model = ScriptedModel([ModelStep.respond(self._reply)] * 20)
        self.agent = Agent(name="clerk", model=self.model, tools=tools)
        self._stream, self._reload, self._config = stream, reload, RunConfig(**config)

    def _reply(self, call):
        return self.turns.pop(0) if self.turns else [assistant_message("done")]

    async def send(self, *turns):
        self.turns = [[script(one, f"call_{n}")] if isinstance(one, str) else one for n, one in enumerate(turns)]
        return await self.run("go", context=self.account)

    async def run(self, given, **options):
        """Give the amounts that wait for approval, or else what the model was last told."""
        if self._stream:
            self.result = Runner.run_streamed(self.agent, given, run_config=self._config, **options)
            async for _ in self.result.stream_events():
                pass
        else:
            self.result = await Runner.run(self.agent, given, run_config=self._config, **options)
        if self.result.interruptions:
            return sorted(map(amount_in, self.result.interruptions))
        self.told = [item["output"] for item in self.model.last_call.input if "output" in item]
        return self.told[-1]

    def save(self):
        return self.result.to_state().to_string(context_serializer=vars)

    async def decide(self, *kinds, saved=None):
        if saved or self._reload:
            state = await RunState.from_string(self.agent, saved or self.save(), context_override=self.account)
        else:
            state = self.result.to_state()
        for item, kind in zip(sorted(state.get_interruptions(), key=amount_in), kinds, strict=True):
            if kind in ("approve", "always"):
                state.approve(item, always_approve=kind == "always")
            elif kind:
                state.reject(item, rejection_message=kind)
        return await self.run(state)


@pytest.fixture
async def tools(policy):
    async with Engine(tools=from_openai_agents([pay]), policy=policy) as engine:
        yield await to_openai_agents(
            engine, principal=lambda ctx: {"user": ctx.context.owner}, conversation=lambda ctx: ctx.context.thread
        )


@pytest.fixture(params=["plain", "stream", "reload", "stream reload"])
def chat(tools, request):
    return Chat(tools, stream="stream" in request.param, reload="reload" in request.param)


async def told_of(code, *tools, **options):
    async with Engine(tools=from_openai_agents(tools), **options) as engine:
        return await Chat(await to_openai_agents(engine)).send(code)


async def result_of(code, *tools, **options):
    async with Engine(tools=from_openai_agents(tools), **options) as engine:
        return await engine.run(code, deps=Account())


async def test_scripts_call_the_agents_tools_with_its_context(chat, tools):
    assert "ann paid 5" in await chat.send("return tools.pay({amount: 5})")
    assert [one.name for one in tools] == ["codemode"]
    assert "Pay an amount" in tools[0].description and "In whole dollars" in tools[0].description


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


@pytest.mark.parametrize("arguments", ["{amount: 'x'}", "{amount: 1, ctx: {}}", "{amount: 1, _context: 1}", "{}"])
async def test_bad_arguments_reach_no_tool(tools, arguments):
    chat = Chat(tools)
    assert "Invalid arguments" in await chat.send(f"await tools.pay({arguments})") and not chat.account.paid


@pytest.mark.parametrize("arguments", ["{", "[]", "null", "", '{"code": 1}'])
async def test_a_models_malformed_call_is_told_to_it(tools, arguments):
    told = await Chat(tools).send([function_call("codemode", arguments, call_id="c")])
    assert "code" in told


async def test_arguments_are_validated_once_and_the_policy_judges_those(tmp_path):
    validated = []

    def in_cents(dollars):
        validated.append(dollars)
        return dollars * 100

    @function_tool
    def charge(amount: Annotated[int, AfterValidator(in_cents)]) -> int:
        return amount

    (file := tmp_path / "deny.toml").write_text('[[rule]]\ntools = "*"\nwhen = "args.amount > 100"\naction = "deny"')
    code = "return [await tools.charge({amount: '1'}), await tools.charge({amount: 2}).catch(e => e.message)]"
    allowed, denied = (await result_of(code, charge, policy=Policy.load(file))).value
    assert (allowed, validated) == (100, [1, 2]) and "denied" in denied


async def test_the_policy_knows_an_argument_by_its_name_in_the_schema(tmp_path):
    @function_tool
    def mail(sender: str = Field("me", alias="from")) -> str:
        return sender

    rule = """[[rule]]\ntools = "*"\nwhen = 'args.from == "boss"'\naction = "deny"\n"""
    (file := tmp_path / "deny.toml").write_text(rule)
    code = "return [await tools.mail({from: 'ann'}), await tools.mail({from: 'boss'}).catch(() => 'denied')]"
    assert (await result_of(code, mail, policy=Policy.load(file))).value == ["ann", "denied"]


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
async def test_images_reach_the_model(form):
    @function_tool
    def shot():
        return form(image_url=f"data:image/png;base64,{PNG}")

    text, image = await told_of("image(await tools.shot())", shot)
    assert text["type"] == "input_text" and image == {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{PNG}",
    }


async def test_data_that_resembles_an_image_is_left_alone():
    rows = [{"type": "image", "image_url": f"data:image/png;base64,{PNG}", "id": 1}, {"type": "file"}, {"type": []}]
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


async def test_the_store_belongs_to_the_conversation_and_its_principal(tools):
    chat, load = Chat(tools), "return 'is ' + load('k')"
    chat.account.thread = "one"
    await chat.send("store('k', 7)")
    assert "is 7" in await chat.send(load)
    for chat.account in (Account(thread="two"), Account(owner="bob", thread="one")):
        assert "is undefined" in await chat.send(load)


async def test_with_no_conversation_the_store_belongs_to_the_run(chat):
    load = "return 'is ' + load('k')"
    assert await chat.send("store('k', 7)", "store('k', load('k') + 1); await tools.pay({amount: 200})", load) == [200]
    assert "is 8" in await chat.decide("approve")
    assert "is undefined" in await chat.send(load)


@pytest.mark.parametrize(
    "rule", [{"after": "pay", "action": "deny"}, {"max_calls": 1, "per": "session", "action": "allow"}]
)
async def test_a_rule_about_earlier_scripts_needs_a_named_conversation(rule):
    async with Engine(tools=from_openai_agents([pay]), policy=Policy(rules=[{"tools": "pay", **rule}])) as engine:
        with pytest.raises(UsageError, match="`conversation` must give a name"):
            await to_openai_agents(engine)
        own = replace(pay, needs_approval=True)
        chat = Chat([own, *await to_openai_agents(engine, conversation=lambda ctx: ctx.context.thread)])
        with pytest.raises(UserError, match="`conversation` must give a name"):
            await chat.send("1")
        chat.account.thread = "one"
        direct = [function_call("pay", {"amount": 2}, call_id="own")]
        assert await chat.send("await tools.pay({amount: 1})", direct, "await tools.pay({amount: 3})") == [2]
        await chat.decide("approve")
    assert chat.account.paid == [1, 2]


async def test_a_repeated_call_id_is_a_new_call(tools):
    chat = Chat(tools)
    chat.account.thread = "one"
    for _ in range(2):
        await chat.send("await tools.pay({amount: 5})")
    assert chat.account.paid == [5, 5]


async def test_each_pause_is_an_interruption(chat):
    assert (await chat.send(TWO_APPROVALS), chat.account.paid) == ([200], [1])
    assert [item.name for item in chat.result.interruptions] == ["pay"]
    assert (await chat.decide("approve"), chat.account.paid) == ([300], [1, 200])
    assert "all paid" in await chat.decide("approve")
    assert chat.account.paid == [1, 200, 300] and len(chat.told) == 1
    assert chat.result.context_wrapper.usage.requests == len(chat.model.calls) == 2


async def test_a_script_may_pause_more_often_than_the_agent_has_turns(tools):
    chat = Chat(tools)
    await chat.send("for (let n = 0; n < 15; n++) await tools.pay({amount: 200 + n})")
    while chat.result.interruptions:
        await chat.decide("approve")
    assert chat.account.paid == list(range(200, 215))


async def test_after_a_rejection_the_model_learns_which_writes_stand(chat):
    await chat.send(TWO_APPROVALS)
    await chat.decide("approve")
    told = await chat.decide("Too much")
    assert chat.account.paid == [1, 200]
    assert "denied" in told and "Too much" in told and '"amount":200' in told.replace(" ", ""), told


async def test_always_approve_covers_no_call_that_was_not_shown(chat):
    await chat.send(TWO_APPROVALS, "await tools.pay({amount: 400})")
    assert await chat.decide("always") == [300]
    assert (await chat.decide("always"), chat.account.paid) == ([400], [1, 200, 300])


async def test_approving_a_tool_of_the_agents_own_approves_nothing_in_a_script(tools):
    chat = Chat([*tools, function_tool(pay.__wrapped__, needs_approval=True)])
    await chat.send([function_call("pay", {"amount": 150}, call_id="own")], TWO_APPROVALS)
    assert (await chat.decide("always"), chat.account.paid) == ([200], [150, 1])


async def test_an_answer_that_is_sent_twice_decides_nothing_more(chat):
    await chat.send(TWO_APPROVALS)
    first = chat.save()
    for kind in ("approve", "approve", "always", "No"):
        assert (await chat.decide(kind, saved=first), chat.account.paid) == ([300], [1, 200])
    assert "all paid" in await chat.decide("approve")
    assert "all paid" in await chat.decide("approve", saved=first)
    assert chat.account.paid == [1, 200, 300]


@pytest.mark.parametrize("other", ["approve", "No"])
async def test_two_answers_at_once_make_no_write_twice(tools, other):
    chat, twin = Chat(tools), Chat(tools)
    twin.account = chat.account
    await chat.send(TWO_APPROVALS)
    saved = chat.save()
    await asyncio.gather(chat.decide("approve", saved=saved), twin.decide(other, saved=saved))
    assert chat.account.paid in ([[1, 200]] if other == "approve" else [[1], [1, 200]])


@pytest.mark.parametrize(("kinds", "paid"), [(("No", "approve"), [300]), (("always", "No"), [200])])
async def test_parallel_calls_are_each_decided(chat, kinds, paid):
    assert await chat.send(TOGETHER) == [200, 300]
    await chat.decide(*kinds)
    assert chat.account.paid == paid


async def test_a_call_with_no_answer_interrupts_again(chat):
    await chat.send(TOGETHER)
    assert await chat.decide(None, None) == [200, 300]
    assert await chat.decide(None, "approve") == [200]
    assert "completed" in await chat.decide("No") and chat.account.paid == [300]


async def test_two_scripts_in_one_turn_pause_apart(chat):
    turn = [script(TWO_APPROVALS, "a"), script("await tools.pay({amount: 500})", "b"), script("return 'free'", "c")]
    assert await chat.send(turn) == [200, 500]
    assert await chat.decide("approve", None) == [300, 500]
    assert await chat.decide(None, "approve") == [300]
    await chat.decide("No")
    assert chat.account.paid == [1, 200, 500] and len(chat.told) == 3


async def test_the_runs_own_model_is_not_asked_about_a_pause(tools):
    model = ScriptedModel([[script("return tools.pay({amount: 200})")], [assistant_message("done")]])
    chat = Chat(tools, model=model)
    chat.model = model
    assert await chat.send() == [200]
    assert "ann paid 200" in await chat.decide("approve")


async def test_a_script_of_an_agent_that_is_a_tool_pauses_the_outer_agent(tools):
    inner = Chat(tools)
    inner.turns = [[script(TWO_APPROVALS)]]
    outer = Chat([inner.agent.as_tool("clerk", "Pays")], reload=True)
    assert await outer.send([function_call("clerk", {"input": "pay"}, call_id="c")]) == [200]
    assert await outer.decide("always") == [300]
    assert (await outer.decide("approve"), outer.account.paid) == ("done", [1, 200, 300])


async def test_codemode_itself_may_need_approval(tools):
    chat = Chat([replace(tools[0], needs_approval=True)], reload=True)
    chat.turns = [[script(TWO_APPROVALS)]]
    state = (await Runner.run(chat.agent, "go", context=chat.account)).to_state()
    assert not chat.account.paid
    state.approve(*state.get_interruptions(), always_approve=True)
    assert await chat.run(state) == [200]
    assert (await chat.decide("approve"), chat.account.paid) == ([300], [1, 200])


async def test_another_principal_cannot_answer(tools):
    chat = Chat(tools, reload=True)
    await chat.send(TWO_APPROVALS)
    chat.account.owner = "bob"
    assert "no longer there" in await chat.decide("approve") and chat.account.paid == [1]


async def test_a_state_that_lost_its_question_does_not_start_the_script_again(tools):
    chat = Chat(tools)
    await chat.send(TWO_APPROVALS)
    saved = chat.save().replace('"agent_run_state"', '"lost"')
    with pytest.raises(Exception, match="already executed"):
        await chat.decide("approve", saved=saved)
    assert chat.account.paid == [1]


async def pause_or_approve(folder, sessions):
    """Do one process's part of the test below."""
    saved = Path(folder, "state.json")
    async with Engine(tools=from_openai_agents([pay]), policy=Policy.load(Path(folder, "policy.toml"))) as engine:
        chat = Chat(await to_openai_agents(engine, sessions=sessions))
        told = await (chat.decide("approve", saved=saved.read_text()) if saved.exists() else chat.send(TWO_APPROVALS))
        saved.write_text(chat.save())
        return told, chat.account.paid


@pytest.mark.slow
@pytest.mark.usefixtures("policy")
async def test_a_pause_outlasts_its_process(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path, tmp_path / "sessions"], check=True)
    assert await pause_or_approve(tmp_path, tmp_path / "sessions") == ([300], [200])


@pytest.mark.usefixtures("policy")
@pytest.mark.parametrize("lasts", [True, False])
async def test_a_new_engine_goes_on_only_with_sessions(tmp_path, lasts):
    sessions = tmp_path / "sessions" if lasts else None
    assert await pause_or_approve(tmp_path, sessions) == ([200], [1])
    told, paid = await pause_or_approve(tmp_path, sessions)
    assert (told, paid) == ([300], [200]) if lasts else "no longer there" in told and not paid


async def test_a_direct_tool_pauses_too_and_keeps_its_schema(policy):
    @tool(name="pay", exposure="direct")
    async def direct(ctx: Context, amount: int, tags: dict[str, str] | None = None) -> str:
        return f"{ctx.deps.context.owner} paid {amount}"

    async with Engine(tools=[direct], policy=policy) as engine:
        chat = Chat(await to_openai_agents(engine), reload=True)
        assert chat.agent.tools[1].params_json_schema["required"] == ["amount"]
        assert await chat.send([function_call("pay", {"amount": 200}, call_id="c")]) == [200]
        assert "ann paid 200" in await chat.decide("approve")


async def test_calls_of_different_tools_are_answered_in_turn():
    named = [function_tool(pay.__wrapped__, name_override=name, needs_approval=True) for name in ("pay", "tip")]
    async with Engine(
        tools=from_openai_agents(tool_namespace(name="bank", description="Money", tools=named))
    ) as engine:
        chat = Chat(await to_openai_agents(engine), reload=True)
        assert await chat.send("await Promise.all([tools.bank_pay({amount: 1}), tools.bank_tip({amount: 2})])") == [
            1,
            2,
        ]
        assert [item.name for item in chat.result.interruptions] == ["bank.pay", "bank.tip"]
        assert await chat.decide("approve", None) == [2]
        assert "completed" in await chat.decide("approve") and sorted(chat.account.paid) == [1, 2]


async def over_ten(ctx, arguments, call_id):
    return arguments["amount"] > 10 and ctx.context.owner == "ann"


async def test_a_function_says_which_calls_need_approval_and_waives_none_of_the_policys(policy):
    async with Engine(
        tools=from_openai_agents([function_tool(pay.__wrapped__, needs_approval=over_ten)]), policy=policy
    ) as engine:
        chat = Chat(await to_openai_agents(engine))
        # The SDK asks about a value that validation changes, since the function would judge another.
        assert await chat.send("for (const amount of [1, 20, 2, '3']) await tools.pay({amount})") == [20]
        assert (await chat.decide("approve"), chat.account.paid) == (["3"], [1, 20, 2])
        chat.account = Account(owner="bob")
        assert (await chat.send("for (const amount of [20, 200]) await tools.pay({amount})")) == [200]


async def test_a_function_is_not_asked_about_masked_arguments():
    async def never(ctx, arguments, call_id):
        return False

    @function_tool(needs_approval=never)
    def login(amount: int, password: SecretStr) -> None:
        pytest.fail("not approved")

    assert await told_of("await tools.login({amount: 1, password: 'hunter2'})", login) == [1]


@pytest.mark.parametrize("needs_approval", [True, over_ten])
async def test_outside_an_agent_a_tool_still_needs_its_approval(needs_approval):
    guarded, code = function_tool(pay.__wrapped__, needs_approval=needs_approval), "return tools.pay({amount: 20})"
    assert "needs approval" in (await result_of(code, guarded)).text
    assert (await result_of(code, guarded, approver=lambda request: Decision("approve"))).value == "ann paid 20"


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


if __name__ == "__main__":
    assert asyncio.run(pause_or_approve(*sys.argv[1:])) == ([200], [1])
