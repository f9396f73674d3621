"""When a call to a server may start."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from toolweave_mcp.config.entries import ServerEntry

# A server may ignore a cancellation, and never says when it is done.
_UNANSWERED_SECONDS = 3.0


@dataclass(slots=True)
class _Turn:
    """One call's place in a server's `rate`. It counts from when the call is sent, which may be a while later."""

    sent_at: float = float("-inf")
    # Set once the call is sent, or is known not to be.
    settled: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class CallSlot:
    """One call's right to run at a server."""

    is_writing: bool = False
    # The server may still be at work on it.
    is_unanswered: bool = False
    turn: _Turn | None = None

    def end_turn(self, *, is_sent: bool) -> None:
        """Say that the call is being sent now, or that it gives up its turn."""
        if turn := self.turn:
            self.turn = None
            if is_sent:
                turn.sent_at = time.monotonic()
            turn.settled.set()


class CallLimiter:
    """Holds the calls to one server to its `concurrency`, which counts only writes, and to its `rate`."""

    def __init__(self, entry: ServerEntry) -> None:
        # Many servers read, change and rewrite one file, and lose writes that overlap.
        self._writers = asyncio.Semaphore(entry.concurrency)
        self._window = entry.rate_window()
        self._pacing = asyncio.Lock()
        self._turns: deque[_Turn] = deque()

    @property
    def has_rate(self) -> bool:
        return self._window is not None

    async def wait_for_writes(self, slot: CallSlot) -> None:
        """Wait until a write may run beside the others."""
        await self._writers.acquire()
        slot.is_writing = True

    def release(self, slot: CallSlot) -> None:
        """Give up a slot. A write that got no answer keeps it for a while after."""
        if slot.turn:
            slot.end_turn(is_sent=False)
        if slot.is_writing and slot.is_unanswered:
            asyncio.get_running_loop().call_later(_UNANSWERED_SECONDS, self._writers.release)
        elif slot.is_writing:
            self._writers.release()

    async def take_turn(self, slot: CallSlot) -> None:
        """Wait until one more call would keep to the rate. The slot then has the turn until its `end_turn`."""
        if not self._window:
            return
        count, seconds = self._window
        async with self._pacing:
            if len(self._turns) == count:
                await self._turns[0].settled.wait()
                await asyncio.sleep(max(self._turns[0].sent_at + seconds - time.monotonic(), 0))
                self._turns.popleft()
            slot.turn = _Turn()
            self._turns.append(slot.turn)
