"""Keeping an index in step with the journals of a folder or database."""

import asyncio
import logging
import os
import tempfile
import time
import warnings
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from hashlib import sha256
from pathlib import Path

from toolweave._audit import index
from toolweave._audit.index import Index, Indexed, Update
from toolweave._audit.summaries import RunSummary, SummarisedRun, summarise
from toolweave._journal.history import History, read_history
from toolweave._storage.disk import PRIVATE_FOLDER
from toolweave._storage.interface import RunKey, Storage, Survey
from toolweave._storage.locations import StrPath
from toolweave._storage.survey import survey_of
from toolweave_bridge.errors import StorageError, ToolweaveError, UsageError
from toolweave_sandbox.host.launching import user_cache

_BATCH_ITEMS = 500
_READS_AT_ONCE = 4
_RETRY_SECONDS = 60.0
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
        opened = Index(folder / f"{name}.{index.VERSION}.sqlite")
        stack.callback(opened.close)
        await opened.open(empty=anew)
        yield Indexer(survey, opened)


@asynccontextmanager
async def index_of(runs: AsyncIterator[tuple[RunKey, History | StorageError, bool]]) -> AsyncIterator[Index]:
    """Give an index in memory of just these runs. Each comes with whether it is running."""
    opened = Index(None)
    try:
        async for key, history, is_running in runs:
            run = await summarise(key, history, is_running=is_running) if isinstance(history, History) else None
            await opened.run(index.write, [Update(key, "", "", run or _damaged(key, history))], {})
        yield opened
    finally:
        opened.close()


class Indexer:
    """Brings an index up to date: once with `sweep`, or again and again with `keep_sweeping`."""

    def __init__(self, survey: Survey, opened: Index) -> None:
        self.survey, self.index = survey, opened
        # Set once the index has had all of the location.
        self.is_built = asyncio.Event()
        # How much of the present sweep is done, from 0 to 1, and why the last one failed.
        self.progress = 0.0
        self.problem: str | None = None
        self._lock = asyncio.Lock()
        self._survey_seconds = self._swept_at = 0.0
        self._retry_at: dict[RunKey, float] = {}
        self._waiters: list[asyncio.Event] = []
        self._is_wanted = asyncio.Event()

    async def sweep(self, on_progress: Callable[[float], None] = lambda share: None) -> None:
        """Read the journals that have changed, and drop those that are gone."""
        async with self._lock:
            began = time.monotonic()
            stamps = await self.survey.stamps(await self.index.run(index.open_runs))
            known = await self.index.run(index.stamps)
            changed = [group for group, stamp in stamps.items() if known.get(group) != stamp]
            changed += known.keys() - stamps.keys()
            self._survey_seconds = time.monotonic() - began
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
                self.problem = None
            except ToolweaveError as error:
                if str(error) != self.problem:
                    _logger.error("%s", error)
                self.problem = str(error)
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
        if self._survey_seconds < _QUICK_SECONDS and is_due and not self.problem:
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
            reads = (self._read(key, group, versions, indexed.get(key)) for key in keys)
            for update in filter(None, await asyncio.gather(*reads)):
                await batch.add(update)
        await batch.finish(group, stamp, versions)

    async def _read(
        self, key: RunKey, group: str, versions: Mapping[RunKey, str], old: Indexed | None
    ) -> Update | None:
        """Read a journal, or give None if the index may stay as it is for now."""
        if old and old.standing == "damaged" and time.monotonic() < self._retry_at.get(key, 0):
            return None
        storage = await self.survey.storage_of(key.session)
        try:
            # Reading a long run again at each of its steps would cost the square of its length.
            if old and old.standing == "running" and await storage.is_claimed(key.run):
                return None
            if not (history := await read_history(storage, key.run)):
                return Update(key, group, versions[key])
            is_running = await is_going_on(storage, history)
            with history.decoding():
                return Update(key, group, versions[key], await summarise(key, history, is_running=is_running))
        except (StorageError, UsageError) as error:
            # This raises if the fault is not the journal's.
            await self.survey.versions(group)
            self._retry_at[key] = time.monotonic() + _RETRY_SECONDS
            return Update(key, group, "", _damaged(key, error))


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


def _damaged(key: RunKey, error: object) -> SummarisedRun:
    now = time.time_ns() // 1_000_000
    return SummarisedRun(RunSummary(key=key, standing="damaged", began=now, error=str(error)))
