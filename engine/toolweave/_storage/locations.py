"""From what a caller names to the storage for it."""

import asyncio
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from toolweave._extras import require_extra
from toolweave._storage.files import RUNS_SUFFIX, SUFFIX, FileStorage
from toolweave._storage.interface import Storage
from toolweave._storage.memory import MemoryStorage
from toolweave._storage.urls import DEFAULT_LEASE, is_url, read_url
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_system.paths import user_folders

StrPath = str | os.PathLike[str]

# Pi's rule for ids, with a length that leaves room in a file name.
_SESSION_ID = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,198}[A-Za-z0-9])?")


def storage_at(location: StrPath | None, session_id: str | None) -> Storage:
    """Give the storage for a session: in memory for None, in PostgreSQL for a URL, and otherwise in a file."""
    if session_id is not None and not (isinstance(session_id, str) and _SESSION_ID.fullmatch(session_id)):
        raise UsageError(
            f"A session's id is up to 200 letters and digits, with dots, dashes or underscores between them, "
            f"not {session_id!r}"
        )
    if location is None:
        return MemoryStorage()
    if is_url(location):
        url = read_url(location)
        if session_id is None:
            raise UsageError(f"{url.shown} is a database, so the session needs an id")
        require_extra("postgres")
        from toolweave._storage.postgres.storage import PostgresStorage

        return PostgresStorage(url, session_id)
    if not isinstance(location, str | os.PathLike) or not os.fspath(location) or "\0" in str(location):
        raise UsageError(f"A session's location is the path of a file or folder, not {location!r}")
    path = Path(os.path.expanduser(location))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if session_id is None and path.is_dir():
        raise UsageError(f"{path} is a folder, so the session needs an id")
    return FileStorage(path if session_id is None else path / f"{session_id}{SUFFIX}")


def default_location() -> Path:
    """Give the folder in which a gateway keeps its sessions, unless it is told another."""
    return user_folders.user_state_path / "sessions"


def folder_at(location: object) -> Path:
    """Give the path of a folder of sessions, which need not exist."""
    if not isinstance(location, str | os.PathLike) or not os.fspath(location) or "\0" in str(location):
        raise UsageError(f"`location` is a folder of sessions or a PostgreSQL URL, not {location!r}")
    return Path(os.path.expanduser(location))  # noqa: PTH111 (pathlib's raises for an unknown user)


def lease_at(location: StrPath) -> float:
    """Give the seconds after which a host that has gone silent loses its runs there."""
    return read_url(location).lease if is_url(location) else DEFAULT_LEASE


async def sessions_in_database(location: StrPath, which: str, bound: float | None = None) -> dict[str, float]:
    """Give when each session was modified, by its id. `find_sessions` describes `which` and `bound`."""
    url = read_url(location)
    require_extra("postgres")
    from toolweave._storage.postgres.storage import find_sessions

    return await find_sessions(url, which, bound)


async def headers_in_database(location: StrPath, which: str) -> list[tuple[str, float, bytes]]:
    """Give each session's id, time of modification and first line. `find_headers` describes `which`."""
    url = read_url(location)
    require_extra("postgres")
    from toolweave._storage.postgres.storage import find_headers

    return await find_headers(url, which)


async def existing_journals(location: StrPath, wanted: Sequence[tuple[str, str]]) -> set[tuple[str, str]]:
    """Give those of the journals that exist, or raise `StorageError`. Each is a session's id and a name."""
    if is_url(location):
        require_extra("postgres")
        from toolweave._storage.postgres.storage import find_journals

        return await find_journals(read_url(location), wanted)

    try:
        return await asyncio.to_thread(lambda: {journal for journal in wanted if _has_file(location, *journal)})
    except OSError as error:
        raise StorageError(f"Cannot read {error.filename}: {error.strerror}") from None


def _has_file(folder: StrPath, session_id: str, journal: str) -> bool:
    """Say whether a journal's file exists. Raise `OSError` if there is no telling, as when the folder is away."""
    storage = storage_at(folder, session_id)
    try:
        Path(storage.journal_location(journal)).stat()
    except FileNotFoundError:
        Path(storage.location).parent.stat()
        return False
    return True


async def ids_with_old_journals(location: StrPath, age: float) -> Collection[str]:
    """List the sessions that may have journals to expire: at least those with a finished journal of that age."""
    if is_url(location):
        return await sessions_in_database(location, "older", age)
    ending = SUFFIX + RUNS_SUFFIX
    files = await asyncio.to_thread(lambda: list(Path(location).expanduser().glob(f"*{ending}/*")))
    return {file.parent.name.removesuffix(ending) for file in files}
