"""A session that lasts as long as its object. Journals that would take too much memory go to a private folder."""

import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path

from toolweave._storage.disk import Reported
from toolweave._storage.interface import Chunks, Extent, Log, Take

_RESIDENT_BYTES = 4 << 20


@dataclass(slots=True)
class _Journal:
    spilled: Path | None = None
    spilled_bytes: int = 0
    rest: list[bytes] = field(default_factory=list)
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
        self, take: Take, compose: Callable[[], Sequence[bytes]], *, durable: bool = False, claim: Log | None = None
    ) -> None:
        take(compose())

    async def delete(self) -> None:
        for name in list(self._journals):
            await self.remove_journal(name)

    async def journals(self) -> dict[str, Extent]:
        return {name: Extent(journal.size, journal.modified) for name, journal in self._journals.items()}

    async def claim(self, name: str) -> Log | None:
        journal = self._journals.setdefault(name, _Journal())
        if journal.claimed:
            return None
        log = _MemoryLog(self, name, journal, await self.read_journal(name) or b"")
        journal.claimed = True
        return log

    async def revoke(self, name: str) -> None:
        """Only its holder can end a claim here."""

    async def is_claimed(self, name: str) -> bool:
        return name in self._journals and self._journals[name].claimed

    async def read_journal(self, name: str) -> bytes | None:
        if not (journal := self._journals.get(name)):
            return None
        if not journal.spilled:
            return b"".join(journal.rest)
        with Reported("read", str(journal.spilled)), journal.spilled.open("rb") as file:
            return b"".join([file.read(journal.spilled_bytes), *journal.rest])

    async def remove_journal(self, name: str) -> None:
        if journal := self._journals.pop(name, None):
            self._resident.pop(name, None)
            self._resident_bytes -= journal.size - journal.spilled_bytes
            if journal.spilled:
                journal.spilled.unlink(missing_ok=True)

    def journal_location(self, name: str) -> str:
        return f"the journal of run {name}"

    def _add(self, name: str, journal: _Journal, data: bytes) -> None:
        journal.rest.append(data)
        journal.size += len(data)
        journal.modified = time.time()
        self._resident[name] = journal
        self._resident_bytes += len(data)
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
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


@dataclass(slots=True)
class _MemoryLog:
    storage: MemoryStorage
    name: str
    journal: _Journal
    earlier: bytes
    is_kept_at_once: bool = True

    def append(self, chunks: Chunks) -> None:
        self.storage._add(self.name, self.journal, b"".join(chunks))

    async def sync(self) -> None:
        pass

    def check_claim(self) -> None:
        """It lasts as long as this process."""

    async def close(self, *, is_finished: bool = False) -> None:
        self.journal.claimed = False
