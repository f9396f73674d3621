"""Asking the person at the terminal, one thing at a time and without stopping the event loop."""

import asyncio
import os
import pwd
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

from toolweave._cli.terminal import one_line


class Floor:
    """Who has the terminal."""

    def __init__(self) -> None:
        # Set while something is drawn there.
        self.clear_display: Callable[[], AbstractContextManager[None]] = nullcontext
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        async with self._turn:
            with self.clear_display():
                yield


floor = Floor()


async def read_line(prompt: str) -> str | None:
    """Give None at the end of the input."""
    print(one_line(prompt), end=" ", file=sys.stderr, flush=True)
    loop, line = asyncio.get_running_loop(), b""
    while not line.endswith(b"\n"):
        readable = asyncio.Event()
        try:
            loop.add_reader(0, readable.set)
            await readable.wait()
        except PermissionError:
            pass  # A file is always readable, and cannot be watched.
        finally:
            loop.remove_reader(0)
        if not (more := os.read(0, 1 << 16)):
            break
        line += more
    return line.decode(errors="replace").strip() if line else None


def operator() -> str:
    """Who decides, for the journal."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"user {os.getuid()}"
