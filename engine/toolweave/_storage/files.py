"""A session in a file, which several processes may share, with its journals in a folder beside it."""

import asyncio
import json
import os
import shutil
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from toolweave._storage import disk, journal_file
from toolweave._storage.disk import TORN_SUFFIX, AsStorageError
from toolweave._storage.interface import EVERYTHING, ClaimedJournal, Extent, OnLines
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_system.files import PRIVATE_FOLDER, LockedFile, open_locked, replacing, write_privately
from toolweave_system.paths import name_fault

SUFFIX, RUNS_SUFFIX = ".jsonl", ".runs"
# Beside the sessions of a folder, for the documents that they share.
SHARED_FOLDER = ".toolweave-shared"
# The lock is held for microseconds, so only a frozen process keeps it this long.
_LOCK_SECONDS = 30.0


class FileStorage:
    """A `Storage` in a JSON Lines file. Each read and append holds a lock on it for a moment."""

    is_lasting = True

    def __init__(self, path: Path) -> None:
        _check_name(str(path), "session")
        # Resolved, so that every spelling of the file has the same journals.
        self.location = os.path.realpath(path)
        self._path = Path(self.location)
        self.journal_folder = Path(self.location + RUNS_SUFFIX)
        # How many of the file's bytes have been passed on.
        self._size = 0
        self._inode: int | None = None
        # A last line that a crash left incomplete, which the next write sets aside.
        self._torn = b""
        # Whether the last line is whole but for its line break.
        self._lacks_line_break = False

    async def read(self, on_lines: OnLines) -> None:
        with AsStorageError("read", self.location):
            try:
                status = self._path.stat()
            except FileNotFoundError:
                if self._size:
                    raise
                return
            if (status.st_ino, status.st_size) == (self._inode, self._size):
                return
            file = await self._open_locked(os.O_RDONLY, shared=True)
            try:
                self._read_new(file.fileno(), on_lines)
            finally:
                file.close()

    async def append(
        self,
        on_lines: OnLines,
        compose: Callable[[], Sequence[bytes]],
        *,
        durable: bool = False,
        claim: ClaimedJournal | None = None,
    ) -> None:
        with AsStorageError("write to", self.location):
            flags = os.O_RDWR | os.O_APPEND
            if is_new := not self._size:
                self._path.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
                flags |= os.O_CREAT
            file = await self._open_locked(flags)
            try:
                self._read_new(file.fileno(), on_lines)
                if lines := compose():
                    if not self._size and self.journal_folder.exists():
                        self._set_journals_aside()
                    self._write(file.fileno(), lines)
                    on_lines(lines)
            finally:
                file.close()
            if durable:
                folders = [str(self._path.parent)] if is_new else []
                await disk.sync(self.location, *folders)

    async def delete(self) -> None:
        with AsStorageError("delete", self.location):
            with suppress(FileNotFoundError):
                await asyncio.to_thread(shutil.rmtree, self.journal_folder)
            Path(self.location + TORN_SUFFIX).unlink(missing_ok=True)
            self._path.unlink(missing_ok=True)

    async def journals(self) -> dict[str, Extent]:
        return journals_in(self.journal_folder)

    async def claim(self, name: str) -> ClaimedJournal | None:
        path = self.journal_location(name)
        folders = (str(self.journal_folder), str(self._path.parent))
        with AsStorageError("open", path):
            try:
                return journal_file.claim(path, folders)
            except FileNotFoundError:
                self.journal_folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
                return journal_file.claim(path, folders)

    async def revoke(self, name: str) -> None:
        """Do nothing, since only its holder can end a claim on a file."""

    async def is_claimed(self, name: str) -> bool:
        path = self.journal_location(name)
        with AsStorageError("open", path), suppress(FileNotFoundError):
            return journal_file.is_claimed(path)
        return False

    async def read_journal(self, name: str, start: int = 0, size: int = EVERYTHING) -> bytes | None:
        path = self.journal_location(name)
        with AsStorageError("read", path), suppress(FileNotFoundError):
            return disk.read_range(path, start, size)
        return None

    async def remove_journal(self, name: str) -> None:
        path = self.journal_location(name)
        with AsStorageError("delete", path):
            Path(path + TORN_SUFFIX).unlink(missing_ok=True)
            journal_file.remove_stale_marker(path)
            Path(path).unlink(missing_ok=True)

    def journal_location(self, name: str) -> str:
        location = f"{self.location}{RUNS_SUFFIX}{os.sep}{name}{SUFFIX}"
        _check_name(location, "run")
        return location

    async def read_shared(self, name: str) -> bytes | None:
        path = self._path.with_name(SHARED_FOLDER) / name
        with AsStorageError("read", str(path)), suppress(FileNotFoundError):
            return disk.read_range(str(path), 0, EVERYTHING)
        return None

    async def write_shared(self, name: str, data: bytes) -> None:
        folder = self._path.with_name(SHARED_FOLDER)
        with AsStorageError("write to", str(folder)):
            folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
            write_privately(folder / name, data)

    async def swap_shared(self, name: str, old: bytes | None, new: bytes) -> bool:
        folder = self._path.with_name(SHARED_FOLDER)
        with AsStorageError("write to", str(folder)):
            folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
            # The document itself is replaced, and a lock on it would go with it.
            lock = await self._open_locked(os.O_RDWR | os.O_CREAT, str(folder / f"{name}.lock"))
            try:
                if await self.read_shared(name) != old:
                    return False
                with replacing(folder / name, new) as draft:
                    await disk.sync(draft)
            finally:
                lock.close()
            await disk.sync(str(folder), *([str(folder.parent)] if old is None else []))
        return True

    async def _open_locked(self, flags: int, path: str | None = None, *, shared: bool = False) -> LockedFile:
        """Open and lock the session's file, or the one at `path`."""
        deadline, path = time.monotonic() + _LOCK_SECONDS, path or self.location
        pause = 0.001
        while not (file := open_locked(path, flags, shared=shared)):
            if time.monotonic() > deadline:
                raise StorageError(f"Another process has kept {path} locked for {_LOCK_SECONDS:g} s")
            await asyncio.sleep(pause)
            pause = min(1.2 * pause, 0.05)
        return file

    def _set_journals_aside(self) -> None:
        """Rename the folder of journals that an earlier session left, whose file was removed by hand."""
        aside = self.journal_folder.rename(f"{self.location}.{os.urandom(4).hex()}{SUFFIX}{RUNS_SUFFIX}")
        warnings.warn(f"The journals of an earlier session at {self.location} were moved to {aside}", stacklevel=1)

    def _read_new(self, file: int, on_lines: OnLines) -> None:
        """Pass on the lines that were added since the last read, except a torn last one."""
        status = os.fstat(file)
        if self._size and (status.st_ino != self._inode or status.st_size < self._size):
            raise StorageError(f"{self.location} was replaced or cut short while it was open. Open it again")
        if self._inode is None:
            # Another session may have made the file since this one was named.
            _check_name(self.location, "session")
        self._inode = status.st_ino
        if status.st_size == self._size:
            self._torn = b""
            return
        data = disk.read_from(file, self._size)
        *lines, tail = data.split(b"\n")
        # With no line before it, this may be some other file, which must be left as it is.
        is_torn = (self._size or lines) and tail.strip() and not _is_json(tail)
        torn = tail if is_torn else b""
        lacks_line_break = bool(tail) and not is_torn
        on_lines([*lines, tail] if lacks_line_break else lines)
        if torn and torn != self._torn:
            disk.warn_of_torn_line(self.location, len(torn))
        if taken := len(data) - len(torn):
            self._size += taken
            self._lacks_line_break = lacks_line_break
        self._torn = torn

    def _write(self, file: int, lines: Sequence[bytes]) -> None:
        if self._torn:
            disk.set_torn_line_aside(file, self.location, self._size)
            self._torn = b""
        data = b"\n".join(lines) + b"\n"
        if self._lacks_line_break:
            data = b"\n" + data
        self._size = disk.append_whole(file, [data], self._size)
        self._lacks_line_break = False


def _check_name(path: str, whose: str) -> None:
    """Refuse a file whose name would reach a device, or the file of another session or run."""
    if fault := name_fault(path):
        raise UsageError(f"The {whose} cannot have this id or name: {fault}")


def journals_in(folder: Path) -> dict[str, Extent]:
    """List the journals in a session's folder of them, by name."""
    found = {}
    with AsStorageError("list", str(folder)), suppress(FileNotFoundError), os.scandir(folder) as files:
        for file in files:
            if file.name.endswith(SUFFIX) and not file.name.startswith("."):
                with suppress(FileNotFoundError):
                    # What Windows lists of a file that is being written may be out of date.
                    status = os.stat(file.path)  # noqa: PTH116 (a Path costs more than the call)
                    found[file.name.removesuffix(SUFFIX)] = Extent(status.st_size, status.st_mtime)
    return found


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
