"""What is done to a stored session as a whole, with its journals: opening, expiring, copying and verifying."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from toolweave._core.claimed_run import recorded_tool_list
from toolweave._core.commit import entries_of, find_history, is_finished, open_histories, run_entry_id, run_journals
from toolweave._sessions.entries import EXPIRY_TYPE, custom
from toolweave._sessions.state import SessionState
from toolweave._sessions.store import blobs_named_in
from toolweave._storage.interface import ClaimedJournal, Storage, is_run
from toolweave._storage.locations import StrPath, storage_at
from toolweave._storage.pieces import pieces_of
from toolweave._storage.subagents import run_of_subagent
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.principals import Identity, Principal
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.values.encoding import decode, encode

_EXPIRY_INTERVAL_SECONDS = 60.0


async def open_own(
    location: StrPath | None, session_id: str | None, principal: Principal, identity: Identity
) -> SessionState:
    """Open or make a principal's session. Raise `UsageError` if it is someone else's."""
    session = await open_any(location, session_id, principal)
    if not await admit(session, principal, identity):
        raise UsageError(f"{session.storage.location} belongs to another principal")
    return session


async def admit(session: SessionState, principal: Principal, identity: Identity) -> bool:
    """Say whether a session is this principal's. If it is, record any change in the principal, such as a new role."""
    if not identity.is_same(session.header.principal, principal):
        return False
    if identity.members:
        await session.record_principal(principal)
    return True


async def open_any(location: StrPath | None, session_id: str | None, principal: Principal) -> SessionState:
    """Open a session, whoever it belongs to. If there is none, make one that belongs to `principal`."""
    session = SessionState(storage_at(location, session_id))
    if not await session.open():
        await session.create(session_id, {"principal": principal})
    return session


async def open_existing(location: StrPath, session_id: str | None) -> SessionState:
    """Open a session, whoever it belongs to. Raise `UsageError` if there is none."""
    session = SessionState(storage_at(location, session_id))
    if not await session.open():
        raise UsageError(f"There is no session at {session.storage.location}")
    return session


async def repair(session: SessionState) -> None:
    """Add the entries that a crash left out."""
    # One damaged journal must not put the whole session out of reach.
    async for found in open_histories(session):
        if isinstance(found, StorageError):
            warnings.warn(str(found), stacklevel=1)


async def expire_journals_if_due(session: SessionState, retain: float) -> None:
    """Remove the journals of runs that finished over `retain` seconds ago, unless that was done a moment ago."""
    now, storage = time.monotonic(), session.storage
    if session.expired_at is not None and now - session.expired_at < min(retain, _EXPIRY_INTERVAL_SECONDS):
        return
    session.expired_at, oldest = now, time.time() - retain
    journals = await storage.journals()
    old = [
        run_id
        for run_id, extent in journals.items()
        if is_run(run_id)
        and extent.modified <= oldest
        and is_finished(session, run_id, extent.size)
        and not await storage.is_claimed(run_id)
    ]
    # The session says which journals expired, so that `verify` can tell them from ones that were taken away.
    if new := [run_id for run_id in old if run_id not in session.tree.expired]:
        await session.add_fact(custom(EXPIRY_TYPE, {"runIds": new}))
    for name in [*old, *(name for name in journals if run_of_subagent(name) in session.tree.expired)]:
        await storage.remove_journal(name)


async def copy_session(session: SessionState, target: Storage) -> None:
    """Copy a session and its journals byte for byte. Another copy completes one that was cut off or is out of date."""
    names = sorted(await session.storage.journals())
    for name in names:
        if await session.storage.is_claimed(name):
            raise UsageError(f"Run {name} is running, so {session.storage.location} cannot be copied")
    await session.refresh()
    there: list[bytes] = []

    def missing_lines() -> Sequence[bytes]:
        if session.tree.lines[: len(there)] != there:
            raise UsageError(f"{target.location} is there already, and has other entries")
        return session.tree.lines[len(there) :]

    await target.append(there.extend, missing_lines, durable=True)
    for name in names:
        await _copy_journal(session, target, name)
    if lost := set(blobs_named_in(session.tree.entries)).difference(names):
        where = session.storage.journal_location(min(lost))
        warnings.warn(f"The copy lacks large stored values, as the original does: {where} is missing", stacklevel=1)


async def _copy_journal(session: SessionState, target: Storage, name: str) -> None:
    if not (copy := await target.claim(name)):
        raise UsageError(f"Run {name} is running in {target.location}")
    is_whole = False
    try:
        if not await _begin_alike(session.storage, target, name, copy.size):
            raise UsageError(f"{target.journal_location(name)} is there already, and has other lines")
        await _copy_rest(session.storage, name, copy)
        is_whole = True
    finally:
        await copy.close(is_finished=is_whole and is_finished(session, name, copy.size))


async def _begin_alike(original: Storage, target: Storage, name: str, size: int) -> bool:
    """Say whether a journal's first `size` bytes are the same in both storages."""
    position = 0
    async for piece in pieces_of(target, name, 0, size):
        if piece != await original.read_journal(name, position, len(piece)):
            return False
        position += len(piece)
    return True


async def _copy_rest(original: Storage, name: str, copy: ClaimedJournal) -> None:
    """Append the whole lines that the copy lacks. A torn last line is no part of the journal."""
    unended, size = list[bytes](), copy.size
    async for piece in pieces_of(original, name, size):
        whole_lines, line_break, rest = piece.rpartition(b"\n")
        if line_break:
            copy.append([*unended, whole_lines, line_break])
            unended.clear()
            # What a database has not taken yet would pile up in memory.
            if not copy.is_kept_at_once:
                await copy.sync()
        unended.append(rest)
    if copy.size > size:
        await copy.sync()


@dataclass(frozen=True, slots=True)
class Finding:
    """What `verify` says of one run, or of a blob of stored values that is not sound."""

    run_id: str
    ok: bool
    detail: str


async def verify(session: SessionState) -> list[Finding]:
    """Check each run's journal against its hash chain and against the session's entries, and each stored value."""
    await session.refresh()
    findings, pacer = [], Pacer()
    for run_id in dict.fromkeys([*session.tree.runs, *await run_journals(session)]):
        if pacer.must_wait:
            await pacer.wait()
        try:
            findings.append(Finding(run_id, True, await _verify_run(session, run_id)))
        except StorageError as error:
            findings.append(Finding(run_id, False, str(error)))
    for name in blobs_named_in(session.tree.entries):
        if pacer.must_wait:
            await pacer.wait()
        try:
            await session.blobs.read(name)
        except StorageError as error:
            findings.append(Finding(name, False, f"Stored values are lost: {error}"))
    return findings


async def _verify_run(session: SessionState, run_id: str) -> str:
    """Describe a run that is sound, or raise `StorageError`."""
    known, location = session.tree.runs.get(run_id, []), session.storage.journal_location(run_id)
    if known and known[-1].session != session.header.identity:
        return "ran in the session that this was forked from"
    if not (history := await find_history(session, run_id)):
        if known and run_id not in session.tree.expired:
            raise StorageError(f"{location} is missing or empty")
        return "expired" if known else "never began"
    await recorded_tool_list(session, history.start_data)
    if history.start_data.outside_in:
        await session.blobs.read(history.start_data.outside_in)
    last = next((recorded for recorded in history.outcomes if recorded.status.is_final), None)
    if last and await session.storage.read_journal(run_id, last.size, 1):
        raise StorageError(f"{location} goes on after the run's last outcome")
    await session.refresh()
    for recorded in history.outcomes:
        for entry_id, fields in entries_of(history.start, recorded, await history.outcome_data(recorded)).items():
            if not (entry := session.tree.by_id.get(entry_id)):
                if await session.storage.is_claimed(run_id):
                    break
                raise StorageError(f"{session.storage.location} lacks entry {entry_id}, which {location} records")
            found, expected = entry.fields().get("data"), decode(encode(fields["data"]))
            # A later release may add members to a run's entry, so only those that never change are compared.
            names = ("runId", "session", "status", "journal") if entry_id == run_entry_id(recorded) else expected
            if not (isinstance(found, dict) and all(found.get(name) == expected[name] for name in names)):
                raise StorageError(f"Entry {entry_id} of {session.storage.location} differs from {location}")
    return f"intact, last hash {history.hash.decode()}" if history.outcome else "intact so far, and unfinished"
