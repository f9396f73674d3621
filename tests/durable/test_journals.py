"""Verifying, expiring and spilling journals."""

import asyncio
import gc
import tempfile
import tracemalloc
import weakref

import pytest

from cases.fixtures import TOOLS
from durable import bank
from toolweave import Engine, StorageError, Tool, UsageError
from toolweave._core.stored_sessions import open_existing, verify
from toolweave._sessions.session import session_state


async def faults(folder):
    return [finding.detail for finding in await verify(await open_existing(folder, "s")) if not finding.ok]


@pytest.fixture
async def journal(engine, file_session, tmp_path):
    assert (await engine.run(bank.SCRIPT, session=file_session, run_id="run", deps=tmp_path)).ok
    assert await faults(tmp_path) == []
    return tmp_path / "s.jsonl.runs" / "run.jsonl"


def tamperings(data):
    lines = data.splitlines(keepends=True)
    for at in range(0, len(data), 7):
        yield data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
    for at, line in enumerate(lines):
        before, after = b"".join(lines[:at]), lines[at + 1 :]
        yield before
        yield before + b"".join(after)
        yield before + line + line + b"".join(after)
        yield before + line[:-1] + b" \n" + b"".join(after)
        if after:
            yield before + after[0] + line + b"".join(after[1:])
    yield data + b"more"
    yield data[:-1]


async def test_verify_finds_every_change(journal, tmp_path):
    for tampered in tamperings(journal.read_bytes()):
        journal.write_bytes(tampered)
        (fault,) = await faults(tmp_path)
        assert "run.jsonl" in fault
    journal.unlink()
    assert "missing" in (await faults(tmp_path))[0]


async def test_verify_finds_a_changed_store_entry(journal, tmp_path):
    path = tmp_path / "s.jsonl"
    path.write_text(path.read_text().replace('"first":6', '"first":7'))
    assert "differs from" in (await faults(tmp_path))[0]


@pytest.mark.parametrize(
    ("old", "new", "cause"), [(b'"version":1', b'"version":2', "Upgrade"), (b"paid first", b"lost first", "hash")]
)
async def test_a_newer_or_damaged_journal_is_refused(engine, file_session, journal, old, new, cause):
    journal.write_bytes(changed := journal.read_bytes().replace(old, new))
    for attempt in (engine.replay, engine.resume, engine.cancel):
        with pytest.raises(StorageError, match=f"run.jsonl.*{cause}"):
            await attempt("run", session=file_session)
    assert journal.read_bytes() == changed


async def test_only_finished_journals_expire(tmp_path):
    assert await bank.was_killed(tmp_path, code="await tools.crash()")
    async with Engine(retain=3600) as keeping, Engine(retain=0) as expiring:
        await keeping.run('store("n", 1)', session=await keeping.session(tmp_path, id="s"), run_id="done")
        assert (await keeping.replay("done", session=await keeping.session(tmp_path, id="s"))).ok
        session = await expiring.session(tmp_path, id="s")
        assert [path.name for path in (tmp_path / "s.jsonl.runs").iterdir()] == ["run.jsonl"]
        assert (await session.store(), await faults(tmp_path)) == ({"n": 1}, [])
        with pytest.raises(UsageError, match="expired"):
            await expiring.run('store("n", 1)', session=session, run_id="done")


async def test_a_long_list_of_tools_is_kept_once(tmp_path):
    many = [Tool(name=f"t{n}", description="x" * 200, input_schema={}, handler=dict) for n in range(200)]
    async with Engine(tools=many) as engine:
        session = await engine.session(tmp_path, id="s")
        results = [await engine.run("return ALL_TOOLS.length", session=session) for _ in range(3)]
        assert (await engine.replay(results[0].run_id, session=session)).value == 200
    assert sum(path.stat().st_size > 10_000 for path in tmp_path.rglob("*.jsonl")) == 1


async def test_a_session_in_memory_spills_long_journals(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    code = 'for (let n = 0; n < 20; n++) await tools.echo({value: "x".repeat(1e6)}); return 1'
    async with Engine(tools=TOOLS) as engine:
        session = await engine.session()
        tracemalloc.start()
        result = await engine.run(code, session=session)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 20e6 < sum(path.stat().st_size for path in tmp_path.glob("*/*"))
        assert (await engine.replay(result.run_id, session=session)).value == 1
    del session
    gc.collect()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("run", ['store("n", await tools.echo({value: 1}))']),
        ("run", ['return await searchTools("echo")']),
        ("run", ["tools.echo({value: 1}); throw new Error()"]),
        ("call", ["echo", {"value": 1}]),
    ],
)
async def test_a_finished_run_does_not_keep_its_session_in_memory(tmp_path, method, arguments):
    async with Engine(tools=TOOLS) as engine:
        gc.disable()
        try:
            session = await engine.session(tmp_path, id="s")
            result = await getattr(engine, method)(*arguments, session=session)
            state = weakref.ref(session_state(session))
            del session
            await asyncio.sleep(0.1)
            assert state() is None, result.text
        finally:
            gc.enable()
