"""Calling the host's functions: on the event loop, in another thread, or on the thread that waits for the run."""

import asyncio
import contextvars
import inspect
import logging
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from toolweave_bridge.threads import Job, Outcome, outcome_of, start_in_thread
from toolweave_system.signals import SIGNAL_SECONDS

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")

# A function that takes no longer than this is quick.
QUICK_SECONDS = 0.0003

_logger = logging.getLogger("toolweave")


class WaitingThread:
    """A thread that waits for a coroutine on an event loop elsewhere. Meanwhile it calls the functions sent to it.

    The coroutine, and the tasks that it starts, find the thread through a context variable.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self.thread_id = loop, threading.get_ident()
        self._is_waiting = True
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._task: asyncio.Task[Any] | None = None
        self._interruption: BaseException | None = None

    # On the thread.

    def wait(self, coroutine: Coroutine[Any, Any, _Result], *, takes_calls: bool) -> _Result:
        """Run the coroutine in a copy of this thread's context, and give its result.

        An interruption, such as Ctrl-C, cancels the coroutine, and is raised once that has unwound.
        """
        ended: list[asyncio.Task[_Result]] = []

        def start() -> None:
            _waiting_thread.set(self if takes_calls else None)
            self._task = asyncio.Task(coroutine, loop=self._loop)
            self._task.add_done_callback(on_end)

        def on_end(task: asyncio.Task[_Result]) -> None:
            self._is_waiting = False
            self._jobs.put(partial(ended.append, task))

        self._loop.call_soon_threadsafe(start)
        taken: list[Callable[[], object]] = []
        while not ended:
            try:
                if not taken:
                    # In one native step, so that an interruption which is noticed just then loses no job.
                    taken.extend(map(self._jobs.get, [True], [SIGNAL_SECONDS]))
                taken.pop()()
            except queue.Empty:
                pass
            except BaseException as error:
                # A second one does not wait.
                if self._interruption:
                    raise
                self._interrupt(error)
        if self._interruption:
            raise self._interruption
        return ended[0].result()

    def _interrupt(self, error: BaseException) -> None:
        if not self._interruption:
            self._interruption = error
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def _attempt(self, function: Callable[[], object]) -> Outcome:
        """Call a function, unless the thread has been interrupted."""
        if not self._interruption:
            result, error = outcome_of(function)
            if not (interruption := error and _interruption_in(error)):
                return result, error
            self._interrupt(interruption)
        return None, asyncio.CancelledError()

    # On the event loop.

    @property
    def takes_calls_from_here(self) -> bool:
        """Whether it still waits, and for this loop. A copy of the context may outlive it, or reach another loop."""
        return self._is_waiting and self._loop is asyncio.get_running_loop()

    def send(self, function: Callable[[], object]) -> "asyncio.Future[Outcome]":
        """Have the thread call a function, after those that were sent before."""
        outcome = self._loop.create_future()

        def job() -> None:
            self._loop.call_soon_threadsafe(outcome.set_result, self._attempt(function))

        self._jobs.put(job)
        return outcome

    def take(self, job: Job) -> None:
        """Have the thread do a job, after what was sent before."""
        self._jobs.put(lambda: job.end(self._attempt(job.call)))


_waiting_thread = contextvars.ContextVar[WaitingThread | None]("waiting_thread", default=None)


def waiting_thread() -> WaitingThread | None:
    """Give the thread that waits for the current task's run and takes its plain functions, if there is one."""
    thread = _waiting_thread.get()
    return thread if thread and thread.takes_calls_from_here else None


def wait_from_thread(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine on the loop for a plain function that was called from there, and give its result."""
    thread = _waiting_thread.get()
    return WaitingThread(loop).wait(coroutine, takes_calls=bool(thread and thread.thread_id == threading.get_ident()))


def raise_if_interruption(error: Exception) -> None:
    """Raise a caught exception again if it is meant for a waiting thread, and this is that thread."""
    if (thread := _waiting_thread.get()) and thread.thread_id == threading.get_ident() and _interruption_in(error):
        raise error


async def call_in_thread(function: Callable[[], _Result], *, is_quick: bool = False) -> _Result:
    """Call a plain function on the waiting thread, or else in another.

    It cannot be stopped, so a cancellation is raised only once it has returned. Its caller keeps its slot till then.
    For one that `is_quick` the event loop stands still a moment, since being told of its end would take longer.
    """
    job = Job(function)
    if thread := waiting_thread():
        thread.take(job)
    elif not start_in_thread(job):
        is_quick = False
    if not (is_quick and job.ends_within(QUICK_SECONDS)):
        try:
            await job.wait()
        except asyncio.CancelledError:
            await job.wait()
            raise
    assert job.outcome
    result: _Result
    result, error = job.outcome
    if error:
        raise error
    return result


async def awaited(returned: Any) -> Any:
    """Give the result of a function that may be plain or async, from what calling it returned."""
    return await returned if inspect.isawaitable(returned) else returned


async def call_back(callback: Callable[[_Argument], _Result | Awaitable[_Result]], argument: _Argument) -> _Result:
    """Call one of the host's callbacks, and give what it returns.

    A plain function runs in a new thread, since it may wait for a person or a vault.
    """
    if inspect.iscoroutinefunction(callback):
        answer: Any = callback(argument)
    else:
        import anyio.to_thread

        answer = await anyio.to_thread.run_sync(callback, argument, abandon_on_cancel=True)
    result: _Result = await awaited(answer)
    return result


async def call_short(callback: Callable[[_Argument], object], argument: _Argument) -> None:
    """Call a function that is meant to be short. A plain one runs on the waiting thread, or else on the loop."""
    if waiting_thread() and not inspect.iscoroutinefunction(callback):
        variables = contextvars.copy_context()
        returned = await call_in_thread(partial(variables.run, callback, argument))
        # As if it had run in this task.
        for variable, value in variables.items():
            variable.set(value)
    else:
        returned = callback(argument)
    await awaited(returned)


def notify(
    callback: Callable[[_Argument], object], argument: _Argument, variables: contextvars.Context, name: str
) -> None:
    """Call a plain function that nothing waits for, in a copy of `variables`. What it raises is logged."""

    def log(error: BaseException | None) -> None:
        if isinstance(error, Exception):
            _logger.error("The %s callback raised", name, exc_info=error)

    call = partial(variables.copy().run, partial(callback, argument))
    if (thread := variables.get(_waiting_thread)) and thread.takes_calls_from_here:
        thread.send(call).add_done_callback(lambda outcome: log(outcome.result()[1]))
        return
    try:
        call()
    except Exception as error:
        log(error)


def _interruption_in(error: BaseException) -> BaseException | None:
    """Find an exception that is meant for the thread's owner, in this one or among those that led to it.

    Such are Ctrl-C, a greenlet's timeout, and what a signal's handler raises, as that of Celery's time limit does.
    """
    if not isinstance(error, Exception | SystemExit | asyncio.CancelledError):
        return error
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    # An exception that the thread's owner is handling was raised before the run began.
    seen = {id(sys.exception())}
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(cause.__traceback__)):
            return cause
        seen.add(id(cause))
        cause = cause.__cause__ or cause.__context__
    return None
