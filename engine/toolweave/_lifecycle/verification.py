"""Checking a session against its journals."""

from dataclasses import dataclass

from toolweave._lifecycle.commits import entries_of, history_of, run_journals
from toolweave._lifecycle.listings import listing_of
from toolweave._sessions.cursor import Cursor
from toolweave_bridge.errors import StorageError
from toolweave_bridge.values.encoding import decode, encode


@dataclass(slots=True)
class Finding:
    run_id: str
    ok: bool
    detail: str


async def verify(cursor: Cursor) -> list[Finding]:
    await cursor.refresh()
    findings = []
    for run_id in dict.fromkeys([*cursor.tree.runs, *await run_journals(cursor)]):
        try:
            findings.append(Finding(run_id, True, await _check(cursor, run_id)))
        except StorageError as error:
            findings.append(Finding(run_id, False, str(error)))
    return findings


async def _check(cursor: Cursor, run_id: str) -> str:
    marks, location = cursor.tree.runs.get(run_id, []), cursor.storage.journal_location(run_id)
    if marks and marks[-1].session != cursor.header.identity:
        return "ran in the session that this was forked from"
    if not (history := await history_of(cursor, run_id)):
        if marks and run_id not in cursor.tree.expired:
            raise StorageError(f"{location} is missing or empty")
        return "expired" if marks else "never began"
    await listing_of(cursor, history.setting)
    last = next((ended for ended in history.outcomes if ended.outcome.final), None)
    if last and await cursor.storage.read_journal(run_id, last.size, 1):
        raise StorageError(f"{location} goes on after the run's last outcome")
    await cursor.refresh()
    for ended in history.outcomes:
        for entry_id, fields in entries_of(history.start, ended, await history.closing(ended)).items():
            if not (entry := cursor.tree.by_id.get(entry_id)):
                if await cursor.storage.is_claimed(run_id):
                    break
                raise StorageError(f"{cursor.storage.location} lacks entry {entry_id}, which {location} records")
            found, expected = entry.fields().get("data"), decode(encode(fields["data"]))
            if not _holds(found, expected, exactly=entry_id != ended.hash[16:32]):
                raise StorageError(f"Entry {entry_id} of {cursor.storage.location} differs from {location}")
    return f"intact, last hash {history.hash.decode()}" if history.ended else "intact so far, and unfinished"


def _holds(found: object, expected: dict[str, object], *, exactly: bool) -> bool:
    """A later release may add members to a run's entry, so only those that never change are compared."""
    names = expected if exactly else ("runId", "session", "status", "journal")
    return isinstance(found, dict) and all(found.get(name) == expected[name] for name in names)
