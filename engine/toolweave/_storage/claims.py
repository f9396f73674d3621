"""Waiting for a journal that someone else has."""

import asyncio
import time

from toolweave._storage.interface import ClaimedJournal, Storage


async def claim_within(storage: Storage, name: str, seconds: float) -> ClaimedJournal | None:
    """Claim a journal, trying again for up to `seconds`. Give None if someone else still has it."""
    deadline = time.monotonic() + seconds
    pause = 0.002
    while not (journal := await storage.claim(name)) and time.monotonic() < deadline:
        await asyncio.sleep(min(pause, deadline - time.monotonic()))
        pause = min(2 * pause, 0.1)
    return journal
