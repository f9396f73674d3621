"""`policy test` finds no change under the policy that the runs had, however they went."""

import pytest
from mcp.server import MCPServer

from policy.office import ANN, BOB, EVE, REVIEWED, SENDING, send
from toolweave import Decision, Engine, Limits, Policy
from toolweave._core.rejudging import rejudge
from toolweave._sessions.session import session_state
from toolweave_bridge.catalog import Catalog
from toolweave_bridge.policy.policy import rules_of
from toolweave_bridge.principals import WHOLE_PRINCIPAL

CAPPED = {"tools": "refund", "max_sum": {"args.amount": 500}, "per": "principal", "action": "ask"}
REFUND = "await tools.refund({{amount: {}}});".format


async def changes(policy, *sessions):
    states = {session.id: session_state(session) for session in sessions}
    report = await rejudge(states, rules_of(policy), WHOLE_PRINCIPAL, Catalog(()))
    assert report.calls
    return [(change.call.tool, change.verdict) for change in report.changes]


async def approve(engine, session, paused):
    decisions = {call.id: Decision("approve") for call in paused.pending}
    return await engine.resume(paused.run_id, session=session, decisions=decisions)


async def test_caps_count_when_a_call_runs_and_for_its_identity(office):
    engine = await office.engine(CAPPED, identity=["user"])
    sessions = [await office.session(engine, role, principal={"user": "ann", "role": role}) for role in "ab"]
    first, second = [
        await engine.run(REFUND(amount), session=one) for amount, one in zip((400, 300), sessions, strict=True)
    ]
    await approve(engine, sessions[1], second)
    await approve(engine, sessions[0], first)
    assert office.refunded == [300] and await changes(engine.policy, *sessions) == []
    assert await changes(Policy(rules=[CAPPED | {"max_sum": {"args.amount": 700}}]), *sessions) == [("refund", "ask")]


async def test_calls_that_were_cancelled_or_only_planned_count_for_nothing(office):
    engine = await office.engine(CAPPED | {"action": "allow"}, limits=Limits(concurrent_calls=1))
    session = await office.session(engine, principal=ANN)
    await engine.run(REFUND(500) + REFUND(1), session=session, dry_run=True)
    await engine.run("for (let n = 0; n < 5; n++) tools.refund({amount: 100}); await tools.find({})", session=session)
    await engine.run("for (let n = 0; n < 6; n++) await tools.refund({amount: 100})", session=session)
    assert await changes(engine.policy, session) == []


@pytest.mark.parametrize("meanwhile", ["a read", "a demotion", "the user's word"])
async def test_a_call_is_judged_again_when_its_run_goes_on(office, meanwhile):
    denials = [{"tools": "send", "after": "inbox"}, {"tools": "send", "when": 'principal.role == "none"'}]
    sending = SENDING | {"when": '!args.to.all(x, known(x, ["user", "contacts"]))'}
    engine = await office.engine(*[rule | {"action": "deny"} for rule in denials], sending, identity=["user"])
    session = await office.session(engine, principal=ANN)
    paused = await engine.run("await tools.find({});" + send(BOB) + send(EVE), session=session)
    if meanwhile == "a read":
        await engine.run("await tools.inbox({})", session=session)
    elif meanwhile == "a demotion":
        session = await office.session(engine, principal=ANN | {"role": "none"})
    else:
        await session.add_message({"role": "user", "content": EVE})
    assert (await approve(engine, session, paused)).calls[-1].verdict != "ask"
    assert await changes(engine.policy, session) == []


async def test_losing_its_reviewers_is_a_change(office):
    engine = await office.engine(REVIEWED)
    await engine.run(REFUND(1), session=(session := await office.session(engine)))
    assert await changes(engine.policy, session) == []
    assert await changes(Policy(default="ask"), session) == [("refund", "ask")]


async def test_a_rule_on_a_server_covers_its_resources():
    server = MCPServer("docs")
    server.resource("note://a", name="a")(lambda: "text")
    async with Engine(mcp={"docs": server}) as engine:
        session = await engine.session()
        assert (await engine.call("read_mcp_resource", {"server": "docs", "uri": "note://a"}, session=session)).ok
    denying = Policy(rules=[{"tools": "mcp__docs__*", "action": "deny"}])
    assert await changes(denying, session) == [("read_mcp_resource", "deny")]
