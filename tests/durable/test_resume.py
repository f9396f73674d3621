"""Going on after a crash or a limit, and deciding on uncertain calls."""

import asyncio
import json

import pytest

from durable import bank
from toolweave import Decision, Engine, Limits, StorageError, UsageError

CRASHING = """
await tools.pay({to: "ann"});
const answer = await tools.crash().catch(error => error.message);
await tools.pay({to: "bo"});
return answer;
"""


@pytest.fixture
async def crashed(engine, tmp_path):
    assert await bank.was_killed(tmp_path, code=CRASHING)
    return await engine.session(tmp_path, id="s")


@pytest.mark.parametrize(
    ("decision", "value", "status", "crashes"),
    [
        (Decision("retry"), "survived", "ok", 2),
        (Decision("resolve", value={"id": 2**70}), {"id": 2**70}, "ok", 1),
        (Decision("deny", by="ops", reason="too late"), "crash was denied by ops: too late", "uncertain", 1),
    ],
)
async def test_each_decision(engine, crashed, tmp_path, decision, value, status, crashes):
    (left,) = await engine.unfinished(crashed)
    assert [(call.id, call.tool, call.reason) for call in left.pending] == [("run/2", "crash", "uncertain")]
    paused = await engine.resume("run", session=crashed, deps=tmp_path)
    assert (paused.status, paused.pending, bank.marks(tmp_path)) == ("paused", left.pending, ["ann", "crash"])
    assert "may or may not have happened" in paused.text
    for _ in range(2):
        result = await engine.resume("run", session=crashed, decisions={"run/2": decision}, deps=tmp_path)
        assert result.value == value or result.value.startswith(value)
        assert [call.status for call in result.calls] == ["ok", status, "ok"]
        assert bank.marks(tmp_path) == ["ann", *["crash"] * crashes, "bo"]
    assert (await engine.replay("run", session=crashed)).value == result.value


async def test_a_mistaken_resume_changes_nothing(engine, crashed, tmp_path):
    journal = (tmp_path / "s.jsonl.runs" / "run.jsonl").read_bytes()
    with pytest.raises(UsageError, match=r"run/1 .* does not wait for a decision\. These do: run/2"):
        await engine.resume("run", session=crashed, decisions={"run/1": Decision("retry")})
    with pytest.raises(UsageError, match="no run other"):
        await engine.resume("other", session=crashed)
    async with Engine() as bare:
        with pytest.raises(UsageError, match="not granted now: crash, pay"):
            await bare.resume("run", session=crashed)
    assert [path.read_bytes() for path in (tmp_path / "s.jsonl.runs").iterdir()] == [journal]


async def test_a_tool_that_runs_again_keeps_its_finished_writes(engine, tmp_path):
    assert await bank.was_killed(tmp_path, code='return tools.pay_all({names: ["ann", "crash", "bo"]})')
    session = await engine.session(tmp_path, id="s")
    result = await engine.resume("run", session=session, decisions={"run/1": Decision("retry")}, deps=tmp_path)
    assert result.value == ["paid ann", "survived", "paid bo"]
    assert bank.marks(tmp_path) == ["ann", "crash", "crash", "bo"]


async def test_cancel_ends_a_run_for_good(engine, crashed, tmp_path):
    result = await engine.cancel("run", session=crashed)
    assert (result.error.kind, [call.status for call in result.calls]) == ("aborted", ["ok", "uncertain"])
    assert await engine.unfinished(crashed) == []
    assert await engine.resume("run", session=crashed, deps=tmp_path) == result


async def test_cancel_stops_a_run_of_this_engine(engine, session):
    started = asyncio.Event()
    code = "await tools.slow({ms: 60000})"
    running = asyncio.create_task(engine.run(code, session=session, run_id="r", progress=lambda _: started.set()))
    await started.wait()
    assert await engine.unfinished(session) == []
    assert (await engine.cancel("r", session=session)).error.kind == (await running).error.kind == "aborted"
    assert not (await engine.resume("r", session=session)).ok


async def test_of_two_processes_that_resume_one_proceeds(tmp_path):
    first = await bank.start_host(tmp_path, code='await tools.gate(); await tools.pay({to: "ann"}); return 1')
    await first.stdout.readline()
    first.kill()
    await first.wait()
    rivals = [await bank.start_host(tmp_path) for _ in range(2)]
    endings = [asyncio.create_task(rival.communicate()) for rival in rivals]
    (loser,), (winner,) = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    assert b"Run run is running" in loser.result()[1]
    (tmp_path / "open").touch()
    assert json.loads((await winner)[0].splitlines()[-1])["value"] == 1
    assert bank.marks(tmp_path) == ["ann"]


@pytest.mark.parametrize(
    ("low", "high", "work"),
    [
        (Limits(calls=2), Limits(calls=4), ""),
        (Limits(fuel=10**8), Limits(fuel=10**11), "for (let i = 0; i < 1e6; i++);"),
        (Limits(transfer=5000), Limits(transfer=10**6), "await tools.rows({n: 30});"),
        (Limits(timeout=0.3), Limits(timeout=60), "await tools.slow({ms: 200});"),
        (Limits(timeout=0.1), Limits(timeout=60), "for (let i = 0; i < 1e7; i++);"),
    ],
)
@pytest.mark.slow
async def test_a_run_that_met_a_limit_resumes_under_a_higher_one(engine, session, tmp_path, low, high, work):
    code = f'for (const to of "abcd") {{ await tools.pay({{to}}); {work} }} store("done", true)'
    ended = await engine.run(code, session=session, limits=low, deps=tmp_path)
    assert ended.error.kind in ("budget", "timeout")
    assert await engine.resume(ended.run_id, session=session) == ended
    assert (await engine.replay(ended.run_id, session=session)).error == ended.error
    result = await engine.resume(ended.run_id, session=session, limits=high, deps=tmp_path)
    assert result.ok, result.text
    assert (bank.marks(tmp_path), await session.store()) == (list("abcd"), {"done": True})
    assert (await engine.replay(ended.run_id, session=session)).usage.fuel == result.usage.fuel


async def test_a_resumed_run_has_what_it_began_with(engine, tmp_path):
    session = await engine.session(tmp_path, id="s", tools=["echo"])
    await engine.run('store("n", 1)', session=session)
    code = 'await tools.echo(); return [load("n"), inputs.m, ALL_TOOLS.length]'
    await engine.run(code, session=session, run_id="r", inputs={"m": 2}, limits=Limits(calls=0))
    await engine.run('store("n", 5)', session=session)
    wider = await engine.session(tmp_path, id="s")
    assert (await engine.resume("r", session=wider, limits=Limits(calls=1))).value == [1, 2, 1]


@pytest.mark.parametrize("in_memory", [False, True])
async def test_a_retry_by_id_repeats_nothing(engine, session, tmp_path, in_memory):
    session = await engine.session() if in_memory else session
    options = {"session": session, "deps": tmp_path}
    attempts = [
        lambda to: engine.run("return tools.pay({to: inputs.to, ms: 5})", inputs={"to": to}, run_id="r", **options),
        lambda to: engine.call("pay", {"to": to}, call_id="call/1 é", **options),
        lambda to: engine.call("codemode", {"code": f'return tools.pay({{to: "{to}"}})'}, call_id="2", **options),
    ]
    for attempt, to in zip(attempts, "abc", strict=True):
        first, at_once = await asyncio.gather(attempt(to), attempt(to))
        assert first == at_once == await attempt(to)
        with pytest.raises(UsageError, match="has seen the id"):
            await attempt("other")
    assert bank.marks(tmp_path) == list("abc")


async def test_a_direct_call_whose_caller_left_is_uncertain(engine, session, tmp_path):
    def call():
        return engine.call("pay", {"to": "ann", "ms": 300}, session=session, call_id="c", deps=tmp_path)

    task = asyncio.create_task(call())
    while not bank.marks(tmp_path):
        await asyncio.sleep(0.005)
    task.cancel()
    await asyncio.wait([task])
    paused = await call()
    assert (paused.status, [waiting.id for waiting in paused.pending]) == ("paused", ["c"])
    await engine.resume(paused.run_id, session=session, decisions={"c": Decision("resolve", value="seen")})
    assert ((await call()).value, bank.marks(tmp_path)) == ("seen", ["ann"])


async def test_a_run_cut_off_by_closing_its_engine_stays_unfinished(engine, file_session, tmp_path):
    async with Engine(tools=bank.TOOLS) as closing:
        running = asyncio.create_task(
            closing.call("pay", {"to": "a", "ms": 300}, session=file_session, call_id="c", deps=tmp_path)
        )
        while not bank.marks(tmp_path):
            await asyncio.sleep(0.005)
    assert (await running).error.kind == "aborted"
    async with Engine(retain=0) as expiring:
        (left,) = await expiring.unfinished(await expiring.session(tmp_path, id="s"))
    assert (left.call_id, [call.id for call in left.pending]) == ("c", ["c"])


async def test_a_narrower_session_or_less_fuel_cannot_spoil_a_run(engine, file_session, tmp_path):
    await engine.run("await tools.rate(); await tools.echo()", session=file_session, run_id="r", limits=Limits(calls=1))
    with pytest.raises(UsageError, match="not granted now: echo"):
        await engine.resume("r", session=await engine.session(tmp_path, id="s", tools=["rate"]), limits=Limits(calls=2))
    with pytest.raises(UsageError, match="less fuel"):
        await engine.resume("r", session=file_session, limits=Limits(calls=2, fuel=1000))
    assert (await engine.resume("r", session=file_session, limits=Limits(calls=2))).ok


async def test_a_fork_cannot_repeat_its_sources_crashed_run(engine, crashed):
    with pytest.raises(UsageError, match="forked from"):
        await engine.run(CRASHING, session=await crashed.fork(), run_id="run")


async def test_cancelling_an_old_run_keeps_the_newest_branch(engine, file_session, tmp_path):
    await engine.run('store("k", "old")', session=file_session)
    await engine.run("await tools.rate()", session=file_session, run_id="r", limits=Limits(calls=0))
    await file_session.branch(None)
    await engine.run('store("k", "new")', session=file_session)
    await engine.cancel("r", session=file_session)
    assert await (await engine.session(tmp_path, id="s")).store() == {"k": "new"}


async def test_a_damaged_unfinished_journal_is_not_passed_over(engine, crashed, tmp_path):
    journal = tmp_path / "s.jsonl.runs" / "run.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b"ann", b"bob"))
    with pytest.raises(StorageError, match=r"run\.jsonl is damaged"):
        await engine.unfinished(crashed)
