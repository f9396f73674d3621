"""Long work in the host, done in slices, so that the event loop goes on and a deadline can stop it.

The work is plain code that calls `checkpoint()` often. Such code cannot be suspended on the loop's own stack, least of
all beneath a native validator, so it gets a thread. The thread and the loop take turns: one that ran freely would
make the loop wait for the interpreter's lock after each of its system calls.
"""

import asyncio
import contextvars
import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Generic, ParamSpec, TypeVar
from weakref import WeakValueDictionary

_SLICE_SECONDS = 0.004
# A native step on less JSON than this, such as decoding it, takes no longer than a few slices.
LONG_JSON_BYTES = 1 << 22
# After so long with no turn for any thread, the loop may be waiting for a lock that paused work holds.
_STUCK_SECONDS = 0.5

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Interrupted(BaseException):
    """Unwinds the work. Like a cancellation, it passes `except Exception`."""


def _interrupt() -> None:
    raise _Interrupted


class _Slice(threading.local):
    """When this thread's slice ends, and what happens then."""

    until = math.inf
    on_end: Callable[[], None] = staticmethod(_interrupt)


_slice = _Slice()
# A lock for each event loop, which allows one slice in a turn of the loop, however many threads wait for one.
_turn_locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()


def checkpoint() -> None:
    """Let the event loop have its turn if that is due. Outside sliced work it does nothing."""
    if perf_counter() > _slice.until:
        _slice.on_end()


async def yield_to_loop() -> None:
    """Let the tasks and callbacks that are waiting for the event loop run first."""
    # A timer or a socket takes two turns of the loop to wake its task, and in each this task is ahead of it.
    for _ in range(3):
        await asyncio.sleep(0)


async def sliced(
    work: Callable[_Parameters, _Result], *args: _Parameters.args, **kwargs: _Parameters.kwargs
) -> _Result:
    """Run work in slices, where it has no effects and so may begin twice.

    It is tried on the spot, and begun again in a thread if one slice is too short.
    """
    outer = _slice.until
    _slice.until = perf_counter() + _SLICE_SECONDS
    try:
        return work(*args, **kwargs)
    except _Interrupted:
        pass
    finally:
        _slice.until = outer
    return await sliced_once(work, *args, **kwargs)


async def sliced_once(
    work: Callable[_Parameters, _Result], *args: _Parameters.args, **kwargs: _Parameters.kwargs
) -> _Result:
    """Run work in slices, in a thread from the start. If this is cancelled, the work stops at its next checkpoint."""
    return await _SlicedThread(lambda: work(*args, **kwargs)).result()


class _SlicedThread(Generic[_Result]):
    """A thread that runs only while the event loop waits for it, or is stuck."""

    _last_turn = 0.0

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._future: Future[_Result] = Future()
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self._has_turn, self._is_cancelled = True, False
        context = contextvars.copy_context()
        self._thread = threading.Thread(
            target=context.run, args=(self._run, work), name="toolweave-sliced", daemon=True
        )

    async def result(self) -> _Result:
        """Give the thread one slice after another until the work is done."""
        turn_lock = _turn_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        # The thread starts only with its first turn, so that work which waits has none.
        resume = self._thread.start
        try:
            while not self._future.done():
                async with turn_lock:
                    await yield_to_loop()
                    _SlicedThread._last_turn = perf_counter()
                    resume()
                    resume = self._may_run.release
                    has_paused = self._has_paused.acquire(timeout=2 * _SLICE_SECONDS)
                # The work may be in a user's validator that blocks, and nothing else must block with it.
                while not has_paused:
                    await asyncio.sleep(_SLICE_SECONDS)
                    has_paused = self._has_paused.acquire(blocking=False)
            await yield_to_loop()
            return self._future.result()
        finally:
            # The thread and the future lead back here, and such a cycle would keep the work's values until the next
            # garbage collection.
            del self._thread
            self._is_cancelled, self._future = True, Future()
            self._may_run.release()

    def _run(self, work: Callable[[], _Result]) -> None:
        _slice.until, _slice.on_end = perf_counter() + _SLICE_SECONDS, self._pause
        try:
            self._future.set_result(work())
        except _Interrupted:
            pass
        except BaseException as error:
            if not self._is_cancelled:
                self._future.set_exception(error)
        self._has_paused.release()

    def _pause(self) -> None:
        """End a slice: hand control back to the event loop, and block this thread until its next turn."""
        if self._has_turn:
            self._has_paused.release()
        self._has_turn = False
        while not (self._has_turn or self._is_cancelled):
            until_stuck = self._last_turn + _STUCK_SECONDS - perf_counter()
            self._has_turn = self._may_run.acquire(timeout=max(until_stuck, 0))
            if until_stuck <= 0:
                break
        if self._is_cancelled:
            raise _Interrupted
        _slice.until = perf_counter() + _SLICE_SECONDS


class Pacer:
    """Spreads a burst of short jobs over several turns of the event loop. They keep their order."""

    __slots__ = ("_queue", "_sleepers", "_until")

    def __init__(self) -> None:
        self._queue: deque[object] = deque()
        self._sleepers: list[asyncio.Future[None]] = []
        self._until = perf_counter() + _SLICE_SECONDS

    @property
    def must_wait(self) -> bool:
        """Whether a job has to `wait` before it begins: others are queued, or the slice is used up."""
        return bool(self._queue) or perf_counter() > self._until

    async def wait(self) -> None:
        """Return once the jobs ahead have begun, and a slice has time left."""
        ticket = object()
        self._queue.append(ticket)
        try:
            while self._queue[0] is not ticket:
                queue_moved = asyncio.get_running_loop().create_future()
                self._sleepers.append(queue_moved)
                await queue_moved
            if perf_counter() > self._until:
                await yield_to_loop()
                self._until = perf_counter() + _SLICE_SECONDS
        finally:
            self._queue.remove(ticket)
            # All wake in one turn of the loop, and as many go on as the slice has time for.
            sleepers, self._sleepers = self._sleepers, []
            for sleeper in sleepers:
                if not sleeper.done():
                    sleeper.set_result(None)
