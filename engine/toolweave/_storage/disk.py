"""Careful appends to a file of lines."""

import asyncio
import errno
import fcntl
import os
import warnings
from contextlib import suppress
from types import TracebackType

from toolweave._storage.interface import Chunk, Chunks
from toolweave._storage.pieces import PIECE_BYTES
from toolweave_bridge.errors import StorageError
from toolweave_sandbox.host.forking import withhold

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
TORN_SUFFIX = ".torn"
# What a file system answers that has no full sync, such as a network's.
_UNSUPPORTED = (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY)


class AsStorageError:
    """A context manager that turns an `OSError` into a `StorageError` that names the action and the file."""

    def __init__(self, action: str, path: str) -> None:
        self._action, self._path = action, path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, OSError):
            raise StorageError(f"Cannot {self._action} {self._path}: {error.strerror or error}") from error


class LockedFile:
    """An open file with a `flock` on it, which no forked child shares."""

    __slots__ = ("__weakref__", "_descriptor")

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        try:
            # Closing alone would leave the lock with a child that native code has forked.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)


def open_locked(path: str, flags: int, mode: int) -> LockedFile | None:
    """Open a file and `flock` it, without waiting. Give None, and leave nothing open, if someone else has the lock."""
    file = withhold(LockedFile(os.open(path, flags, PRIVATE_FILE)))
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return file


def read_from(file: int, start: int) -> bytes:
    with open(file, "rb", closefd=False) as reader:
        reader.seek(start)
        return reader.read()


def read_range(path: str, start: int, size: int) -> bytes:
    """Give `size` bytes from `start`, or as many as there are."""
    with open(path, "rb") as file:  # noqa: PTH123
        file.seek(start)
        return file.read(max(0, min(size, os.fstat(file.fileno()).st_size - start)))


def end_of_lines(file: int, size: int) -> int:
    """Find where the last whole line ends, in a file of this size."""
    end = size
    # The last byte is nearly always a line break, so that is read alone first.
    length = 1
    while end:
        start = max(0, end - length)
        if (at := os.pread(file, end - start, start).rfind(b"\n")) >= 0:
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
        file = os.open(path, os.O_RDONLY)
        try:
            _sync_to_medium(file)
        finally:
            os.close(file)


def _sync_to_medium(file: int) -> None:
    """Sync one descriptor, as fully as the system can. On macOS, `fsync` leaves the data in the drive's cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(file, full_sync)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        else:
            return
    os.fsync(file)


def warn_of_torn_line(path: str, size: int) -> None:
    """Warn of a torn line: the start of a last line that a crash kept from being written whole."""
    warnings.warn(
        f"{path} ends in a torn line of {size:,} bytes. It is ignored, and the next write moves it to {path}.torn",
        stacklevel=2,
    )


def set_torn_line_aside(file: int, path: str, size: int) -> None:
    """Move a torn last line to a file of its own, leaving `size` bytes."""
    kept = os.open(path + TORN_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_APPEND, PRIVATE_FILE)
    try:
        for start in range(size, os.fstat(file).st_size, PIECE_BYTES):
            write_all(kept, os.pread(file, PIECE_BYTES, start))
        write_all(kept, b"\n")
        _sync_to_medium(kept)
    finally:
        os.close(kept)
    os.ftruncate(file, size)
