"""A session that lasts as long as its object. Journals that would take too much memory go to a private folder."""

import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from pathlib import Path

from toolweave._storage.disk import AsStorageError, read_range
from toolweave._storage.interface import EVERYTHING, Chunk, Chunks, ClaimedJournal, Extent, OnLines

_RESIDENT_BYTES = 4 << 20


@dataclass(slots=True)
class _Contents:
    """A journal's bytes: the first `spilled_bytes` in the file `spilled`, and those after them in memory."""

    spilled: Path | None = None
    spilled_bytes: int = 0
    resident: list[Chunk] = field(default_factory=list)
    size: int = 0
    modified: float = 0.0
    claimed: bool = False


class MemoryStorage:
    """A `Storage` for one process. It keeps only journals, since the session's tree already has every line."""

    location = "the session in memory"
    is_lasting = False

    def __init__(self) -> None:
        self._journals: dict[str, _Contents] = {}
        # Those that have bytes in memory.
        self._resident: dict[str, _Contents] = {}
        self._resident_bytes = 0
        self._numbers = count()
        self._shared: dict[str, bytes] = {}

    async def read(self, on_lines: OnLines) -> None:
        """Do nothing, since its one session has already been given every line."""

    async def append(
        self,
        on_lines: OnLines,
        compose: Callable[[], Sequence[bytes]],
        *,
        durable: bool = False,
        claim: ClaimedJournal | None = None,
    ) -> None:
        on_lines(compose())

    async def delete(self) -> None:
        for name in list(self._journals):
            await self.remove_journal(name)

    async def journals(self) -> dict[str, Extent]:
        return {name: Extent(journal.size, journal.modified) for name, journal in self._journals.items()}

    async def claim(self, name: str) -> ClaimedJournal | None:
        journal = self._journals.setdefault(name, _Contents())
        if journal.claimed:
            return None
        journal.claimed = True
        return _MemoryJournal(journal, journal.size, partial(self._append_to_journal, name, journal))

    async def revoke(self, name: str) -> None:
        """Do nothing, since only its holder can end a claim here."""

    async def is_claimed(self, name: str) -> bool:
        return name in self._journals and self._journals[name].claimed

    async def read_journal(self, name: str, start: int = 0, size: int = EVERYTHING) -> bytes | None:
        if not (journal := self._journals.get(name)):
            return None
        end = start + size
        spilled = b""
        if start < journal.spilled_bytes:
            with AsStorageError("read", str(journal.spilled)):
                spilled = read_range(str(journal.spilled), start, min(end, journal.spilled_bytes) - start)
        if end <= journal.spilled_bytes:
            return spilled
        resident = b"".join(journal.resident)
        # Kept joined, so that the next piece does not join them again.
        journal.resident = [resident]
        return spilled + resident[max(0, start - journal.spilled_bytes) : end - journal.spilled_bytes]

    async def remove_journal(self, name: str) -> None:
        if journal := self._journals.pop(name, None):
            self._resident.pop(name, None)
            self._resident_bytes -= journal.size - journal.spilled_bytes
            if journal.spilled:
                journal.spilled.unlink(missing_ok=True)

    def journal_location(self, name: str) -> str:
        return f"the journal of run {name}"

    async def read_shared(self, name: str) -> bytes | None:
        return self._shared.get(name)

    async def write_shared(self, name: str, data: bytes) -> None:
        self._shared[name] = data

    async def swap_shared(self, name: str, old: bytes | None, new: bytes) -> bool:
        if is_unchanged := self._shared.get(name) == old:
            self._shared[name] = new
        return is_unchanged

    def _append_to_journal(self, name: str, journal: _Contents, chunks: Chunks) -> None:
        """Append to a journal, and spill journals to files until what is in memory fits."""
        size = sum(map(len, chunks))
        # What is about to be spilled is not worth a copy.
        journal.resident += chunks if size > _RESIDENT_BYTES else [b"".join(chunks)]
        journal.size += size
        journal.modified = time.time()
        self._resident[name] = journal
        self._resident_bytes += size
        # The journal that is growing goes first, so that one append never pays for thousands of files.
        while self._resident_bytes > _RESIDENT_BYTES:
            self._spill(name if name in self._resident else next(iter(self._resident)))

    def _spill(self, name: str) -> None:
        """Move the bytes that a journal has in memory to its file."""
        journal = self._resident[name]
        with AsStorageError("spill a journal to", tempfile.gettempdir()):
            path = journal.spilled or self._folder / str(next(self._numbers))
            with path.open("ab") as file:
                file.truncate(journal.spilled_bytes)
                file.writelines(journal.resident)
        self._resident_bytes -= journal.size - journal.spilled_bytes
        journal.spilled, journal.spilled_bytes = path, journal.size
        journal.resident = []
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
class _MemoryJournal:
    """The `ClaimedJournal` of a `MemoryStorage`."""

    journal: _Contents
    size: int
    # The storage does the appending, since it counts the memory of all its journals together.
    add_chunks: Callable[[Chunks], None]
    is_kept_at_once: bool = True

    def append(self, chunks: Chunks) -> None:
        self.add_chunks(chunks)
        self.size = self.journal.size

    async def sync(self) -> None:
        pass

    def check_claim(self) -> None:
        """Do nothing, since the claim lasts as long as this process."""

    def rest(self) -> None:
        """Do nothing, since it holds no descriptor."""

    async def wake(self) -> None:
        pass

    async def close(self, *, is_finished: bool = False) -> None:
        self.journal.claimed = False
