"""Keeping an index in step with the journals of a folder or database."""

import asyncio
import logging
import os
import tempfile
import time
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from hashlib import sha256
from pathlib import Path

from toolweave._audit import index
from toolweave._audit.index import Index, Indexed, Update
from toolweave._audit.summaries import RunSummary, SummarisedRun, summarise
from toolweave._journal.history import History, read_history
from toolweave._storage.interface import RunKey, Storage, Survey
from toolweave._storage.locations import StrPath
from toolweave._storage.survey import survey_of
from toolweave_bridge.errors import StorageError, describe
from toolweave_system.files import PRIVATE_FOLDER
from toolweave_system.paths import user_cache

_BATCH_ITEMS = 500
_READS_AT_ONCE = 4
_RETRY_SECONDS, _OVERDUE_SECONDS = 60.0, 3.0
_UNUSED_SECONDS = 30 * 86400
# Between sweeps it rests this many times as long as the survey took, so that a large location costs little.
_REST_FACTOR, _LEAST_REST_SECONDS = 20, 0.5
# A survey that is this quick is made again for a reader, who then misses nothing.
_QUICK_SECONDS = 0.005

_logger = logging.getLogger("toolweave.console")


@asynccontextmanager
async def indexing(location: StrPath, *, anew: bool = False) -> AsyncIterator["Indexer"]:
    """Open the location's index, which lies in the user's cache. With `anew`, forget all that it has."""
    survey, folder = survey_of(location), user_cache() / "index"
    with ExitStack() as stack:
        with suppress(OSError):
            folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            warnings.warn(f"Cannot write to {folder}, so the index is built anew at each start", stacklevel=1)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="toolweave-")))
        name = sha256(os.fsencode(survey.location)).hexdigest()[:32]
        opened = Index(path := folder / f"{name}.{index.VERSION}.sqlite")
        stack.callback(opened.close)
        await opened.open(empty=anew)
        with suppress(OSError):
            os.utime(path)
        await asyncio.to_thread(_remove_unused, folder)
        yield Indexer(survey, opened)


@asynccontextmanager
async def index_of(runs: Iterable[SummarisedRun]) -> AsyncIterator[Index]:
    """Give an index in memory of just these runs."""
    with closing(Index(None)) as opened:
        await opened.run(index.write, [Update(run.summary.key, "", "", run) for run in runs], {})
        yield opened


def _remove_unused(folder: Path) -> None:
    """Remove the indexes that nobody has opened for long. Their locations may be gone, and their data should be too."""
    for path in folder.glob("*.sqlite"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _UNUSED_SECONDS and not Path(f"{path}-wal").exists():
                path.unlink()


class Indexer:
    """Brings an index up to date: once with `sweep`, or again and again with `keep_sweeping`."""

    def __init__(self, survey: Survey, opened: Index) -> None:
        self.survey, self.index = survey, opened
        # Set once the index has had all of the location.
        self.is_built = asyncio.Event()
        # How much of the present sweep is done, from 0 to 1.
        self.progress = 0.0
        # Why the last sweep failed, and since when the present one has waited for its survey.
        self._surveying_since: float | None = None
        self._problem: str | None = None
        self._survey_seconds = self._swept_at = 0.0
        # When a journal that is damaged or running may next be read.
        self._due_at: dict[RunKey, float] = {}
        self._waiters: list[asyncio.Event] = []
        self._is_wanted = asyncio.Event()

    @property
    def is_behind(self) -> bool:
        """Whether the location is out of reach, so that the index may be out of date."""
        waited = time.monotonic() - self._surveying_since if self._surveying_since else 0
        return bool(self._problem) or waited > _OVERDUE_SECONDS + 2 * self._survey_seconds

    async def sweep(self, on_progress: Callable[[float], None] = lambda share: None) -> None:
        """Read the journals that have changed, and drop those that are gone."""
        began = self._surveying_since = time.monotonic()
        stamps = await self.survey.stamps(await self.index.run(index.open_runs))
        known = await self.index.run(index.stamps)
        changed = [group for group, stamp in stamps.items() if known.get(group) != stamp]
        changed += known.keys() - stamps.keys()
        self._survey_seconds, self._surveying_since = time.monotonic() - began, None
        batch = _Batch(self.index)
        for done, group in enumerate(changed):
            self.progress = done / len(changed)
            on_progress(self.progress)
            await self._sweep_group(group, stamps.get(group), batch)
        await batch.write()
        self._swept_at = time.monotonic()
        self.is_built.set()

    async def keep_sweeping(self) -> None:
        """Sweep until cancelled. A location that is out of reach is logged once, and tried again."""
        while True:
            waiters, self._waiters = self._waiters, []
            self._is_wanted.clear()
            try:
                await self.sweep()
                self._problem = None
            except Exception as error:
                if describe(error) != self._problem:
                    _logger.error("%s", describe(error))
                self._problem = describe(error)
            for waiter in waiters:
                waiter.set()
            with suppress(TimeoutError):
                rest = max(_LEAST_REST_SECONDS, _REST_FACTOR * self._survey_seconds)
                await asyncio.wait_for(self._is_wanted.wait(), min(rest, _RETRY_SECONDS))

    async def catch_up(self, seconds: float) -> None:
        """Have `keep_sweeping` sweep now, and wait up to `seconds` for that."""
        self._waiters.append(waiter := asyncio.Event())
        self._is_wanted.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(waiter.wait(), seconds)

    async def catch_up_if_quick(self) -> None:
        is_due = time.monotonic() - self._swept_at > _REST_FACTOR * self._survey_seconds
        if self._survey_seconds < _QUICK_SECONDS and is_due and not self.is_behind:
            await self.catch_up(_LEAST_REST_SECONDS)

    async def _sweep_group(self, group: str, stamp: str | None, batch: "_Batch") -> None:
        try:
            versions = {} if stamp is None else await self.survey.versions(group)
        except StorageError as error:
            # This raises if all of the location is away. One session that cannot be listed must not hide the others.
            await self.survey.stamps({})
            warnings.warn(str(error), stacklevel=1)
            return
        indexed = await self.index.run(index.journals_of, group)
        for key in indexed.keys() - versions.keys():
            await batch.add(Update(key, group, None))
        stale = [key for key, version in versions.items() if _is_stale(indexed.get(key), version)]
        for start in range(0, len(stale), _READS_AT_ONCE):
            keys = stale[start : start + _READS_AT_ONCE]
            reads = (self._read(key, group, versions[key], indexed.get(key)) for key in keys)
            for update in filter(None, await asyncio.gather(*reads)):
                await batch.add(update)
        await batch.finish(group, stamp, versions)

    async def _read(self, key: RunKey, group: str, version: str, old: Indexed | None) -> Update | None:
        """Read a journal, or give None if the index may stay as it is for now."""
        began, storage = time.monotonic(), await self.survey.storage_of(key.session)
        is_due = began >= self._due_at.get(key, 0)
        if old and old.standing == "damaged" and not is_due:
            return None
        try:
            was_running = old and old.standing == "running"
            if was_running and not (is_due and old and old.version != version) and await storage.is_claimed(key.run):
                return None
            self._due_at.pop(key, None)
            if not (history := await read_history(storage, key.run)):
                return Update(key, group, version)
            run = await summarise(key, history, is_running=await is_going_on(storage, history))
        except Exception as error:
            # This raises if the fault is not the journal's. One that is must not keep the others from being read.
            await self.survey.versions(group)
            self._due_at[key] = time.monotonic() + _RETRY_SECONDS
            return Update(key, group, "", damaged(key, error if isinstance(error, StorageError) else describe(error)))
        if run.summary.standing == "running":
            # Reading a long run again at each of its steps would cost the square of its length.
            self._due_at[key] = began + _REST_FACTOR * (time.monotonic() - began)
        return Update(key, group, version, run)


async def is_going_on(storage: Storage, history: History) -> bool:
    """Say whether a run was running as it was read. If it has gone on since, it did not stop where its history does."""
    run_id = history.start.run_id
    if history.status.is_final:
        return False
    return await storage.is_claimed(run_id) or b"\n" in (await storage.read_journal(run_id, history.size) or b"")


class _Batch:
    """Updates that wait to be written together, which is much faster than one by one."""

    def __init__(self, opened: Index) -> None:
        self._index = opened
        self._updates: list[Update] = []
        self._finished: dict[str, tuple[str | None, Mapping[RunKey, str]]] = {}
        self._items = 0

    async def add(self, update: Update) -> None:
        self._updates.append(update)
        self._items += 1 + (len(update.run.calls) if update.run else 0)
        if self._items >= _BATCH_ITEMS:
            await self.write()

    async def finish(self, group: str, stamp: str | None, versions: Mapping[RunKey, str]) -> None:
        self._finished[group] = stamp, versions
        if len(self._finished) >= _BATCH_ITEMS:
            await self.write()

    async def write(self) -> None:
        if self._updates or self._finished:
            await self._index.run(index.write, self._updates, self._finished)
            self._updates, self._finished, self._items = [], {}, 0


def _is_stale(indexed: Indexed | None, version: str) -> bool:
    return not indexed or indexed.version != version or indexed.standing == "running"


def damaged(key: RunKey, error: object) -> SummarisedRun:
    now = time.time_ns() // 1_000_000
    return SummarisedRun(RunSummary(key=key, standing="damaged", began=now, error=str(error)))
