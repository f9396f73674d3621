"""The event loop that serves all of a process's blocking callers, in a thread of its own."""

import asyncio
import contextvars
import logging
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from selectors import BaseSelector
from typing import Any, TypeVar

from toolweave._core.engine_state import running_loop
from toolweave_bridge.callbacks import WaitingThread
from toolweave_bridge.errors import UsageError
from toolweave_system.forking import after_fork
from toolweave_system.streams import new_event_loop

_Result = TypeVar("_Result")

# By process, since no thread outlives a fork. A child must not close its parent's loop, so that stays here.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


class _Executor(ThreadPoolExecutor):
    """The loop's threads. Once the main thread has ended, a pool takes no work, so the loop then does it itself."""

    def submit(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        with suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        future: Future[_Result] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def wait_for(work: Callable[[], Coroutine[Any, Any, _Result]], *, takes_calls: bool) -> _Result:
    """Do the work on the shared loop, and give its result. With `takes_calls`, its plain tools run in this thread."""
    loop = _loops.get(os.getpid()) or _start_loop()
    if running_loop() is loop:
        raise UsageError("An async tool or hook cannot block on a run. Use `await ctx.call`, or make it a plain `def`")
    return WaitingThread(loop).wait(work(), takes_calls=takes_calls)


def is_under_gevent() -> bool:
    """Say whether gevent has made threads into greenlets."""
    return bool((monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"))


def _start_loop() -> asyncio.AbstractEventLoop:
    # Not by the application's policy, since gevent cannot make a loop such as uvloop take turns.
    selector = import_module("gevent.selectors").GeventSelector() if is_under_gevent() else None
    made = new_event_loop() if selector is None else asyncio.SelectorEventLoop(selector)
    # With no lock, which a fork could leave held.
    if (loop := _loops.setdefault(os.getpid(), made)) is made:
        loop.set_default_executor(_Executor(thread_name_prefix="toolweave"))
        if selector is not None:
            _start_greenlet(loop, selector)
        else:
            serve = partial(contextvars.Context().run, _serve, loop)
            threading.Thread(target=serve, name="toolweave", daemon=True).start()
    else:
        made.close()
    return loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            loop.run_forever()
        except (KeyboardInterrupt, SystemExit):
            # A task may raise these through the loop, and every caller would then wait for ever.
            logging.getLogger("toolweave").exception("A task tried to stop the event loop")


class _GreenletChildWatcher:
    """Tells a loop that a process has ended. From Python 3.14 asyncio's own may use `waitid`, which blocks gevent."""

    def add_child_handler(self, pid: int, callback: Callable[..., object], *args: object) -> None:
        loop = asyncio.get_running_loop()

        def wait() -> None:
            # What asyncio reports if other code has taken the status.
            code = 255
            with suppress(ChildProcessError):
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            loop.call_soon_threadsafe(callback, pid, code, *args)

        sys.modules["gevent"].spawn(wait)


def _start_greenlet(loop: asyncio.AbstractEventLoop, selector: BaseSelector) -> None:
    """Serve the loop in a greenlet, and have it count as running only while that does.

    asyncio notes the running loop for each real thread. Django, for one, refuses to query while it sees one.
    """
    if hasattr(loop, "_watcher"):
        loop._watcher = _GreenletChildWatcher()  # noqa: SLF001 (Python 3.14 took away the public way to set it)
    own = sys.modules["gevent"].spawn(_serve, loop)

    def stop_in_child() -> None:
        """Stop serving the parent's sockets. A greenlet does outlive a fork, and gevent would watch them for ever."""
        own.kill(block=False)
        for descriptor in list(selector.get_map()):
            selector.unregister(descriptor)

    after_fork(stop_in_child)
    # asyncio exports this for event loops to use.
    from asyncio import _set_running_loop as set_running_loop

    # The running loop of the side that is switched out.
    aside: asyncio.AbstractEventLoop | None = None

    def on_switch(event: str, greenlets: tuple[object, object]) -> None:
        nonlocal aside
        if own in greenlets:
            coming, aside = aside, running_loop()
            set_running_loop(coming)
        if earlier:
            earlier(event, greenlets)

    earlier = sys.modules["greenlet"].settrace(on_switch)
