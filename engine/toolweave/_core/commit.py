"""Keeping a session in step with the journals of its runs.

A run has happened once its outcome is in its journal. The session's entries follow from that outcome, so whoever finds
them missing can add them.
"""

import asyncio
import warnings
from collections.abc import AsyncIterator, Sequence
from typing import Any

from toolweave._core.spec import check_run_id
from toolweave._journal import lines
from toolweave._journal.history import History, RecordedOutcome, read_history
from toolweave._results import RunStatus
from toolweave._sessions.branch import taint_entry
from toolweave._sessions.entries import KNOWN_TYPE, OUTSIDE_TYPE, RUN_TYPE, STORE_TYPE, custom
from toolweave._sessions.state import Fields, Place, SessionState
from toolweave._sessions.store import entry_data, outside_entry_data
from toolweave._storage.interface import Extent, is_run
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.records import CallRecord
from toolweave_bridge.values.encoding import encode

ENTRY_VERSION = 1
_LISTED_CALLS = 50
_LISTED_CHARACTERS = 200


def run_entry_id(recorded: RecordedOutcome) -> str:
    """Give the id of the session's entry for an outcome."""
    return recorded.hash[16:32]


def entries_of(start: lines.Start, recorded: RecordedOutcome, data: lines.OutcomeData) -> dict[str, Fields]:
    """Give the session's entries for an outcome, by id. The ids are parts of its hash, so none is ever added twice."""
    outcome = recorded.line
    summary = {
        "version": ENTRY_VERSION,
        "runId": start.run_id,
        "callId": start.call_id,
        "session": start.session,
        "status": outcome.status,
        "dryRun": start.dry_run,
        "unfinished": outcome.unfinished,
        "error": outcome.error and {"kind": outcome.error.kind, "message": outcome.error.message[:1000]},
        "usage": outcome.usage,
        "calls": _listed(data.calls),
        "callCount": len(data.calls),
        "journal": {"hash": recorded.hash, "bytes": recorded.size},
    }
    entries: dict[str, Fields] = {}
    if data.tainted_by:
        # Again, since the stored values may land on a branch that forked before the run's first such entry.
        entries[recorded.hash[32:48]] = taint_entry(data.tainted_by)
    if data.known:
        entries[recorded.hash[8:24]] = custom(KNOWN_TYPE, {"values": data.known})
    if data.store_changes:
        entries[recorded.hash[:16]] = custom(STORE_TYPE, entry_data(data.store_changes))
    if data.stored_outside:
        entries[recorded.hash[48:]] = custom(OUTSIDE_TYPE, outside_entry_data(data.stored_outside))
    return entries | {run_entry_id(recorded): custom(RUN_TYPE, summary)}


async def commit(
    session: SessionState,
    start: lines.Start,
    recorded: RecordedOutcome,
    data: lines.OutcomeData,
    seconds: float | None = None,
) -> None:
    """Add an outcome's entries. If the session cannot be written within `seconds`, warn and leave them for later."""
    place, entries = Place(start.entry, start.position), entries_of(start, recorded, data)
    if recorded.status is RunStatus.CANCELLED:
        # The newest entry is where a session opens, and cancelling an old run must not lead back to its branch.
        place = session.tip
    try:
        async with asyncio.timeout(seconds):
            await session.commit(place, entries)
    except (StorageError, TimeoutError) as error:
        session.defer_commit(place, entries)
        cause = error if isinstance(error, StorageError) else f"Cannot write to {session.storage.location} in time"
        warnings.warn(f"{cause}. Run {start.run_id} is safe in its journal, and will be added from there", stacklevel=1)


async def commit_missing(session: SessionState, history: History) -> None:
    """Add the entries for those of a run's outcomes that the session lacks."""
    for recorded in history.outcomes:
        if run_entry_id(recorded) not in session.tree.by_id:
            await commit(session, history.start, recorded, await history.outcome_data(recorded))


async def find_history(
    session: SessionState, run_id: str, end: int | None = None, kind: type[History] = History
) -> History | None:
    """Read a run's journal. Give None if it never began, and raise if it is not the one that the session knows."""
    # Taken first, since the run may reach another outcome while its journal is read.
    known = list(session.tree.runs.get(run_id, ()))
    if not (history := await read_history(session.storage, run_id, end, kind)):
        return None
    location = history.location
    if (history.start.run_id, history.start.session) != (run_id, session.header.identity):
        raise StorageError(f"{location} belongs to run {history.start.run_id} of session {history.start.session}")
    hashes = {recorded.hash for recorded in history.outcomes}
    if any(entry.journal.hash not in hashes for entry in known):
        raise StorageError(f"{location} is damaged: it lacks the outcome that the session records")
    return history


async def require_history(session: SessionState, run_id: str, kind: type[History] = History) -> History:
    """Read a run's journal, or raise why there is none. It takes no claim, so the run may be going on."""
    check_run_id(run_id)
    await session.refresh()
    if not (history := await find_history(session, run_id, kind=kind)):
        raise missing_run_error(session, run_id)
    return history


def check_journal_is_kept(session: SessionState, run_id: str) -> None:
    """Raise `UsageError` for a run that the session knows of, and whose journal it does not keep."""
    known = session.tree.runs.get(run_id)
    if (known and known[-1].session != session.header.identity) or run_id in session.header.parent_runs:
        raise UsageError(f"Run {run_id} belongs to the session that this one was forked from")
    if run_id in session.tree.expired:
        raise UsageError(f"The journal of run {run_id} has expired")


def missing_run_error(session: SessionState, run_id: str) -> Exception:
    """Give the error for a run that has no journal."""
    check_journal_is_kept(session, run_id)
    if run_id in session.tree.runs:
        return StorageError(f"{session.storage.journal_location(run_id)} is missing or empty")
    return UsageError(f"There is no run {run_id} in {session.storage.location}")


async def open_histories(session: SessionState) -> AsyncIterator[History | StorageError]:
    """Read the runs that nobody is running and the session does not show as finished, and add their missing entries."""
    await session.refresh()
    for run_id, extent in sorted((await run_journals(session)).items(), key=lambda item: item[1].modified):
        if is_finished(session, run_id, extent.size) or await session.storage.is_claimed(run_id):
            continue
        try:
            await session.refresh()
            history = await find_history(session, run_id)
            if history:
                await commit_missing(session, history)
        except StorageError as error:
            yield error
        else:
            if history:
                yield history


async def run_journals(session: SessionState) -> dict[str, Extent]:
    """List the journals of the session's runs."""
    return {name: extent for name, extent in (await session.storage.journals()).items() if is_run(name)}


def is_finished(session: SessionState, run_id: str, size: int) -> bool:
    """Say whether the session shows a run as finished, with its journal at this size."""
    return any(not entry.unfinished and entry.journal.bytes == size for entry in session.tree.runs.get(run_id, ()))


def _listed(calls: Sequence[CallRecord]) -> list[dict[str, Any]]:
    """Summarise the calls for a run's entry. Where not all fit, uncertain calls are kept first, then other writes."""
    if len(calls) > _LISTED_CALLS:
        by_importance = sorted(calls, key=lambda call: (call.status != "uncertain", call.read_only))
        kept = {call.id for call in by_importance[:_LISTED_CALLS]}
        calls = [call for call in calls if call.id in kept]
    return [
        {
            "id": call.id,
            "tool": call.tool,
            "status": call.status,
            "ms": call.duration_ms,
            "arguments": encode(call.arguments).decode()[:_LISTED_CHARACTERS],
        }
        for call in calls
    ]
