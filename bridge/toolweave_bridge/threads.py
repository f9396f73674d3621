"""Threads for plain functions. A call that follows another closely takes over its thread, which is far quicker."""

import asyncio
import contextvars
import math
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

# What a function returned, or else what it raised.
Outcome = tuple[Any, BaseException | None]

# How long a thread waits for another job before it goes back to AnyIO's pool. A process cannot exit meanwhile.
_LINGER_SECONDS = 0.01
# The last one stays as long as AnyIO keeps an idle thread. So calls in turn keep to one thread, as SQLite needs.
_LAST_LINGERS_SECONDS = 10.0


def outcome_of(function: Callable[[], object]) -> Outcome:
    """Call a function and return what it raises, since a task that ends with SystemExit stops the event loop."""
    try:
        return function(), None
    except BaseException as error:
        return None, error


class Job:
    """One call of a function in another thread. The event loop may block briefly for its end, or be told of it."""

    __slots__ = ("_function", "_has_ended", "_on_end", "_variables", "outcome")

    def __init__(self, function: Callable[[], object]) -> None:
        self.outcome: Outcome | None = None
        self._function, self._variables = function, contextvars.copy_context()
        self._has_ended = threading.Lock()
        self._has_ended.acquire()
        self._on_end: asyncio.Future[None] | None = None

    def call(self) -> object:
        """Call the function, in a copy of the context in which the job was made."""
        # Under `anyio.run`, the function would otherwise take its own thread for the event loop's.
        if library := getattr(sys.modules.get("sniffio"), "current_async_library_cvar", None):
            self._variables.run(library.set, None)
        return self._variables.run(self._function)

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._has_ended.release()
        if on_end := self._on_end:
            # The loop may have closed.
            with suppress(RuntimeError):
                on_end.get_loop().call_soon_threadsafe(on_end.set_result, None)

    def ends_within(self, seconds: float) -> bool:
        """Block until it has ended or the time is up, and say whether it has."""
        return self._has_ended.acquire(timeout=seconds)

    async def wait(self) -> None:
        """Return once it has ended."""
        self._on_end = self._on_end or asyncio.get_running_loop().create_future()
        # Looked at only now, since the thread sets it before it looks for the future.
        if not self.outcome:
            await asyncio.shield(self._on_end)


_Inbox = queue.SimpleQueue[Job]
# For each event loop, the inboxes of its threads that linger. The last is that of the latest.
_lingering: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[_Inbox, None]] = WeakKeyDictionary()
_starting: set["asyncio.Task[None]"] = set()


def start_in_thread(job: Job) -> bool:
    """Have a thread do a job, and say whether one was at hand. There is no limit on these threads."""
    loop = asyncio.get_running_loop()
    if (lingering := _lingering.get(loop)) is None:
        lingering = _lingering[loop] = {}
    try:
        inbox, _ = lingering.popitem()
    except KeyError:
        # Whoever takes the job out of this list ends it.
        first = [job]
        task = asyncio.Task(_borrow_thread(first, lingering), context=contextvars.Context())
        _starting.add(task)
        task.add_done_callback(partial(_end_if_not_taken, first))
        return False
    inbox.put(job)
    return True


async def _borrow_thread(first: list[Job], lingering: dict[_Inbox, None]) -> None:
    """Take a thread from AnyIO, since a function may use `anyio.from_thread`, and leave it to serve."""
    import anyio.to_thread

    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task

    def serve() -> None:
        with suppress(IndexError):
            _serve(take_first(), loop, lingering)

    def take_first() -> Job:
        job = first.pop()
        # The thread goes on without this task, which must not outlast the job's run.
        loop.call_soon_threadsafe(task.cancel)
        return job

    # `concurrent_calls` bounds these threads. A shared limiter would let one run's slow tools stall all others.
    await anyio.to_thread.run_sync(serve, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(math.inf))


def _end_if_not_taken(first: list[Job], borrowing: "asyncio.Task[None]") -> None:
    """End a job for which no thread could be started, or whose event loop is shutting down."""
    _starting.discard(borrowing)
    with suppress(IndexError):
        first.pop().end((None, asyncio.CancelledError() if borrowing.cancelled() else borrowing.exception()))


def _serve(job: Job | None, loop: asyncio.AbstractEventLoop, lingering: dict[_Inbox, None]) -> None:
    """Do a job, and then those that come to this thread's inbox, until none has for a while."""
    inbox = _Inbox()
    while job:
        outcome = outcome_of(job.call)
        # First, so that the next call finds this thread.
        lingering[inbox] = None
        job.end(outcome)
        del job, outcome
        job = _next_job(inbox, loop, lingering)


def _next_job(inbox: _Inbox, loop: asyncio.AbstractEventLoop, lingering: dict[_Inbox, None]) -> Job | None:
    """Wait for a job. Give None once the thread has lingered long enough."""
    for _ in range(round(_LAST_LINGERS_SECONDS / _LINGER_SECONDS)):
        try:
            return inbox.get(timeout=_LINGER_SECONDS)
        except queue.Empty:
            if len(lingering) > 1 or not (loop.is_running() and threading.main_thread().is_alive()):
                break
    # If the event loop has taken the inbox first, a job is on its way.
    return inbox.get() if lingering.pop(inbox, True) else None
