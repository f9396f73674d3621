"""A semaphore whose places cost no coroutine, whether they are free or waited for."""

import asyncio
from collections import deque
from collections.abc import Callable


class Turns:
    """Places go to those who wait, in order, before any is free again."""

    __slots__ = ("_free", "_waiting")

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: deque[Callable[[], bool]] = deque()

    @property
    def has_place(self) -> bool:
        return self._free > 0

    async def __aenter__(self) -> None:
        if not self.take_now():
            await self.take()

    async def __aexit__(self, *_: object) -> None:
        self.give_back()

    def take_now(self) -> bool:
        if not self._free:
            return False
        self._free -= 1
        return True

    def queue(self, offer: Callable[[], bool]) -> None:
        """Wait for a place, when none is free. `offer` is called once one is, and says whether it was taken."""
        self._waiting.append(offer)

    async def take(self) -> None:
        if self.take_now():
            return
        turn = asyncio.get_running_loop().create_future()

        def offer() -> bool:
            if is_wanted := not turn.done():
                turn.set_result(None)
            return is_wanted

        self.queue(offer)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.give_back()
            raise

    def give_back(self) -> None:
        while self._waiting:
            if self._waiting.popleft()():
                return
        self._free += 1
