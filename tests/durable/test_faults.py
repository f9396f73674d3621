"""Kill the host at each disk write in turn, and fail each in turn."""

import errno
import os
from itertools import count

import pytest

from durable import bank
from toolweave import Decision, StorageError
from toolweave._core.stored_sessions import verify
from toolweave._sessions.session import session_state
from toolweave._storage import disk

pytestmark = pytest.mark.filterwarnings("ignore:.*(torn line|safe in its journal)")


async def recover(engine, folder):
    """Do as an operator would, and check that each write then happened once. Give the number that were in doubt."""
    session, doubts = await engine.session(folder, id="s"), 0
    assert await session.store() in ({}, bank.STORED)
    result = await engine.run(bank.SCRIPT, session=session, run_id="run", deps=folder)
    while result.status == "paused":
        assert [run.run_id for run in await engine.unfinished(session)] == ["run"]
        assert {(call.tool, call.reason) for call in result.pending} == {("pay", "uncertain")}
        assert await session.store() == {}
        happened = bank.marks(folder)
        decisions = {
            call.id: Decision("resolve", value="seen") if call.arguments["to"] in happened else Decision("retry")
            for call in result.pending
        }
        doubts += len(decisions)
        result = await engine.resume("run", session=session, decisions=decisions, deps=folder)
    assert result.value == "done", result.text
    assert sorted(mark[:7] for mark in bank.marks(folder)) == ["first 1", "first 2", "first 3", "lucky 0"]
    assert (folder / "label").read_text() == "paid"
    assert await session.store() == bank.STORED
    assert sum(entry["customType"] == "codemode-store" for entry in await session.entries()) == 1
    assert await engine.unfinished(session) == []
    assert [finding.ok for finding in await verify(session_state(session))] == [True]
    assert (await engine.replay("run", session=session)).value == "done"
    return doubts


@pytest.mark.parametrize("share", [0, 0.6, 1], ids=["before", "during", "after"])
@pytest.mark.slow
async def test_a_kill_at_each_write(engine, tmp_path, share):
    doubts = 0
    for number in count(1):
        if not await bank.was_killed(tmp_path / str(number), code=bank.SCRIPT, die_at=[number, share]):
            break
        doubts += await recover(engine, tmp_path / str(number))
    assert number > 10
    assert doubts > 3


class Disk:
    """Fails its nth write or sync, and perhaps all that follow. It knows how much of each file was synced."""

    def __init__(self, patch, number, stays_full):
        self._left, self._stays_full, self.synced = number, stays_full, {}
        self._write_all, self._fsync = disk.write_all, os.fsync
        patch.setattr(disk, "write_all", self.write_all)
        patch.setattr(os, "fsync", self.fsync)

    @property
    def has_failed(self):
        return self._left <= 0

    def write_all(self, file, data):
        self._write_all(file, data[: len(data) // 2])
        self._perhaps_fail()
        self._write_all(file, data[len(data) // 2 :])

    def fsync(self, file):
        status = os.fstat(file)
        self._perhaps_fail()
        self._fsync(file)
        self.synced[status.st_ino] = status.st_size

    def _perhaps_fail(self):
        self._left -= 1
        if self._left == 0 or (self._left < 0 and self._stays_full):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("stays_full", [False, True], ids=["once", "for good"])
async def test_a_failure_of_each_write_and_sync(engine, tmp_path, monkeypatch, stays_full):
    for number in count(1):
        folder = tmp_path / str(number)
        with monkeypatch.context() as patch:
            full = Disk(patch, number, stays_full)
            try:
                session = await engine.session(folder, id="s")
                result = await engine.run(bank.SCRIPT, session=session, run_id="run", deps=folder)
                problem = result.error and result.error.message
            except StorageError as error:
                problem = str(error)
        if not full.has_failed:
            break
        assert not problem or ("s.jsonl" in problem and "No space left" in problem)
        if marks := bank.marks(folder):
            journal = folder / "s.jsonl.runs" / "run.jsonl"
            durable = journal.read_text()[: full.synced[journal.stat().st_ino]]
            assert all(mark in durable for mark in marks)
            assert durable.count('"type":"intent"') >= len(marks)
        await recover(engine, folder)
    assert number > 15


async def test_parallel_writes_share_their_syncs(engine, file_session, tmp_path, monkeypatch):
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    code = "await Promise.all(Array.from({length: 32}, (_, n) => tools.pay({to: `${n}`})))"
    assert (await engine.run(code, session=file_session, deps=tmp_path)).ok
    assert 0 < len(syncs) < 8
