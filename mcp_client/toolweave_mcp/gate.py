"""When a call to a server may start."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from toolweave_mcp.config.entries import Entry


class Gate:
    def __init__(self, entry: Entry) -> None:
        # Many servers read, change and rewrite one file, and lose writes that overlap.
        self._writers = asyncio.Semaphore(entry.concurrency)
        self._window, self._pacing = entry.rate_window(), asyncio.Lock()
        self._starts: deque[float] = deque()

    @asynccontextmanager
    async def turn(self, *, writes: bool) -> AsyncIterator[None]:
        async with self._writers if writes else nullcontext():
            if self._window:
                await self._pace(*self._window)
            yield

    async def _pace(self, count: int, seconds: float) -> None:
        async with self._pacing:
            if len(self._starts) == count:
                await asyncio.sleep(self._starts[0] + seconds - time.monotonic())
                self._starts.popleft()
            self._starts.append(time.monotonic())
