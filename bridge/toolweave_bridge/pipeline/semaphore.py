"""A semaphore whose slots cost no coroutine, whether they are free or waited for."""

import asyncio
from collections import deque
from collections.abc import Callable


class FastSemaphore:
    """Hands out slots in order of arrival. A waiter may be a callback, so it needs no task."""

    __slots__ = ("_free", "_waiting")

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._waiting: deque[Callable[[], bool]] = deque()

    @property
    def is_full(self) -> bool:
        return not self._free

    async def __aenter__(self) -> None:
        if not self.try_acquire():
            await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()

    def try_acquire(self) -> bool:
        """Take a slot if one is free, and say whether one was."""
        if not self._free:
            return False
        self._free -= 1
        return True

    def queue(self, offer: Callable[[], bool]) -> None:
        """Wait for a slot, when none is free. `offer` is called once one is, and says whether it took the slot."""
        self._waiting.append(offer)

    async def acquire(self) -> None:
        if self.try_acquire():
            return
        acquired = asyncio.get_running_loop().create_future()

        def offer() -> bool:
            if is_wanted := not acquired.done():
                acquired.set_result(None)
            return is_wanted

        self.queue(offer)
        try:
            await acquired
        except asyncio.CancelledError:
            if not acquired.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            if self._waiting.popleft()():
                return
        self._free += 1
