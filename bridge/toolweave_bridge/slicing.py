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

_Given = ParamSpec("_Given")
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
# For each event loop. It gives one slice a turn of the loop, however many threads wait for one.
_turns: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()


def checkpoint() -> None:
    """Let the event loop have its turn if that is due. Outside sliced work it does nothing."""
    if perf_counter() > _slice.until:
        _slice.on_end()


async def give_way() -> None:
    """Let all that has waited go first."""
    # A timer or a socket takes two turns of the loop to wake its task, and in each this task is ahead of it.
    for _ in range(3):
        await asyncio.sleep(0)


async def sliced(work: Callable[_Given, _Result], *args: _Given.args, **kwargs: _Given.kwargs) -> _Result:
    """Do work that has no effects. It is tried on the spot, and begun again in a thread if one slice is too short."""
    outer, _slice.until = _slice.until, perf_counter() + _SLICE_SECONDS
    try:
        return work(*args, **kwargs)
    except _Interrupted:
        pass
    finally:
        _slice.until = outer
    return await sliced_once(work, *args, **kwargs)


async def sliced_once(work: Callable[_Given, _Result], *args: _Given.args, **kwargs: _Given.kwargs) -> _Result:
    """Do work that must not begin twice. If this is cancelled, the work stops at its next checkpoint."""
    return await _SlicedThread(lambda: work(*args, **kwargs)).result()


class _SlicedThread(Generic[_Result]):
    """A thread that runs only while the event loop waits for it, or is stuck."""

    _last_turn = 0.0

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._outcome: Future[_Result] = Future()
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self._has_turn, self._is_cancelled = True, False
        context = contextvars.copy_context()
        self._thread = threading.Thread(
            target=context.run, args=(self._run, work), name="toolweave-sliced", daemon=True
        )

    async def result(self) -> _Result:
        turn = _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        # Only with its first turn, so that work which waits has no thread.
        go_on = self._thread.start
        try:
            while not self._outcome.done():
                async with turn:
                    await give_way()
                    _SlicedThread._last_turn = perf_counter()
                    go_on()
                    go_on, has_paused = self._may_run.release, self._has_paused.acquire(timeout=2 * _SLICE_SECONDS)
                # The work may be in a user's validator that blocks, and nothing else must block with it.
                while not has_paused:
                    await asyncio.sleep(_SLICE_SECONDS)
                    has_paused = self._has_paused.acquire(blocking=False)
            await give_way()
            return self._outcome.result()
        finally:
            # Each leads back here, and such a cycle would keep the work's values until a collection.
            del self._thread
            self._is_cancelled, self._outcome = True, Future()
            self._may_run.release()

    def _run(self, work: Callable[[], _Result]) -> None:
        _slice.until, _slice.on_end = perf_counter() + _SLICE_SECONDS, self._pause
        try:
            self._outcome.set_result(work())
        except _Interrupted:
            pass
        except BaseException as error:
            if not self._is_cancelled:
                self._outcome.set_exception(error)
        self._has_paused.release()

    def _pause(self) -> None:
        if self._has_turn:
            self._has_paused.release()
        self._has_turn = False
        while not (self._has_turn or self._is_cancelled):
            patience = self._last_turn + _STUCK_SECONDS - perf_counter()
            self._has_turn = self._may_run.acquire(timeout=max(patience, 0))
            if patience <= 0:
                break
        if self._is_cancelled:
            raise _Interrupted
        _slice.until = perf_counter() + _SLICE_SECONDS


class Pacer:
    """Slices a burst of short jobs, which would otherwise all run in one turn of the loop. They keep their order."""

    __slots__ = ("_line", "_sleepers", "_until")

    def __init__(self) -> None:
        self._line: deque[object] = deque()
        self._sleepers: list[asyncio.Future[None]] = []
        self._until = perf_counter() + _SLICE_SECONDS

    @property
    def must_wait(self) -> bool:
        return bool(self._line) or perf_counter() > self._until

    async def wait(self) -> None:
        """Return once the jobs ahead have begun, and a slice has time left."""
        self._line.append(ticket := object())
        try:
            while self._line[0] is not ticket:
                self._sleepers.append(line_moved := asyncio.get_running_loop().create_future())
                await line_moved
            if perf_counter() > self._until:
                await give_way()
                self._until = perf_counter() + _SLICE_SECONDS
        finally:
            self._line.remove(ticket)
            # All wake in one turn of the loop, and as many go on as the slice has time for.
            sleepers, self._sleepers = self._sleepers, []
            for sleeper in sleepers:
                if not sleeper.done():
                    sleeper.set_result(None)
