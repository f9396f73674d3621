"""The gateway's standard streams, as the SDK's transport takes them. Its own take three threads' turns a request."""

import asyncio
from collections.abc import AsyncIterator
from typing import BinaryIO

from toolweave_system.streams import is_reader_gone, read_some, room_check


async def lines_of(descriptor: int) -> AsyncIterator[str]:
    """Give a stream's lines."""
    pieces: list[bytes] = []
    while chunk := await read_some(descriptor):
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
        self._file, self._has_room = file, room_check(file)

    async def write(self, text: str) -> None:
        data = text.encode()
        if self._has_room(len(data)):
            self._write(data)
        else:
            await asyncio.to_thread(self._write, data)

    async def flush(self) -> None:
        """Do nothing, since each write is flushed."""

    def _write(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            # A client that has stopped reading ends the gateway by closing its input.
            if not is_reader_gone(error):
                raise
