"""Scripts as a tool of the OpenAI Agents SDK: their conversations, pauses and approvals."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from agents import (
    Runner,
    UserError,
    function_tool,
    tool_namespace,
)
from agents.testing import ScriptedModel, assistant_message, function_call
from pydantic import SecretStr

from adapters.openai_chat import Account, Chat, pay, result_of, script, told_of
from toolweave import Context, Decision, Engine, Policy, UsageError, tool
from toolweave.openai_agents import from_openai_agents, to_openai_agents

TWO_APPROVALS = "for (const amount of [1, 200, 300]) await tools.pay({amount}); return 'all paid'"
TOGETHER = "await Promise.allSettled([200, 300].map(amount => tools.pay({amount})))"


@pytest.fixture
async def tools(policy):
    async with Engine(tools=from_openai_agents([pay]), policy=policy) as engine:
        yield await to_openai_agents(
            engine, principal=lambda ctx: {"user": ctx.context.owner}, conversation=lambda ctx: ctx.context.thread
        )


@pytest.fixture(params=["plain", "stream", "reload", "stream reload"])
def chat(tools, request):
    return Chat(tools, stream="stream" in request.param, reload="reload" in request.param)


async def test_scripts_call_the_agents_tools_with_its_context(chat, tools):
    assert "ann paid 5" in await chat.send("return tools.pay({amount: 5})")
    assert [one.name for one in tools] == ["codemode"]
    assert "Pay an amount" in tools[0].description and "In whole dollars" in tools[0].description


@pytest.mark.parametrize("arguments", ["{amount: 'x'}", "{amount: 1, ctx: {}}", "{amount: 1, _context: 1}", "{}"])
async def test_bad_arguments_reach_no_tool(tools, arguments):
    chat = Chat(tools)
    assert "Invalid arguments" in await chat.send(f"await tools.pay({arguments})") and not chat.account.paid


@pytest.mark.parametrize("arguments", ["{", "[]", "null", "", '{"code": 1}'])
async def test_a_models_malformed_call_is_told_to_it(tools, arguments):
    told = await Chat(tools).send([function_call("codemode", arguments, call_id="c")])
    assert "code" in told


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
    command = [sys.executable, "-m", "adapters.test_openai_agents", tmp_path, tmp_path / "sessions"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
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


if __name__ == "__main__":
    assert asyncio.run(pause_or_approve(*sys.argv[1:])) == ([200], [1])
