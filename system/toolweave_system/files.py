"""Opening, locking, syncing and replacing files, and telling who can change them.

Where a file is opened here, it is binary, and may be renamed or removed while it is open.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from toolweave_system.forking import withhold
from toolweave_system.interfaces import PRIVATE_FILE, PRIVATE_FOLDER

if sys.platform == "win32":
    from toolweave_system.windows import files as _system
else:
    from toolweave_system.posix import files as _system

__all__ = ["PRIVATE_FILE", "PRIVATE_FOLDER"]

# Each is described in posix/files.py.
CAN_LINK_OPEN_FILES, WORKSPACE_OBSTACLE = _system.CAN_LINK_OPEN_FILES, _system.WORKSPACE_OBSTACLE
open_file, read_at, replace, changed_at = _system.open_file, _system.read_at, _system.replace, _system.changed_at
sync_file, sync_path, locked_folder = _system.sync_file, _system.sync_path, _system.locked_folder
permissions_of, open_folder, can_hold_code = _system.permissions_of, _system.open_folder, _system.can_hold_code
seal, is_sealed, load_code = _system.seal, _system.is_sealed, _system.load_code
unchangeable_file = _system.unchangeable_file
user_name, is_root = _system.user_name, _system.is_root


class LockedFile:
    """An open file with a lock on it, which ends with this process, and which no forked child shares."""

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
                _system.unlock(descriptor)
        finally:
            os.close(descriptor)


def open_locked(path: str, flags: int, *, shared: bool = False) -> LockedFile | None:
    """Open a file and lock it, without waiting. Give None, and leave nothing open, if someone else has the lock."""
    file = withhold(LockedFile(open_file(path, flags)))
    try:
        _system.lock(file.fileno(), shared)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return file


@contextmanager
def replacing(path: Path, content: bytes) -> Iterator[str]:
    """Write a private draft and give its path. After the block, it takes the place of `path` atomically."""
    draft = path.with_name(f".{os.urandom(8).hex()}")
    try:
        with open(draft, "xb", opener=open_file) as file:
            file.write(content)
        yield str(draft)
        replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_privately(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Give a file new contents atomically. Only this user can read it."""
    with replacing(path, content) as draft:
        if durable:
            sync_path(draft)
