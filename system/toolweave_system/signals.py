"""Hearing that the process is to stop or to reload, and interrupting work that takes too long."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# The longest that the main thread should wait on a lock at a time. On Windows, Ctrl-C does not end such a wait.
SIGNAL_SECONDS = 0.1 if sys.platform == "win32" else None

_Handler = Callable[[], object]


class OutOfTime(BaseException):
    """Blocking work took too long. It is no `Exception`, so that the code which it interrupts lets it pass."""


def on_stop(interrupted: _Handler, terminated: _Handler) -> Callable[[], None]:
    """Have the running loop call one function on Ctrl-C, and another on SIGTERM or Ctrl-Break.

    Give the function that undoes that.
    """
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":

        def handle(number: int, _: object) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(interrupted if number == signal.SIGINT else terminated)

        earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)}

        def undo() -> None:
            for number, handler in earlier.items():
                signal.signal(number, handler)
    else:
        loop.add_signal_handler(signal.SIGINT, interrupted)
        loop.add_signal_handler(signal.SIGTERM, terminated)

        def undo() -> None:
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.remove_signal_handler(number)

    return undo


def on_hangup(handler: _Handler) -> None:
    """Have the running loop call a function on SIGHUP, which Windows lacks."""
    if sys.platform != "win32":
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, handler)


def exit_on_interrupt() -> None:
    """Have Ctrl-C end the process at once."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in the block once it has taken so long. It works only in the main thread."""
    out_of_time = OutOfTime(f"It took over {seconds:g} s")
    if sys.platform == "win32":
        # Only Ctrl-C ends a sleep there.
        is_due = threading.Event()

        def ring() -> None:
            is_due.set()
            signal.raise_signal(signal.SIGINT)

        def interrupt(*_: object) -> None:
            raise out_of_time if is_due.is_set() else KeyboardInterrupt

        earlier = signal.signal(signal.SIGINT, interrupt)
        (timer := threading.Timer(seconds, ring)).start()
        try:
            yield
        finally:
            timer.cancel()
            signal.signal(signal.SIGINT, earlier)
    else:

        def interrupt(*_: object) -> None:
            raise out_of_time

        earlier = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, earlier)
