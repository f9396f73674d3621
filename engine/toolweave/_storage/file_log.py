"""A journal in a file, claimed by a `flock` on it.

A lock needs a descriptor, and a process has few. So a log that rests gives up both for a shared claim
(`resting_claims`). An earlier release does not know of those, so before the log writes again it takes the lock and
makes sure that nobody has written meanwhile.
"""

import asyncio
import fcntl
import os
import time
from contextlib import suppress

from toolweave._storage import disk, resting_claims
from toolweave._storage.disk import LockedFile, Reported
from toolweave._storage.interface import Chunks, Overtaken

_FLAGS = os.O_RDWR | os.O_APPEND
# Whoever only looks whether a journal is claimed holds its lock for a moment.
_MOMENT = 0.1


def claim(path: str, folders: tuple[str, ...]) -> "FileLog | None":
    """Make the journal if need be. `folders` are synced with it the first time."""
    if not (file := disk.open_locked(path, _FLAGS | os.O_CREAT, fcntl.LOCK_EX)):
        return None
    log = None
    try:
        log = None if resting_claims.is_held(path) else FileLog(file, path, folders)
        return log
    finally:
        if not log:
            file.close()


def is_claimed(path: str) -> bool:
    if not (file := disk.open_locked(path, os.O_RDONLY, fcntl.LOCK_SH)):
        return True
    try:
        return resting_claims.is_held(path)
    finally:
        file.close()


class FileLog:
    is_kept_at_once = True

    def __init__(self, file: LockedFile, path: str, folders: tuple[str, ...]) -> None:
        self._file: LockedFile | None = file
        self._path, self._unsynced_folders = path, folders
        status = os.fstat(file.fileno())
        self.size = disk.end_of_lines(file.fileno(), status.st_size)
        self._device, self._inode, self._torn_bytes = status.st_dev, status.st_ino, status.st_size - self.size
        if self._torn_bytes:
            disk.report_torn(path, self._torn_bytes)

    def append(self, chunks: Chunks) -> None:
        with Reported("write to", self._path):
            if not (file := self._file or self._lock_again()):
                raise self._overtaken()
            try:
                if self._torn_bytes:
                    disk.set_aside(file.fileno(), self._path, self.size)
                    self._torn_bytes = 0
                self.size = disk.append_whole(file.fileno(), chunks, self.size)
            finally:
                if not self._file:
                    file.close()

    async def sync(self) -> None:
        with Reported("sync", self._path):
            await disk.sync(self._path, *self._unsynced_folders)
        self._unsynced_folders = ()

    def check_claim(self) -> None:
        """It lasts as long as this process."""

    def rest(self) -> None:
        if (file := self._file) and resting_claims.hold(self._path, self._device):
            self._file = None
            file.close()

    async def wake(self) -> None:
        if self._file:
            return
        deadline = time.monotonic() + _MOMENT
        with Reported("open", self._path):
            while not (file := self._lock_again()):
                if time.monotonic() > deadline:
                    raise self._overtaken()
                await asyncio.sleep(0.002)
            self._file = file
            resting_claims.release(self._path, self._device)

    async def close(self, *, is_finished: bool = False) -> None:
        if self._file:
            self._file.close()
        else:
            with suppress(OSError):
                resting_claims.release(self._path, self._device)

    def _lock_again(self) -> LockedFile | None:
        """Give None if another process has the lock, and raise if one has written or removed the journal."""
        with suppress(FileNotFoundError):
            if not (file := disk.open_locked(self._path, _FLAGS, fcntl.LOCK_EX)):
                return None
            status = os.fstat(file.fileno())
            is_same = (status.st_ino, status.st_size) == (self._inode, self.size + self._torn_bytes)
            # Lines as long as the torn one may have taken its place.
            if is_same and (not self._torn_bytes or disk.end_of_lines(file.fileno(), status.st_size) == self.size):
                return file
            file.close()
        raise self._overtaken()

    def _overtaken(self) -> Overtaken:
        return Overtaken(f"Another process took {self._path} while its run waited here")
