"""Waiting for a journal that someone else has."""

import asyncio
import time

from toolweave._storage.interface import ClaimedJournal, Storage


async def claim_within(storage: Storage, name: str, seconds: float) -> ClaimedJournal | None:
    deadline, pause = time.monotonic() + seconds, 0.002
    while not (log := await storage.claim(name)) and time.monotonic() < deadline:
        await asyncio.sleep(min(pause, deadline - time.monotonic()))
        pause = min(2 * pause, 0.1)
    return log
