"""A subagent's session, which is kept as a journal of its parent's is.

So every kind of storage copies and deletes it with its parent, and no list of sessions shows it. With files it is an
ordinary session's file in the parent's folder of journals.
"""

from collections.abc import Callable, Sequence
from hashlib import sha256

from toolweave._storage.claims import require_claim
from toolweave._storage.interface import EVERYTHING, ClaimedJournal, Extent, OnLines, Storage, is_run
from toolweave._storage.pieces import pieces_of

_PREFIX = "subagent."
# A subagent of an attempt that was cancelled may still be closing it.
_CLAIM_SECONDS = 30.0


def subagent_name(run_id: str, call_id: str) -> str:
    """Name the session of a call's subagent. A call's id may be any text."""
    return f"{_PREFIX}{run_id}.{sha256(call_id.encode()).hexdigest()[:16]}"


def run_of_subagent(name: str) -> str | None:
    """Give the id of the run whose subagent has a journal of this name, or None if it is no subagent's."""
    return name.split(".")[1] if name.startswith(_PREFIX) else None


class SubagentStorage:
    """A `Storage` in a claimed journal. Its blobs and shared documents are its parent's."""

    def __init__(self, parent: Storage, name: str, claim: ClaimedJournal) -> None:
        self._parent, self._name, self._claim = parent, name, claim
        self.location, self.is_lasting = parent.journal_location(name), parent.is_lasting
        self._is_read = False

    @classmethod
    async def open(cls, parent: Storage, name: str) -> "SubagentStorage":
        return cls(parent, name, await require_claim(parent, name, _CLAIM_SECONDS))

    async def sync(self) -> None:
        """Return once every line so far would survive a power cut."""
        await self._claim.sync()

    async def close(self) -> None:
        await self._claim.close(is_finished=True)

    async def read(self, on_lines: OnLines) -> None:
        # Nobody else writes while it is claimed.
        if not self._is_read:
            pieces = [piece async for piece in pieces_of(self._parent, self._name, 0, self._claim.size)]
            on_lines(b"".join(pieces).split(b"\n")[:-1])
            self._is_read = True

    async def append(
        self,
        on_lines: OnLines,
        compose: Callable[[], Sequence[bytes]],
        *,
        durable: bool = False,
        claim: ClaimedJournal | None = None,
    ) -> None:
        await self.read(on_lines)
        if lines := compose():
            self._claim.append([b"\n".join(lines), b"\n"])
            on_lines(lines)
        if durable or not self._claim.is_kept_at_once:
            await self.sync()

    async def delete(self) -> None:
        await self._parent.remove_journal(self._name)

    async def journals(self) -> dict[str, Extent]:
        return {}

    async def claim(self, name: str) -> ClaimedJournal | None:
        return await self._parent.claim(name)

    async def revoke(self, name: str) -> None:
        await self._parent.revoke(name)

    async def is_claimed(self, name: str) -> bool:
        return await self._parent.is_claimed(name)

    async def read_journal(self, name: str, start: int = 0, size: int = EVERYTHING) -> bytes | None:
        """Read a blob. The parent's runs are out of a subagent's reach."""
        return None if is_run(name) else await self._parent.read_journal(name, start, size)

    async def remove_journal(self, name: str) -> None:
        await self._parent.remove_journal(name)

    def journal_location(self, name: str) -> str:
        return self._parent.journal_location(name)

    async def read_shared(self, name: str) -> bytes | None:
        return await self._parent.read_shared(name)

    async def write_shared(self, name: str, data: bytes) -> None:
        await self._parent.write_shared(name, data)

    async def swap_shared(self, name: str, old: bytes | None, new: bytes) -> bool:
        return await self._parent.swap_shared(name, old, new)
