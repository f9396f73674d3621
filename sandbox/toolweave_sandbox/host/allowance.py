"""Host memory that all runs draw on, granted in arrival order."""

import asyncio
from collections import deque

# So much of each run's claims comes from a reserve, where one run's large values cannot hold up the others.
_RESERVED_PER_RUN = 1 << 20
_RESERVE = 32 << 20


class Grant:
    """A claim on some bytes. It may be released at any time, also before it is ready or more than once."""

    def __init__(self, line: "_Line", size: int, share: "Share | None") -> None:
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._line, self._size, self._share, self._held = line, size, share, False

    def release(self) -> None:
        self.ready.cancel()
        if self._held:
            self._held = False
            self._line.free += self._size
        if self._share:
            self._share._reserved -= self._size
            self._share = None
        self._line.grant_next()


class _Line:
    def __init__(self, capacity: int) -> None:
        self._capacity = self.free = capacity
        self._waiting: deque[Grant] = deque()

    def claim(self, size: int, share: "Share | None") -> Grant:
        """A claim above the capacity is granted once it has the whole of it to itself."""
        grant = Grant(self, min(size, self._capacity), share)
        self._waiting.append(grant)
        self.grant_next()
        return grant

    def grant_next(self) -> None:
        while self._waiting and (self._waiting[0].ready.cancelled() or self._waiting[0]._size <= self.free):
            grant = self._waiting.popleft()
            if not grant.ready.cancelled():
                self.free -= grant._size
                grant._held = True
                grant.ready.set_result(None)


class Allowance:
    def __init__(self, capacity: int) -> None:
        self._main, self._reserve = _Line(capacity), _Line(_RESERVE)


class Share:
    """One run's way to an allowance."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._reserved = allowance, 0

    def claim(self, size: int) -> Grant:
        if self._reserved + size > _RESERVED_PER_RUN:
            return self._allowance._main.claim(size, None)
        self._reserved += size
        return self._allowance._reserve.claim(size, self)
