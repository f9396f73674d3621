"""A session that lasts as long as its object. Journals that would take too much memory go to a private folder."""

import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path

from toolweave._storage.disk import Reported, read_range
from toolweave._storage.interface import EVERYTHING, Chunk, Chunks, ClaimedJournal, Extent, Take

_RESIDENT_BYTES = 4 << 20


@dataclass(slots=True)
class _Journal:
    spilled: Path | None = None
    spilled_bytes: int = 0
    rest: list[Chunk] = field(default_factory=list)
    size: int = 0
    modified: float = 0.0
    claimed: bool = False


class MemoryStorage:
    location = "the session in memory"

    def __init__(self) -> None:
        self._journals: dict[str, _Journal] = {}
        self._resident: dict[str, _Journal] = {}
        self._resident_bytes = 0
        self._numbers = count()

    async def read(self, take: Take) -> None:
        """Its one session has already been given every line."""

    async def append(
        self,
        take: Take,
        compose: Callable[[], Sequence[bytes]],
        *,
        durable: bool = False,
        claim: ClaimedJournal | None = None,
    ) -> None:
        take(compose())

    async def delete(self) -> None:
        for name in list(self._journals):
            await self.remove_journal(name)

    async def journals(self) -> dict[str, Extent]:
        return {name: Extent(journal.size, journal.modified) for name, journal in self._journals.items()}

    async def claim(self, name: str) -> ClaimedJournal | None:
        journal = self._journals.setdefault(name, _Journal())
        if journal.claimed:
            return None
        journal.claimed = True
        return _MemoryLog(self, name, journal, journal.size)

    async def revoke(self, name: str) -> None:
        """Only its holder can end a claim here."""

    async def is_claimed(self, name: str) -> bool:
        return name in self._journals and self._journals[name].claimed

    async def read_journal(self, name: str, start: int = 0, size: int = EVERYTHING) -> bytes | None:
        if not (journal := self._journals.get(name)):
            return None
        spilled, end = b"", start + size
        if start < journal.spilled_bytes:
            with Reported("read", str(journal.spilled)):
                spilled = read_range(str(journal.spilled), start, min(end, journal.spilled_bytes) - start)
        if end <= journal.spilled_bytes:
            return spilled
        journal.rest = [rest := b"".join(journal.rest)]
        return spilled + rest[max(0, start - journal.spilled_bytes) : end - journal.spilled_bytes]

    async def remove_journal(self, name: str) -> None:
        if journal := self._journals.pop(name, None):
            self._resident.pop(name, None)
            self._resident_bytes -= journal.size - journal.spilled_bytes
            if journal.spilled:
                journal.spilled.unlink(missing_ok=True)

    def journal_location(self, name: str) -> str:
        return f"the journal of run {name}"

    def _add(self, name: str, journal: _Journal, chunks: Chunks) -> None:
        size = sum(map(len, chunks))
        # What is about to be spilled is not worth a copy.
        journal.rest += chunks if size > _RESIDENT_BYTES else [b"".join(chunks)]
        journal.size += size
        journal.modified = time.time()
        self._resident[name] = journal
        self._resident_bytes += size
        # The journal that is growing goes first, so that one append never pays for thousands of files.
        while self._resident_bytes > _RESIDENT_BYTES:
            self._spill(name if name in self._resident else next(iter(self._resident)))

    def _spill(self, name: str) -> None:
        journal = self._resident[name]
        with Reported("spill a journal to", tempfile.gettempdir()):
            path = journal.spilled or self._folder / str(next(self._numbers))
            with path.open("ab") as file:
                file.truncate(journal.spilled_bytes)
                file.writelines(journal.rest)
        self._resident_bytes -= journal.size - journal.spilled_bytes
        journal.spilled, journal.spilled_bytes, journal.rest = path, journal.size, []
        del self._resident[name]

    @cached_property
    def _folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="toolweave-", suffix=".jsonl.runs")
        weakref.finalize(self, _remove_folder, folder, os.getpid())
        return Path(folder)


def _remove_folder(folder: str, owner: int) -> None:
    # A forked child runs finalizers too as it exits.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(slots=True)
class _MemoryLog:
    storage: MemoryStorage
    name: str
    journal: _Journal
    size: int
    is_kept_at_once: bool = True

    def append(self, chunks: Chunks) -> None:
        self.storage._add(self.name, self.journal, chunks)
        self.size = self.journal.size

    async def sync(self) -> None:
        pass

    def check_claim(self) -> None:
        """It lasts as long as this process."""

    def rest(self) -> None:
        """It holds no descriptor."""

    async def wake(self) -> None:
        pass

    async def close(self, *, is_finished: bool = False) -> None:
        self.journal.claimed = False
