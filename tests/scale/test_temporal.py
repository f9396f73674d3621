"""Worker processes, on a real Temporal server and a real database."""

import asyncio
import base64
import random
import signal
import zlib
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError, WorkflowHistory
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.worker import Replayer, Worker

from cli.conftest import cli as cli
from console.desk import signed_in
from console.test_commands import console
from gateway.serving import until
from ports import free_port, wait_until
from scale import servers
from scale.fleet import POLICY, Fleet
from scale.tools import wait
from toolweave import Context, Decision, Engine, Limits, Policy, StorageError, UsageError, tool
from toolweave._core import stored_sessions
from toolweave._storage.locations import sessions_in_database
from toolweave._temporal.orphans import OrphanFinder
from toolweave._temporal.workflow import RunWorkflow
from toolweave.temporal import RUN_ACTIVITY, RunRequest, Runs, RunState, working

pytestmark = pytest.mark.slow

LEASE = 4


@pytest.fixture(scope="module")
def address():
    with servers.temporal() as server:
        yield server.address


@pytest.fixture
async def client(address):
    return await Client.connect(address)


@pytest.fixture
def url(postgres):
    return postgres.new_database(lease=LEASE)


@pytest.fixture
def fleet(tmp_path, url, address):
    with Fleet(tmp_path, url, address, tmp_path.name) as workers:
        yield workers


@pytest.fixture
def runs(client, url, tmp_path):
    return Runs(client, sessions=url, task_queue=tmp_path.name)


async def ended(client, session, run_id):
    return await client.get_workflow_handle(f"toolweave/{session}/{run_id}").result()


async def test_a_run_pauses_on_one_worker_and_is_finished_on_another(runs, fleet, client):
    first = fleet.start("--max-runs", "1")
    code = "return [await tools.pay({to: inputs.to}), await tools.pay({to: 'big'})]"
    run = await runs.submit(code, session="a", inputs={"to": "private-name"}, principal={"user": "ann"})
    paused = await runs.result(run, session="a")
    assert (paused.status, paused.pending[0].arguments) == ("paused", {"to": "big"})
    # The worker's one place is free.
    assert (await runs.result(await runs.submit("return 1", session="b"), session="b")).value == 1

    first.kill()
    for _ in range(2):
        await runs.decide(run, {paused.pending[0].id: Decision("approve", reason="private-reason")}, session="a")
    second = fleet.start()
    assert ((await runs.result(run, session="a")).value, fleet.ledger()) == (
        [first.pid, second.pid],
        ["private-name", "big"],
    )
    assert (await ended(client, "a", run))["status"] == "completed"
    history = await client.get_workflow_handle(f"toolweave/a/{run}").fetch_history()
    carried = b"".join(event.SerializeToString() for event in history.events)
    assert run.encode() in carried and not any(
        word in carried for word in (b"private", b"tools.pay", b"ann", b"s3cret")
    )


async def test_a_namespace_that_is_not_there_is_an_error(address, url):
    runs = Runs(await Client.connect(address, namespace="absent"), sessions=url)
    with pytest.raises(StorageError, match="Cannot use Temporal"):
        await runs.submit("return 1", session="a")


async def test_a_worker_takes_a_changed_policy_and_its_reviewers_hold(runs, fleet, tmp_path):
    fleet.start()
    (tmp_path / "policy.toml").write_text('[[rule]]\ntools = "pay"\naction = "ask"\nreviewers = "true"')
    wait_until(lambda: "Reloaded" in (tmp_path / "worker0.log").read_text())
    run = await runs.submit("await tools.pay({to: 'cy'})", session="r", principal={"user": "ann"})
    [call] = (await runs.result(run, session="r")).pending
    with pytest.raises(UsageError, match="the one who asked"):
        await runs.decide(run, {call.id: Decision("approve", reviewer={"user": "ann"})}, session="r")
    await runs.decide(run, {call.id: Decision("approve", reviewer={"user": "bob"})}, session="r")
    assert ((await runs.result(run, session="r")).ok, fleet.ledger()) == (True, ["cy"])


async def test_submitting_again_repeats_nothing(runs, fleet):
    def submit(code='await tools.pay({to: "ann"}); await tools.wait({ms: 1500})', **options):
        return runs.submit(code, session="c", run_id="r", **options)

    for is_done in (False, True):
        await asyncio.gather(submit(), submit())
        for options in ({"code": "1"}, {"inputs": {"a": 1}}, {"principal": {"user": "bo"}}):
            with pytest.raises(UsageError):
                await submit(**options)
        if not is_done:
            fleet.start()
            seen = [(step.status, len(step.calls)) async for step in runs.follow("r", session="c")]
            assert (seen[-1], {"running"}) == (("completed", 2), {status for status, _ in seen[:-1]})
    assert ((await runs.result("r", session="c")).ok, fleet.ledger()) == (True, ["ann"])
    with pytest.raises(UsageError, match="no run nothing"):
        await runs.result("nothing", session="c")


async def test_a_run_has_the_limits_and_reach_that_it_was_submitted_with(runs, fleet):
    fleet.start()
    for options, cause in [({"limits": Limits(calls=0)}, "`calls` limit"), ({"tools": ["wait"]}, "no tool named")]:
        run = await runs.submit('await tools.pay({to: "ann"})', session="d", **options)
        assert cause in (await runs.result(run, session="d")).error.message
    with pytest.raises(UsageError, match="other limits"):
        await runs.submit('await tools.pay({to: "ann"})', session="d", run_id=run, limits=Limits(calls=5))
    run = await runs.submit('await tools.pay({to: "ann"})', session="d", dry_run=True)
    assert ((await runs.result(run, session="d")).calls[0].status, fleet.ledger()) == ("planned", [])


async def test_a_request_for_approval_expires_with_nobody_there(runs, fleet, client):
    fleet.start()
    run = await runs.submit('await tools.pay({to: "brief"})', session="e")
    assert (await ended(client, "e", run))["status"] == "failed"
    assert "expired" in (await runs.result(run, session="e")).error.message


async def test_a_run_is_cancelled_while_queued_running_or_paused(runs, fleet, client):
    queued = await runs.submit('await tools.pay({to: "queued"})', session="f")
    assert "cancelled" in (await runs.cancel(queued, session="f")).error.message
    fleet.start()
    running = await runs.submit('await tools.pay({to: "ann"}); await tools.wait({ms: 99000})', session="f")
    paused = await runs.submit('await tools.pay({to: "big"})', session="f")
    await runs.result(paused, session="f")
    await until(fleet.ledger)
    assert "These writes finished" in (await runs.cancel(running, session="f")).text
    await client.get_workflow_handle(f"toolweave/f/{paused}").cancel()
    for run in (queued, running, paused):
        with pytest.raises(WorkflowFailureError):
            await ended(client, "f", run)
        assert "cancelled" in (await runs.result(run, session="f")).error.message
    assert fleet.ledger() == ["ann"]


async def test_no_write_starts_once_a_run_is_cancelled(client, postgres, tmp_path, address):
    runs = Runs(client, sessions=(url := postgres.new_database(lease=60)), task_queue=tmp_path.name)
    with Fleet(tmp_path, url, address, tmp_path.name) as fleet:
        fleet.start()
        run = await runs.submit("for (let n = 0; n < 100; n++) await tools.pay({to: `${n}`, ms: 100})", session="i")
        await until(fleet.ledger)
        result = await runs.cancel(run, session="i")
        await asyncio.sleep(1)
        assert (result.error.kind, len(fleet.ledger()) <= len(result.calls) < 100) == ("aborted", True)


async def test_a_worker_that_shuts_down_hands_its_run_on(runs, fleet):
    first = fleet.start("--drain", "0.1")
    run = await runs.submit('await tools.pay({to: "ann"}); return tools.wait({ms: 3000})', session="g")
    await until(fleet.ledger)
    first.terminate()
    second = fleet.start()
    assert ((await runs.result(run, session="g")).value, fleet.ledger(), first.wait(30)) == (second.pid, ["ann"], 0)


@workflow.defn(sandboxed=False)
class Own:
    @workflow.run
    async def run(self, queue: str, request: RunRequest) -> RunState:
        waits = {"start_to_close_timeout": timedelta(minutes=5), "heartbeat_timeout": timedelta(seconds=LEASE)}
        return await workflow.execute_activity(RUN_ACTIVITY, request, result_type=RunState, task_queue=queue, **waits)


async def test_the_activity_in_a_workflow_of_ones_own(fleet, client, tmp_path):
    def execute(**members):
        arguments = [tmp_path.name, RunRequest(session="h", **members)]
        return client.execute_workflow(Own.run, args=arguments, id="own", task_queue="own")

    first = fleet.start()
    async with Worker(client, task_queue="own", workflows=[Own]):
        code = 'await tools.pay({to: "ann"}); await tools.pay({to: "bo", ms: 9000}); return inputs.n'
        running = asyncio.create_task(execute(code=code))
        await until(fleet.ledger)
        await asyncio.sleep(1)
        first.kill()
        fleet.start()
        assert ((await running).status, fleet.ledger()) == ("paused", ["ann"])
        assert (await execute(code="return inputs.n", inputs={"n": 2**70}, return_value=True)).value == 2**70
        with pytest.raises(WorkflowFailureError) as failure:
            await execute(run_id="nothing")
        assert "no run nothing" in str(failure.value.cause.cause)


@pytest.fixture
async def shop(tmp_path):
    """An open engine, with the payees of its tool `pay` in `paid`."""
    paid = []
    (tmp_path / "policy.toml").write_text(POLICY)
    pay = tool(lambda to: paid.append(to), name="pay")
    async with Engine(tools=[pay, wait], policy=Policy.load(tmp_path / "policy.toml")) as engine:
        engine.paid = paid
        yield engine


async def in_own_workflow(client, queue, **members):
    async with Worker(client, task_queue=f"own-{queue}", workflows=[Own]):
        arguments = [queue, RunRequest(**members)]
        return await client.execute_workflow(Own.run, args=arguments, id=f"own-{queue}", task_queue=f"own-{queue}")


async def test_what_goes_through_runs_may_be_over_temporals_limit(runs, shop, client, url, tmp_path):
    large = "x" * 5_000_000
    code = "try { await tools.pay({to: 'big'}) } catch { return inputs.large } //" + "x" * 100_000
    async with working(shop, client, sessions=url, task_queue=tmp_path.name):
        run = await runs.submit(code, session="j", inputs={"large": large})
        [call] = (await runs.result(run, session="j")).pending
        await runs.decide(run, {call.id: Decision("deny", reason=large)}, session="j")
        assert (await runs.result(run, session="j")).value == large
        failed = await runs.submit("throw new Error(inputs.large)", session="j", inputs={"large": large})
        assert [(await ended(client, "j", one))["status"] for one in (run, failed)] == ["completed", "failed"]


async def test_a_worker_runs_a_script_with_the_role_that_submitted_it(client, url, tmp_path):
    @tool(read_only=True)
    async def role(ctx: Context) -> str:
        return ctx.principal["role"]

    runs = Runs(client, sessions=url, task_queue=tmp_path.name, identity=["user"])
    async with Engine(tools=[role]) as engine, working(engine, client, sessions=url, task_queue=tmp_path.name):
        for name in ("admin", "viewer"):
            run = await runs.submit("return tools.role({})", session="r", principal={"user": "ann", "role": name})
            assert (await runs.result(run, session="r")).value == name
    with pytest.raises(UsageError, match="another principal"):
        await runs.submit("1", session="r", principal={"user": "bob", "role": "viewer"})


async def test_a_file_over_temporals_limit_comes_through_runs(runs, shop, client, url, tmp_path):
    code = "file('a.txt', 'x'.repeat(5e6)); return 1"
    async with working(shop, client, sessions=url, task_queue=tmp_path.name):
        state = await in_own_workflow(client, tmp_path.name, session="m", code=code, return_value=True)
        for run in (state.run_id, await runs.submit(code, session="m")):
            [file] = (await runs.result(run, session="m")).output
            assert (state.value, file.name, base64.b64decode(file.data)) == (1, "a.txt", b"x" * 5_000_000)


# As JSON, each ü takes 6 bytes. The last is also over gRPC's limit.
@pytest.mark.parametrize(("character", "count"), [("x", 2 << 20), ("ü", 400_000), ("x", 5_000_000)])
async def test_a_value_over_the_limit_fails_once_and_is_kept(runs, shop, client, url, tmp_path, character, count):
    code = f"await tools.pay({{to: 'ann'}}); return '{character}'.repeat({count})"
    async with working(shop, client, sessions=url, task_queue=tmp_path.name):
        with pytest.raises(WorkflowFailureError) as failure:
            await in_own_workflow(client, tmp_path.name, session="k", code=code, return_value=True)
    error = failure.value.cause.cause
    assert (error.type, error.non_retryable, shop.paid) == ("ValueTooLarge", True, ["ann"])
    assert f"at most 2,097,152. Read it with Runs.result('{error.details[0]['run_id']}', session='k')" in error.message
    assert (await runs.result(error.details[0]["run_id"], session="k")).value == character * count


class Compressing(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"zlib"}, data=zlib.compress(p.SerializeToString())) for p in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(payload.data)) for payload in payloads]


@pytest.mark.parametrize(("codec", "count"), [(None, (2 << 20) - 200), (Compressing(), 5_000_000)])
async def test_a_value_that_fits_as_it_is_sent_comes_back(shop, address, url, tmp_path, codec, count):
    client = await Client.connect(address, data_converter=DataConverter(payload_codec=codec))
    async with working(shop, client, sessions=url, task_queue=tmp_path.name):
        code = f"return 'x'.repeat({count})"
        state = await in_own_workflow(client, tmp_path.name, session="l", code=code, return_value=True)
    assert state.value == "x" * count


async def test_an_error_that_quotes_a_large_request_is_cut_short(shop, client, url, tmp_path):
    async with working(shop, client, sessions=url, task_queue=tmp_path.name):
        with pytest.raises(WorkflowFailureError) as failure:
            await in_own_workflow(client, tmp_path.name, session="!" * 1_500_000, code="1")
    message = failure.value.cause.cause.message
    assert message.startswith("A session's id is up to 200") and len(message) < 3000


@workflow.defn(sandboxed=False)
class LargeRequest:
    @workflow.run
    async def run(self) -> RunState:
        return await Own().run("nobody", RunRequest(session="m", code="1", inputs={"large": "x" * 3_000_000}))


async def test_a_request_over_the_limit_ends_a_workflow_whose_worker_is_set_up_as_the_manual_says(client):
    async with Worker(client, task_queue="large", workflows=[LargeRequest], disable_payload_error_limit=True):
        with pytest.raises(WorkflowFailureError) as failure:
            await client.execute_workflow(LargeRequest.run, id="large", task_queue="large")
    assert "exceeds size limit" in str(failure.value.cause)


async def failure_of(client, session, run_id):
    with pytest.raises(WorkflowFailureError) as failure:
        await ended(client, session, run_id)
    return failure.value.cause.cause.message


@pytest.mark.parametrize("kind", ["postgres", "folder"])
async def test_deleting_a_session_ends_its_workflows_and_no_others(shop, client, url, tmp_path, cli, monkeypatch, kind):
    monkeypatch.setattr("toolweave._storage.locations.DEFAULT_LEASE", LEASE)
    place, queue = url if kind == "postgres" else tmp_path / "sessions", f"{tmp_path.name}'s"
    runs = Runs(client, sessions=place, task_queue=queue)
    by_library, by_command, made_anew, queued, kept = (f"{kind}{n}" for n in range(5))
    await runs.submit("await tools.pay({to: 'queued'})", session=queued, run_id="r")
    following = asyncio.create_task(runs.result("r", session=queued))
    await asyncio.sleep(0.2)
    await (await shop.session(place, id=queued)).delete()

    async with working(shop, client, sessions=place, task_queue=queue):
        for session in (by_library, by_command, made_anew, kept):
            await runs.submit("await tools.pay({to: 'big'})", session=session, run_id="r")
            [call] = (await runs.result("r", session=session)).pending
        assert (await asyncio.to_thread(cli, "session", "delete", f"{place}#{by_command}", "--force")).returncode == 0
        for session in (by_library, made_anew):
            await (await shop.session(place, id=session)).delete()
        await shop.session(place, id=made_anew)

        for session in (by_library, by_command, queued):
            assert "There is no session" in await failure_of(client, session, "r")
            with pytest.raises(UsageError, match="There is no session"):
                await stored_sessions.open_existing(place, session)
        assert "There is no run r" in await failure_of(client, made_anew, "r")
        with pytest.raises(StorageError):
            await following

        history = await client.get_workflow_handle(f"toolweave/{kept}/r").fetch_history()
        assert not any(event.HasField("workflow_execution_signaled_event_attributes") for event in history.events)
        await runs.decide("r", {call.id: Decision("approve")}, session=kept)
        assert ((await ended(client, kept, "r"))["status"], shop.paid) == ("completed", ["big"])


@pytest.mark.parametrize("kind", ["postgres", "folder"])
async def test_sessions_that_are_out_of_reach_are_not_taken_for_deleted(shop, client, postgres, tmp_path, caplog, kind):
    place = postgres.new_database(lease=2) if kind == "postgres" else tmp_path / "sessions"
    runs, session = Runs(client, sessions=place, task_queue=tmp_path.name), f"away-{kind}"
    async with working(shop, client, sessions=place, task_queue=tmp_path.name):
        await runs.submit("await tools.pay({to: 'big'})", session=session, run_id="r")
        [call] = (await runs.result("r", session=session)).pending
        with postgres.stopped() if kind == "postgres" else moved_away(place):
            finding = asyncio.create_task(OrphanFinder(client, place, tmp_path.name).keep_waking(0.1))
            await until(lambda: "Cannot look for deleted sessions' workflows" in caplog.text)
            finding.cancel()
        history = await client.get_workflow_handle(f"toolweave/{session}/r").fetch_history()
        assert not any(event.HasField("workflow_execution_signaled_event_attributes") for event in history.events)
        await runs.decide("r", {call.id: Decision("approve")}, session=session)
        assert ((await ended(client, session, "r"))["status"], shop.paid) == ("completed", ["big"])


@contextmanager
def moved_away(folder):
    away = folder.rename(folder.with_name("away"))
    yield
    away.rename(folder)


async def test_a_deleted_runs_id_can_be_submitted_again_at_once(shop, client, postgres, tmp_path):
    # With this lease, no worker will notice the deletion.
    url = postgres.new_database(lease=9000)
    runs = Runs(client, sessions=url, task_queue=tmp_path.name)
    async with working(shop, client, sessions=url, task_queue=tmp_path.name):
        for code, value in [("await tools.pay({to: 'big'})", None), *((f"return {n}", n) for n in range(2))]:
            await runs.submit(code, session="n", run_id="r")
            assert (await runs.result("r", session="n")).value == value
            stored = await stored_sessions.open_existing(url, "n")
            while await stored.storage.is_claimed("r"):
                await asyncio.sleep(0.001)
            await stored.delete()


@pytest.mark.parametrize("is_made_anew", [False, True])
async def test_a_retried_activity_does_not_bring_a_deleted_session_back(shop, client, url, tmp_path, is_made_anew):
    queue, code = tmp_path.name, "await tools.pay({to: 'ann'}); await tools.wait({ms: 20000})"
    async with working(shop, client, sessions=url, task_queue=queue, drain=0.1):
        running = asyncio.create_task(in_own_workflow(client, queue, session="o", code=code))
        await until(lambda: shop.paid)
    await (await shop.session(url, id="o")).delete()
    if is_made_anew:
        await shop.session(url, id="o")
    async with working(shop, client, sessions=url, task_queue=queue):
        with pytest.raises(WorkflowFailureError) as failure:
            await running
    assert ("was deleted" if is_made_anew else "There is no session") in failure.value.cause.cause.message
    assert (shop.paid, len(await sessions_in_database(url, "all"))) == (["ann"], is_made_anew)


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("histories").glob("*.json")), ids=lambda f: f.stem)
async def test_a_workflow_that_a_release_began_replays(file):
    await Replayer(workflows=[RunWorkflow]).replay_workflow(WorkflowHistory.from_json(file.stem, file.read_text()))


def test_a_worker_names_what_it_cannot_reach(cli, url):
    done = cli("worker", "--sessions", url, "--temporal", f"127.0.0.1:{free_port()}")
    assert (done.returncode, "Cannot use Temporal" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@pytest.mark.timeout(1200)
async def test_1000_scripts_through_kills_a_freeze_and_a_restart(runs, fleet, postgres, url):
    code = """
        await tools.pay({to: `${inputs.n} a`, ms: 20});
        await Promise.all(["b", "c"].map(part => tools.pay({to: `${inputs.n} ${part}`, ms: 40})));
        store(`${inputs.n}`, true);"""
    turns = asyncio.Semaphore(8)

    async def submit(n):
        async with turns:
            await runs.submit(code, session=f"s{n % 50}", run_id=f"r{n}", inputs={"n": n})

    async def after(writes):
        while len(fleet.ledger()) < writes:
            await asyncio.sleep(0.02)

    async def settle(n):
        """As an operator would, by the ledger. Give the writes that were reported uncertain."""
        run, session, doubted = f"r{n}", f"s{n % 50}", []
        async with turns:
            while (result := await runs.result(run, session=session)).status == "paused":
                doubted += [call.arguments["to"] for call in result.pending]
                done = {call.id: call.arguments["to"] in fleet.ledger() for call in result.pending}
                decisions = {call: Decision("resolve" if is_done else "retry") for call, is_done in done.items()}
                await runs.decide(run, decisions, session=session)
        assert result.ok, result.text
        return doubted

    await asyncio.gather(*map(submit, range(1000)))
    workers = [await asyncio.to_thread(fleet.start, "--max-runs", "16") for _ in range(3)]
    for writes in (300, 600, 900, 1200):
        await after(writes)
        workers.pop(random.randrange(3)).kill()
        workers.append(await asyncio.to_thread(fleet.start, "--max-runs", "16"))
    await after(1500)
    workers[0].send_signal(signal.SIGSTOP)
    await asyncio.sleep(2.5 * LEASE)
    workers[0].send_signal(signal.SIGCONT)
    await after(2200)
    with postgres.stopped():
        await asyncio.sleep(1.5 * LEASE)
        assert len(fleet.ledger()) < 3000

    await asyncio.sleep(LEASE)
    doubted = [write for found in await asyncio.gather(*map(settle, range(1000))) for write in found]
    assert Counter(fleet.ledger()) == {f"{n} {part}": 1 for n in range(1000) for part in "abc"}
    print(f"{len(doubted)} writes were reported uncertain")
    assert doubted
    for number in range(50):
        await stored_sessions.repair(cursor := await stored_sessions.open_existing(url, f"s{number}"))
        assert len(await cursor.tree.store_at(cursor.leaf).values(cursor.blobs)) == 20
        assert all(finding.ok for finding in await stored_sessions.verify(cursor))


async def test_a_console_with_no_tools_has_the_workers_go_on(runs, fleet, client, url, address, tmp_path):
    fleet.start()
    ids = [await runs.submit("await tools.pay({to: 'big'})", session="a", dry_run=is_dry) for is_dry in (0, 0, 1)]
    for run in ids:
        await runs.result(run, session="a")
    with console(tmp_path, "--sessions", url, "--temporal", address, "--task-queue", tmp_path.name) as link:
        async with signed_in(*link.split("?token=")) as operator:
            approved, cancelled, dry = [await operator.get("run", session="a", run=run) for run in ids]
            await operator.send(approved, "approve", call=approved.calls)
            await operator.send(cancelled, "cancel")
            assert [(await ended(client, "a", run))["status"] for run in ids[:2]] == ["completed", "failed"]
            assert (await operator.send(dry, "apply")).status == 200
            applied = await operator.until("Applied by", "run", session="a", run=ids[2])
            await operator.until("completed", next(link for link in applied.links if "run=applied-" in link))
            assert (await operator.send(dry, "apply")).status == 409
    assert len(fleet.ledger()) == 2
