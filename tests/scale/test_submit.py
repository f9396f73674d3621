"""`toolweave submit` and its schedules, on a real Temporal server."""

import asyncio
import json
import shlex
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest
from temporalio.client import Client, ScheduleBackfill, ScheduleOverlapPolicy, WorkflowFailureError
from temporalio.worker import Worker

from cli.conftest import cli as cli
from console.desk import signed_in
from console.test_commands import console
from gateway.serving import until
from ports import free_port
from scale.fleet import Fleet
from scale.test_temporal import address as address
from scale.test_temporal import client as client
from scale.test_temporal import ended
from scale.test_temporal import fleet as fleet
from scale.test_temporal import runs as runs
from scale.test_temporal import shop as shop
from scale.test_temporal import url as url
from toolweave import Decision, StorageError
from toolweave._core import stored_sessions
from toolweave._storage.blobs import blob_name
from toolweave._storage.locations import sessions_in_database
from toolweave._temporal.client import WorkflowStarter
from toolweave._temporal.schedules import read_script
from toolweave._temporal.workflow import RunWorkflow
from toolweave.temporal import Runs, working

pytestmark = pytest.mark.slow

# In practice, it fires only when a test backfills it.
LEAP_DAYS = "0 3 29 2 *"
DAY = timedelta(days=1)
EACH_SECOND = "* * * * * * *"
PAY_FOR_YEAR = "await tools.pay({to: inputs.due.slice(0, 4)})"


class Operator:
    """Uses the commands on one session."""

    def __init__(self, cli, client, address, location, name):
        self._cli, self._client, self._temporal = cli, client, ["--temporal", address]
        self.location, self.session, self.queue = location, name, name
        self.address = f"{location}#{name}"
        self.handle = client.get_schedule_handle(f"toolweave/{name}/job")

    async def run(self, *arguments, status=0):
        done = await asyncio.to_thread(self._cli, *arguments)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done

    def submit(self, *arguments, status=0):
        common = ["--session", self.address, "--task-queue", self.queue, *self._temporal]
        return self.run("submit", *common, *arguments, status=status)

    async def schedule(self, code, *arguments, cron=LEAP_DAYS):
        done = await self.submit("-e", code, "--schedule", cron, "--name", "job", "--json", *arguments)
        return json.loads(done.stdout)

    def manage(self, *arguments, status=0):
        return self.run("schedule", *arguments, "--session", self.session, *self._temporal, status=status)

    async def listed(self, count=1):
        """Wait until the list, which lags, has this many schedules."""
        async with asyncio.timeout(30):
            while len(found := json.loads((await self.manage("list", "--json")).stdout)) != count:
                pass
        return found

    async def fired(self, count):
        async with asyncio.timeout(30):
            while (info := (await self.handle.describe()).info).num_actions < count:
                await asyncio.sleep(0.05)
        return [result.action.workflow_id for result in info.recent_actions]

    async def backfill(self, *years):
        """Fire for these leap years, and give the firings' workflows."""
        before = (await self.handle.describe()).info.num_actions
        await self.handle.backfill(*(ScheduleBackfill(day := datetime(y, 2, 29, tzinfo=UTC), day + DAY) for y in years))
        return (await self.fired(before + len(years)))[-len(years) :]

    async def outcome(self, firing):
        """Give the id of a firing's run, or why it has none."""
        try:
            return await self._client.get_workflow_handle(firing).result()
        except WorkflowFailureError as error:
            return error.cause.cause.message

    async def fire(self, year):
        return await self.outcome(*await self.backfill(year))


@pytest.fixture
def kind():
    return "postgres"


@pytest.fixture
async def operator(cli, client, address, url, tmp_path, kind):
    made = Operator(cli, client, address, url if kind == "postgres" else tmp_path / "sessions", tmp_path.name)
    yield made
    async for listed in await client.list_schedules():
        if made.session in listed.id:
            await asyncio.gather(client.get_schedule_handle(listed.id).delete(), return_exceptions=True)


@pytest.fixture
def worker(shop, client, operator):
    """Make a worker in this process."""
    return partial(working, shop, client, sessions=operator.location, task_queue=operator.queue)


both_kinds = pytest.mark.parametrize("kind", ["postgres", "folder"])


@both_kinds
async def test_a_script_is_queued_once_and_waited_for(operator, address, tmp_path):
    (tmp_path / "pay.js").write_text("await tools.pay({to: inputs.to}); file('a.txt', 'hi'); return inputs.n")
    command = ["pay.js", "--input", "to=ann", "--input", "n:=7", "--run-id", "monday"]
    queued = await operator.submit(*command)
    assert (queued.stdout, "No worker is on the task queue" in queued.stderr) == ("monday\n", True)
    with Fleet(tmp_path, operator.location, address, operator.queue) as fleet:
        fleet.start()
        for _ in range(2):
            done = await operator.submit(*command, "--wait", "--json", "--output", "out")
            assert (json.loads(done.stdout)["value"], fleet.ledger(), "No worker" in done.stderr) == (7, ["ann"], False)
    assert (tmp_path / "out" / "monday.run-files" / "a.txt").read_text() == "hi"
    assert "another script" in (await operator.submit("-e", "1", "--run-id", "monday", status=2)).stderr


async def test_waiting_exits_as_run_does(operator, fleet, monkeypatch):
    fleet.start()
    pay, caught = "await tools.pay({to: 'ann'})", "try { await tools.pay({}) } catch {}"
    assert "`calls` limit" in (await operator.submit("-e", pay, "--limit", "calls=0", "--wait", status=1)).stdout
    await operator.submit("-e", caught, "--wait")
    await operator.submit("-e", caught, "--wait", "--strict", status=1)
    assert "toolweave apply" in (await operator.submit("-e", pay, "--dry-run", "--wait")).stderr
    paused = await operator.submit("-e", "await tools.pay({to: 'big'})", "--wait", status=3)
    assert fleet.ledger() == []
    monkeypatch.setenv("PGPASSWORD", "s3cret/#@word")
    await operator.run(*shlex.split(paused.stderr.splitlines()[-1])[1:])
    assert fleet.ledger() == ["big"]


async def test_a_run_is_its_sessions_owners(operator):
    await operator.submit("-e", "1", "--principal", '{"user": "ann", "role": "a"}')
    await operator.submit("-e", "1")
    await operator.schedule("1", "--principal", '{"user": "ann", "role": "b"}', "--identity", "user")
    for more in ([], ["--schedule", LEAP_DAYS, "--name", "other"]):
        refused = await operator.submit("-e", "1", "--principal", '{"user": "bo"}', *more, status=2)
        assert "another principal" in refused.stderr
    stored = await stored_sessions.open_existing(operator.location, operator.session)
    assert stored.principal == {"user": "ann", "role": "b"}


async def test_bad_input_is_named_and_leaves_nothing_behind(operator, client, url):
    named = ["--name", "job", "--schedule"]
    for arguments, cause in [
        ([*named, "nightly"], "does not have 5-7 fields"),
        ([*named, "61 3 * * *"], "Minute is not in range"),
        ([*named, "0 3 30 2 *"], "never comes due"),
        ([*named, "@daily", "--time-zone", "Mars/Olympus"], "unknown time zone Mars/Olympus"),
        ([*named, "@daily", "--time-zone", "Local"], "such as Europe/Berlin"),
        ([*named, "@daily", "--wait"], "leave out --wait"),
        ([*named, "@daily", "--input", "a=1", "--time-input", "a"], "no --input has"),
        ([*named, "@daily", "--namespace", "absent"], "absent is not found"),
        (["--schedule", "@daily"], "needs a --name"),
        (["--schedule", "@daily", "--name", "a/b"], "up to 40 letters"),
        (["--time-zone", "UTC"], "need a --schedule"),
        (["--strict"], "need --wait"),
        (["--run-id", "a b"], "1 to 64 letters"),
        (["--namespace", "absent"], "absent is not found"),
        (["--session", url], "LOCATION#ID"),
        (["--temporal", f"127.0.0.1:{free_port()}"], "Cannot use Temporal"),
    ]:
        assert cause in (await operator.submit("-e", "1", *arguments, status=2)).stderr
    assert "has no schedule job" in (await operator.manage("remove", "job", status=2)).stderr
    assert await sessions_in_database(url, "all") == {}
    async with asyncio.timeout(30):
        while [listed async for listed in await client.list_schedules()]:
            await asyncio.sleep(0.1)


async def test_a_schedule_is_made_changed_listed_and_removed(operator, worker, shop, tmp_path):
    (tmp_path / "job.js").write_text("await tools.pay({to: 'first'})")
    command = ["job.js", "--schedule", LEAP_DAYS]
    said = [(await operator.submit(*command)).stdout.splitlines()[0] for _ in range(2)]
    assert said == ["Schedule created.", "Schedule unchanged."]
    await operator.submit("job.js", "--schedule", "0 3 30 2 *", status=2)
    [waiting] = await operator.backfill(2024)
    await operator.handle.pause(note="Audit")
    changed = await operator.schedule("await tools.pay({to: 'second'})", "--time-zone", "Asia/Tokyo")
    assert (changed["change"], changed["time_zone"], changed["paused"]) == ("updated", "Asia/Tokyo", True)
    assert [one["status"] for one in (await operator.listed())[0]["firings"]] == ["waiting"]
    await operator.handle.unpause()
    assert "-02-28 18:00:00 UTC" in (await operator.manage("list")).stdout

    async with worker():
        assert await operator.outcome(waiting) == "job-20240229T030000Z"
        await until(lambda: shop.paid)
    await operator.schedule("await tools.pay({to: 'third'})")
    [waiting] = await operator.backfill(2020)
    await operator.manage("remove", "job")
    async with worker():
        assert await operator.outcome(waiting) == "Its schedule was removed"
    assert (shop.paid, await operator.listed(0)) == (["second"], [])


async def test_a_session_of_the_same_id_elsewhere_does_not_take_a_schedule_over(operator, tmp_path):
    await operator.schedule("1")
    for queue in ("staging", operator.queue):
        elsewhere = ["--session", f"{tmp_path}#{operator.session}", "--task-queue", queue]
        refused = await operator.submit("-e", "2", "--schedule", LEAP_DAYS, "--name", "job", *elsewhere, status=2)
        assert "belongs to another session" in refused.stderr
    assert (await operator.schedule("1", "--task-queue", "moved"))["change"] == "updated"


@pytest.mark.parametrize(
    ("cron", "zone", "is_warned"),
    [("30 2 * * *", "Europe/Berlin", True), ("30 4 * * *", "Europe/Berlin", False), ("@hourly", "US/Eastern", False)],
)
async def test_a_time_in_a_change_of_clocks_gets_a_warning(operator, cron, zone, is_warned):
    done = await operator.submit("-e", "1", "--schedule", cron, "--name", "job", "--time-zone", zone)
    assert ("When the clocks change" in done.stderr) == is_warned


@both_kinds
async def test_each_time_runs_once_through_a_kill_and_backfills(operator, client, address, tmp_path):
    code = f"{PAY_FOR_YEAR}; return [inputs.word, await tools.wait({{ms: 4000}})]"
    await operator.schedule(code, "--time-input", "due", "--input", "word=private", "--principal", '{"user": "ann"}')
    runs = Runs(client, sessions=operator.location, task_queue=operator.queue)
    with Fleet(tmp_path, operator.location, address, operator.queue) as fleet:
        first = fleet.start()
        run = await operator.fire(2024)
        async for step in runs.follow(run, session=operator.session):
            if step.calls and step.calls[0].status == "ok":
                break
        first.kill()
        value = ["private", fleet.start().pid]
        assert (await runs.result(run, session=operator.session)).value == value
        await ended(client, operator.session, run)
        await operator.schedule(f"{PAY_FOR_YEAR}; return 'changed'", "--time-input", "due")
        firings = await operator.backfill(2016, 2020, 2024)
        values = [(await runs.result(await operator.outcome(one), session=operator.session)).value for one in firings]
        assert (values, sorted(fleet.ledger())) == (["changed", "changed", value], ["2016", "2020", "2024"])

    carried = (await operator.handle.describe()).raw_description.SerializeToString()
    for workflow_id in (firings[-1], f"toolweave/{operator.session}/{run}"):
        history = await client.get_workflow_handle(workflow_id).fetch_history()
        carried += b"".join(event.SerializeToString() for event in history.events)
    assert run.encode() in carried and not any(word in carried for word in (b"private", b"tools.pay", b'"ann"'))


async def test_a_firing_that_fails_halfway_is_finished_even_if_the_schedule_is_gone(
    operator, worker, shop, monkeypatch
):
    async def fail(*_):
        tries.append(1)
        raise StorageError("Temporal is away")

    tries = []
    await operator.schedule(PAY_FOR_YEAR, "--time-input", "due")
    async with worker():
        with monkeypatch.context() as patch:
            patch.setattr(WorkflowStarter, "start", fail)
            [firing] = await operator.backfill(2024)
            await until(lambda: tries)
            await operator.manage("remove", "job")
        assert await operator.outcome(firing) == "job-20240229T030000Z"
        await until(lambda: shop.paid)
    assert shop.paid == ["2024"]


async def test_a_paused_run_holds_up_no_other_and_is_decided_as_any_is(
    operator, runs, fleet, client, address, tmp_path
):
    fleet.start()
    session = operator.session
    await operator.schedule(f"await tools.pay({{to: 'big'}}); {PAY_FOR_YEAR}", "--time-input", "due")
    ids, calls = [], []
    for year in (2016, 2020, 2024):
        ids.append(await operator.fire(year))
        calls += (await runs.result(ids[-1], session=session)).pending
    assert [one["status"] for one in (await operator.listed())[0]["firings"]] == ["unfinished"] * 3

    await runs.decide(ids[0], {calls[0].id: Decision("approve")}, session=session)
    options = ["--sessions", operator.location, "--temporal", address, "--task-queue", operator.queue]
    with console(tmp_path, *options) as link:
        async with signed_in(*link.split("?token=")) as reviewer:
            page = await reviewer.get("run", session=session, run=ids[1])
            await reviewer.send(page, "approve", call=page.calls)
            assert [(await ended(client, session, run))["status"] for run in ids[:2]] == ["completed"] * 2
    tools = ["--tools", Path(__file__).with_name("tools.py"), "--no-mcp"]
    await operator.run("resume", ids[2], "--session", operator.address, "--approve", "all", *tools)
    assert sorted(fleet.ledger()) == ["2016", "2020", "2024", "big", "big", "big"]
    assert f"{ids[0]}  completed" in (await operator.manage("list")).stdout


async def test_after_the_workers_were_down_only_the_last_time_runs(operator, worker, shop, client, caplog):
    await operator.schedule("await tools.pay({to: inputs.due})", "--time-input", "due", cron=EACH_SECOND)
    await operator.fired(3)
    await operator.handle.pause()
    # What it was starting as it was paused is there by the time that the list is.
    await operator.listed()
    *stale, last = await operator.fired(3)
    async with worker():
        assert {await operator.outcome(one) for one in stale} == {
            "No worker could take it before the schedule fired again"
        }
        await ended(client, operator.session, await operator.outcome(last))
        assert (shop.paid, caplog.text.count("Skipped run job-") >= len(stale)) == ([last[-20:]], True)
        [listed] = await operator.listed()
        assert [one["status"] for one in listed["firings"]] == ["skipped"] * len(stale) + ["completed"]

        due = datetime.fromisoformat(stale[0][-20:])
        before = (await operator.handle.describe()).info.num_actions
        await operator.handle.backfill(ScheduleBackfill(due - timedelta(seconds=0.5), due))
        await operator.fired(before + 1)
        await ended(client, operator.session, await operator.outcome(stale[0]))
    assert shop.paid == [last[-20:], stale[0][-20:]]


@both_kinds
async def test_a_deleted_sessions_schedule_is_paused_until_it_is_submitted_again(operator, worker, shop, client):
    await operator.schedule(PAY_FOR_YEAR, "--time-input", "due")
    async with worker():
        await ended(client, operator.session, await operator.fire(2016))
        await operator.run("session", "delete", operator.address)
        assert "session is gone" in await operator.fire(2020)
        await operator.listed()
        assert "Paused. Its session was deleted" in (await operator.manage("list")).stdout
        assert "no session" in (await operator.run("session", "show", operator.address, status=2)).stderr
        again = await operator.schedule(PAY_FOR_YEAR, "--time-input", "due")
        assert (again["change"], again["paused"]) == ("updated", False)
        await ended(client, operator.session, await operator.fire(2024))
    assert shop.paid == ["2016", "2024"]


@pytest.mark.parametrize("kind", ["folder"])
async def test_a_schedule_outlasts_expiry_and_a_copy_of_its_session(operator, worker, shop, client, url):
    await operator.schedule(PAY_FOR_YEAR, "--time-input", "due")
    async with worker():
        await ended(client, operator.session, run := await operator.fire(2020))
    stored = await stored_sessions.open_existing(operator.location, operator.session)
    await stored_sessions.expire_journals_if_due(stored, 0)
    await operator.run("session", "import", operator.location, url)
    assert f"{run}: expired\nSessions: 1. Runs: 1. Faults: 0." in (await operator.run("session", "verify", url)).stdout

    async with worker(sessions=url):
        assert await operator.fire(2020) == run
        await ended(client, operator.session, later := await operator.fire(2024))
    rows = (await operator.run("audit", url, "--format", "jsonl")).stdout.splitlines()
    assert ({json.loads(row)["run"] for row in rows}, shop.paid) == ({later}, ["2020", "2024"])


async def test_a_worker_that_knows_no_schedules_is_offered_no_firing(operator, worker, address):
    earlier = await Client.connect(address)
    async with Worker(earlier, task_queue=operator.queue, workflows=[RunWorkflow]):
        done = await operator.submit("-e", "1", "--schedule", LEAP_DAYS, "--name", "job")
        assert "No worker that runs schedules" in done.stderr
        [firing] = await operator.backfill(2024)
        async with worker():
            assert await operator.outcome(firing) == "job-20240229T030000Z"
    history = await earlier.get_workflow_handle(firing).fetch_history()
    assert not any(event.HasField("workflow_task_failed_event_attributes") for event in history.events)


async def test_a_script_that_a_later_release_scheduled_is_refused(tmp_path):
    stored = await stored_sessions.open_any(tmp_path, "a", None)
    await stored.blobs.keep(name := blob_name("schedule", b'{"version":2}'), b'{"version":2}')
    with pytest.raises(StorageError, match="format version 2, not 1"):
        await read_script(stored, name)


async def test_a_saved_script_is_scheduled_by_name_and_goes_on_in_another_worker(operator, runs, fleet, tmp_path):
    (scripts := tmp_path / ".toolweave" / "scripts").mkdir(parents=True)
    header = {"tools": ["pay"], "inputs": {"properties": {"due": {"type": "string"}}, "required": ["due"]}}
    (scripts / "job.js").write_text(f"// @tool: {json.dumps(header)}\n{PAY_FOR_YEAR}; await tools.pay({{to: 'big'}})")
    assert "cannot take these inputs" in (await operator.submit("job", status=2)).stderr
    await operator.submit("job", "--schedule", LEAP_DAYS, "--time-input", "due")
    first = fleet.start("--scripts", scripts)
    paused = await runs.result(await operator.fire(2024), session=operator.session)
    first.kill()
    (scripts / "job.js").write_text("// @tool: {}\nthrow 'edited'")
    fleet.start("--scripts", scripts)
    await runs.decide(paused.run_id, {paused.pending[0].id: Decision("approve")}, session=operator.session)
    assert (await runs.result(paused.run_id, session=operator.session)).ok
    assert fleet.ledger() == ["2024", "big"]


async def test_a_run_on_a_mistyped_queue_is_named_and_can_be_moved(operator, worker, shop, client):
    job = ["-e", "await tools.pay({to: 'ann'})", "--run-id", "monday"]
    await operator.submit(*job, "--task-queue", "mistyped")
    refused = await operator.submit(*job, "--wait", status=2)
    assert "is on the task queue mistyped" in refused.stderr
    await client.get_workflow_handle(refused.stderr.split()[-1]).terminate()
    async with worker():
        await operator.submit(*job, "--wait")
    assert shop.paid == ["ann"]


async def test_a_backfill_into_the_future_displaces_no_earlier_time(operator, worker, shop):
    await operator.schedule(PAY_FOR_YEAR, "--time-input", "due")
    firings = await operator.backfill(2024, 2096)
    async with worker():
        assert [(await operator.outcome(one))[:8] for one in firings] == ["job-2024", "job-2096"]
        await until(lambda: len(shop.paid) == 2)


async def test_times_that_a_backfill_drops_are_listed(operator):
    await operator.schedule("1")
    years = datetime(2016, 1, 1, tzinfo=UTC), datetime(2025, 1, 1, tzinfo=UTC)
    await operator.handle.backfill(ScheduleBackfill(*years, overlap=ScheduleOverlapPolicy.SKIP))
    await operator.fired(1)
    await operator.listed()
    assert "--overlap-policy AllowAll: 2" in (await operator.manage("list")).stdout
