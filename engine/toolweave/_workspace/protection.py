"""The files and folders that no workspace tool may touch.

The host names some. Sessions and journals are recognised by what they hold, since any process may keep one in the
workspace.
"""

import codecs
import os
import re
import stat
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from toolweave._sessions.entries import VERSION, Header
from toolweave._storage.disk import TORN_SUFFIX
from toolweave._storage.files import RUNS_SUFFIX, SHARED_FOLDER, SUFFIX

Identity = tuple[int, int]

_HEAD_BYTES = 4096
# As Toolweave and Pi write them. This also knows a first line that is longer than the head.
_OPENING = re.compile(rb'\{"type":"session","version":\d+,"id":"|\{"hash":"[0-9a-f]{64}","type":"start"')
_FIRST_OBJECT = re.compile(rb"(?:\s|%b)*+(\{[^\n]*)" % codecs.BOM_UTF8)


def identity(status: os.stat_result) -> Identity:
    """Give the device and inode, which are the same under each of a file's names."""
    return status.st_dev, status.st_ino


def fold_name(path: str | Path) -> str:
    """Spell a path as a file system that ignores case and Unicode composition would compare it."""
    return unicodedata.normalize("NFD", str(path)).casefold()


class Protection:
    """The protected paths, as the host spelled them. Any thread may add one."""

    def __init__(self) -> None:
        self.paths: frozenset[Path] = frozenset()
        self._adding = threading.Lock()

    def add(self, path: str | os.PathLike[str]) -> None:
        with self._adding:
            self.paths |= {Path(path).absolute()}


class ResolvedProtection:
    """Where protected paths lead at present. Each call looks anew, since they may appear or become links."""

    def __init__(self, paths: frozenset[Path]) -> None:
        self.paths = paths
        self._targets = {os.path.realpath(path) for path in paths}
        self._names = {fold_name(name) for name in (*self._targets, *map(os.path.normpath, paths))}
        self._identities = set(_identities(self._targets))

    def has_path(self, path: str | Path) -> bool:
        """Whether this very path is protected."""
        return fold_name(path) in self._names

    def covers(self, path: Path) -> bool:
        """Whether the path is protected, or is in a protected folder."""
        return bool(self._names) and any(map(self.has_path, (path, *path.parents)))

    def has_path_beneath(self, path: Path) -> bool:
        """Whether some protected path lies beneath this one."""
        prefix = f"{fold_name(path)}/"
        return any(name.startswith(prefix) for name in self._names)

    def has_identity_of(self, status: os.stat_result) -> bool:
        """Whether this is a protected file or folder under another name, such as a hard link."""
        if identity(status) in self._identities:
            return True
        return stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and identity(status) in self._folder_contents

    @cached_property
    def _folder_contents(self) -> set[Identity]:
        """The identities of all the files in protected folders."""
        found: set[Identity] = set()
        for target in self._targets:
            for folder, _, names in os.walk(target):
                found.update(_identities(f"{folder}/{name}" for name in names))
        return found


def _identities(paths: Iterable[str]) -> Iterator[Identity]:
    for path in paths:
        with suppress(OSError):
            yield identity(Path(path).stat())


def is_session_content(data: bytes) -> bool:
    """Say whether data begins as a session or a journal does."""
    if not (first := _FIRST_OBJECT.match(data)):
        return False
    if _OPENING.match(first[1]):
        return True
    try:
        header = msgspec.json.decode(first[1], type=Header)
    except (ValueError, RecursionError):
        return False
    return header.type == "session" and header.version >= VERSION


def is_session_file(descriptor: int) -> bool:
    return is_session_content(os.pread(descriptor, _HEAD_BYTES, 0))


def lies_beside_session(folder: int, name: str) -> bool:
    """Whether this name is that of a session's journals or torn lines, or of what a folder's sessions share."""
    if fold_name(name) == SHARED_FOLDER:
        return True
    owner, dot, extension = name.rpartition(".")
    if fold_name(dot + extension) not in (RUNS_SUFFIX, TORN_SUFFIX):
        return False
    if fold_name(owner).endswith(SUFFIX):
        return True
    with suppress(OSError):
        if stat.S_ISREG(os.stat(owner, dir_fd=folder, follow_symlinks=False).st_mode):
            descriptor = os.open(owner, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                return is_session_file(descriptor)
            finally:
                os.close(descriptor)
    return False
