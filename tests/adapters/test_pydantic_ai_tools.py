"""A pydantic-ai tool is called by its agent and by a script, and must not be able to tell the difference."""

import asyncio
import base64
import json
import warnings
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field
from pydantic_ai import (
    Agent,
    BinaryContent,
    BinaryImage,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ImageUrl,
    ModelResponse,
    ModelRetry,
    RunContext,
    RunUsage,
    TextPart,
    Tool,
    ToolCallPart,
    ToolFailed,
    ToolReturn,
    UsageLimitExceeded,
    UsageLimits,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.tool_manager import ToolManager

from toolweave import Engine, Hooks, tool
from toolweave.pydantic_ai import CodeMode

validations = []


def agent_of(toolsets, *steps):
    """Its model makes the calls of each step in turn, and then repeats the last result."""

    def reply(messages, info):
        step = sum(isinstance(message, ModelResponse) for message in messages)
        if step < len(steps):
            return ModelResponse([ToolCallPart(name, json.dumps(arguments)) for name, arguments in steps[step]])
        return ModelResponse([TextPart(str(messages[-1].parts[0].content))])

    return Agent(FunctionModel(reply), toolsets=toolsets, output_type=[str, DeferredToolRequests])


def script(code):
    return [("codemode", {"code": code})]


def scripted(tools, *codes, **options):
    return agent_of([CodeMode(FunctionToolset(tools), engine=Engine(**options))], *map(script, codes))


def in_cents(dollars):
    validations.append(dollars)
    return dollars * 100


Cents = Annotated[int, AfterValidator(in_cents)]


class Order(BaseModel):
    amount: Cents
    sender: str = Field("ann", alias="from")


def plain(amount: Cents, day: date = None, **rest: int):  # noqa: RUF013
    return repr([amount, day, rest])


def one_model(order: Order):
    return repr(order)


def about_the_call(ctx: RunContext, amount: Cents):
    return repr([ctx.tool_name, ctx.retry, ctx.max_retries, ctx.last_attempt, bool(ctx.tool_call_id)])


def check(ctx, amount):
    validations.append((ctx.tool_name, ctx.max_retries, amount))


@pytest.mark.parametrize(
    ("one", "arguments"),
    [
        (Tool(plain), {"amount": "3", "more": 1}),
        (Tool(one_model), {"amount": 3, "from": "bob"}),
        (Tool(about_the_call, max_retries=4, args_validator=check), {"amount": 3}),
        (Tool.from_schema(lambda **given: repr(given), "loose", "x", {"type": "object"}), {"n": "1"}),
    ],
)
async def test_a_tool_gets_the_same_values_and_validates_as_often(one, arguments):
    validations.clear()
    expected = await agent_of([FunctionToolset([one])], [(one.name, arguments)]).run("go")
    validated = validations.copy()
    validations.clear()
    result = await scripted([one], f"return tools.{one.name}({json.dumps(arguments)})").run("go")
    assert (result.output.splitlines()[-1], validations) == (expected.output, validated)


@pytest.mark.parametrize("condition", ["args.amount == 300 && args.from == 'ann'", "args.order.amount == 300"])
async def test_the_policy_reads_a_lone_model_by_its_fields_or_by_its_parameter(denying, condition):
    for when, told in [(condition, "denied"), (f"!({condition})", "completed")]:
        result = await scripted([one_model], "tools.one_model({amount: 3})", policy=denying(when)).run("go")
        assert told in result.output


async def test_a_script_reaches_a_tool_that_is_loaded_on_demand():
    result = await scripted([Tool(plain, defer_loading=True)], "return tools.plain({amount: 1})").run("go")
    assert "[100, None, {}]" in result.output


async def test_retries_are_counted_across_scripts_until_a_success():
    def flaky(ctx: RunContext):
        seen.append(ctx.retry)
        if not ctx.last_attempt:
            raise ModelRetry("again")

    seen, one = [], Tool(flaky, max_retries=2)
    await agent_of([FunctionToolset([one])], *[[("flaky", {})]] * 4).run("go")
    expected, seen = seen, []
    await scripted([one], *["for (const _ of 'ab') await tools.flaky().catch(() => {})"] * 2).run("go")
    assert seen == expected == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ModelRetry("again"), "ModelRetry: again"),
        (ToolFailed("gone"), "ToolFailed: gone"),
        (CallDeferred(), "fail defers its result"),
        (None, "ModelRetry: Timed out"),
    ],
)
async def test_an_error_for_the_model_reaches_the_script(error, told):
    async def fail():
        raise error or await asyncio.Event().wait()

    one = Tool(fail, timeout=None if error else 0.01)
    agent = scripted([one], "return tools.fail().catch(e => e.message)", mask_errors=True)
    assert told in (await agent.run("go")).output


@dataclass
class Page:
    picture: BinaryContent


class Report(BaseModel):
    pages: list[BinaryContent]


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda one: one, ""),
        (lambda one: BinaryImage(one.data, media_type=one.media_type), ""),
        (lambda one: ImageUrl(one.data_uri), ""),
        (lambda one: ["text", {"in": (one,)}], "[1].in[0]"),
        (lambda one: ToolReturn([Page(one)]), "[0].picture"),
        (lambda one: Report(pages=[one]), ".pages[0]"),
    ],
)
async def test_an_image_can_be_shown_from_any_depth(png, wrap, path):
    picture = BinaryContent(base64.b64decode(png), media_type="image/png")
    result = await scripted([Tool(lambda: wrap(picture), name="shot")], f"image((await tools.shot()){path})").run("go")
    assert [one.data for one in result.all_messages()[-2].parts[-1].content] == [picture.data]


async def test_binary_content_keeps_its_members_and_can_be_handed_over():
    one = Tool(lambda: BinaryContent(b"\xff\xfe", media_type="audio/wav"), name="sound")
    result = await scripted([one], "const sound = await tools.sound(); file('a.wav', sound); return sound").run("go")
    members = {"data": "//4=", "media_type": "audio/wav", "vendor_metadata": None, "kind": "binary"}
    [returned] = (json.loads(line) for line in result.output.splitlines() if line.startswith("{"))
    assert returned.items() >= members.items()
    assert result.all_messages()[-2].parts[0].metadata["files"][0]["data"] == "//4="


def pay(amount: int):
    return ToolReturn(amount, content=[f"receipt {amount}", ImageUrl("https://example.com/a.png")], metadata={amount})


async def test_each_part_of_a_tool_return_goes_where_the_agent_would_send_it():
    direct = await agent_of([FunctionToolset([pay])], [("pay", {"amount": 5})]).run("go")
    result = await scripted([pay], "return 1 + await tools.pay({amount: 5})").run("go")
    (returned, content), (expected, expected_content) = (one.all_messages()[-2].parts for one in (result, direct))
    assert returned.content.splitlines()[-1] == "6"
    assert content.content == expected_content.content
    assert [(one["tool"], one["value"]) for one in returned.metadata["artifacts"]] == [("pay", expected.metadata)]


async def test_the_model_gets_no_content_of_a_result_that_a_hook_withheld():
    def withhold(call):
        raise ValueError("private")

    result = await scripted([pay], "tools.pay({amount: 5})", hooks=Hooks(after_call=withhold)).run("go")
    assert len(result.all_messages()[-2].parts) == 1


async def test_the_content_of_many_calls_is_cut_with_a_word():
    result = await scripted([pay], "for (let amount = 0; amount < 25; amount++) await tools.pay({amount})").run("go")
    note, *receipts = (one for one in result.all_messages()[-2].parts[1].content if isinstance(one, str))
    assert "5 more" in note and receipts == [f"receipt {n}" for n in range(5, 25)]


async def answer(agent, paused, is_approved=True, **options):
    results = DeferredToolResults(approvals={call.tool_call_id: is_approved for call in paused.output.approvals})
    return await agent.run(message_history=paused.all_messages(), deferred_tool_results=results, **options)


@pytest.mark.parametrize(("is_approved", "expected"), [(True, [{1}, {200}]), (False, [{1}])])
async def test_metadata_comes_with_a_pause_and_again_at_the_end(policy, is_approved, expected):
    agent = scripted([pay], "for (const amount of [1, 200]) await tools.pay({amount})", policy=policy)
    paused = await agent.run("go")
    [metadata] = paused.output.metadata.values()
    assert [one["value"] for one in metadata["artifacts"]] == [{1}]
    returned = (await answer(agent, paused, is_approved)).all_messages()[-2].parts[0]
    assert [one["value"] for one in returned.metadata["artifacts"]] == expected


class Outbox:
    def __init__(self):
        self.sent, self.running, self.overlaps = [], [], []

    async def send(self, amount: int):
        self.running.append(amount)
        self.overlaps.append(self.running.copy())
        await asyncio.sleep(0.01)
        self.running.remove(amount)
        if amount < 0:
            raise ModelRetry("negative")
        self.sent.append(amount)


def at_most(calls):
    return UsageLimits(tool_calls_limit=calls)


@pytest.mark.parametrize(
    "code",
    [
        "for (const amount of [1, 2, 3, 4, 5]) await tools.send({amount})",
        "for (const amount of [1, 2, 3, 4, 5]) await tools.send({amount}).catch(() => {})",
        "await Promise.all([1, 2, 3, 4, 5].map(amount => tools.send({amount})))",
        "await Promise.allSettled([-1, 1, -2, 2, 3, 4, 5].map(amount => tools.send({amount})))",
    ],
)
async def test_the_limit_on_tool_calls_counts_the_script_and_its_calls(code):
    outbox, usage = Outbox(), RunUsage()
    with pytest.raises(UsageLimitExceeded, match="tool_calls_limit of 4"):
        await scripted([outbox.send], code).run("go", usage_limits=at_most(4), usage=usage)
    assert (sorted(outbox.sent), usage.tool_calls) == ([1, 2, 3], 3)


async def test_a_script_may_use_the_whole_limit():
    code = "await Promise.all([1, 2, 3].map(amount => tools.send({amount})))"
    assert (await scripted([Outbox().send], code).run("go", usage_limits=at_most(4))).usage.tool_calls == 4


async def test_parallel_scripts_and_direct_calls_share_the_limit():
    outbox, code = Outbox(), "await Promise.all([1, 2, 3].map(amount => tools.send({amount})))"
    toolsets = [CodeMode(FunctionToolset([outbox.send])), FunctionToolset([Tool(outbox.send, name="direct")])]
    with pytest.raises(UsageLimitExceeded):
        await agent_of(toolsets, [*script(code) * 2, ("direct", {"amount": 9})]).run("go", usage_limits=at_most(6))
    assert len(outbox.sent) == 4


async def test_calls_before_a_pause_count_once(policy):
    outbox, code = Outbox(), "for (const amount of [1, 2, 200, 3, 4]) await tools.pay({amount})"
    agent = scripted([Tool(outbox.send, name="pay")], code, policy=policy)
    paused = await agent.run("go", usage_limits=at_most(5))
    with pytest.raises(UsageLimitExceeded):
        await answer(agent, paused, usage=paused.usage, usage_limits=at_most(5))
    assert outbox.sent == [1, 2, 200, 3]


async def test_an_inner_agent_shares_the_usage_and_its_limit_ends_the_run():
    outbox = Outbox()
    inner = agent_of([FunctionToolset([outbox.send])], [("send", {"amount": 1})])

    async def delegate(ctx: RunContext):
        await inner.run("go", usage=ctx.usage, usage_limits=ctx.usage_limits)

    direct = await agent_of([FunctionToolset([delegate])], [("delegate", {})]).run("go")
    agent = scripted([delegate], "await tools.delegate().catch(() => {})")
    usage = (await agent.run("go", usage_limits=at_most(3))).usage
    assert (usage.requests, usage.tool_calls) == (direct.usage.requests, direct.usage.tool_calls + 1)
    with pytest.raises(UsageLimitExceeded):
        await agent.run("go", usage_limits=at_most(2))
    assert outbox.sent == [1, 1]


async def test_a_sequential_tool_runs_alone():
    outbox = Outbox()
    code = "await Promise.all([tools.send, tools.send, tools.alone, tools.send].map((f, n) => f({amount: n + 1})))"
    await scripted([outbox.send, Tool(outbox.send, name="alone", sequential=True)], code).run("go")
    assert outbox.overlaps == [[1], [1, 2], [3], [4]]


async def test_a_write_that_still_waits_for_its_turn_is_not_uncertain():
    async def hang():
        await asyncio.Event().wait()

    async def stop():
        return "stop"

    tools = FunctionToolset([Tool(hang, sequential=True), Outbox().send])
    toolset = CodeMode(tools, engine=Engine(tools=[tool(stop)]), read_only=["hang"])
    code = "await Promise.all([tools.hang(), tools.send({amount: 1}), tools.stop().then(why => { throw why })])"
    told = (await agent_of([toolset], script(code)).run("go")).output
    assert "failed" in told and "uncertain" not in told, told


async def test_every_tool_runs_alone_in_the_sequential_mode():
    outbox = Outbox()
    with ToolManager.parallel_execution_mode("sequential"):
        await scripted([outbox.send], "await Promise.all([1, 2].map(amount => tools.send({amount})))").run("go")
    assert outbox.overlaps == [[1], [2]]


async def hidden(ctx, definition):
    return None


@pytest.mark.parametrize(
    ("toolset", "right", "wrong"),
    [
        (FunctionToolset([pay]), "pay", "pya"),
        (FunctionToolset([Tool(pay, prepare=hidden)]), "pay", "pya"),
        (FunctionToolset([pay]).filtered(lambda ctx, one: False).prefixed("bank"), "bank_pay", "pay"),
        (FunctionToolset([pay]).renamed({"settle": "pay"}).filtered(lambda ctx, one: False), "settle", "pay"),
    ],
)
async def test_a_read_only_name_that_matches_no_tool_gets_one_warning(toolset, right, wrong):
    agent = agent_of([CodeMode(toolset, read_only=[right, wrong])], script("1"))
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as given:
        await agent.run("go")
        await agent.run("go")
    assert [str(one.message) for one in given] == [f"`read_only` names {wrong!r}, which is none of the toolset's tools"]
