"""`policy test` finds no change under the policy that the runs had, however they went."""

import asyncio

import pytest
from mcp.server import MCPServer
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from models.samples import ANSWERS, CONTEXT
from policy.office import ANN, BOB, EVE, REVIEWED, SENDING, send
from toolweave import Decision, Engine, Limits, Policy, tool
from toolweave._core.rejudging import rejudge
from toolweave._sessions.session import session_state
from toolweave.agent import Agent, ChatModel
from toolweave.models import Model, Price, Provider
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


class Underestimated(Provider):
    async def classify(self, request):
        request.report(input=3000)
        return ANSWERS


async def pays_and_answers(messages, info):
    yield "paid" if messages[1:] else {0: DeltaToolCall("codemode", '{"code": "await tools.pay()"}', tool_call_id="c")}


@pytest.fixture
def six_times(tmp_path):
    """Make a call six times under a rule, and give the session and the verdicts."""
    (tmp_path / "outer.js").write_text('// @tool: {"tools": ["pay"]}\nawait tools.pay()')
    tools = [tool(lambda: None, name="pay"), tool(lambda: None, name="priced", cost=0.4)]
    models = [Underestimated("own", [Model("judge", price=Price(input=100))])]
    model = ChatModel(FunctionModel(stream_function=pays_and_answers), price=Price(input=200))

    async def run_under(policy, call):
        async with Engine(tools=tools, models=models, scripts=tmp_path, policy=policy) as engine:
            session = await engine.session()
            result = await Agent(engine, session, model=model, subagents=True).engine.run(
                f"for (let n = 0; n < 6; n++) await {call}.catch(() => null)", session=session, inputs=CONTEXT
            )
        return session, [(call.tool, call.verdict) for call in result.calls]

    return run_under


SUBAGENT = 'tools.subagent({task: "Pay", tools: ["pay"]})'


@pytest.mark.parametrize(
    ("name", "call", "caps"),
    [
        ("priced", "tools.priced()", [0.3, 1, 9]),
        ("models.classify", 'models.classify({provider: "own", id: "judge"}, inputs)', [0.001, 0.5, 9]),
        ("subagent", SUBAGENT, [0.001, 0.2, 9]),
    ],
)
async def test_a_cap_on_cost_judges_each_estimate_and_counts_each_correction(six_times, name, call, caps):
    policies = [Policy(rules=[{"tools": name, "max_cost": cap, "action": "allow"}]) for cap in caps]
    runs = [await six_times(policy, call) for policy in policies]
    none, some, most = (verdicts.count((name, "allow")) for _, verdicts in runs)
    assert 0 == none < some < most == 6
    for policy, (session, _) in zip(policies, runs, strict=True):
        assert await changes(policy, session) == []
    assert await changes(policies[1], runs[2][0]) == [(name, "deny")] * (6 - some)
    assert await changes(policies[2], runs[1][0]) == [(name, "allow")] * (6 - some)


async def test_a_subagent_waits_for_the_estimates_of_others_and_is_not_denied():
    together = asyncio.Barrier(4)

    async def answer(messages, info):
        await together.wait()
        yield "done"

    async with Engine() as engine:
        model = ChatModel(FunctionModel(stream_function=answer), price=Price(output=1000))
        agent = Agent(engine, session := await engine.session(), model=model, subagents=True)
        await agent.engine.run(
            'await Promise.all([1, 2, 3, 4].map(() => tools.subagent({task: "a"})))', session=session
        )
    # Each is estimated at a dollar, and costs a thousandth of that.
    assert await changes(Policy(rules=[{"tools": "subagent", "max_cost": 1.5, "action": "allow"}]), session) == []


@pytest.mark.parametrize(("name", "call"), [("outer", "tools.outer()"), ("subagent", SUBAGENT)])
async def test_a_call_counts_before_the_calls_beneath_it(six_times, name, call):
    session, _ = await six_times(None, call)
    capped = Policy(rules=[{"tools": [name, "pay"], "max_calls": 11, "action": "allow"}])
    _, verdicts = await six_times(capped, call)
    assert await changes(capped, session) == [one for one in verdicts if one[1] == "deny"] == [("pay", "deny")]


async def test_a_rule_on_a_server_covers_its_resources():
    server = MCPServer("docs")
    server.resource("note://a", name="a")(lambda: "text")
    async with Engine(mcp={"docs": server}) as engine:
        session = await engine.session()
        assert (await engine.call("read_mcp_resource", {"server": "docs", "uri": "note://a"}, session=session)).ok
    denying = Policy(rules=[{"tools": "mcp__docs__*", "action": "deny"}])
    assert await changes(denying, session) == [("read_mcp_resource", "deny")]
