"""A line about each stored session. A file is read again only when its size or modification time has changed."""

import asyncio
import os
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec
from platformdirs import user_cache_path

from toolweave._sessions.projection import message_of, text_of
from toolweave._sessions.tree import NotASession, Tree
from toolweave._storage.disk import PRIVATE_FOLDER, AsStorageError
from toolweave._storage.files import SUFFIX, FileStorage
from toolweave._storage.interface import Storage
from toolweave._storage.locations import sessions_in_database, storage_at
from toolweave_bridge.errors import StorageError
from toolweave_bridge.values.encoding import to_valid_unicode

# Each holds a whole session in memory.
_READERS = 4
_TITLE_CHARACTERS = 60


class Summary(msgspec.Struct, kw_only=True):
    """What a list of sessions shows of one, or the `error` that kept it from being read."""

    file: str
    modified: str
    id: str | None = None
    principal: dict[str, Any] | None = None
    entries: int = 0
    runs: int = 0
    title: str = ""
    error: str | None = None


class _CachedSummary(msgspec.Struct):
    """A file's summary in the cache. `stamp` is the size and modification time that the file then had."""

    stamp: tuple[int, int]
    # None for a file of some other kind.
    summary: Summary | None


async def summarise_folder(folder: Path) -> list[Summary]:
    """Summarise the sessions in a folder, newest first."""
    cache = user_cache_path("toolweave") / "sessions" / sha256(bytes(folder.resolve())).hexdigest()
    cached = _load_cache(cache)
    readers = asyncio.Semaphore(_READERS)

    async def load_summary(path: Path, status: os.stat_result) -> _CachedSummary:
        name = to_valid_unicode(path.name)
        stamp = (status.st_size, status.st_mtime_ns)
        earlier = cached.get(name)
        if earlier and earlier.stamp == stamp and not (earlier.summary and earlier.summary.error):
            return earlier
        async with readers:
            summary = await asyncio.to_thread(lambda: asyncio.run(_summarise(FileStorage(path), name, status.st_mtime)))
        return _CachedSummary(stamp, summary)

    files = _candidates(folder)
    found = await asyncio.gather(*(load_summary(path, status) for path, status in files.items()))
    current = {to_valid_unicode(path.name): one for path, one in zip(files, found, strict=True)}
    if current != cached:
        _save_cache(cache, current)
    return [one.summary for one in sorted(found, key=lambda one: -one.stamp[1]) if one.summary]


async def summarise_database(url: str, most: int) -> list[Summary]:
    """Summarise the `most` newest sessions in a database, newest first."""
    newest = await sessions_in_database(url, "all", most)
    summaries = [await _summarise(storage_at(url, name), name, modified) for name, modified in newest.items()]
    return [summary for summary in summaries if summary]


def _candidates(folder: Path) -> dict[Path, os.stat_result]:
    files = {}
    with AsStorageError("list", str(folder)):
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                if path.suffix == SUFFIX and path.is_file():
                    files[path] = path.stat()
    return files


async def _summarise(storage: Storage, name: str, modified: float) -> Summary | None:
    """Read one session and summarise it. Give None if it is no session."""
    summary = Summary(file=name, modified=datetime.fromtimestamp(modified, UTC).isoformat(timespec="seconds"))
    tree = Tree(name)
    try:
        await storage.read(tree.add_lines)
    except NotASession:
        return None
    except StorageError as error:
        return msgspec.structs.replace(summary, error=to_valid_unicode(str(error)))
    if not tree.header:
        return None
    summary.id, summary.principal = tree.header.id, tree.header.principal
    summary.title = _title(tree)
    summary.entries, summary.runs = len(tree.entries), len(tree.runs)
    return summary


def _title(tree: Tree) -> str:
    """Give the name that Pi gave the session, or else how its first question begins."""
    names = (entry.fields().get("name") for entry in reversed(tree.entries) if entry.type == "session_info")
    messages = (message for entry in tree.entries if (message := message_of(entry)))
    questions = (text_of(message["content"]) for message in messages if message.get("role") == "user")
    title = str(next(names, None) or next(questions, ""))
    one_line = " ".join(title[:1000].split())
    return to_valid_unicode(one_line[:_TITLE_CHARACTERS])


def _load_cache(cache: Path) -> dict[str, _CachedSummary]:
    try:
        return msgspec.json.decode(cache.read_bytes(), type=dict[str, _CachedSummary])
    except (OSError, ValueError):
        return {}


def _save_cache(cache: Path, cached: dict[str, _CachedSummary]) -> None:
    """Write the cache, if that can be done. Without it, the next list is only slower."""
    with suppress(OSError):
        cache.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=cache.parent, delete=False) as draft:
            draft.write(msgspec.json.encode(cached))
        Path(draft.name).replace(cache)
