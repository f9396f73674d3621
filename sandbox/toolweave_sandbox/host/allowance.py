"""A share of the host's memory that all runs draw on, granted in arrival order."""

import asyncio
from collections import deque


class Grant:
    """A claim on some bytes. It may be released at any time, also before it is ready or more than once."""

    def __init__(self, allowance: "Allowance", size: int) -> None:
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._allowance, self._size, self._held = allowance, size, False

    def release(self) -> None:
        self.ready.cancel()
        if self._held:
            self._held = False
            self._allowance._free += self._size
        self._allowance._grant_next()


class Allowance:
    def __init__(self, capacity: int) -> None:
        self._capacity = self._free = capacity
        self._waiting: deque[Grant] = deque()

    def claim(self, size: int) -> Grant:
        """A claim above the capacity is granted once it has the whole allowance to itself."""
        grant = Grant(self, min(size, self._capacity))
        self._waiting.append(grant)
        self._grant_next()
        return grant

    def _grant_next(self) -> None:
        while self._waiting and (self._waiting[0].ready.cancelled() or self._waiting[0]._size <= self._free):
            grant = self._waiting.popleft()
            if not grant.ready.cancelled():
                self._free -= grant._size
                grant._held = True
                grant.ready.set_result(None)
