"""A journal in a file, claimed by a lock on it.

A lock needs a descriptor, and a process has few. So while a run only waits, its journal rests: it gives up both, and a
marker file beside it holds the claim. All the markers of a process are hard links to one file, on which it holds a
lock. So any process can tell whether a marker still counts, and none does once its process has died.

An earlier release does not know of markers. So before a journal that has rested is written again, it takes the lock and
makes sure that nobody has written meanwhile.
"""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from toolweave._storage import disk
from toolweave._storage.disk import AsStorageError
from toolweave._storage.interface import Chunks, ClaimLost
from toolweave_system.files import CAN_LINK_OPEN_FILES, LockedFile, open_locked
from toolweave_system.forking import after_fork

_FLAGS = os.O_RDWR | os.O_APPEND
# Whoever only looks whether a journal is claimed holds its lock for a moment.
_MOMENT_SECONDS = 0.1
_MARKER_SUFFIX = ".waiting"


@dataclass(slots=True)
class _MarkerLock:
    """The one locked file behind this process's markers, and the paths of the markers that link to it."""

    file: LockedFile
    markers: set[str] = field(default_factory=set)


# By device, since a link cannot cross from one to another.
_marker_locks: dict[int, _MarkerLock] = {}
after_fork(_marker_locks.clear)


def claim(path: str, folders: tuple[str, ...]) -> "JournalFile | None":
    """Claim a journal, making it if need be. Give None if someone else has it.

    `folders` are synced with it the first time.
    """
    if not (file := open_locked(path, _FLAGS | os.O_CREAT)):
        return None
    journal = None
    try:
        if not _is_marked(path):
            journal = JournalFile(file, path, folders)
        return journal
    finally:
        if not journal:
            file.close()


def is_claimed(path: str) -> bool:
    """Say whether a living process has a journal, by its lock or by a marker."""
    if not (file := open_locked(path, os.O_RDONLY, shared=True)):
        return True
    try:
        return _is_marked(path)
    finally:
        file.close()


def remove_stale_marker(path: str) -> None:
    """Remove the marker that a dead process may have left beside a journal."""
    Path(path + _MARKER_SUFFIX).unlink(missing_ok=True)


class JournalFile:
    """The `ClaimedJournal` of a `FileStorage`."""

    is_kept_at_once = True

    def __init__(self, file: LockedFile, path: str, folders: tuple[str, ...]) -> None:
        # None while it rests.
        self._file: LockedFile | None = file
        self._path, self._unsynced_folders = path, folders
        status = os.fstat(file.fileno())
        self.size = disk.end_of_lines(file.fileno(), status.st_size)
        self._device, self._inode = status.st_dev, status.st_ino
        self._torn_bytes = status.st_size - self.size
        if self._torn_bytes:
            disk.warn_of_torn_line(path, self._torn_bytes)

    def append(self, chunks: Chunks) -> None:
        with AsStorageError("write to", self._path):
            # While it rests, it takes the lock for this write alone.
            if not (file := self._file or self._lock_again()):
                raise self._claim_lost()
            try:
                if self._torn_bytes:
                    disk.set_torn_line_aside(file.fileno(), self._path, self.size)
                    self._torn_bytes = 0
                self.size = disk.append_whole(file.fileno(), chunks, self.size)
            finally:
                if not self._file:
                    file.close()

    async def sync(self) -> None:
        with AsStorageError("sync", self._path):
            await disk.sync(self._path, *self._unsynced_folders)
        self._unsynced_folders = ()

    def check_claim(self) -> None:
        """Do nothing, since the claim lasts as long as this process."""

    def rest(self) -> None:
        if CAN_LINK_OPEN_FILES and (file := self._file) and _mark(self._path, self._device):
            self._file = None
            file.close()

    async def wake(self) -> None:
        if self._file:
            return
        deadline = time.monotonic() + _MOMENT_SECONDS
        with AsStorageError("open", self._path):
            while not (file := self._lock_again()):
                if time.monotonic() > deadline:
                    raise self._claim_lost()
                await asyncio.sleep(0.002)
            self._file = file
            _unmark(self._path, self._device)

    async def close(self, *, is_finished: bool = False) -> None:
        if self._file:
            self._file.close()
        else:
            with suppress(OSError):
                _unmark(self._path, self._device)

    def _lock_again(self) -> LockedFile | None:
        """Open and lock a journal that has rested.

        Give None if another process has the lock, and raise if one has written or removed the journal.
        """
        with suppress(FileNotFoundError):
            if not (file := open_locked(self._path, _FLAGS)):
                return None
            status = os.fstat(file.fileno())
            is_same = (status.st_ino, status.st_size) == (self._inode, self.size + self._torn_bytes)
            # Lines as long as the torn one may have taken its place.
            if is_same and (not self._torn_bytes or disk.end_of_lines(file.fileno(), status.st_size) == self.size):
                return file
            file.close()
        raise self._claim_lost()

    def _claim_lost(self) -> ClaimLost:
        return ClaimLost(f"Another process took {self._path} while its run waited here")


# The markers of journals that rest.


def _mark(journal: str, device: int) -> bool:
    """Mark a journal that this process has locked. Give False if that cannot be done, as without hard links."""
    marker = journal + _MARKER_SUFFIX
    try:
        Path(marker).unlink(missing_ok=True)
        if lock := _marker_locks.get(device):
            os.link(next(iter(lock.markers)), marker)
        elif file := open_locked(marker, os.O_RDWR | os.O_CREAT | os.O_EXCL):
            lock = _marker_locks[device] = _MarkerLock(file)
        else:
            return False
    except OSError:
        return False
    lock.markers.add(marker)
    return True


def _unmark(journal: str, device: int) -> None:
    """Remove this process's marker from a journal. The lock goes with the last marker."""
    marker = journal + _MARKER_SUFFIX
    if not (lock := _marker_locks.get(device)) or marker not in lock.markers:
        return
    lock.markers.remove(marker)
    try:
        Path(marker).unlink(missing_ok=True)
    finally:
        if not lock.markers:
            _marker_locks.pop(device).file.close()


def _is_marked(journal: str) -> bool:
    """Say whether a living process has marked a journal. Call it with the journal locked."""
    marker = journal + _MARKER_SUFFIX
    if not os.access(marker, os.F_OK):
        return False
    try:
        if not (file := open_locked(marker, os.O_RDONLY, shared=True)):
            return True
    except FileNotFoundError:
        return False
    file.close()
    return False
