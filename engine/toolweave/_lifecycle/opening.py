"""Opening a session, and keeping its journals in bounds."""

import time
import warnings
from collections.abc import Mapping
from typing import Any

from toolweave._lifecycle.commits import expire, open_histories
from toolweave._sessions.cursor import Cursor
from toolweave._storage.locations import StrPath, storage_at
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.pipeline.ledger import digest_of

_TIDY_SECONDS = 60.0


async def open_own(location: StrPath | None, session_id: str | None, principal: Mapping[str, Any] | None) -> Cursor:
    cursor = await open_any(location, session_id, principal)
    # By their JSON, in which true is not 1.
    if digest_of(cursor.header.principal) != digest_of(principal):
        raise UsageError(f"{cursor.storage.location} belongs to another principal")
    return cursor


async def open_any(location: StrPath | None, session_id: str | None, principal: Mapping[str, Any] | None) -> Cursor:
    """Whoever it belongs to. A new one belongs to `principal`."""
    cursor = Cursor(storage_at(location, session_id))
    if not await cursor.open():
        await cursor.create(session_id, {"principal": principal})
    return cursor


async def open_existing(location: StrPath, session_id: str | None) -> Cursor:
    cursor = Cursor(storage_at(location, session_id))
    if not await cursor.open():
        raise UsageError(f"There is no session at {cursor.storage.location}")
    return cursor


async def settle(cursor: Cursor) -> None:
    """Add the entries that a crash left out."""
    # One damaged journal must not put the whole session out of reach.
    async for found in open_histories(cursor):
        if isinstance(found, StorageError):
            warnings.warn(str(found), stacklevel=1)


async def tidy(cursor: Cursor, retain: float) -> None:
    now = time.monotonic()
    if cursor.tidied_at is None or now - cursor.tidied_at >= min(retain, _TIDY_SECONDS):
        cursor.tidied_at = now
        await expire(cursor, retain)
