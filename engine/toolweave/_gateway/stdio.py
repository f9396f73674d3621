"""The gateway's standard streams, as the SDK's transport takes them. Its own take three threads' turns a request."""

import asyncio
import os
import select
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import BinaryIO

_READ_BYTES = 1 << 18


async def lines_of(descriptor: int) -> AsyncIterator[str]:
    """Give a stream's lines. It is left blocking, since other processes may share it."""
    loop, pieces = asyncio.get_running_loop(), list[bytes]()
    while True:
        readable = asyncio.Event()
        # A plain file cannot be watched, and is always ready.
        with suppress(PermissionError):
            loop.add_reader(descriptor, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(descriptor)
        if not (chunk := os.read(descriptor, _READ_BYTES)):
            break
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, pieces = b"".join([*pieces, end]), []
            yield line.decode(errors="replace")
        pieces.append(rest)
    if last := b"".join(pieces):
        yield last.decode(errors="replace")


class Output:
    """Writes text to a stream: at once if that cannot block, and otherwise in a thread."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._room = file, select.poll()
        self._room.register(file, select.POLLOUT)

    async def write(self, text: str) -> None:
        data = text.encode()
        if len(data) <= select.PIPE_BUF and self._room.poll(0):
            self._write(data)
        else:
            await asyncio.to_thread(self._write, data)

    async def flush(self) -> None:
        """Do nothing, since each write is flushed."""

    def _write(self, data: bytes) -> None:
        # A client that has stopped reading ends the gateway by closing its input.
        with suppress(BrokenPipeError):
            self._file.write(data)
            self._file.flush()
