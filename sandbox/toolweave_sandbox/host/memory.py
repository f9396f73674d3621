"""Host memory that all runs draw on, reserved in order of arrival."""

import asyncio
from collections import deque
from collections.abc import Callable

# So much of what each run reserves comes from a separate queue, where one run's large values cannot hold up the others.
_SMALL_BYTES_PER_RUN = 1 << 20
_SMALL_BYTES = 32 << 20


class Reservation:
    """Some bytes of a pool. It may be released at any time, also before it is ready or more than once."""

    def __init__(self, queue: "_Queue", size: int, on_release: Callable[[int], None] | None) -> None:
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.size = size
        self._queue, self._on_release = queue, on_release
        self._is_held = False

    def grant(self) -> None:
        """Take the bytes, now that they are free."""
        self._queue.free -= self.size
        self._is_held = True
        self.ready.set_result(None)

    def release(self) -> None:
        """Give the bytes back, or stop waiting for them."""
        self.ready.cancel()
        if self._is_held:
            self._is_held = False
            self._queue.free += self.size
        if self._on_release:
            self._on_release(self.size)
            self._on_release = None
        self._queue.grant_next()


class _Queue:
    """Bytes, and the reservations that wait for them."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self.free = capacity
        self._waiting: deque[Reservation] = deque()

    def reserve(self, size: int, on_release: Callable[[int], None] | None = None) -> Reservation:
        """Queue for bytes. Asking for more than the capacity gets the whole of it."""
        reservation = Reservation(self, min(size, self._capacity), on_release)
        self._waiting.append(reservation)
        self.grant_next()
        return reservation

    def grant_next(self) -> None:
        """Grant the reservations that now fit, in order. None passes one that is still waiting."""
        while self._waiting and (self._waiting[0].ready.cancelled() or self._waiting[0].size <= self.free):
            reservation = self._waiting.popleft()
            if not reservation.ready.cancelled():
                reservation.grant()


class MemoryPool:
    """A number of bytes that an engine's runs share. A run reserves them through its `RunQuota`."""

    def __init__(self, capacity: int) -> None:
        self.large, self.small = _Queue(capacity), _Queue(_SMALL_BYTES)


class RunQuota:
    """One run's access to a pool."""

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self._small_bytes = 0

    def reserve(self, size: int) -> Reservation:
        """Queue for bytes. They are the run's once the reservation's `ready` is done."""
        if self._small_bytes + size > _SMALL_BYTES_PER_RUN:
            return self._pool.large.reserve(size)
        self._small_bytes += size
        return self._pool.small.reserve(size, self._release_small)

    def _release_small(self, size: int) -> None:
        self._small_bytes -= size
