"""A run's outcome in its session. The journal is the commit point, and the entries follow from it."""

import asyncio
import time
import warnings
from collections.abc import AsyncIterator, Sequence
from typing import Any

from toolweave._journal import records
from toolweave._journal.history import Ended, History, read_history
from toolweave._sessions.branch import source_entry
from toolweave._sessions.cursor import Cursor, Fields, Place
from toolweave._sessions.entries import EXPIRY_TYPE, RUN_TYPE, STORE_TYPE, custom
from toolweave._sessions.store import entry_data
from toolweave._storage.interface import Extent
from toolweave_bridge.errors import StorageError
from toolweave_bridge.pipeline.records import CallRecord
from toolweave_bridge.values.encoding import encode

ENTRY_VERSION = 1
_LISTED_CALLS = 50
_LISTED_CHARACTERS = 200


def entries_of(start: records.Start, ended: Ended, closing: records.Closing) -> dict[str, Fields]:
    """Their ids come from the outcome's hash, so whoever writes them again finds them there."""
    outcome = ended.outcome
    data = {
        "version": ENTRY_VERSION,
        "runId": start.run_id,
        "callId": start.call_id,
        "session": start.session,
        "status": outcome.status,
        "dryRun": start.dry_run,
        "unfinished": outcome.unfinished,
        "error": outcome.error and {"kind": outcome.error.kind, "message": outcome.error.message[:1000]},
        "usage": outcome.usage,
        "calls": _listed(closing.calls),
        "callCount": len(closing.calls),
        "journal": {"hash": ended.hash, "bytes": ended.size},
    }
    entries: dict[str, Fields] = {}
    if closing.sources:
        # Again, since the writes may land on a branch that forked before the run's first such entry.
        entries[ended.hash[32:48]] = source_entry(closing.sources)
    if closing.writes:
        entries[ended.hash[:16]] = custom(STORE_TYPE, entry_data(closing.writes))
    return entries | {ended.hash[16:32]: custom(RUN_TYPE, data)}


async def commit(
    cursor: Cursor, start: records.Start, ended: Ended, closing: records.Closing, seconds: float | None = None
) -> None:
    """Add an outcome's entries. The run has happened whether or not the session can be written within `seconds`."""
    place, entries = Place(start.entry, start.position), entries_of(start, ended, closing)
    if ended.outcome.final and ended.outcome.error and ended.outcome.error.kind == "aborted":
        # The newest entry is where a session opens, and cancelling an old run must not lead back to its branch.
        place = cursor.tip
    try:
        async with asyncio.timeout(seconds):
            await cursor.commit(place, entries)
    except (StorageError, TimeoutError) as error:
        cursor.owe(place, entries)
        cause = error if isinstance(error, StorageError) else f"Cannot write to {cursor.storage.location} in time"
        warnings.warn(f"{cause}. Run {start.run_id} is safe in its journal, and will be added from there", stacklevel=1)


async def catch_up(cursor: Cursor, history: History) -> None:
    for ended in history.outcomes:
        if ended.hash[16:32] not in cursor.tree.by_id:
            await commit(cursor, history.start, ended, await history.closing(ended))


async def history_of(
    cursor: Cursor, run_id: str, end: int | None = None, kind: type[History] = History
) -> History | None:
    """Read a run's journal. Give None if it never began, and raise if this is not the one that the session knows."""
    # Taken first, since the run may reach another outcome while its journal is read.
    marks = list(cursor.tree.runs.get(run_id, ()))
    if not (history := await read_history(cursor.storage, run_id, end, kind)):
        return None
    location = history.location
    if (history.start.run_id, history.start.session) != (run_id, cursor.header.identity):
        raise StorageError(f"{location} belongs to run {history.start.run_id} of session {history.start.session}")
    hashes = {ended.hash for ended in history.outcomes}
    if any(mark.journal.hash not in hashes for mark in marks):
        raise StorageError(f"{location} is damaged: it lacks the outcome that the session records")
    return history


async def open_histories(cursor: Cursor) -> AsyncIterator[History | StorageError]:
    """Read the runs that nobody is running and the session does not show as finished, and catch it up with them."""
    await cursor.refresh()
    for run_id, extent in sorted((await run_journals(cursor)).items(), key=lambda item: item[1].modified):
        if is_finished(cursor, run_id, extent.size) or await cursor.storage.is_claimed(run_id):
            continue
        try:
            await cursor.refresh()
            history = await history_of(cursor, run_id)
            if history:
                await catch_up(cursor, history)
        except StorageError as error:
            yield error
        else:
            if history:
                yield history


async def expire(cursor: Cursor, seconds: float) -> None:
    """The session says which journals expired, so that `verify` can tell them from ones that were taken away."""
    storage, oldest = cursor.storage, time.time() - seconds
    old = [
        run_id
        for run_id, extent in (await run_journals(cursor)).items()
        if extent.modified <= oldest
        and is_finished(cursor, run_id, extent.size)
        and not await storage.is_claimed(run_id)
    ]
    if new := [run_id for run_id in old if run_id not in cursor.tree.expired]:
        await cursor.note(custom(EXPIRY_TYPE, {"runIds": new}))
    for run_id in old:
        await storage.remove_journal(run_id)


async def run_journals(cursor: Cursor) -> dict[str, Extent]:
    """Lists of tools are kept beside them, under names with a dot."""
    return {name: extent for name, extent in (await cursor.storage.journals()).items() if "." not in name}


def is_finished(cursor: Cursor, run_id: str, size: int) -> bool:
    marks = cursor.tree.runs.get(run_id, ())
    return any(not mark.unfinished and mark.journal.bytes == size for mark in marks)


def _listed(calls: Sequence[CallRecord]) -> list[dict[str, Any]]:
    """Where not all fit, uncertain calls come first, then other writes."""
    if len(calls) > _LISTED_CALLS:
        chosen = sorted(calls, key=lambda call: 2 * (call.status != "uncertain") + call.read_only)[:_LISTED_CALLS]
        ids = {call.id for call in chosen}
        calls = [call for call in calls if call.id in ids]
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
