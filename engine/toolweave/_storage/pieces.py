"""Reading a journal's bytes a piece at a time, from any kind of storage."""

import asyncio
from collections.abc import AsyncIterator

from toolweave._storage.interface import Storage

PIECE_BYTES = 1 << 20


class _Pieces:
    """Iterates over a journal's pieces. It is a class, since closing a generator that is left early takes a task."""

    def __init__(self, storage: Storage, name: str, start: int, end: int | None) -> None:
        self._storage, self._name = storage, name
        self._start, self._end = start, end
        self._position = start

    def __aiter__(self) -> "_Pieces":
        return self

    async def __anext__(self) -> bytes:
        size = PIECE_BYTES if self._end is None else min(PIECE_BYTES, self._end - self._position)
        if not size:
            raise StopAsyncIteration
        if self._position > self._start:
            await asyncio.sleep(0)
        piece = await self._storage.read_journal(self._name, self._position, size)
        if not piece:
            raise StopAsyncIteration
        self._position += len(piece)
        return piece


def pieces_of(storage: Storage, name: str, start: int = 0, end: int | None = None) -> AsyncIterator[bytes]:
    """Give a journal's bytes from `start` to `end`. The event loop has a turn between two pieces."""
    return _Pieces(storage, name, start, end)


async def has_a_line(storage: Storage, name: str) -> bool:
    """Say whether a journal has at least one whole line."""
    async for piece in pieces_of(storage, name):
        if b"\n" in piece:
            return True
    return False
