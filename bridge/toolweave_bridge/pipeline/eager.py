"""Beginning calls eagerly, so that one which never waits costs no task of its own and no turn of the event loop."""

import asyncio
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context, copy_context
from time import perf_counter
from typing import Any

# Short, so that the VM takes in the first answers while later calls run.
_SLICE_SECONDS = 0.001
_HAS_EAGER_TASKS = sys.version_info >= (3, 12)


class ReadyCalls:
    """The calls that may begin, in order. They begin in slices, between which the event loop goes on."""

    __slots__ = ("_is_due", "_loop", "_queue")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._queue: deque[Callable[[EagerStarter], None]] = deque()
        self._is_due = False

    def add(self, begin: Callable[["EagerStarter"], None]) -> None:
        """Have a call begun in the next turn of the loop, after those before it."""
        self._queue.append(begin)
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._begin_slice)

    def _begin_slice(self) -> None:
        queue, starter, until = self._queue, EagerStarter(self._loop), perf_counter() + _SLICE_SECONDS
        # The next slice is planned first, since a call may raise, or run the loop from within by nest_asyncio.
        self._is_due = len(queue) > 1
        if self._is_due:
            self._loop.call_soon(self._begin_slice)
        while queue:
            queue.popleft()(starter)
            if perf_counter() > until:
                break


class _SpareTask(asyncio.Task[None]):
    """A task that notices being given an attribute, a name or a callback."""

    is_changed = False

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__("is_changed", True)
        super().__setattr__(name, value)

    def set_name(self, value: object) -> None:
        self.is_changed = True
        super().set_name(value)

    def add_done_callback(self, fn: Any, *, context: Context | None = None) -> None:
        self.is_changed = True
        super().add_done_callback(fn, context=context or copy_context())


class EagerStarter:
    """Begins coroutines at once, within one callback of the loop.

    Python 3.11 has no eager tasks. There, work begins in the name of a spare task, since timeouts and task groups need
    a current one. If it waits, that task goes on with it. If not, the task is still spare.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._spare: _SpareTask | None = None
        self._handed_over: list[Any] = []

    def start(self, work: Coroutine[Any, Any, None], variables: Context) -> "asyncio.Task[None] | None":
        """Run the work until it first waits, and give the task that goes on with it, or None if it has ended."""
        if _HAS_EAGER_TASKS:
            options: dict[str, Any] = {"loop": self._loop, "context": variables, "eager_start": True}
            eager = asyncio.Task(work, **options)
            return None if eager.done() else eager
        task, self._spare = self._spare or self._new_task(), None
        asyncio._enter_task(self._loop, task)  # noqa: SLF001 (asyncio exports it for other kinds of task)
        references = sys.getrefcount(task) + weakref.getweakrefcount(task)
        try:
            awaited = variables.run(work.send, None)
        except (StopIteration, asyncio.CancelledError):
            # Whoever made use of the task, as a session that is scoped to it does, must have it alone.
            is_kept = references != sys.getrefcount(task) + weakref.getweakrefcount(task)
            if not (is_kept or task.is_changed or task.cancelling() or task.done()):
                self._spare = task
            return None
        finally:
            asyncio._leave_task(self._loop, task)  # noqa: SLF001 (as for the way in)
        if task.done():
            # The work has run the loop from within, as nest_asyncio lets it.
            task = self._new_task()
        _mark_awaited(awaited, False)
        self._handed_over += work, variables, awaited
        return task

    def _new_task(self) -> _SpareTask:
        self._handed_over = []
        body = _go_on(self._handed_over)
        # Begun here, since a task that is cancelled before it begins runs none of its code.
        body.send(None)
        return _SpareTask(body, loop=self._loop)


async def _go_on(handed_over: list[Any]) -> None:
    await _steps(handed_over)


@types.coroutine
def _steps(handed_over: list[Any]) -> Generator[Any, None, None]:
    """Pass each step of a task on to the work that was handed over to it before its first, if any was."""
    error: BaseException | None = None
    try:
        yield
    except asyncio.CancelledError as cancelled:
        error = cancelled
    if not handed_over:
        return
    work, variables, awaited = handed_over
    handed_over.clear()
    # A task passes its cancellation on to what it waits for.
    if error and asyncio.isfuture(awaited) and awaited.cancel(*error.args):
        error = None
    if not error:
        _mark_awaited(awaited, True)
    while True:
        try:
            if not error:
                yield awaited
        except BaseException as thrown:
            error = thrown
        try:
            awaited = variables.run(work.throw, error) if error else variables.run(work.send, None)
        except StopIteration:
            return
        error = None


def _mark_awaited(future: Any, is_awaited: bool) -> None:
    """Set the flag with which a future reaches a task. The task clears it, and till then nobody else can await it."""
    if hasattr(future, "_asyncio_future_blocking"):
        future._asyncio_future_blocking = is_awaited  # noqa: SLF001 (the protocol between futures and tasks)
