"""Calls that their requester may not decide, plans that are approved once, and a policy that changes."""

import asyncio

import pytest

from policy.office import ANN, EVE, FAY, FINANCE, REVIEWED, SENDING, send, statuses
from toolweave import BlockingEngine, Decision, Limits, Policy, UsageError, tool

REFUND = "await tools.refund({amount: 5})"
ASKING = {"name": "refunds", "tools": "refund", "action": "ask"}
FORTY = "for (let order = 0; order < 40; order++) await tools.refund({order: order + Math.random(), amount: 10})"
DENYING = Policy(default="deny")


@pytest.mark.parametrize(
    ("reviewer", "cause"),
    [
        (None, "it takes a `reviewer`"),
        (ANN, "the one who asked"),
        (ANN | {"desk": 2}, "the one who asked"),
        ({"user": "bob", "role": "sales"}, "does not meet"),
        ({"user": "bob"}, "cannot be evaluated"),
        ({"role": "finance"}, "has no 'user'"),
    ],
)
async def test_only_another_who_meets_the_condition_decides(office, reviewer, cause):
    engine = await office.engine(REVIEWED, identity=["user"], approver=lambda _: Decision("approve", reviewer=reviewer))
    session = await office.session(engine, principal=ANN | {"role": "clerk"})
    paused = await engine.run(REFUND, session=session)
    [call] = paused.pending
    assert call.reviewers == [FINANCE]
    for action in ("approve", "deny"):
        with pytest.raises(UsageError, match=cause):
            await engine.resume(
                paused.run_id, session=session, decisions={call.id: Decision(action, reviewer=reviewer)}
            )
    assert not office.refunded
    assert (
        await engine.resume(paused.run_id, session=session, decisions={call.id: Decision("approve", reviewer=FAY)})
    ).ok
    assert office.refunded == [5]


async def test_an_approver_may_bring_a_reviewers_decision(office):
    assert (await (await office.engine(REVIEWED, approver=lambda _: Decision("approve", reviewer=FAY))).run(REFUND)).ok
    result = await (await office.engine(REVIEWED, approver=lambda _: Decision("approve"))).run(REFUND)
    assert (office.refunded, "no reviewer gave it" in result.text) == ([5], True)


async def test_reviewers_that_a_policy_gains_hold_for_a_call_that_already_waits(office):
    engine = await office.engine(ASKING)
    session = await office.session(engine, principal=ANN)
    paused = await engine.run(REFUND, session=session)
    engine.policy, call = Policy(rules=[REVIEWED]), paused.pending[0].id
    again = await engine.resume(paused.run_id, session=session, decisions={call: Decision("approve")})
    assert ([one.reviewers for one in again.pending], office.refunded) == ([[FINANCE]], [])
    assert (await engine.resume(paused.run_id, session=session, decisions={call: Decision("approve", reviewer=FAY)})).ok


async def test_a_requester_cannot_have_an_uncertain_call_retried(office):
    async def refund(amount: int) -> None:
        office.refunded.append(amount)
        await asyncio.sleep(60)

    office.refund = refund
    engine = await office.engine(REVIEWED, approver=lambda _: Decision("approve", reviewer=FAY))
    session = await office.session(engine, principal=ANN)
    cut_off = await engine.run(REFUND, session=session, limits=Limits(timeout=1))
    heir = await engine.run(REFUND, session=session, reuse=cut_off.run_id)
    for decision in (Decision("retry", reviewer=ANN), Decision("resolve", value=1)):
        with pytest.raises(UsageError, match="for a reviewer"):
            await engine.resume(heir.run_id, session=session, decisions={heir.pending[0].id: decision})
    assert office.refunded == [5]


async def test_a_requesters_word_on_a_value_does_not_spare_a_call_its_reviewers(office):
    engine = await office.engine(SENDING, REVIEWED | {"when": '!known(args.to, ["user"])'})
    session = await office.session(engine, principal=ANN)
    paying = f"await tools.refund({{amount: 5, to: '{EVE}'}})"
    for code, reviewer in ((send(EVE), None), (paying, FAY)):
        paused = await engine.run(code, session=session)
        decisions = {paused.pending[0].id: Decision("approve", known=paused.pending[0].unknown, reviewer=reviewer)}
        await engine.resume(paused.run_id, session=session, decisions=decisions)
    assert (await engine.run(paying, session=session)).ok


async def test_forty_refunds_are_approved_once_and_applied_once(office, place):
    engine = await office.engine(ASKING)
    session = await engine.session(place[0], id=place[1])
    plan = await engine.run(FORTY, session=session, dry_run=True)
    assert (statuses(plan), office.refunded) == (["planned"] * 40, [])
    results = await asyncio.gather(*(engine.apply(plan.run_id, session=session, by="fay") for _ in range(2)))
    other = await office.engine(ASKING)
    results.append(await other.apply(plan.run_id, session=await other.session(place[0], id=place[1])))
    assert [(one.ok, one.run_id) for one in results] == [(True, results[0].run_id)] * 3
    assert office.refunded == [10] * 40
    assert all(finding.ok for finding in await engine.verify(session))
    assert (await engine.replay(results[0].run_id, session=session)).ok


async def test_a_plan_covers_each_of_its_writes_once_even_across_a_pause(office):
    engine = await office.engine(ASKING)
    session, office.contacts = await office.session(engine), [1, 2]
    code = "for (const amount of await tools.find({})) await tools.refund({amount})"
    plan = await engine.run(code, session=session, dry_run=True)
    office.contacts = [1, 3, 2, 1]
    result = await engine.apply(plan.run_id, session=session)
    assert (office.refunded, [call.arguments for call in result.pending]) == ([1], [{"amount": 3}])
    result = await engine.resume(result.run_id, session=session, decisions={result.pending[0].id: Decision("approve")})
    assert (office.refunded, [call.arguments for call in result.pending]) == ([1, 3, 2], [{"amount": 1}])


@pytest.mark.parametrize("rules", [[], [{"tools": "refund", "when": "args.amount > 9", "action": "deny"}]])
async def test_caps_and_denials_still_hold_for_a_plan(office, rules):
    engine = await office.engine(ASKING | {"max_calls": 40, "per": "session"}, approver=lambda _: Decision("approve"))
    session = await office.session(engine)
    plan = await engine.run(FORTY, session=session, dry_run=True)
    await engine.run(REFUND, session=session)
    assert not (await (await office.engine(*rules)).apply(plan.run_id, session=session)).ok
    assert len(office.refunded) == (1 if rules else 40)


async def test_what_cannot_be_applied_leaves_the_plan_whole(office):
    engine = await office.engine(REVIEWED)
    session = await office.session(engine, principal=ANN)
    plan, real = await engine.run(REFUND, session=session, dry_run=True), await engine.run("1", session=session)
    narrow = await office.session(engine, principal=ANN, tools=["find"])
    for run_id, opened, reviewer, cause in (
        (plan.run_id, session, None, "for reviewers to apply"),
        (plan.run_id, session, ANN, "the one who asked"),
        (plan.run_id, narrow, FAY, "not granted now: refund"),
        (plan.run_id, await session.fork(), FAY, "forked from"),
        (real.run_id, session, FAY, "no dry run"),
        ("nothing", session, FAY, "no run"),
    ):
        with pytest.raises(UsageError, match=cause):
            await engine.apply(run_id, session=opened, reviewer=reviewer)
    assert (await engine.apply(plan.run_id, session=session, reviewer=FAY)).ok and office.refunded == [5]


async def test_a_plan_that_reuses_a_run_repeats_none_of_its_writes(office):
    engine = await office.engine()
    session = await office.session(engine)
    failed = await engine.run(f"{REFUND}; throw 1", session=session)
    plan = await engine.run(f"{REFUND}; {REFUND}", session=session, dry_run=True, reuse=failed.run_id)
    assert statuses(await engine.apply(plan.run_id, session=session)) == ["reused", "ok"]


async def test_a_new_policy_holds_for_a_call_that_a_person_is_looking_at(office):
    def approve_too_late(request):
        engine.policy = DENYING
        return Decision("approve")

    engine = await office.engine(ASKING, approver=approve_too_late)
    session = await office.session(engine)
    assert (statuses(await engine.run(REFUND, session=session)), office.refunded) == (["denied"], [])
    assert engine.policy is DENYING and all(finding.ok for finding in await engine.verify(session))
    engine.policy = None
    assert (await engine.run(REFUND, session=session)).ok
    with pytest.raises(UsageError, match="takes a Policy"):
        engine.policy = "policy.toml"


async def test_a_new_after_sees_what_a_run_has_already_received(office):
    async def find(name: str = "") -> None:
        engine.policy = Policy(rules=[{"tools": "send", "after": "inbox", "action": "deny"}])

    office.find = find
    engine = await office.engine()
    assert statuses(await engine.run("await tools.inbox({}); await tools.find({});" + send("x"))) == [
        "ok",
        "ok",
        "denied",
    ]


def test_a_blocking_engine_takes_a_policy_whose_file_scripts_cannot_touch(tmp_path):
    (file := tmp_path / "new.toml").write_text('[[rule]]\ntools = "ping"\naction = "deny"')
    with BlockingEngine(tools=[tool(lambda: 1, name="ping")], workspace=tmp_path) as engine:
        engine.policy = Policy.load(file)
        assert statuses(engine.run("await tools.ping({})")) == ["denied"]
        assert "protected" in engine.run("await tools.write({path: 'new.toml', content: ''})").text


async def test_a_policy_that_came_in_during_a_run_still_holds_when_it_is_resumed(office):
    async def find(name: str = "") -> None:
        engine.policy = Policy(rules=[{"tools": "refund", "when": "args.amount > 5", "action": "deny"}, ASKING])

    office.find = find
    engine = await office.engine()
    session = await office.session(engine)
    paused = await engine.run(f"await tools.find({{}}); {REFUND}; await tools.refund({{amount: 9}})", session=session)
    decisions = {paused.pending[0].id: Decision("approve")}
    result = await (await office.engine()).resume(paused.run_id, session=session, decisions=decisions)
    assert (statuses(result), office.refunded) == (["ok", "ok", "denied"], [5])


async def test_a_plan_approves_only_what_it_can_show_whole(office):
    engine = await office.engine({"tools": "send", "action": "ask"})
    session = await office.session(engine)
    code = "for (const n of [9e3, 3e6]) await tools.send({body: 'x'.repeat(n), to: [n], key: 'hunter2'})"
    plan = await engine.run(code, session=session, dry_run=True)
    assert plan.calls[0].arguments == {"body": "x" * 9000, "to": [9000], "key": "[secret]"}
    assert statuses(await engine.apply(plan.run_id, session=session)) == ["ok", "pending"]


async def test_a_plan_goes_by_its_own_identity_and_by_reviewers_that_came_in_since(office):
    engine = await office.engine(ASKING, identity=["user"])
    session = await office.session(engine, principal=ANN | {"role": "clerk"})
    plan, later = await engine.run(REFUND, session=session, dry_run=True), await office.engine(REVIEWED)
    with pytest.raises(UsageError, match="the one who asked"):
        await later.apply(plan.run_id, session=session, reviewer=ANN)
    assert (await later.apply(plan.run_id, session=session, reviewer=FAY)).ok


async def test_a_reviewer_with_fewer_members_may_still_be_the_requester(office):
    engine = await office.engine(REVIEWED, approver=lambda _: Decision("approve", reviewer=ANN))
    session = await office.session(engine, principal=ANN | {"team": "eu"})
    assert (await engine.run(REFUND, session=session)).status == "paused"
