"""One call's way into the workspace. Every file tool opens files through here.

A path is first resolved and checked. It is then opened one name at a time from the root, following no link, so a
link swapped in after the check fails the call and cannot redirect it.
"""

import errno
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from toolweave._workspace.protection import (
    Protection,
    ResolvedProtection,
    fold_name,
    is_session_file,
    lies_beside_session,
)
from toolweave_bridge.errors import ToolError

# Resolving takes time quadratic in a path's length.
_MAX_PATH_LENGTH = 4096
# A walk holds one descriptor for each level.
MAX_DEPTH = 100

_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Without O_NONBLOCK, a FIFO swapped in after the check would block the open.
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class Refusal(Exception):
    """Why a file cannot be used, worded to follow "Cannot read notes.txt: "."""


class ProtectedPath(Refusal):
    """The refusal of a protected path, a session or a journal. A search passes over these in silence."""

    def __init__(self) -> None:
        super().__init__("it is protected")


class CallCancelled(Exception):
    """Ends a thread whose call was cancelled."""


def printable(name: str) -> str:
    """Replace the bytes of a file name that are not UTF-8, which JSON cannot hold."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="replace")


def describe_failure(error: OSError | Refusal) -> str:
    """Word a failure without the host's absolute paths."""
    if isinstance(error, OSError) and error.errno:
        return f"{os.strerror(error.errno).lower()}, {errno.errorcode[error.errno]}"
    return str(error)


class Access:
    """Opens files and folders for one call, inside the workspace and outside what is protected."""

    def __init__(self, root: Path, protection: Protection, cancelled: threading.Event) -> None:
        self.root = root
        self._protection = protection
        self._protected = ResolvedProtection(protection.paths)
        self._cancelled = cancelled

    @property
    def protected(self) -> ResolvedProtection:
        """The protected paths, resolved again if the host has added one during the call."""
        if self._protected.paths is not self._protection.paths:
            self._protected = ResolvedProtection(self._protection.paths)
        return self._protected

    def stop_if_cancelled(self) -> None:
        """Raise `CallCancelled` if nobody waits for the call any more. Long work calls this often."""
        if self._cancelled.is_set():
            raise CallCancelled

    def name_of(self, path: str | Path) -> str:
        """Spell a path for a message: relative to the workspace, where it is inside."""
        spelled = Path(os.path.normpath(self.root / path))
        return printable(str(spelled.relative_to(self.root) if spelled.is_relative_to(self.root) else path))

    @contextmanager
    def locate(self, path: str, verb: str, *, writing: bool = False) -> Iterator[Path]:
        """Give the real path if it is allowed, and turn a failure in the block into a `ToolError`."""
        if len(path) > _MAX_PATH_LENGTH or "\0" in path:
            raise ToolError(f"Cannot {verb} a path that has a NUL character or over {_MAX_PATH_LENGTH} characters")
        try:
            yield self._resolve(path, writing=writing)
        except (OSError, Refusal) as error:
            raise ToolError(f"Cannot {verb} {self.name_of(path)}: {describe_failure(error)}") from error

    def _resolve(self, path: str, *, writing: bool) -> Path:
        """Resolve a path and give the real one, or raise `Refusal` if it may not be used."""
        joined = Path(path).expanduser() if path.partition("/")[0] == "~" else self.root / path
        spelled, real = Path(os.path.normpath(joined)), Path(os.path.realpath(joined))
        if not real.is_relative_to(self.root):
            by_link = spelled.is_relative_to(self.root)
            raise Refusal("a link leads outside the workspace" if by_link else "it is outside the workspace")
        if len(real.parts) - len(self.root.parts) > MAX_DEPTH:
            raise Refusal(f"it is over {MAX_DEPTH} folders deep")
        if any(map(self.protected.covers, {spelled, real})):
            raise ProtectedPath
        if writing:
            self._check_write(path, spelled, real)
        return real

    def _check_write(self, path: str, spelled: Path, real: Path) -> None:
        # Git runs the commands in its hooks and configuration, so a write there is a way out.
        in_linked_git = real.is_relative_to(os.path.realpath(self.root / ".git"))
        if in_linked_git or ".git" in map(fold_name, spelled.parts + real.parts):
            raise Refusal("nothing in .git may be changed")
        if real == self.root or path.endswith("/"):
            raise Refusal("it is a folder")
        if self.protected.has_path_beneath(real):
            raise Refusal("it is the folder of a protected path")

    @contextmanager
    def folder(self, real: Path, *, create: bool = False) -> Iterator[int]:
        """Open a folder that `locate` gave, and give its descriptor."""
        descriptor = self._open_folder(str(self.root), None)
        try:
            for name in real.relative_to(self.root).parts:
                if create and not lies_beside_session(descriptor, name):
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=descriptor)
                parent, descriptor = descriptor, self._open_folder(name, descriptor)
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def subfolder(self, parent: int, name: str) -> Iterator[int]:
        """Open a folder by its name in an open one, and give its descriptor."""
        descriptor = self._open_folder(name, parent)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _open_folder(self, name: str, parent: int | None) -> int:
        if parent is not None and lies_beside_session(parent, name):
            raise ProtectedPath
        descriptor = os.open(name, _FOLDER_FLAGS, dir_fd=parent)
        if self.protected.has_identity_of(os.fstat(descriptor)):
            os.close(descriptor)
            raise ProtectedPath
        return descriptor

    def file(self, real: Path) -> BufferedReader:
        """Open for reading a regular file that `locate` gave."""
        if real == self.root:
            raise Refusal("it is a folder")
        with self.folder(real.parent) as parent:
            return self.file_in(parent, real.name)

    def file_in(self, parent: int, name: str) -> BufferedReader:
        """Open for reading a regular file, by its name in an open folder."""
        if lies_beside_session(parent, name):
            raise ProtectedPath
        # Checked before as well as after, since merely opening a device can act on it.
        self._check_file(os.stat(name, dir_fd=parent, follow_symlinks=False))
        descriptor = os.open(name, _FILE_FLAGS, dir_fd=parent)
        try:
            self._check_file(os.fstat(descriptor))
            if is_session_file(descriptor):
                raise ProtectedPath
        except BaseException:
            os.close(descriptor)
            raise
        return os.fdopen(descriptor, "rb")

    def _check_file(self, status: os.stat_result) -> None:
        if self.protected.has_identity_of(status):
            raise ProtectedPath
        if stat.S_ISDIR(status.st_mode):
            raise Refusal("it is a folder")
        if not stat.S_ISREG(status.st_mode):
            raise Refusal("it is not a regular file")
