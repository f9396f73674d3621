"""Careful appends to a file of lines."""

import asyncio
import fcntl
import os
import warnings
from contextlib import suppress
from types import TracebackType

from toolweave_bridge.errors import StorageError

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
TORN_SUFFIX = ".torn"


class Reported:
    """Turns an `OSError` into an error that names the file."""

    def __init__(self, action: str, path: str) -> None:
        self._action, self._path = action, path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, OSError):
            raise StorageError(f"Cannot {self._action} {self._path}: {error.strerror or error}") from error


def try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock_and_close(file: int) -> None:
    # Closing alone would leave the lock with any process that a tool has forked.
    fcntl.flock(file, fcntl.LOCK_UN)
    os.close(file)


def read_from(file: int, start: int) -> bytes:
    with open(file, "rb", closefd=False) as reader:
        reader.seek(start)
        return reader.read()


def write_all(file: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file, rest) :]


def append_whole(file: int, data: bytes, size: int) -> None:
    """Add all of `data` to a file of this size, or none of it."""
    try:
        write_all(file, data)
    except OSError:
        with suppress(OSError):
            os.ftruncate(file, size)
        raise


async def sync(file: int, *folders: str) -> None:
    """A new file survives a power cut only once its folder has been synced too."""
    # The thread has its own descriptor, since it may outlive a cancelled caller's.
    await asyncio.shield(asyncio.to_thread(_sync_and_close, os.dup(file), folders))


def _sync_and_close(file: int, folders: tuple[str, ...]) -> None:
    try:
        os.fsync(file)
    finally:
        os.close(file)
    for folder in folders:
        _sync_and_close(os.open(folder, os.O_RDONLY), ())


def report_torn(path: str, tail: bytes) -> None:
    warnings.warn(
        f"{path} ends in a torn line of {len(tail):,} bytes. It is ignored, and the next write moves it to {path}.torn",
        stacklevel=2,
    )


def set_aside(file: int, path: str, tail: bytes, size: int) -> None:
    """Move a torn last line to a file of its own, leaving `size` bytes."""
    kept = os.open(path + TORN_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_APPEND, PRIVATE_FILE)
    try:
        write_all(kept, tail + b"\n")
        os.fsync(kept)
    finally:
        os.close(kept)
    os.ftruncate(file, size)
