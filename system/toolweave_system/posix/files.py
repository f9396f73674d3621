"""Files on Linux and macOS. `toolweave_system.files` offers these, and the same for Windows."""

import errno
import fcntl
import os
import pwd
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from toolweave_system.interfaces import PRIVATE_FILE, Permissions

assert sys.platform != "win32"

_Loaded = TypeVar("_Loaded")

# Whether hard links to a file can come and go while it is open.
CAN_LINK_OPEN_FILES = True
# Why the workspace tools cannot be held inside their folder, if they cannot.
WORKSPACE_OBSTACLE: str | None = None

# What a file system answers that has no full sync, such as a network's.
_UNSUPPORTED = (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY)
_DESCRIPTORS = Path("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")


def open_file(path: str | Path, flags: int, mode: int = PRIVATE_FILE, *, follow_link: bool = True) -> int:
    """Open a file as `os.open` does. Without `follow_link`, a link fails and a pipe does not block."""
    return os.open(path, flags if follow_link else flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)


def read_at(file: int, size: int, start: int) -> bytes:
    return os.pread(file, size, start)


def lock(file: int, shared: bool) -> None:
    """Lock an open file, or raise `BlockingIOError`. That hinders only others who lock it."""
    fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def unlock(file: int) -> None:
    fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    """Wait for a folder's lock, and hold it during the block."""
    folder = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def sync_file(file: int) -> None:
    """Sync an open file, as fully as the system can. On macOS, `fsync` leaves the data in the drive's cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(file, full_sync)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        else:
            return
    os.fsync(file)


def sync_path(path: str) -> None:
    """Sync a file or a folder."""
    file = os.open(path, os.O_RDONLY)
    try:
        sync_file(file)
    finally:
        os.close(file)


def replace(source: Path, target: Path) -> None:
    """Put one file in the place of another, which others may be reading for a moment."""
    source.replace(target)


def changed_at(status: os.stat_result) -> int:
    """Give the time of a file's last change, in nanoseconds. No program can set this one back."""
    return status.st_ctime_ns


def permissions_of(path: Path, file: int | None = None) -> Permissions:
    """Tell who can change what is at a path, or the file that was opened from it. A link is not followed."""
    status = path.lstat() if file is None else os.fstat(file)
    owner, mode = status.st_uid, status.st_mode
    return Permissions(owner, owner == os.geteuid(), owner == 0, stat.S_ISLNK(mode), bool(mode & 0o022))


@contextmanager
def open_folder(path: Path) -> Iterator[Callable[[str, int], int]]:
    """Give a function that opens a folder's files by name and flags. Swapping a link in leads it nowhere else."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, PRIVATE_FILE, dir_fd=folder)
    finally:
        os.close(folder)


def can_hold_code(folder: Path) -> bool:
    """Say whether machine code can be mapped from a folder's files."""
    return not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)


def seal(file: int) -> None:
    """Let everyone read an open file, and mark it as one that no script wrote.

    The workspace tools write as this same user, but no file that they write or replace has the sticky bit.
    """
    os.fchmod(file, stat.S_ISVTX | 0o444)


def is_sealed(file: int) -> bool:
    mode = os.fstat(file).st_mode
    return stat.S_ISREG(mode) and bool(mode & stat.S_ISVTX)


def load_code(file: Path | BinaryIO, load: Callable[[str | bytes], _Loaded]) -> _Loaded:
    """Have a library load a file of machine code, by a path that it can map or else as bytes.

    An open file is closed, and the library gets that very one, whatever has taken its path meanwhile. No descriptor is
    left free below the one that the library keeps, since a worker closes all above the next one.
    """
    if isinstance(file, Path):
        return load(str(file))
    # Moved up, so that the library opens it under the number that it had.
    with os.fdopen(os.dup(file.fileno()), "rb") as moved:
        file.close()
        return load(str(_DESCRIPTORS / str(moved.fileno())))


def unchangeable_file(write: Callable[[BinaryIO], None]) -> BinaryIO | None:
    """Fill a file in memory that nobody can change afterwards. Give None if the system has no such files."""
    if not (sys.platform == "linux" and hasattr(os, "memfd_create") and _DESCRIPTORS.exists()):
        return None
    file = os.fdopen(os.memfd_create("guest.cwasm", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "wb")
    write(file)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return file


def user_name() -> str:
    """Give the name of this process's user."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"user {os.getuid()}"


def is_root() -> bool:
    return os.geteuid() == 0
