"""A line about each stored session. A file is read again only when its size or modification time has changed."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from toolweave._sessions.projection import message_of, text_of
from toolweave._sessions.tree import NotASession, Tree
from toolweave._storage.disk import AsStorageError
from toolweave._storage.files import SUFFIX, FileStorage, journals_in
from toolweave._storage.interface import is_run
from toolweave._storage.locations import headers_in_database, sessions_in_database, storage_at
from toolweave_bridge.errors import StorageError
from toolweave_bridge.principals import Principal
from toolweave_bridge.values.encoding import digest_of, to_valid_unicode
from toolweave_system.files import PRIVATE_FOLDER, open_file, write_privately
from toolweave_system.paths import user_cache

# Is given the principal in a session's header, and says whether the session is asked for.
OwnerFilter = Callable[[Principal], bool]

_TITLE_CHARACTERS = 60
_CACHE_VERSION = 2


class Summary(msgspec.Struct, kw_only=True):
    """What a list of sessions shows of one, or the `error` that kept it from being read."""

    file: str
    modified: str
    id: str | None = None
    # As its owner last opened it.
    principal: dict[str, Any] | None = None
    entries: int = 0
    runs: int = 0
    title: str = ""
    error: str | None = None


class Listed(msgspec.Struct, kw_only=True):
    """A session's summary, with what a search among sessions needs to know of it."""

    # None for a file of some other kind.
    summary: Summary | None
    # The principal in its header.
    owner: dict[str, Any] | None = None
    # A digest of the runs that it shows as finished, with the size of each one's journal.
    finished: str = ""
    # The size and modification time that its file had.
    stamp: tuple[int, int] = (0, 0)


async def list_folder(folder: Path, most: int | None = None, wanted: OwnerFilter | None = None) -> list[Listed]:
    """Summarise the `most` newest of the wanted sessions in a folder, newest first."""
    return await asyncio.to_thread(lambda: [listed for _, listed in _read_folder(folder, most, wanted)])


async def files_with_open_runs(folder: Path, wanted: OwnerFilter | None) -> list[Path]:
    """List the wanted sessions of a folder that are damaged, or have a journal that they do not show as finished."""

    def search() -> list[Path]:
        return [path for path, listed in _read_folder(folder, None, wanted) if _may_have_open_runs(path, listed)]

    return await asyncio.to_thread(search)


async def list_database(url: str, most: int | None = None, wanted: OwnerFilter | None = None) -> list[Listed]:
    """Summarise the `most` newest of the wanted sessions in a database, newest first."""
    found = []
    for name, modified in (await ids_in_database(url, "all", wanted, most)).items():
        lines: list[bytes] = []
        await storage_at(url, name).read(lines.extend)
        found.append(await asyncio.to_thread(_summarise, name, modified, lines))
    return [listed for listed in found if listed.summary]


async def ids_in_database(url: str, which: str, wanted: OwnerFilter | None, most: int | None) -> dict[str, float]:
    """Give when each wanted session was modified, by its id. `which` is `all` or `unfinished`."""
    if not wanted:
        return await sessions_in_database(url, which, most)
    rows = await headers_in_database(url, which)
    kept = ((name, modified) for name, modified, header in rows if _is_wanted(header, wanted))
    return await asyncio.to_thread(dict, islice(kept, most))


def _read_folder(folder: Path, most: int | None, wanted: OwnerFilter | None) -> list[tuple[Path, Listed]]:
    """Read the sessions of a folder, or take them from the cache, newest first. It blocks."""
    key = sha256(bytes(folder.resolve())).hexdigest()
    cache = user_cache() / "sessions" / f"{key}.{_CACHE_VERSION}"
    cached, files = _load_cache(cache), _candidates(folder)
    current = {
        name: earlier
        for path, stamp in files
        if (earlier := cached.get(name := to_valid_unicode(path.name)))
        and earlier.stamp == stamp
        and not (earlier.summary and earlier.summary.error)
    }

    def each() -> Iterator[tuple[Path, Listed]]:
        for path, stamp in files:
            name = to_valid_unicode(path.name)
            if listed := current.get(name):
                if wanted and not wanted(listed.owner):
                    continue
            elif wanted and not _is_wanted(_first_line(path), wanted):
                continue
            else:
                listed = current[name] = _read_file(path, name, stamp)
            if listed.summary:
                yield path, listed

    found = list(islice(each(), most))
    if current != cached:
        _save_cache(cache, current)
    return found


def _candidates(folder: Path) -> list[tuple[Path, tuple[int, int]]]:
    """List the files that may be sessions, newest first, each with its size and modification time."""
    files = []
    with AsStorageError("list", str(folder)), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.name.endswith(SUFFIX) and entry.is_file():
                    status = entry.stat()
                    files.append((folder / entry.name, (status.st_size, status.st_mtime_ns)))
    return sorted(files, key=lambda file: -file[1][1])


def _first_line(path: Path) -> bytes:
    with suppress(OSError), open(path, "rb", opener=open_file) as file:
        return next(filter(bytes.strip, file), b"")
    return b""


def _is_wanted(header: bytes, wanted: OwnerFilter) -> bool:
    """Say whether a session's first line names a wanted owner. One that cannot be read is nobody's."""
    tree = Tree("")
    with suppress(StorageError):
        tree.add_lines([header])
    return bool(tree.header and wanted(tree.header.principal))


def _read_file(path: Path, name: str, stamp: tuple[int, int]) -> Listed:
    """Summarise a file. It takes no lock, so a last line that is not whole is passed over."""
    modified = stamp[1] / 1e9
    try:
        *lines, last = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return Listed(summary=None)
    except OSError as error:
        return Listed(summary=_new_summary(name, modified, f"Cannot read {name}: {error.strerror}"))
    listed = _summarise(name, modified, lines, last)
    listed.stamp = stamp
    return listed


def _summarise(name: str, modified: float, lines: Sequence[bytes], unended: bytes = b"") -> Listed:
    tree = Tree(name)
    try:
        tree.add_lines(lines)
    except NotASession:
        return Listed(summary=None)
    except StorageError as error:
        return Listed(summary=_new_summary(name, modified, to_valid_unicode(str(error))))
    with suppress(StorageError):
        tree.add_lines([unended])
    if not (header := tree.header):
        return Listed(summary=None)
    summary = _new_summary(name, modified)
    summary.id, summary.principal, summary.title = header.id, tree.principals[-1], _title(tree)
    summary.entries, summary.runs = len(tree.entries), len(tree.runs)
    finished = (
        (run_id, last.journal.bytes)
        for run_id, (*_, last) in tree.runs.items()
        if not last.unfinished and last.session == header.identity and run_id not in tree.expired
    )
    return Listed(summary=summary, owner=header.principal, finished=_digest_of_sizes(finished))


def _new_summary(name: str, modified: float, error: str | None = None) -> Summary:
    return Summary(file=name, modified=datetime.fromtimestamp(modified, UTC).isoformat(timespec="seconds"), error=error)


def _may_have_open_runs(path: Path, listed: Listed) -> bool:
    """Compare the journals on disk with those that the session shows as finished. A crash changes only the former."""
    try:
        journals = journals_in(FileStorage(path).journal_folder)
    except StorageError:
        return True
    sizes = ((name, extent.size) for name, extent in journals.items() if extent.size and is_run(name))
    return _digest_of_sizes(sizes) != listed.finished


def _digest_of_sizes(sizes: Iterable[tuple[str, int]]) -> str:
    return digest_of([(to_valid_unicode(name), size) for name, size in sorted(sizes)])[:16]


def _title(tree: Tree) -> str:
    """Give the name that Pi gave the session, or else how its first question begins."""
    names = (entry.fields().get("name") for entry in reversed(tree.entries) if entry.type == "session_info")
    messages = (message for entry in tree.entries if (message := message_of(entry)))
    questions = (text_of(message.get("content")) for message in messages if message.get("role") == "user")
    title = str(next(names, None) or next(questions, ""))
    one_line = " ".join(title[:1000].split())
    return to_valid_unicode(one_line[:_TITLE_CHARACTERS])


def _load_cache(cache: Path) -> dict[str, Listed]:
    try:
        return msgspec.json.decode(cache.read_bytes(), type=dict[str, Listed])
    except (OSError, ValueError):
        return {}


def _save_cache(cache: Path, cached: dict[str, Listed]) -> None:
    """Write the cache, if that can be done. Without it, the next list is only slower."""
    with suppress(OSError):
        cache.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        write_privately(cache, msgspec.json.encode(cached))
