"""From what a caller names to the storage for it."""

import os
import re
from pathlib import Path

from toolweave._storage.files import RUNS_SUFFIX, SUFFIX, FileStorage
from toolweave._storage.interface import Storage
from toolweave._storage.memory import MemoryStorage
from toolweave_bridge.errors import UsageError

StrPath = str | os.PathLike[str]

# Pi's rule for ids, with a length that leaves room in a file name.
_SESSION_ID = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,198}[A-Za-z0-9])?")


def storage_at(location: StrPath | None, session_id: str | None) -> Storage:
    if session_id is not None and not (isinstance(session_id, str) and _SESSION_ID.fullmatch(session_id)):
        raise UsageError(
            f"A session's id is up to 200 letters and digits, with dots, dashes or underscores between them, "
            f"not {session_id!r}"
        )
    if location is None:
        return MemoryStorage()
    if not isinstance(location, str | os.PathLike) or not os.fspath(location) or "\0" in str(location):
        raise UsageError(f"A session's location is the path of a file or folder, not {location!r}")
    path = Path(os.path.expanduser(location))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if session_id is None and path.is_dir():
        raise UsageError(f"{path} is a folder, so the session needs an id")
    return FileStorage(path if session_id is None else path / f"{session_id}{SUFFIX}")


def ids_with_journals(location: StrPath) -> set[str]:
    ending = SUFFIX + RUNS_SUFFIX
    return {file.parent.name.removesuffix(ending) for file in Path(location).expanduser().glob(f"*{ending}/*")}
