"""Asking the person at the terminal, one thing at a time and without stopping the event loop."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

from toolweave._cli.terminal import one_line
from toolweave_system.streams import read_some


class TerminalLock:
    """Lets one question at a time use the terminal."""

    def __init__(self) -> None:
        # Whoever draws on the terminal or reads from it sets this, to step aside while a question is asked.
        self.clear_display: Callable[[], AbstractContextManager[None]] = nullcontext
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def acquired(self) -> AsyncIterator[None]:
        async with self._lock:
            with self.clear_display():
                yield


terminal_lock = TerminalLock()


async def read_line(prompt: str) -> str | None:
    """Show a prompt and read a line. Give None at the end of the input."""
    print(one_line(prompt), end=" ", file=sys.stderr, flush=True)
    line = b""
    while not line.endswith(b"\n") and (more := await read_some(0)):
        line += more
    return line.decode(errors="replace").strip() if line else None
