"""Looking across all the sessions of a folder or database. One that is damaged never hides the others."""

import asyncio
import os
import warnings
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from toolweave._core.commit import open_histories
from toolweave._journal.history import History
from toolweave._journal.recovery import pending_calls
from toolweave._sessions import summaries
from toolweave._sessions.state import SessionState
from toolweave._sessions.summaries import Listed, OwnerFilter
from toolweave._storage.files import SUFFIX
from toolweave._storage.locations import StrPath, folder_at, storage_at
from toolweave._storage.urls import is_url
from toolweave_bridge.decisions import PendingCall
from toolweave_bridge.errors import StorageError, UsageError


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionSummary:
    """A stored session. `principal` is the latest that it has recorded, and `error` says why it cannot be read."""

    id: str
    principal: dict[str, Any] | None
    modified: datetime
    title: str
    entries: int
    runs: int
    error: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitingCall:
    """A call that waits for a decision, with what it takes to open its session and resume its run."""

    session_id: str
    principal: dict[str, Any] | None
    run_id: str
    call: PendingCall
    since: datetime


class UnfinishedRun(NamedTuple):
    """A run that paused or crashed. `name` is its session's file in a folder, or its id in a database."""

    name: str
    session: SessionState
    history: History


async def list_sessions(location: StrPath, most: int | None, wanted: OwnerFilter | None = None) -> list[Listed]:
    """Summarise the `most` newest of the wanted sessions, newest first."""
    if is_url(location):
        return await summaries.list_database(str(location), most, wanted)
    folder = await _existing_folder(location)
    return await summaries.list_folder(folder, most, wanted) if folder else []


async def session_summaries(location: StrPath, most: int | None, wanted: OwnerFilter | None) -> list[SessionSummary]:
    """Do as `list_sessions`, in the form that a program gets."""

    def convert(found: list[Listed]) -> list[SessionSummary]:
        return [
            SessionSummary(
                id=_id_of(location, summary.file),
                principal=summary.principal,
                modified=datetime.fromisoformat(summary.modified),
                title=summary.title,
                entries=summary.entries,
                runs=summary.runs,
                error=summary.error,
            )
            for listed in found
            if (summary := listed.summary)
        ]

    return await asyncio.to_thread(convert, await list_sessions(location, most, wanted))


async def unfinished_runs(location: StrPath, wanted: OwnerFilter | None = None) -> AsyncIterator[UnfinishedRun]:
    """Give the wanted sessions' runs that paused or crashed. Warn of each session or journal that is damaged."""
    if is_url(location):
        ids = await summaries.ids_in_database(str(location), "unfinished", wanted, None)
        places: list[tuple[str, StrPath, str | None]] = [(name, location, name) for name in ids]
    else:
        folder = await _existing_folder(location)
        files = await summaries.files_with_open_runs(folder, wanted) if folder else []
        places = [(path.name, path, None) for path in files]
    for name, place, session_id in places:
        session = SessionState(storage_at(place, session_id))
        try:
            if await session.open_in_thread():
                async for found in open_histories(session):
                    if isinstance(found, StorageError):
                        warnings.warn(str(found), stacklevel=1)
                    elif found.is_unfinished:
                        yield UnfinishedRun(name, session, found)
        except StorageError as error:
            if is_url(location):
                # This raises if the database itself is away. Each further session would wait for it again.
                await summaries.ids_in_database(str(location), "all", None, 1)
            warnings.warn(str(error), stacklevel=1)


async def waiting_calls(location: StrPath, wanted: OwnerFilter | None) -> list[WaitingCall]:
    """List the calls that wait for a decision in the wanted sessions, oldest first."""
    waiting: list[WaitingCall] = []
    async for name, session, history in unfinished_runs(location, wanted):
        try:
            calls = await pending_calls(history)
        except StorageError as error:
            warnings.warn(str(error), stacklevel=1)
            continue
        waiting += (
            WaitingCall(
                session_id=_id_of(location, name),
                principal=session.principal,
                run_id=history.start.run_id,
                call=call,
                since=datetime.fromtimestamp(history.calls[call.id].time / 1000, UTC),
            )
            for call in calls
        )
    return sorted(waiting, key=lambda one: one.since)


async def _existing_folder(location: object) -> Path | None:
    """Give the folder that a caller names, or None if no session has made it yet."""
    folder = folder_at(location)
    try:
        await asyncio.to_thread(os.stat, f"{folder}/")
    except FileNotFoundError:
        return None
    except NotADirectoryError:
        raise UsageError(f"{folder} is not a folder of sessions") from None
    except OSError as error:
        raise StorageError(f"Cannot list {folder}: {error.strerror}") from None
    return folder


def _id_of(location: StrPath, name: str) -> str:
    return name if is_url(location) else name.removesuffix(SUFFIX)
