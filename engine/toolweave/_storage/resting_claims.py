"""Claims on journals whose runs only wait, which together take one descriptor for each file system.

Beside such a journal lies a marker. All the markers of a process are hard links to one file, on which it holds a
`flock`. So any process can tell whether a marker still counts, and none does once its process has died.
"""

import fcntl
import os
from dataclasses import dataclass, field
from pathlib import Path

from toolweave._storage import disk
from toolweave._storage.disk import LockedFile

_MARKER_SUFFIX = ".waiting"


@dataclass(slots=True)
class _SharedLock:
    file: LockedFile
    markers: set[str] = field(default_factory=set)


# By device, since a link cannot cross from one to another.
_locks: dict[int, _SharedLock] = {}
os.register_at_fork(after_in_child=_locks.clear)


def hold(journal: str, device: int) -> bool:
    """Mark a journal that this process has locked. Give False if that cannot be done, as without hard links."""
    marker = journal + _MARKER_SUFFIX
    try:
        Path(marker).unlink(missing_ok=True)
        if lock := _locks.get(device):
            os.link(next(iter(lock.markers)), marker)
        elif file := disk.open_locked(marker, os.O_RDWR | os.O_CREAT | os.O_EXCL, fcntl.LOCK_EX):
            lock = _locks[device] = _SharedLock(file)
        else:
            return False
    except OSError:
        return False
    lock.markers.add(marker)
    return True


def release(journal: str, device: int) -> None:
    marker = journal + _MARKER_SUFFIX
    if not (lock := _locks.get(device)) or marker not in lock.markers:
        return
    lock.markers.remove(marker)
    try:
        Path(marker).unlink(missing_ok=True)
    finally:
        if not lock.markers:
            _locks.pop(device).file.close()


def is_held(journal: str) -> bool:
    """Say whether a living process has marked a journal. Call it with the journal locked."""
    marker = journal + _MARKER_SUFFIX
    if not os.access(marker, os.F_OK):
        return False
    try:
        if not (file := disk.open_locked(marker, os.O_RDONLY, fcntl.LOCK_SH)):
            return True
    except FileNotFoundError:
        return False
    file.close()
    return False


def forget(journal: str) -> None:
    """Remove the marker that a dead process may have left."""
    Path(journal + _MARKER_SUFFIX).unlink(missing_ok=True)
