"""What each release stored opens and goes on, in files and in PostgreSQL. `record.py` has the scripts."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from console.desk import signed_in
from release import shop
from scale import servers
from toolweave import Decision, Engine, Limits, UsageError
from toolweave.console import serving

RELEASES = sorted(Path(__file__).with_name("samples").iterdir())
ANN = {"user": "ann"}
FINISHED = [["paid ann", "paid bo"], "refused", "naïve ✓", 7, '{"open": 3}']
WAITING = {
    "approval": [("approval", {"amount": 150}), ("approval", {"amount": 300})],
    "crashed": [("uncertain", {"to": "b"})],
    "crashed-idempotent": [],
    "crashed-nested": [("uncertain", {"names": ["a", "b"]})],
    "expired": [("approval", {"amount": 2000})],
    "secret": [("approval", {"user": "bo", "password": "[secret]", "pin": "[secret]"})],
    **{name: [("approval", {"amount": 300})] for name in ("large", "lookalike", "reader", "run-caps", "server")},
}


@pytest.fixture(scope="module")
def shop_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOP", str(folder := tmp_path_factory.mktemp("shop")))
        yield folder


@pytest.fixture(autouse=True)
def no_marks(shop_folder):
    (shop_folder / "marks").unlink(missing_ok=True)


@pytest.fixture(scope="module")
async def engine(shop_folder):
    async with shop.engine() as opened:
        yield opened


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(params=["files", "postgres"])
def empty_database(request):
    """The URL of a new database, or `None` for files."""
    if request.param == "files":
        yield None
        return
    with request.getfixturevalue("postgres").temporary_database() as url:
        yield url


@pytest.fixture
async def location(release, empty_database, tmp_path):
    """A fresh copy of what the release stored."""
    if not empty_database:
        return shutil.copytree(release / "sessions", tmp_path / "sessions")
    import asyncpg

    connection = await asyncpg.connect(empty_database)
    try:
        await connection.execute((release / "database.sql").read_text())
    finally:
        await connection.close()
    return empty_database


@pytest.fixture
async def session(engine, location):
    return await engine.session(location, id="runs", principal=ANN)


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "toolweave", *arguments, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


async def decide(engine, session, run_id, *decisions):
    """Resume with a decision for each call that waits, and check that the whole journal then replays."""
    (waiting,) = [run for run in await engine.unfinished(session) if run.run_id == run_id]
    given = {call.id: decision for call, decision in zip(waiting.pending, decisions, strict=True)}
    result = await engine.resume(run_id, session=session, decisions=given)
    assert result.ok, result.text
    replayed = await engine.replay(run_id, session=session)
    assert (replayed.status, replayed.value) == ("completed", result.value)
    return result


async def test_a_session_opens_for_its_owner_alone(engine, location, session):
    assert await session.store() == {"id": 2**70}
    assert [message["content"] for message in await session.context()] == ["Settle the accounts"]
    with pytest.raises(UsageError):
        await engine.session(location, id="runs", principal={"user": "bo"})


async def test_unfinished_runs_say_what_they_wait_for(engine, session):
    unfinished = await engine.unfinished(session)
    assert {run.run_id: [(call.reason, call.arguments) for call in run.pending] for run in unfinished} == WAITING


async def test_ended_runs_replay_without_their_tools(location):
    async with Engine() as bare:
        session = await bare.session(location, id="runs", principal=ANN)
        finished = await bare.replay("finished", session=session)
        assert (finished.value, [item.text for item in finished.output]) == (FINISHED, ["owed 42.5"])
        assert [call.status for call in finished.calls] == ["ok"] * 4 + ["invalid", "ok", "ok"]
        assert (await bare.replay("cut", session=session)).value == list(range(200))
        assert (await bare.replay("decided", session=session)).value == "approved"
        assert (await bare.replay("failed", session=session)).error.message == "Error: halfway"


async def test_finished_writes_are_not_made_again(engine, session):
    assert (await engine.resume("finished", session=session)).value == FINISHED
    assert (await engine.call("pay", {"to": "direct"}, session=session, call_id="call_1")).value == "paid direct"
    mended = await engine.run(
        '[await tools.pay({to: "a"}), await tools.pay({to: "b"})]', session=session, reuse="failed"
    )
    assert (mended.value, shop.marks()) == (["paid a", "paid b"], ["pay b"])


async def test_a_paused_run_takes_its_decisions(engine, session):
    result = await decide(engine, session, "approval", Decision("approve"), Decision("deny"))
    assert (result.value, shop.marks()) == ([2**70, [150, "denied"], "paid cy"], ["refund 150", "pay cy"])
    assert await session.store() == {"id": 2**70, "refunds": [150, "denied"]}


@pytest.mark.parametrize(
    ("run_id", "value", "marks"),
    [
        ("expired", "too late", []),
        ("large", [True, 67000], ["refund 300"]),
        ("lookalike", ['{"open": 3}', 3], ["refund 300"]),
        ("reader", [200, 199], ["refund 300"]),
        ("run-caps", [["denied", "ok", "ok", "denied"], 0.75], ["refund 300", "notify 4", "notify 1"]),
        ("server", [{"id": 7}, {"plan": "free"}, '{"id": 7}'], ["refund 300", "save"]),
    ],
    ids=lambda value: value if isinstance(value, str) and value in WAITING else "",
)
async def test_an_approved_run_goes_on(engine, session, run_id, value, marks):
    result = await decide(engine, session, run_id, Decision("approve"))
    assert (result.value, shop.marks()) == (value, marks)


async def test_secrets_reach_the_tool_and_no_record(engine, session):
    result = await decide(engine, session, "secret", Decision("approve"))
    assert (result.value, shop.marks()) == (["ann", "bo"], ["sign_in bo open sesame pin-4711"])
    shown = result.model_dump_json() + json.dumps(await session.entries())
    assert [secret for secret in ("open sesame", "pin-4711") if secret in shown] == []


@pytest.mark.parametrize(
    ("run_id", "decision", "value", "marks"),
    [
        ("crashed", Decision("resolve", value="seen"), ["paid a", "seen", "paid c"], ["pay c"]),
        ("crashed", Decision("retry"), ["paid a", "paid b", "paid c"], ["pay b", "pay c"]),
        ("crashed-nested", Decision("retry"), ["paid a", "paid b"], ["pay_all"]),
    ],
    ids=["resolve", "retry", "nested"],
)
async def test_a_write_that_a_crash_cut_off_waits_for_a_decision(engine, session, run_id, decision, value, marks):
    assert ((await engine.resume(run_id, session=session)).status, shop.marks()) == ("paused", [])
    assert ((await decide(engine, session, run_id, decision)).value, shop.marks()) == (value, marks)


async def test_an_idempotent_write_that_a_crash_cut_off_runs_again(engine, session):
    result = await decide(engine, session, "crashed-idempotent")
    assert (result.value, shop.marks()) == (["paid a", "paid"], ["label paid"])


@pytest.mark.parametrize(("limit", "too_low", "enough"), [("calls", 3, 4), ("cost", 0.75, 1)])
async def test_a_run_goes_on_from_what_it_had_used(engine, session, limit, too_low, enough):
    for raised, marks in [({}, []), ({limit: too_low}, ["ship 3"])]:
        result = await engine.resume(limit, session=session, limits=Limits(**raised))
        assert (result.error.kind, shop.marks()) == ("budget", marks)
    result = await engine.resume(limit, session=session, limits=Limits(**{limit: enough}))
    assert (result.value, result.usage.cost, shop.marks()) == ([1, 2, 3, 4], 1, ["ship 3", "ship 4"])


async def test_a_run_that_timed_out_goes_on_with_more_time(engine, session):
    assert ((await engine.resume("timeout", session=session)).error.kind, shop.marks()) == ("timeout", [])
    result = await engine.resume("timeout", session=session, limits=Limits(timeout=60))
    assert (result.value, shop.marks()) == (["paid early", "at last", "paid late"], ["pay late"])


async def test_a_session_goes_on_from_what_it_had_used(engine, location):
    session = await engine.session(location, id="caps", principal=ANN, limits=Limits(session_cost=1))
    script = """
        for (const amount of [50.5, 50, 0.5]) await tools.refund({amount}).catch(() => {});
        for (const percent of [3, 4, 5]) await tools.coupon({percent}).catch(() => {});
        for (const order of [3, 4, 5]) await tools.ship({order});
    """
    assert (await engine.run(script, session=session)).error.kind == "budget"
    assert shop.marks() == ["refund 50", "coupon 3", "coupon 4", "ship 3", "ship 4"]


async def test_a_session_remembers_whose_data_it_received(engine, location, session):
    (call,) = (await engine.run('await tools.mail({to: "bo"})', session=session)).calls
    assert (call.status, call.rule) == ("denied", "no leaks")
    other = await engine.session(location, id="caps", principal=ANN)
    await engine.run('await tools.mail({to: "cy"})', session=other)
    assert shop.marks() == ["mail cy"]


async def test_a_new_run_reads_an_old_output(engine, session):
    assert (await engine.run('(await readOutput("cut")).value', session=session)).value == list(range(200))


async def test_the_command_line_resumes_and_verifies(location):
    address = f"{location}#runs"
    options = ["--session", address, "--tools", shop.__file__, "--policy", shop.POLICY, "--no-mcp"]
    assert command("resume", "crashed", *options, "--resolve", 'crashed/2="seen"')["value"] == [
        "paid a",
        "seen",
        "paid c",
    ]
    assert shop.marks() == ["pay c"]
    findings = {finding["run_id"]: finding["ok"] for finding in command("session", "verify", address)}
    assert all(findings.values())
    assert findings.keys() >= {"finished", "cut", "failed", "decided", "calls", "cost", "timeout", *WAITING}


@pytest.fixture(scope="module")
def temporal():
    pytest.importorskip("temporalio")
    with servers.temporal() as server:
        yield server


@pytest.mark.slow
async def test_a_submitted_script_is_run_by_a_worker(engine, location, temporal):
    from temporalio.client import Client

    from toolweave.temporal import Runs, working

    client = await Client.connect(temporal.address)
    runs = Runs(client, sessions=location)
    same = {"session": "queue", "run_id": "submitted", "principal": ANN, "tools": ["pay"], "limits": Limits(calls=1)}
    with pytest.raises(UsageError, match="submitted"):
        await runs.submit("await tools.pay(inputs)", inputs={"to": "bo"}, **same)
    # This Temporal server never had the workflow, and repeating the submission starts it.
    await runs.submit("await tools.pay(inputs)", inputs={"to": "cy"}, **same)
    async with working(engine, client, sessions=location):
        result = await runs.result("submitted", session="queue")
        await client.get_workflow_handle("toolweave/queue/submitted").result()
    assert (result.value, shop.marks()) == ("paid cy", ["pay cy"])


async def test_the_console_shows_every_run_and_goes_on_with_one(engine, location, session):
    stored = await engine.verify(session)
    lines = subprocess.check_output([sys.executable, "-m", "toolweave", "audit", location, "--format", "jsonl"])
    rows = [row for row in map(json.loads, lines.splitlines()) if row["session"] == "runs"]
    assert {row["run"] for row in rows} == {found.run_id for found in stored if "intact" in found.detail}
    assert "damaged" not in {row["run_status"] for row in rows}
    async with serving(engine, sessions=location, port=0) as link, signed_in(*link.split("?token=")) as operator:
        for run_id in {row["run"] for row in rows}:
            page = await operator.get("run", session="runs", run=run_id)
            assert page.status == 200
            if run_id in WAITING:
                assert len(page.calls) == len(WAITING[run_id])
        assert "Caps" in (await operator.get("spending", since="2000-01-01")).text
        page = await operator.get(session="runs", run="approval")
        await operator.send(page, "approve", call=page.calls)
        await operator.until("completed", "run", session="runs", run="approval")
