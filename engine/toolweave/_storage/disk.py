"""Careful appends to a file of lines."""

import asyncio
import os
import warnings
from contextlib import suppress
from types import TracebackType

from toolweave._storage.interface import Chunk, Chunks
from toolweave._storage.pieces import PIECE_BYTES
from toolweave_bridge.errors import StorageError
from toolweave_system.files import open_file, read_at, sync_file, sync_path

TORN_SUFFIX = ".torn"


class AsStorageError:
    """A context manager that turns an `OSError` into a `StorageError` that names the action and the file."""

    def __init__(self, action: str, path: str) -> None:
        self._action, self._path = action, path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, OSError):
            raise StorageError(f"Cannot {self._action} {self._path}: {error.strerror or error}") from error


def read_from(file: int, start: int) -> bytes:
    with open(file, "rb", closefd=False) as reader:
        reader.seek(start)
        return reader.read()


def read_range(path: str, start: int, size: int) -> bytes:
    """Give `size` bytes from `start`, or as many as there are."""
    with open(path, "rb", opener=open_file) as file:
        file.seek(start)
        return file.read(max(0, min(size, os.fstat(file.fileno()).st_size - start)))


def end_of_lines(file: int, size: int) -> int:
    """Find where the last whole line ends, in a file of this size."""
    end = size
    # The last byte is nearly always a line break, so that is read alone first.
    length = 1
    while end:
        start = max(0, end - length)
        if (at := read_at(file, end - start, start).rfind(b"\n")) >= 0:
            return start + at + 1
        end, length = start, PIECE_BYTES
    return 0


def write_all(file: int, data: Chunk) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file, rest) :]


def append_whole(file: int, chunks: Chunks, size: int) -> int:
    """Add all of the chunks to a file of this size, or none of them. Give the new size."""
    added = sum(map(len, chunks))
    if added <= 2 * PIECE_BYTES:
        chunks = [b"".join(chunks)]
    try:
        for data in chunks:
            write_all(file, data)
    except OSError:
        with suppress(OSError):
            os.ftruncate(file, size)
        raise
    return size + added


async def sync(*paths: str) -> None:
    """Sync files and folders. A new file survives a power cut only once its folder has been synced too."""
    # The thread opens them, so a sync that waits for a thread holds no descriptor, and none shares a lock.
    await asyncio.shield(asyncio.to_thread(_sync_paths, paths))


def _sync_paths(paths: tuple[str, ...]) -> None:
    for path in paths:
        sync_path(path)


def warn_of_torn_line(path: str, size: int) -> None:
    """Warn of a torn line: the start of a last line that a crash kept from being written whole."""
    warnings.warn(
        f"{path} ends in a torn line of {size:,} bytes. It is ignored, and the next write moves it to {path}.torn",
        stacklevel=2,
    )


def set_torn_line_aside(file: int, path: str, size: int) -> None:
    """Move a torn last line to a file of its own, leaving `size` bytes."""
    kept = open_file(path + TORN_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    try:
        for start in range(size, os.fstat(file).st_size, PIECE_BYTES):
            write_all(kept, read_at(file, PIECE_BYTES, start))
        write_all(kept, b"\n")
        sync_file(kept)
    finally:
        os.close(kept)
    os.ftruncate(file, size)
