"""A run's journal, while this process alone has it."""

import asyncio
import re
from typing import Self

import msgspec

from toolweave._journal import closings, records
from toolweave._journal.history import Ended, History
from toolweave._journal.writer import Journal
from toolweave._lifecycle.commits import catch_up, commit, entries_of, history_of, is_finished
from toolweave._lifecycle.recorded import needs_attention, result_of
from toolweave._runs.result import RunError, RunResult
from toolweave._runs.text import Ending
from toolweave._sessions.branch import SessionBranch
from toolweave._sessions.cursor import Cursor, Place
from toolweave._storage.claims import claim_within
from toolweave._storage.interface import Log
from toolweave._storage.pieces import has_a_line
from toolweave_bridge.errors import StorageError, UsageError

_RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Whoever only looks whether a run is claimed holds its lock for a moment.
_MOMENT = 0.25


def check_run_id(run_id: object) -> None:
    if not (isinstance(run_id, str) and _RUN_ID.fullmatch(run_id)):
        raise UsageError(f"A run_id is 1 to 64 letters, digits, dashes or underscores, not {run_id!r}")


class Custody:
    def __init__(self, cursor: Cursor, log: Log, history: History | None) -> None:
        self.cursor, self.history = cursor, history
        self.journal = Journal(log, history.hash if history else b"")
        self._start = history.start if history else None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.journal.flush()
        run_id = self._start.run_id if self._start else ""
        await self.journal.close(is_finished=is_finished(self.cursor, run_id, self.journal.size))

    @property
    def began(self) -> Place:
        assert self._start
        return Place(self._start.entry, self._start.position)

    @property
    def has_begun(self) -> bool:
        return self._start is not None

    def branch(self, began: Place | None = None) -> SessionBranch:
        """Where the run began, unless another place is given."""
        assert self._start
        return SessionBranch(self.cursor, began or self.began, self._start.run_id, self.journal.log)

    def begin(self, start: records.Start, setting: records.Setting) -> None:
        self._start = start
        self.journal.write(start, msgspec.json.encode(setting))

    async def conclude(
        self, result: RunResult, ending: Ending, *, for_good: bool = False, seconds: float | None = None
    ) -> None:
        """Write the outcome, which is the commit point, and then the session's entries, which may take `seconds`."""
        assert self._start and result.status != "running"
        journal = self.journal
        outcome = records.Outcome(
            status=result.status,
            final=for_good or result.ok or bool(result.error and result.error.kind == "script"),
            unfinished=not for_good and needs_attention(result),
            by_script=ending.by_script,
            usage=result.usage,
            error=result.error,
        )
        closing = records.Closing(
            text=result.text,
            calls=result.calls,
            output=result.output,
            value=records.NOTHING if ending.json is None else msgspec.Raw(ending.json),
            writes=ending.writes,
            sources=ending.sources if ending.writes else [],
        )
        await journal.write_long(outcome, await closings.encoded(closing))
        journal.check()
        ended, is_kept = Ended(outcome, journal.hash.decode(), journal.size), journal.log.is_kept_at_once
        try:
            # A run that changed nothing can simply run again after a power cut.
            if journal.has_intents or ending.writes or self.history or not is_kept:
                await journal.sync()
                is_kept = True
            await commit(self.cursor, self._start, ended, closing, seconds)
        except asyncio.CancelledError:
            # An outcome that may never have reached the journal is left to whoever reads that next.
            if is_kept:
                self.cursor.owe(self.began, entries_of(self._start, ended, closing))
            raise

    async def seal(self, message: str) -> RunResult:
        """End a run that nobody is running, unless it cannot go on anyway."""
        assert self.history
        if self.history.ended and self.history.ended.outcome.final:
            return await result_of(self.history)
        ending = Ending(RunError("aborted", message))
        result = await result_of(self.history, instead=ending)
        await self.conclude(result, ending, for_good=True)
        return result


async def take_new(cursor: Cursor, run_id: str) -> Custody:
    """For an id that nobody else can know."""
    await cursor.refresh()
    log = await cursor.storage.claim(run_id) or await claim_within(cursor.storage, run_id, 10 * _MOMENT)
    if not log:
        raise StorageError(f"Another process keeps {cursor.storage.journal_location(run_id)} locked")
    return Custody(cursor, log, None)


async def take_named(cursor: Cursor, run_id: str, seconds: float) -> Custody | None:
    """The run may or may not have begun. Give None if someone is still running it after so long."""
    log = await claim_named(cursor, run_id, seconds)
    return await take_claimed(cursor, run_id, log) if log else None


async def claim_named(cursor: Cursor, run_id: str, seconds: float) -> Log | None:
    await cursor.refresh()
    _check_own(cursor, run_id)
    return await claim_within(cursor.storage, run_id, max(seconds, _MOMENT))


async def take_claimed(cursor: Cursor, run_id: str, log: Log) -> Custody:
    """Read what a journal that has just been claimed holds. If that fails, the claim ends."""
    try:
        await cursor.refresh()
        if history := await history_of(cursor, run_id, log.size):
            await catch_up(cursor, history)
        elif run_id in cursor.tree.runs:
            raise _absence(cursor, run_id)
    except BaseException:
        await log.close()
        raise
    return Custody(cursor, log, history)


async def take_known(cursor: Cursor, run_id: str, seconds: float = 0.0) -> tuple[Custody, History]:
    check_run_id(run_id)
    await cursor.refresh()
    # Looked for first, since a claim makes the journal.
    if not await has_a_line(cursor.storage, run_id) and not await cursor.storage.is_claimed(run_id):
        raise _absence(cursor, run_id)
    if not (custody := await take_named(cursor, run_id, seconds)):
        raise UsageError(f"Run {run_id} is running")
    if not custody.history:
        await custody.journal.close()
        raise _absence(cursor, run_id)
    return custody, custody.history


async def read_known(cursor: Cursor, run_id: str, kind: type[History] = History) -> History:
    """Without a claim, so the run may be going on."""
    check_run_id(run_id)
    await cursor.refresh()
    if not (history := await history_of(cursor, run_id, kind=kind)):
        raise _absence(cursor, run_id)
    return history


def _check_own(cursor: Cursor, run_id: str) -> None:
    marks = cursor.tree.runs.get(run_id)
    if (marks and marks[-1].session != cursor.header.identity) or run_id in cursor.header.parent_runs:
        raise UsageError(f"Run {run_id} belongs to the session that this one was forked from")
    if run_id in cursor.tree.expired:
        raise UsageError(f"The journal of run {run_id} has expired")


def _absence(cursor: Cursor, run_id: str) -> Exception:
    _check_own(cursor, run_id)
    if run_id in cursor.tree.runs:
        return StorageError(f"{cursor.storage.journal_location(run_id)} is missing or empty")
    return UsageError(f"There is no run {run_id} in {cursor.storage.location}")
