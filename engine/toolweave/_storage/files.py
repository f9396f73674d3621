"""A session in a file, which several processes may share, with its journals in a folder beside it."""

import asyncio
import fcntl
import json
import os
import shutil
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from toolweave._storage import disk, journal_file
from toolweave._storage.disk import PRIVATE_FOLDER, TORN_SUFFIX, LockedFile, Reported
from toolweave._storage.interface import EVERYTHING, ClaimedJournal, Extent, Take
from toolweave_bridge.errors import StorageError

SUFFIX, RUNS_SUFFIX = ".jsonl", ".runs"
# The lock is held for microseconds, so only a frozen process keeps it this long.
_LOCK_SECONDS = 30.0


class FileStorage:
    def __init__(self, path: Path) -> None:
        # Resolved, so that every spelling of the file has the same journals.
        self.location = os.path.realpath(path)
        self._path, self._runs = Path(self.location), Path(self.location + RUNS_SUFFIX)
        self._size = 0
        self._inode: int | None = None
        self._torn = b""
        self._lacks_line_break = False

    async def read(self, take: Take) -> None:
        with Reported("read", self.location):
            try:
                status = self._path.stat()
            except FileNotFoundError:
                if self._size:
                    raise
                return
            if (status.st_ino, status.st_size) == (self._inode, self._size):
                return
            file = await self._open_locked(os.O_RDONLY, fcntl.LOCK_SH)
            try:
                self._take_new(file.fileno(), take)
            finally:
                file.close()

    async def append(
        self,
        take: Take,
        compose: Callable[[], Sequence[bytes]],
        *,
        durable: bool = False,
        claim: ClaimedJournal | None = None,
    ) -> None:
        with Reported("write to", self.location):
            if is_new := not self._size:
                self._path.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            file = await self._open_locked(os.O_RDWR | os.O_APPEND | (os.O_CREAT if is_new else 0), fcntl.LOCK_EX)
            try:
                self._take_new(file.fileno(), take)
                if lines := compose():
                    if not self._size and self._runs.exists():
                        self._set_runs_aside()
                    self._write(file.fileno(), lines)
                    take(lines)
            finally:
                file.close()
            if durable:
                await disk.sync(self.location, *[str(self._path.parent)] * is_new)

    async def delete(self) -> None:
        with Reported("delete", self.location):
            with suppress(FileNotFoundError):
                await asyncio.to_thread(shutil.rmtree, self._runs)
            Path(self.location + TORN_SUFFIX).unlink(missing_ok=True)
            self._path.unlink(missing_ok=True)

    async def journals(self) -> dict[str, Extent]:
        found = {}
        with Reported("list", str(self._runs)), suppress(FileNotFoundError), os.scandir(self._runs) as files:
            for file in files:
                if file.name.endswith(SUFFIX) and not file.name.startswith("."):
                    with suppress(FileNotFoundError):
                        status = file.stat()
                        found[file.name.removesuffix(SUFFIX)] = Extent(status.st_size, status.st_mtime)
        return found

    async def claim(self, name: str) -> ClaimedJournal | None:
        path, folders = self.journal_location(name), (str(self._runs), str(self._path.parent))
        with Reported("open", path):
            try:
                return journal_file.claim(path, folders)
            except FileNotFoundError:
                self._runs.mkdir(PRIVATE_FOLDER, exist_ok=True)
                return journal_file.claim(path, folders)

    async def revoke(self, name: str) -> None:
        """Only its holder can end a claim here."""

    async def is_claimed(self, name: str) -> bool:
        path = self.journal_location(name)
        with Reported("open", path), suppress(FileNotFoundError):
            return journal_file.is_claimed(path)
        return False

    async def read_journal(self, name: str, start: int = 0, size: int = EVERYTHING) -> bytes | None:
        path = self.journal_location(name)
        with Reported("read", path), suppress(FileNotFoundError):
            return disk.read_range(path, start, size)
        return None

    async def remove_journal(self, name: str) -> None:
        path = self.journal_location(name)
        with Reported("delete", path):
            Path(path + TORN_SUFFIX).unlink(missing_ok=True)
            journal_file.remove_stale_marker(path)
            Path(path).unlink(missing_ok=True)

    def journal_location(self, name: str) -> str:
        return f"{self.location}{RUNS_SUFFIX}/{name}{SUFFIX}"

    async def _open_locked(self, flags: int, mode: int) -> LockedFile:
        deadline, pause = time.monotonic() + _LOCK_SECONDS, 0.001
        while not (file := disk.open_locked(self.location, flags, mode)):
            if time.monotonic() > deadline:
                raise StorageError(f"Another process has kept {self.location} locked for {_LOCK_SECONDS:g} s")
            await asyncio.sleep(pause)
            pause = min(1.2 * pause, 0.05)
        return file

    def _set_runs_aside(self) -> None:
        """They are those of an earlier session, whose file was removed by hand."""
        aside = self._runs.rename(f"{self.location}.{os.urandom(4).hex()}{SUFFIX}{RUNS_SUFFIX}")
        warnings.warn(f"The journals of an earlier session at {self.location} were moved to {aside}", stacklevel=1)

    def _take_new(self, file: int, take: Take) -> None:
        status = os.fstat(file)
        if self._size and (status.st_ino != self._inode or status.st_size < self._size):
            raise StorageError(f"{self.location} was replaced or cut short while it was open. Open it again")
        self._inode = status.st_ino
        if status.st_size == self._size:
            self._torn = b""
            return
        data = disk.read_from(file, self._size)
        *lines, tail = data.split(b"\n")
        # With no line before it, this may be some other file, which must be left as it is.
        torn = tail if (self._size or lines) and tail.strip() and not _is_json(tail) else b""
        take([*lines, tail] if tail and not torn else lines)
        if torn and torn != self._torn:
            disk.report_torn(self.location, len(torn))
        if taken := len(data) - len(torn):
            self._size += taken
            self._lacks_line_break = bool(tail and not torn)
        self._torn = torn

    def _write(self, file: int, lines: Sequence[bytes]) -> None:
        if self._torn:
            disk.set_aside(file, self.location, self._size)
            self._torn = b""
        data = b"\n" * self._lacks_line_break + b"\n".join(lines) + b"\n"
        self._size = disk.append_whole(file, [data], self._size)
        self._lacks_line_break = False


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
