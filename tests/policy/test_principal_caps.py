"""Caps and `after` across all of a principal's sessions."""

import asyncio
import json
import os
import subprocess
import sys
from decimal import Decimal
from types import SimpleNamespace

import pytest

from gateway.serving import ANN, BOB, TOKENS, command_over_http, connected, script
from policy.office import send, statuses
from toolweave import Decision, Policy
from toolweave_bridge.charges import Charge
from toolweave_bridge.policy import ledger
from toolweave_bridge.policy.ledger import Account

DAILY = {"tools": "refund", "max_sum": {"args.amount": 500}, "per": "principal", "window": "24h", "action": "allow"}
HOUR = 3600
POLICY = (
    '[[rule]]\ntools = "pay"\nmax_sum = { "args.amount" = 500 }\nper = "principal"\nwindow = "1h"\naction = "allow"'
)
TOOLS = """
from toolweave import Context, tool

@tool
async def pay(amount: int, ctx: Context) -> None:
    with open("paid.log", "a") as log:
        print(ctx.principal["user"], amount, file=log)
"""
SPEND = "for (let n = 0; n < 10; n++) await Promise.allSettled([1, 2, 3, 4, 5].map(() => tools.pay({amount: 3})))"


@pytest.fixture
def clock(monkeypatch):
    """Moves the time that the totals go by."""
    from toolweave_bridge.pipeline import authorization, run_policy

    clock = SimpleNamespace(now=1.8e9)
    for module in (ledger, authorization, run_policy):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


async def refund(engine, location, amount, principal, **options):
    session = await engine.session(location, id=os.urandom(8).hex(), principal=principal)
    result = await engine.run(f"await tools.refund({{amount: {amount}}})", session=session, **options)
    await session.delete()
    return result


async def test_a_cap_holds_across_sessions_roles_and_deletion(office, place, clock):
    engine, ann = await office.engine(DAILY, identity=["user"]), {"user": place[1]}
    assert (await refund(engine, place[0], 300, ann)).ok
    clock.now += 12 * HOUR
    over = await refund(engine, place[0], 201, ann | {"role": "boss"})
    assert "it limits args.amount to 500 a principal in 24h" in over.text
    assert statuses(await refund(engine, place[0], 201, ann, dry_run=True)) == ["denied"]
    assert statuses(await refund(engine, place[0], 200, ann, dry_run=True)) == ["planned"]
    assert (await refund(engine, place[0], 200, ann)).ok
    assert (await refund(engine, place[0], 500, {"user": f"not {place[1]}"})).ok
    clock.now += 12 * HOUR
    assert [(await refund(engine, place[0], amount, ann)).ok for amount in (301, 300)] == [False, True]


async def test_a_nightly_job_under_a_daily_cap_runs_for_ever(office, clock):
    engine = await office.engine(DAILY)
    session = await office.session(engine, principal={"job": "nightly"})
    for _ in range(30):
        result = await engine.run("for (const amount of [250, 250, 1]) await tools.refund({amount})", session=session)
        assert statuses(result) == ["ok", "ok", "denied"]
        clock.now += 24 * HOUR
    assert len(next((office.folder / ".toolweave-shared").glob("totals-*[!k]")).read_bytes()) < 300


def test_an_account_has_a_fixed_size_and_never_forgets_early():
    account, charge = Account(), Charge("k", Decimal(1), Decimal(10**9), "principal", window=1000.0)
    for tenth in range(15_000):
        account.reserve([charge], tenth / 10)
    account.drop_expired(1500)
    assert len(account.totals["k"][0].charges) <= 1001
    assert 9999 <= account.spent(charge, 1500) <= 10_010


async def test_with_no_principal_or_no_lasting_place_the_rule_denies(office):
    engine = await office.engine(DAILY)
    for session in (None, await engine.session(principal={"user": "ann"}), await office.session(engine)):
        result = await engine.run("await tools.refund({amount: 1})", session=session)
        assert (statuses(result), "it counts for a principal" in result.text) == (["denied"], True)


async def test_damaged_totals_let_nothing_through(office):
    engine = await office.engine(DAILY)
    await refund(engine, office.folder, 500, {"user": "ann"})
    next((office.folder / ".toolweave-shared").glob("totals-*[!k]")).write_text("{")
    assert "are damaged" in (await refund(engine, office.folder, 1, {"user": "ann"})).text
    assert office.refunded == [500]


@pytest.mark.parametrize("per", ["run", "session", "principal"])
async def test_max_cost(office, per):
    engine = await office.engine({"max_cost": 0.03, "per": per, "action": "allow"})
    session = await office.session(engine, principal={"user": "ann"})
    result = await engine.run("await tools.find({}); for (;;) await tools.refund({amount: 1})", session=session)
    assert statuses(result) == ["ok"] * 4 + ["denied"]


async def test_after_holds_for_the_principal_within_the_window_and_on_the_branch_for_good(office, clock):
    engine = await office.engine(
        {"tools": "send", "after": "inbox", "per": "principal", "window": "1h", "action": "deny"}
    )
    reader, other = [await office.session(engine, name, principal={"user": "ann"}) for name in ("reader", "other")]
    bob = await office.session(engine, "bob", principal={"user": "bob"})

    async def may_send():
        return [(await engine.run(send("x"), session=session)).ok for session in (reader, other, bob)]

    assert await may_send() == [True, True, True]
    for _ in range(2):
        await engine.run("await tools.inbox({})", session=reader)
        clock.now += HOUR - 1
        assert await may_send() == [False, False, True]
        clock.now += 10
        assert await may_send() == [False, True, True]


def paid_in(folder):
    totals = {}
    for user, amount in map(str.split, (folder / "paid.log").read_text().splitlines()):
        totals[user] = totals.get(user, 0) + int(amount)
    return totals


@pytest.fixture
def grant(tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    (tmp_path / "tools.py").write_text(TOOLS)
    return ["--tools", "tools.py", "--policy", "policy.toml", "--no-mcp"]


@pytest.mark.slow
def test_eight_processes_on_files_never_pass_a_cap(tmp_path, grant):
    # Each waits for the others, so that they really race.
    (tmp_path / "meet.py").write_text(
        "import glob, os, time\nfrom toolweave import tool\n@tool(read_only=True)\ndef meet():\n"
        "    open(f'here{os.getpid()}', 'w').close()\n    while len(glob.glob('here*')) < 8: time.sleep(0.005)"
    )
    command = [sys.executable, "-m", "toolweave", "run", "-e", f"await tools.meet({{}}); {SPEND}", *grant]
    command += ["--tools", "meet.py", "--principal", '{"user": "ann"}']
    running = [subprocess.Popen([*command, "--session", f"s{n}.jsonl"], cwd=tmp_path) for n in range(8)]
    assert [process.wait() for process in running] == [0] * 8
    assert paid_in(tmp_path) == {"ann": 498}


@pytest.mark.slow
async def test_two_gateways_on_postgresql_never_pass_a_cap(tmp_path, grant, postgres):
    (tmp_path / "tokens.json").write_text(json.dumps(TOKENS))
    options = [*grant, "--tokens", "tokens.json", "--sessions", postgres.new_database()]

    async def spend(gateway, token):
        async with connected(gateway.url, token=token) as client:
            await asyncio.gather(*(script(client, SPEND) for _ in range(4)))

    with command_over_http(tmp_path, *options) as one, command_over_http(tmp_path, *options) as other:
        await asyncio.gather(*(spend(gateway, token) for gateway in (one, other) for token in (ANN, BOB)))
    assert paid_in(tmp_path) == {"ann": 498, "bob": 498}


async def test_a_run_is_charged_to_its_own_identity_whoever_resumes_it(office):
    engine = await office.engine(DAILY | {"action": "ask"}, identity=["user"])
    session = await office.session(engine, principal={"user": "ann", "role": "clerk"})
    paused = [await engine.run("await tools.refund({amount: 500})", session=session) for _ in range(2)]
    for resuming, run in zip((engine, await office.engine()), paused, strict=True):
        await resuming.resume(run.run_id, session=session, decisions={run.pending[0].id: Decision("approve")})
    assert office.refunded == [500]


async def test_a_host_with_a_shorter_window_erases_nothing_of_a_longer_one(office, clock):
    long, short = [await office.engine(DAILY | {"name": "cap", "window": window}) for window in ("24h", "1s")]
    for engine, amount in ((long, 400), (short, 500), (short, 1), (long, 99)):
        await refund(engine, office.folder, amount, {"user": "ann"})
        clock.now += 2
    assert office.refunded == [400, 500, 1]


async def test_a_new_policy_that_drops_a_total_gets_a_warning(office):
    engine = await office.engine(DAILY | {"name": "cap"})
    await refund(engine, office.folder, 500, {"user": "ann"})
    engine.policy = Policy(rules=[DAILY | {"name": "cap", "tools": "ref*", "max_sum": {"args . amount": 501}}])
    assert not (await refund(engine, office.folder, 2, {"user": "ann"})).ok
    with pytest.warns(UserWarning, match="totals of 'cap'"):
        engine.policy = Policy(rules=[DAILY])
