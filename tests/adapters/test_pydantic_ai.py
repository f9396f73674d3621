import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import date

import pytest
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    ToolApproved,
    ToolCallPart,
)
from pydantic_ai.capabilities import Hooks, PrepareTools
from pydantic_ai.models.function import FunctionModel

from toolweave import Engine, UsageError
from toolweave.pydantic_ai import CodeMode

TWO_APPROVALS = "for (const amount of [1, 200, 300]) await tools.pay({amount}); return 'all paid'"
toolset = FunctionToolset()
tenant = ContextVar("tenant", default=None)


@dataclass
class Account:
    owner: str = "ann"
    paid: list = field(default_factory=list)


@toolset.tool
def pay(ctx: RunContext[Account], amount: int) -> str:
    """Pay an amount."""
    if amount < 0:
        raise ModelRetry("The amount must be positive")
    ctx.deps.paid.append(amount)
    return f"{ctx.deps.owner} paid {amount}"


@toolset.tool_plain
async def weekday(day: date) -> str:
    return day.strftime("%A")


@toolset.tool_plain
def who(share: float = 1) -> str:
    return f"tenant {tenant.get()}"


@toolset.tool_plain(requires_approval=True)
def close_account() -> None: ...


def agent(offered=None, capabilities=(), wrap=lambda toolset: toolset, **options):
    """Its model runs the user's prompt as a script, and repeats the result."""

    def reply(messages, info):
        if offered is not None:
            offered.update({tool.name: tool.description for tool in info.function_tools})
        last = messages[-1].parts[-1]
        if last.part_kind == "user-prompt":
            return ModelResponse([ToolCallPart("codemode", {"code": last.content}, tool_call_id="call_0")])
        return ModelResponse([TextPart(str(last.content))])

    return Agent(
        FunctionModel(reply),
        toolsets=[wrap(CodeMode(toolset, **options))],
        capabilities=capabilities,
        output_type=[str, DeferredToolRequests],
    )


async def answer(agent, paused, account, is_approved=True):
    history = ModelMessagesTypeAdapter.validate_json(paused.all_messages_json())
    results = DeferredToolResults(approvals={call.tool_call_id: is_approved for call in paused.output.approvals})
    return await agent.run(message_history=history, deferred_tool_results=results, deps=account)


def waiting(paused):
    return [call["arguments"]["amount"] for call in paused.output.metadata["call_0"]["calls"]]


async def test_scripts_call_the_agents_tools_with_its_deps():
    code = "return [await tools.pay({amount: 5}), await tools.weekday({day: '2024-02-29'})]"
    result = await agent(offered := {}).run(code, deps=Account())
    assert "ann paid 5" in result.output and "Thursday" in result.output
    assert offered.keys() == {"codemode", "close_account"}
    assert "Pay an amount" in offered["codemode"]


def test_it_works_in_blocking_runs():
    one = agent()
    assert [f"paid {n}" in one.run_sync(f"tools.pay({{amount: {n}}})", deps=Account()).output for n in (1, 2)] == [
        True
    ] * 2


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("tools.pay({amount: 'x'})", "amount"),
        ("tools.pay({amount: -1})", "must be positive"),
        ("tools.close_account({})", "close_account"),
    ],
)
async def test_a_failed_call_is_told_to_the_model(code, expected):
    output = (await agent().run(code, deps=(account := Account()))).output
    assert "failed" in output and expected in output and not account.paid


async def test_the_store_belongs_to_the_conversation():
    one, read = agent(), "return 'is ' + load('k')"
    first = await one.run("store('k', 7)")
    assert "is 7" in (await one.run(read, message_history=first.all_messages())).output
    assert "is undefined" in (await one.run(read)).output


@pytest.mark.parametrize("is_stored", [False, True])
async def test_each_pause_is_a_deferred_approval(is_stored, policy, tmp_path):
    kept, account = agent(engine=Engine(policy=policy)), Account()

    def current():
        return agent(engine=Engine(policy=policy), sessions=tmp_path / "sessions") if is_stored else kept

    first = await current().run(TWO_APPROVALS, deps=account)
    assert (waiting(first), account.paid) == ([200], [1])
    second = await answer(current(), first, account)
    assert (waiting(second), account.paid) == ([300], [1, 200])
    assert "all paid" in (await answer(current(), second, account)).output
    assert account.paid == [1, 200, 300]


async def test_an_answer_sent_twice_does_not_approve_the_next_call(policy):
    one, account = agent(engine=Engine(policy=policy)), Account()
    first = await one.run(TWO_APPROVALS, deps=account)
    await answer(one, first, account)
    await answer(one, first, account)
    assert account.paid == [1, 200]


@pytest.mark.parametrize("refusal", [False, ToolApproved(override_args={"code": "1"})])
async def test_a_denial_or_a_changed_script_ends_the_run_and_tells_what_stands(policy, refusal):
    one, account = agent(engine=Engine(policy=policy)), Account()
    paused = await one.run(TWO_APPROVALS, deps=account)
    assert '{"amount":1}' in (await answer(one, paused, account, refusal)).output
    await answer(one, paused, account)
    assert account.paid == [1]


async def test_an_approval_of_a_lost_run_repeats_nothing(policy):
    paused = await agent(engine=Engine(policy=policy)).run(TWO_APPROVALS, deps=(account := Account()))
    assert "no longer there" in (await answer(agent(engine=Engine(policy=policy)), paused, account)).output
    assert account.paid == [1]


async def test_a_whole_script_may_need_approval():
    one, account = agent(wrap=CodeMode.approval_required), Account()
    await answer(one, await one.run("tools.pay({amount: 1})", deps=account), account)
    assert account.paid == [1]


async def test_the_agents_own_guards_hold_in_scripts():
    seen = []

    async def before(ctx, *, call, tool_def, args):
        seen.append(call.tool_name)
        return args

    async def hide(ctx, definitions):
        return [one for one in definitions if one.name != "pay"]

    one = agent(capabilities=[PrepareTools(hide), Hooks(before_tool_execute=before)])
    await one.run("await tools.weekday({day: '2024-02-29'}); tools.pay({amount: 1})", deps=(account := Account()))
    assert (seen, account.paid) == (["codemode", "weekday"], [])


def test_read_only_is_not_searched_as_text():
    with pytest.raises(UsageError, match="list of names"):
        CodeMode(toolset, read_only="pay_status")


async def test_each_caller_keeps_its_context_variables():
    async def ask(name):
        tenant.set(name)
        return (await shared.run("return tools.who()")).output[-8:]

    async with agent() as shared:
        assert await asyncio.gather(*map(ask, "ABC")) == [f"tenant {name}" for name in "ABC"]


async def test_text_does_not_become_nan():
    assert "finite" in (await agent().run("await tools.who({share: 'NaN'})")).output


@pytest.mark.parametrize("is_approved", [True, False])
async def test_a_file_is_metadata_and_no_part_of_the_content(policy, is_approved):
    one, account = agent(engine=Engine(policy=policy)), Account()
    paused = await one.run("file('a.png', new Uint8Array([0, 1, 2])); await tools.pay({amount: 200})", deps=account)
    done = await answer(one, paused, account, is_approved)
    [part] = ModelMessagesTypeAdapter.validate_json(done.all_messages_json())[-2].parts
    assert part.metadata == {"files": [{"name": "a.png", "mime_type": "image/png", "data": "AAEC"}]}
    assert isinstance(part.content, str) and "AAEC" not in part.content
