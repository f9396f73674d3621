"""`write`, and the atomic replacement that `edit` shares."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from toolweave._workspace.access import Access, Refusal
from toolweave._workspace.protection import fold, identity
from toolweave._workspace.session_files import is_session_content
from toolweave._workspace.text import take_mark

# Shared by every workspace in the process. A fixed set, so that nothing is kept for each file.
_LOCKS = [threading.Lock() for _ in range(256)]


def write_file(access: Access, path: str, content: str) -> str:
    with (
        access.locate(path, "write", writing=True) as real,
        access.folder(real.parent, create=True) as folder,
        changing(folder, real.name),
    ):
        try:
            with access.file_in(folder, real.name) as file:
                # `read` hides the byte order mark, so a read followed by a write must not lose it.
                mark, previous = take_mark(file), os.fstat(file.fileno())
        except FileNotFoundError:
            mark, previous = b"", None
        replace(access, folder, real.name, mark + content.encode().removeprefix(mark), previous)
    return f"Wrote {access.name_of(path)}"


@contextmanager
def changing(folder: int, name: str) -> Iterator[None]:
    """Keep other calls from changing this file, however they spell its path."""
    with _LOCKS[hash((identity(os.fstat(folder)), fold(name))) % len(_LOCKS)]:
        yield


def replace(access: Access, folder: int, name: str, data: bytes, previous: os.stat_result | None) -> None:
    """Give a file new contents, so that a reader or a crash finds the old or the new and never a part."""
    if is_session_content(data):
        raise Refusal("it would pass for a session or a journal")
    # A rename asks only the folder's permission.
    if previous and not os.access(name, os.W_OK, dir_fd=folder):
        raise Refusal("it is read-only")
    draft = f".toolweave-{os.urandom(8).hex()}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if previous else 0o666, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if previous:
                _copy_permissions(previous, descriptor)
            os.fsync(descriptor)
        access.stop_if_cancelled()
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(draft, dir_fd=folder)
        raise
    os.fsync(folder)


def _copy_permissions(previous: os.stat_result, descriptor: int) -> None:
    # Apart, because a user who may not give a file away may still choose its group.
    for owner, group in ((-1, previous.st_gid), (previous.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    # New contents never inherit set-user-ID or set-group-ID.
    os.fchmod(descriptor, previous.st_mode & 0o777)
