"""Waiting for a journal that someone else has."""

import asyncio
import time

from toolweave._storage.interface import ClaimedJournal, Storage
from toolweave_bridge.errors import StorageError


async def claim_within(storage: Storage, name: str, seconds: float) -> ClaimedJournal | None:
    """Claim a journal, trying again for up to `seconds`. Give None if someone else still has it."""
    deadline = time.monotonic() + seconds
    pause = 0.002
    while not (journal := await storage.claim(name)) and time.monotonic() < deadline:
        await asyncio.sleep(min(pause, deadline - time.monotonic()))
        pause = min(2 * pause, 0.1)
    return journal


async def require_claim(storage: Storage, name: str, seconds: float) -> ClaimedJournal:
    """Claim a journal that is never held for long. Raise `StorageError` if someone still has it after `seconds`."""
    if not (journal := await claim_within(storage, name, seconds)):
        raise StorageError(f"Another process keeps {storage.journal_location(name)} locked")
    return journal
