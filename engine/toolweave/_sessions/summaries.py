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
from toolweave._storage.disk import PRIVATE_FOLDER, Reported
from toolweave._storage.files import SUFFIX, FileStorage
from toolweave._storage.interface import Storage
from toolweave._storage.locations import sessions_in_database, storage_at
from toolweave_bridge.errors import StorageError
from toolweave_bridge.values.encoding import to_valid_unicode

# Each holds a whole session in memory.
_READERS = 4
_TITLE_CHARACTERS = 60


class Summary(msgspec.Struct, kw_only=True):
    file: str
    modified: str
    id: str | None = None
    principal: dict[str, Any] | None = None
    entries: int = 0
    runs: int = 0
    title: str = ""
    error: str | None = None


class _Known(msgspec.Struct):
    stamp: tuple[int, int]
    # None for a file of some other kind.
    summary: Summary | None


async def summarise_folder(folder: Path) -> list[Summary]:
    cache = user_cache_path("toolweave") / "sessions" / sha256(bytes(folder.resolve())).hexdigest()
    known, turns = _load(cache), asyncio.Semaphore(_READERS)

    async def look_at(path: Path, status: os.stat_result) -> _Known:
        stamp, earlier = (status.st_size, status.st_mtime_ns), known.get(to_valid_unicode(path.name))
        if earlier and earlier.stamp == stamp and not (earlier.summary and earlier.summary.error):
            return earlier
        async with turns:
            return _Known(
                stamp,
                await asyncio.to_thread(
                    lambda: asyncio.run(_summarise(FileStorage(path), to_valid_unicode(path.name), status.st_mtime))
                ),
            )

    files = _candidates(folder)
    found = await asyncio.gather(*(look_at(path, status) for path, status in files.items()))
    if (current := {to_valid_unicode(path.name): one for path, one in zip(files, found, strict=True)}) != known:
        _save(cache, current)
    return [one.summary for one in sorted(found, key=lambda one: -one.stamp[1]) if one.summary]


async def summarise_database(url: str, most: int) -> list[Summary]:
    newest = await sessions_in_database(url, "all", most)
    return [one for name, at in newest.items() if (one := await _summarise(storage_at(url, name), name, at))]


def _candidates(folder: Path) -> dict[Path, os.stat_result]:
    files = {}
    with Reported("list", str(folder)):
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                if path.suffix == SUFFIX and path.is_file():
                    files[path] = path.stat()
    return files


async def _summarise(storage: Storage, name: str, modified: float) -> Summary | None:
    summary = Summary(file=name, modified=datetime.fromtimestamp(modified, UTC).isoformat(timespec="seconds"))
    try:
        await storage.read((tree := Tree(name)).take)
    except NotASession:
        return None
    except StorageError as error:
        return msgspec.structs.replace(summary, error=to_valid_unicode(str(error)))
    if not tree.header:
        return None
    summary.id, summary.principal, summary.title = tree.header.id, tree.header.principal, _title(tree)
    summary.entries, summary.runs = len(tree.entries), len(tree.runs)
    return summary


def _title(tree: Tree) -> str:
    """The name that Pi gave the session, or else how its first question begins."""
    names = (entry.fields().get("name") for entry in reversed(tree.entries) if entry.type == "session_info")
    messages = (message for entry in tree.entries if (message := message_of(entry)))
    questions = (text_of(message["content"]) for message in messages if message.get("role") == "user")
    return to_valid_unicode(" ".join(str(next(names, None) or next(questions, ""))[:1000].split())[:_TITLE_CHARACTERS])


def _load(cache: Path) -> dict[str, _Known]:
    try:
        return msgspec.json.decode(cache.read_bytes(), type=dict[str, _Known])
    except (OSError, ValueError):
        return {}


def _save(cache: Path, known: dict[str, _Known]) -> None:
    """A cache that cannot be written only makes the next list slower."""
    with suppress(OSError):
        cache.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=cache.parent, delete=False) as draft:
            draft.write(msgspec.json.encode(known))
        Path(draft.name).replace(cache)
