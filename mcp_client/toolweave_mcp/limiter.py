"""When a call to a server may start."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from toolweave_mcp.config.entries import ServerEntry

# A server may ignore a cancellation, and never says when it is done.
_UNANSWERED_SECONDS = 3.0


@dataclass(slots=True)
class CallSlot:
    """One call's right to run at a server."""

    # The server may still be at work on it.
    is_unanswered: bool = False


class CallLimiter:
    """Holds the calls to one server to its `concurrency`, which counts only writes, and to its `rate`."""

    def __init__(self, entry: ServerEntry) -> None:
        # Many servers read, change and rewrite one file, and lose writes that overlap.
        self._writers = asyncio.Semaphore(entry.concurrency)
        self._window = entry.rate_window()
        self._pacing = asyncio.Lock()
        self._starts: deque[float] = deque()

    @asynccontextmanager
    async def slot(self, *, writes: bool) -> AsyncIterator[CallSlot]:
        """Wait until a call may start. A write that gets no answer keeps its slot for a while after the block."""
        slot = CallSlot()
        if writes:
            await self._writers.acquire()
        try:
            if self._window:
                await self._pace(*self._window)
            yield slot
        finally:
            if writes and slot.is_unanswered:
                asyncio.get_running_loop().call_later(_UNANSWERED_SECONDS, self._writers.release)
            elif writes:
                self._writers.release()

    async def _pace(self, count: int, seconds: float) -> None:
        """Wait until fewer than `count` calls have started in the last `seconds`."""
        async with self._pacing:
            if len(self._starts) == count:
                await asyncio.sleep(self._starts[0] + seconds - time.monotonic())
                self._starts.popleft()
            self._starts.append(time.monotonic())
