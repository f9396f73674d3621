"""Stored values that lie outside the session's lines."""

import json
import os

import pytest

from cases import fixtures
from toolweave import Decision, Engine, Limits, Policy, StorageError, UsageError, tool
from toolweave._core.stored_sessions import copy_session, verify
from toolweave._sessions.session import session_state
from toolweave._storage import disk
from toolweave._storage.locations import sessions_in_database, storage_at

# Over a megabyte, so that its blob has several lines, and with characters that are cut between two of them.
LARGE = "é→𝄞\n" * 120_000
KEEP = 'store(inputs.key, {text: "é→𝄞\\n".repeat(120000), n: BigInt(inputs.n) * 2n ** 70n})'
SEE = "const value = load(inputs.key); return value && [value.text.length, Number(value.n / 2n ** 70n)]"
SEEN = len(LARGE.encode("utf-16-le")) // 2


@tool
def send() -> str:
    return "sent"


@pytest.fixture(scope="module")
async def engine():
    policy = Policy(rules=[{"tools": "send", "action": "ask"}], default="allow")
    async with Engine(tools=[*fixtures.TOOLS, send], policy=policy) as opened:
        yield opened


async def keep(engine, session, key="a", n=1):
    result = await engine.run(KEEP, session=session, inputs={"key": key, "n": n})
    assert result.ok, result.text
    return result


async def see(engine, session, key="a"):
    result = await engine.run(SEE, session=session, inputs={"key": key})
    assert result.ok, result.text
    return result.value


async def blobs_of(session):
    return [name for name in await session_state(session).storage.journals() if name.startswith("value.")]


async def test_a_large_value_outlasts_its_host_and_is_kept_once(engine, place):
    session = await engine.session(place[0], id=place[1])
    stored = await keep(engine, session)
    await keep(engine, session, "twin")
    reopened = await engine.session(place[0], id=place[1])
    assert await see(engine, reopened) == [SEEN, 1]
    assert await reopened.store() == {key: {"text": LARGE, "n": 2**70} for key in ("a", "twin")}
    assert len(await blobs_of(reopened)) == 1
    assert len(json.dumps(await reopened.entries())) < 5000
    assert (await engine.replay(stored.run_id, session=reopened)).ok
    assert all(finding.ok for finding in await verify(session_state(reopened)))
    await reopened.delete()
    assert await blobs_of(await engine.session(place[0], id=place[1])) == []


async def test_it_follows_branches_forks_and_copies(engine, place, tmp_path):
    session = await engine.session()
    await keep(engine, session, n=1)
    first = session.leaf
    await keep(engine, session, n=2)
    second = session.leaf
    await session.branch(first)
    await keep(engine, session, "aside", n=3)
    assert await see(engine, session) == [SEEN, 1]
    await session.branch(second)
    fork = await session.fork(place[0], id=place[1])
    await session.delete()
    assert (await see(engine, fork), await see(engine, fork, "aside"), len(await blobs_of(fork))) == (
        [SEEN, 2],
        None,
        2,
    )
    await copy_session(session_state(fork), storage_at(tmp_path / "copy.jsonl", None))
    await fork.delete()
    assert await see(engine, await engine.session(tmp_path / "copy.jsonl", at=first)) == [SEEN, 1]


async def test_a_key_moves_between_the_lines_and_outside_and_pi_sees_it_absent(engine):
    session = await engine.session()
    await engine.run('store("a", "small")', session=session)
    await keep(engine, session)
    as_pi = [entry["data"] for entry in await session.entries() if entry["customType"] == "codemode-store"]
    assert as_pi == [{"set": {"a": "small"}, "delete": []}, {"set": {}, "delete": ["a"]}]
    await engine.run('store("a", "small again")', session=session)
    assert await session.store() == {"a": "small again"}
    await keep(engine, session)
    await engine.run('store("a", undefined)', session=session)
    assert await session.store() == {}
    await keep(engine, session)
    await session.add_entry({"type": "custom", "customType": "codemode-store", "data": {"set": {"a": 1}, "delete": []}})
    assert (await engine.run('return load("a")', session=session)).value == 1


async def test_no_stored_value_is_read_as_a_reference(engine):
    session = await engine.session()
    await keep(engine, session)
    (entry,) = (entry for entry in await session.entries() if entry["customType"] == "toolweave-store")
    lookalikes = {"b": entry["data"]["set"]["a"], "set": entry["data"]["set"]}
    await engine.run("for (const key in inputs) store(key, inputs[key])", session=session, inputs=lookalikes)
    assert (await engine.run('return {b: load("b"), set: load("set")}', session=session)).value == lookalikes
    with pytest.raises(UsageError, match="Only the engine"):
        await session.add_entry({name: entry[name] for name in ("type", "customType", "data")})


async def test_many_small_values_share_blobs(engine, place):
    session = await engine.session(place[0], id=place[1])
    filled = await engine.run('for (let n = 0; n < 3000; n++) store(`k${n}`, [n, "é".repeat(700)])', session=session)
    assert filled.ok
    code = "let n = 0; while (load(`k${n}`)?.[0] === n) n++; return n"
    assert (read := await engine.run(code, session=session)).value == 3000
    assert (await engine.replay(read.run_id, session=session)).value == 3000
    assert len(await blobs_of(session)) < 12


async def test_a_run_that_loads_none_reads_and_holds_none(engine, tmp_path):
    session = await engine.session(tmp_path, id="s")
    empty = await engine.run("return 1", session=session)
    await keep(engine, session)
    for blob in tmp_path.glob("*/value.*"):
        blob.unlink()
    result = await engine.run("return 1", session=session)
    assert (result.value, result.usage.peak_memory) == (1, empty.usage.peak_memory)
    assert (await engine.run('store("b", 2); return load("b")', session=session)).value == 2


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_bytes(path.read_bytes().replace(b"n", b"m"))])
async def test_a_lost_value_stops_the_run_until_it_is_back(engine, tmp_path, harm):
    session = await engine.session(tmp_path, id="s")
    await keep(engine, session)
    (blob,) = tmp_path.glob("*/value.*")
    contents = blob.read_bytes()
    harm(blob)
    result = await engine.run('try { return load("a").text.length } catch { return "caught" }', session=session)
    assert result.error.kind == "aborted"
    assert f"'a': {blob} is missing or was changed" in result.error.message
    assert [finding.run_id for finding in await verify(session_state(session)) if not finding.ok] == [blob.stem]
    with pytest.raises(StorageError, match="missing or was changed"):
        await session.fork(tmp_path, id="fork")
    assert not (tmp_path / "fork.jsonl").exists()
    blob.write_bytes(contents)
    assert (await engine.resume(result.run_id, session=session)).value == SEEN


async def test_a_damaged_value_can_be_stored_again(engine, tmp_path):
    await keep(engine, await engine.session(tmp_path, id="s"))
    (blob,) = tmp_path.glob("*/value.*")
    contents = blob.read_bytes()
    blob.write_bytes(contents.replace(b"n", b"m"))
    async with Engine() as later:
        await keep(later, await later.session(tmp_path, id="s"))
    assert blob.read_bytes() == contents


async def test_a_lost_value_is_warned_of_in_a_copy_and_blocks_no_fork_once_it_is_deleted(engine, tmp_path):
    session = await engine.session(tmp_path, id="s")
    await keep(engine, session)
    next(tmp_path.glob("*/value.*")).unlink()
    with pytest.warns(UserWarning, match="lacks large stored values"):
        await copy_session(session_state(session), storage_at(tmp_path, "copy"))
    await engine.run('store("a", undefined); store("b", 1)', session=session)
    assert await (await session.fork(tmp_path, id="fork")).store() == {"b": 1}


async def test_a_blob_that_was_cut_off_is_completed_and_synced_before_the_outcome(engine, tmp_path, monkeypatch):
    session, write_all, writes = await engine.session(tmp_path, id="s"), disk.write_all, []

    def fill_up(file, data):
        writes.append(len(data))
        if max(writes[:-1], default=0) > 1 << 20 and len(data) > 1 << 16:
            raise OSError(28, "No space left on device")
        write_all(file, data)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "write_all", fill_up)
        result = await engine.run(KEEP, session=session, inputs={"key": "a", "n": 1})
    assert (result.error.kind, await session.store()) == ("aborted", {})
    assert "No space left" in result.text
    synced, sync = [], disk.sync
    monkeypatch.setattr(disk, "sync", lambda *paths: synced.append(os.path.basename(paths[0])) or sync(*paths))  # noqa: PTH119
    assert (await engine.resume(result.run_id, session=session)).ok
    assert [name.partition(".")[0] for name in synced] == ["value", result.run_id]
    assert await see(engine, session) == [SEEN, 1]


async def test_a_paused_run_keeps_the_values_and_the_limit_that_it_began_with(engine, place):
    session = await engine.session(place[0], id=place[1])
    await keep(engine, session, n=1)
    code = """
        let full; try { store("b", "x".repeat(1e6)) } catch (error) { full = error.message }
        await tools.send();
        return [Number(load("a").n / 2n ** 70n), full]
    """
    paused = await engine.run(code, session=session, limits=Limits(store=2_000_000))
    await keep(engine, session, n=2)
    decisions = {paused.pending[0].id: Decision("approve")}
    result = await engine.resume(paused.run_id, session=session, decisions=decisions, limits=Limits(store=1 << 30))
    assert result.value[0] == 1
    assert result.value[1].startswith("The store is full: its limit is 2000000 bytes")


async def test_a_full_store_loses_nothing_and_can_be_emptied(engine):
    session = await engine.session(limits=Limits(store=2_000_000))
    await keep(engine, session)
    code = """
        const refusal = value => { try { store("b", value) } catch (error) { return `${error}` } };
        store("b", "before");
        const seen = [refusal("x".repeat(1e6)), refusal("x".repeat(64 << 20)), load("b")];
        store("a", undefined);
        return [...seen, refusal("x".repeat(1e6)) ?? "kept"]
    """
    full, too_large, *rest = (await engine.run(code, session=session)).value
    assert full.startswith("RangeError: The store is full")
    assert "64 MiB a key" in too_large
    assert (rest, await session.store()) == (["before", "kept"], {"b": "x" * 1_000_000})


@pytest.mark.parametrize(("ending", "dry_run"), [("throw 1", False), ("", True)])
async def test_a_failed_or_dry_run_keeps_no_blob(engine, ending, dry_run):
    session = await engine.session()
    await engine.run(f"{KEEP}; {ending}", session=session, inputs={"key": "a", "n": 1}, dry_run=dry_run)
    assert (await session.store(), await blobs_of(session)) == ({}, [])


async def test_exit_keeps_large_values(engine):
    session = await engine.session()
    await engine.run(f"{KEEP}; exit()", session=session, inputs={"key": "a", "n": 4})
    assert await see(engine, session) == [SEEN, 4]


async def test_a_loop_of_loads_meets_its_deadline_and_the_next_run_is_sound(engine):
    session = await engine.session()
    await keep(engine, session)
    result = await engine.run('for (;;) load("a")', session=session, limits=Limits(timeout=0.3))
    assert result.error.kind == "timeout"
    assert await see(engine, session) == [SEEN, 1]


@pytest.mark.slow
async def test_the_largest_value_goes_in_and_out_under_the_default_limits(engine, place):
    session = await engine.session(place[0], id=place[1])
    assert (await engine.run('store("a", "x".repeat((64 << 20) - 2))', session=session)).ok
    assert (await engine.run('return load("a").length', session=session)).value == (64 << 20) - 2
    await session.delete()


async def test_a_shared_document_is_seen_by_every_session_and_is_none_itself(place):
    location, name = place[0], f"doc-{place[1]}"
    one, other = storage_at(location, "one"), storage_at(location, "other")
    assert await other.read_shared(name) is None
    for data in (b"first", b"second\n\0"):
        await one.write_shared(name, data)
        assert await other.read_shared(name) == data
    if isinstance(location, str):
        assert not [found for found in await sessions_in_database(location, "all") if name in found]
