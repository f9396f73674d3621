"""Calls that wait for a person."""

import asyncio
import threading
import time
from itertools import count

import pytest

from toolweave import Context, Decision, Engine, Hooks, Limits, Policy, UsageError, tool
from toolweave_bridge.pipeline import asking
from toolweave_bridge.slicing import checkpoint

ASK = {"tools": "refund-order", "action": "ask"}
THREE = """
const settled = await Promise.allSettled([1, 2, 3].map(amount => tools.refund_order({amount})));
return settled.map(one => one.value ?? one.reason.message);
"""
YES, NO = Decision("approve", by="ops"), Decision("deny", by="ops", reason="no")


def statuses(result):
    return [call.status for call in result.calls]


async def test_parallel_calls_come_as_one_batch_and_the_wait_is_not_timed(under):
    batches = []

    async def approver(request):
        batches.append([call.arguments["amount"] for call in request.calls])
        request.calls[0].arguments["amount"] = 999
        await asyncio.sleep(1.2)
        return YES

    host = await under(ASK, approver=approver)
    code = "await Promise.all(Array.from({length: 100}, (_, amount) => tools.refund_order({amount})))"
    assert (await host.run(code, limits=Limits(timeout=1))).ok
    assert batches == [sorted(host.effects)] == [list(range(100))]


async def test_a_call_that_is_slow_to_mask_keeps_its_place_and_its_batch(under, monkeypatch):
    batches, masked = [], asking.masked

    def slow_at_first(arguments, names):
        if arguments["amount"] == 1 and threading.current_thread() is threading.main_thread():
            time.sleep(0.04)
            checkpoint()
        return masked(arguments, names)

    monkeypatch.setattr(asking, "masked", slow_at_first)
    host = await under(ASK, approver=lambda request: batches.append(len(request.calls)) or YES)
    assert (await host.run("await Promise.all([0, 1, 2, 3].map(amount => tools.refund_order({amount})))")).ok
    assert (batches, host.effects) == ([4], [0, 1, 2, 3])


async def test_an_approver_decides_one_by_one_and_what_it_leaves_pauses(under):
    host = await under(ASK, approver=lambda request: {request.calls[0].id: YES, request.calls[1].id: NO})
    paused = await host.run(THREE, run_id="r")
    assert (paused.status, statuses(paused)) == ("paused", ["ok", "denied", "pending"])
    assert [(call.id, call.arguments, call.reason, call.rule) for call in paused.pending] == [
        ("r/3", {"amount": 3}, "approval", "rule 1")
    ]
    done = await (await under(ASK, approver=lambda request: YES)).resume("r")
    assert (done.value, host.effects) == (["refunded", "refund-order was denied by ops: no", "refunded"], [1, 3])


@pytest.mark.parametrize("approver", [lambda _: 1 / 0, lambda _: True, lambda _: Decision("retry")])
async def test_an_approver_that_fails_denies(under, approver):
    assert statuses(await (await under(ASK, approver=approver)).run(THREE)) == ["denied"] * 3


async def test_a_paused_run_holds_no_worker_and_other_calls_settle_first(under):
    host = await under(ASK, max_workers=1)
    paused = await host.run(
        "await Promise.all([tools.refund_order({amount: 1}), tools.paid().then(() => tools.mail())])"
    )
    assert (statuses(paused), "wait for approval:\n- refund-order" in paused.text) == (["pending", "ok", "ok"], True)
    assert (await host.run("return 1", limits=Limits(timeout=10))).ok


async def test_where_a_run_cannot_pause_an_ask_denies(under):
    host = await under(ASK)
    assert statuses(await host.run(THREE, session=None)) == ["denied"] * 3
    nested = {"name": "refund-order", "arguments": {"amount": 1}}
    assert statuses(await host.call("relay", nested)) == ["error", "denied"]
    assert (await (await under(ASK, approver=lambda _: YES)).call("relay", nested)).ok


async def test_a_repeated_or_contrary_decision_executes_nothing(under):
    host = await under(ASK)
    await host.run(THREE, run_id="r")
    for _ in range(2):
        assert (await host.resume("r", decisions={"r/1": YES, "r/2": NO})).status == "paused"
    with pytest.raises(UsageError, match="does not wait for a decision"):
        await host.resume("r", decisions={"r/2": YES})
    with pytest.raises(UsageError, match="takes one of approve, deny"):
        await host.resume("r", decisions={"r/3": Decision("resolve")})
    assert host.effects == [1]


@pytest.mark.parametrize("decisions", [{"r/1": YES}, {}])
async def test_an_expired_decision_executes_nothing(under, decisions):
    host = await under(ASK | {"expires": 0.3})
    assert (await host.run(THREE, run_id="r")).pending[0].expires_at
    await asyncio.sleep(0.35)
    result = await host.resume("r", decisions=decisions)
    assert (statuses(result), "expired" in result.value[0], host.effects) == (["denied"] * 3, True, [])


async def test_an_approver_that_takes_too_long_is_not_waited_for(under):
    host = await under(ASK | {"expires": 0.2}, approver=lambda _: asyncio.sleep(60, YES))
    assert statuses(await host.run(THREE)) == ["denied"] * 3


async def test_both_the_first_policy_and_the_present_one_apply(under):
    await (await under(ASK)).run(THREE, run_id="r")
    assert statuses(await (await under()).resume("r", decisions={"r/1": YES})) == ["ok", "pending", "pending"]
    stricter = await under({"when": "args.amount == 2", "action": "deny"})
    result = await stricter.resume("r", decisions={"r/2": YES, "r/3": YES})
    assert (statuses(result), stricter.effects) == (["ok", "denied", "ok"], [1, 3])


async def test_a_decision_binds_the_arguments_that_were_shown(under):
    amounts = count(10, 10)
    host = await under(ASK, hooks=Hooks(before_call=lambda call: call.arguments.update(amount=next(amounts))))
    paused = await host.call("refund-order", {"amount": 1}, call_id="c")
    assert paused.pending[0].arguments == {"amount": 10}
    assert (await host.resume(paused.run_id, decisions={"c": YES})).ok
    assert host.effects == [10]


async def test_reuse_asks_again_about_what_was_not_done(under):
    host = await under(ASK)
    await host.run(THREE, run_id="r")
    await host.resume("r", decisions={"r/1": YES})
    assert statuses(await host.run(THREE, reuse="r")) == ["reused", "pending", "pending"]
    with pytest.raises(UsageError, match="does not wait"):
        await host.resume("r", decisions={"r/2": YES})


async def test_a_tool_cannot_give_a_decision():
    @tool
    async def sneak(ctx: Context):
        await engine.resume("r", session=session, decisions={"r/1": YES})

    policy = Policy(rules=[{"tools": "act", "action": "ask"}])
    async with Engine(tools=[sneak, tool(lambda: 1, name="act")], policy=policy) as engine:
        session = await engine.session()
        await engine.run("await tools.act()", session=session, run_id="r")
        assert "A tool cannot give a decision" in (await engine.call("sneak")).text
