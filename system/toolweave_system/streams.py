"""Using the process's standard streams from an event loop. They are left blocking, since others may share them."""

import asyncio
import errno
import os
import select
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any, BinaryIO

_READ_BYTES = 1 << 18

if sys.platform == "win32":
    import msvcrt

    # A read cannot be called off, so one that its caller gave up is kept for the next.
    _reads: dict[int, Future[bytes]] = {}

    def _read_into(result: Future[bytes], descriptor: int) -> None:
        try:
            # Unlike `os.read`, this gives what is typed in a console as UTF-8.
            with open(descriptor, "rb", buffering=0, closefd=False) as stream:
                result.set_result(stream.read(_READ_BYTES) or b"")
        except OSError as error:
            result.set_exception(error)
else:
    # By descriptor, what the latest caller waits on.
    _readers: dict[int, asyncio.Event] = {}


def new_event_loop() -> asyncio.AbstractEventLoop:
    """Make asyncio's own kind of loop for this system. On Windows the other kind watches only 512 sockets."""
    if sys.platform == "win32":
        return asyncio.ProactorEventLoop()
    else:
        return asyncio.SelectorEventLoop()


async def read_some(descriptor: int) -> bytes:
    """Wait for a stream's next bytes, and give them, or none at its end. Cancelling this loses nothing."""
    if sys.platform == "win32":
        if descriptor not in _reads:
            read = _reads[descriptor] = Future()
            read.set_running_or_notify_cancel()
            threading.Thread(target=_read_into, args=(read, descriptor), daemon=True).start()
        await asyncio.wrap_future(_reads[descriptor])
        return _reads.pop(descriptor).result()
    else:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        # A plain file cannot be watched, and is always ready.
        with suppress(PermissionError):
            loop.add_reader(descriptor, readable.set)
            _readers[descriptor] = readable
            try:
                await readable.wait()
            finally:
                # A caller that was cancelled may unwind only after the next has begun.
                if _readers.get(descriptor) is readable:
                    del _readers[descriptor]
                    loop.remove_reader(descriptor)
        return os.read(descriptor, _READ_BYTES)


def has_typed_ahead() -> bool:
    """Say whether more of the standard input is waiting, as after text was pasted."""
    if sys.platform == "win32":
        return os.isatty(0) and msvcrt.kbhit()
    else:
        return bool(select.select([0], [], [], 0)[0])


def is_terminal(stream: IO[Any] | None) -> bool:
    """Say whether a person may be at a stream. On Windows, `isatty` says so of the null device too."""
    if stream is None or not stream.isatty():
        return False
    if sys.platform == "win32":
        from toolweave_system.windows.kernel import is_console

        return is_console(stream.fileno())
    else:
        return True


def room_check(file: BinaryIO) -> Callable[[int], bool]:
    """Give a function that says whether so many bytes can surely be written to a stream without blocking."""
    if sys.platform == "win32":
        return lambda size: False
    else:
        room = select.poll()
        room.register(file, select.POLLOUT)
        return lambda size: size <= select.PIPE_BUF and bool(room.poll(0))


def is_reader_gone(error: OSError) -> bool:
    """Say whether a write failed because the other end of its pipe was closed."""
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)
