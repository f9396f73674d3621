"""The files and folders that no workspace tool may touch."""

import os
import stat
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

Identity = tuple[int, int]


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def fold(path: str | Path) -> str:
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


class ProtectedNow:
    """Where protected paths lead at present. Each call looks anew, since they may appear or become links."""

    def __init__(self, paths: frozenset[Path]) -> None:
        self.paths = paths
        self._targets = {os.path.realpath(path) for path in paths}
        self._names = {fold(name) for name in (*self._targets, *map(os.path.normpath, paths))}
        self._identities = set(_identities(self._targets))

    def names(self, path: str | Path) -> bool:
        return fold(path) in self._names

    def covers(self, path: Path) -> bool:
        """Whether the path is protected, or is in a protected folder."""
        return bool(self._names) and any(map(self.names, (path, *path.parents)))

    def lies_beneath(self, path: Path) -> bool:
        prefix = f"{fold(path)}/"
        return any(name.startswith(prefix) for name in self._names)

    def holds(self, status: os.stat_result) -> bool:
        """Whether this is a protected file or folder under another name, such as a hard link."""
        if identity(status) in self._identities:
            return True
        return stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and identity(status) in self._folder_contents

    @cached_property
    def _folder_contents(self) -> set[Identity]:
        levels = (level for target in self._targets for level in os.walk(target))
        return set(_identities(f"{folder}/{name}" for folder, _, names in levels for name in names))


def _identities(paths: Iterable[str]) -> Iterator[Identity]:
    for path in paths:
        with suppress(OSError):
            yield identity(Path(path).stat())
