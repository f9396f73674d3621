"""Files on Windows. posix/files.py says what each of these does."""

import ctypes
import msvcrt
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from toolweave_system.interfaces import PRIVATE_FILE, Permissions
from toolweave_system.windows import kernel

assert sys.platform == "win32"

_Result = TypeVar("_Result")

# A name that is removed while its file is open may stay until the file is closed.
CAN_LINK_OPEN_FILES = False
WORKSPACE_OBSTACLE: str | None = (
    "Windows has other ways out of a folder, such as junctions, streams and short names, "
    "and the tools are not proved to stay inside it there"
)

_READ, _WRITE = 0x80000000, 0x40000000
_ACCESS = {os.O_RDONLY: _READ, os.O_WRONLY: _WRITE, os.O_RDWR: _READ | _WRITE}
_SHARE_ALL = 0x7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_OPEN_LINK_ITSELF, _DELETE_ON_CLOSE = 0x00200000, 0x04000000
_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION = 5, 32, 33
# A lock stops others from reading its bytes, so it is on one that no file reaches.
_LOCKED_BYTE = 1 << 62
# A virus scanner, an indexer or another reader holds a file for a moment.
_BUSY_SECONDS, _FOLDER_LOCK_SECONDS = 0.5, 30.0
# Access is also denied to a file just as it is being replaced or removed, but more often for good.
_DENIED_SECONDS = 0.03

_ADMINISTRATORS = "S-1-5-32-544"
# With the system itself and its installer.
_SYSTEM_OWNERS = (_ADMINISTRATORS, "S-1-5-18", "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464")
# The two that stand for whoever owns the file.
_OWNER = ("S-1-3-0", "S-1-3-4")
# To write, append, delete a child, delete, change the rights, take it over, and the two generic rights.
_CHANGING_RIGHTS = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | _WRITE
_LINKS = (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT)


def _patiently(act: Callable[[], _Result], busy: float = _BUSY_SECONDS, denied: float = _DENIED_SECONDS) -> _Result:
    """Act on a file, trying again for some seconds while it is busy or access is denied."""
    began, seconds = time.monotonic(), {_SHARING_VIOLATION: busy, _ACCESS_DENIED: denied}
    while True:
        try:
            return act()
        except PermissionError as error:
            if time.monotonic() - began >= seconds.get(error.winerror, 0):
                raise
        time.sleep(0.002)


def open_file(path: str | Path, flags: int, mode: int = PRIVATE_FILE, *, follow_link: bool = True) -> int:
    access = _ACCESS[flags & (os.O_WRONLY | os.O_RDWR)]
    disposition = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    options, is_private = 0 if follow_link else _OPEN_LINK_ITSELF, mode == PRIVATE_FILE
    try:
        handle = _patiently(
            lambda: kernel.create_file(str(path), access, _SHARE_ALL, disposition, options, is_private=is_private)
        )
    except OSError as error:
        error.filename = str(path)
        raise
    file = msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)
    if flags & os.O_TRUNC and stat.S_ISREG(os.fstat(file).st_mode):
        os.ftruncate(file, 0)
    return file


def read_at(file: int, size: int, start: int) -> bytes:
    os.lseek(file, start, os.SEEK_SET)
    return os.read(file, size)


def lock(file: int, shared: bool) -> None:
    try:
        kernel.lock_byte(file, _LOCKED_BYTE, shared=shared)
    except OSError as error:
        if error.winerror == _LOCK_VIOLATION:
            raise BlockingIOError from None
        raise


def unlock(file: int) -> None:
    kernel.unlock_byte(file, _LOCKED_BYTE)


@contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    # A folder cannot be locked, so the lock is a file in it that is shared with nobody.
    def take() -> int:
        return kernel.create_file(str(path / ".lock"), _WRITE, 0, _OPEN_ALWAYS, _DELETE_ON_CLOSE, is_private=True)

    file = msvcrt.open_osfhandle(_patiently(take, _FOLDER_LOCK_SECONDS), os.O_NOINHERIT)
    try:
        yield
    finally:
        os.close(file)


def sync_file(file: int) -> None:
    os.fsync(file)


def sync_path(path: str) -> None:
    # NTFS logs changes to folders, and syncing a file writes that log.
    if not Path(path).is_dir():
        with open(path, "r+b", buffering=0, opener=open_file) as file:
            os.fsync(file.fileno())


def replace(source: Path, target: Path) -> None:
    # That is denied for as long as anyone is reading the target.
    _patiently(lambda: source.replace(target), denied=_BUSY_SECONDS)


def changed_at(status: os.stat_result) -> int:
    # `st_ctime` is when the file was made.
    return status.st_mtime_ns


def permissions_of(path: Path, file: int | None = None) -> Permissions:
    is_link = path.lstat().st_reparse_tag in _LINKS
    owner, grants = kernel.owner_and_grants(str(path))
    trusted = {owner, *_OWNER, *_SYSTEM_OWNERS, kernel.this_user()}
    others_can_write = any(rights & _CHANGING_RIGHTS and who not in trusted for who, rights in grants)
    # What an administrator makes belongs to the whole group.
    is_own = owner in (kernel.this_user(), _ADMINISTRATORS)
    return Permissions(owner, is_own, owner in _SYSTEM_OWNERS, is_link, others_can_write)


@contextmanager
def open_folder(path: Path) -> Iterator[Callable[[str, int], int]]:
    # Windows opens nothing relative to a handle. Only this user could swap a private folder for a link.
    yield lambda name, flags: open_file(path / name, flags, follow_link=False)


def can_hold_code(folder: Path) -> bool:
    return True


def seal(file: int) -> None:
    """Do nothing. The file has its folder's rights, and with no workspace tools no script can write it."""


def is_sealed(file: int) -> bool:
    return True


def load_code(file: Path | BinaryIO, load: Callable[[str | bytes], _Result]) -> _Result:
    # VMs share no pages here anyway, and a file that is mapped could not be replaced.
    with file.open("rb") if isinstance(file, Path) else file as opened:
        opened.seek(0)
        return load(opened.read())


def unchangeable_file(write: Callable[[BinaryIO], None]) -> BinaryIO | None:
    return None


def user_name() -> str:
    return kernel.user_name()


def is_root() -> bool:
    return bool(ctypes.windll.shell32.IsUserAnAdmin())
