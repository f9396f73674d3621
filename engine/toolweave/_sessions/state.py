"""An open session's place in its tree, and the one way in which entries are added."""

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from toolweave._sessions.entries import PRINCIPAL_TYPE, VERSION, Header, custom, entry_line, new_id, now
from toolweave._sessions.tree import Tree
from toolweave._storage.blobs import Blobs
from toolweave._storage.interface import ClaimedJournal, Storage
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.principals import Principal, is_equal
from toolweave_bridge.values.encoding import encode

if TYPE_CHECKING:
    from toolweave._sessions.lineage import KnownAt, Lineage

Fields = Mapping[str, Any]


class Place(NamedTuple):
    """Where something began: beneath `entry`, when the session had `position` entries."""

    entry: str | None
    position: int


class SessionState:
    """An open session: its storage, its tree of entries, and the leaf beneath which the next entry goes."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.tree = storage, Tree(storage.location)
        self.leaf: str | None = None
        self.blobs = Blobs(storage)
        self.expired_at: float | None = None
        # How many entries the session had when the leaf was last brought up to date.
        self._seen = 0
        # Whether the leaf stays put as others add entries beneath it.
        # Whoever steps back to an entry wants a branch of their own, and must not be drawn onto another's.
        self._pinned = False
        self._deferred: list[tuple[Place, Mapping[str, Fields]]] = []
        self._deleted = False
        self._lineage: Lineage | None = None

    @property
    def header(self) -> Header:
        assert self.tree.header
        return self.tree.header

    @property
    def principal(self) -> dict[str, Any] | None:
        """The owner's principal, as it was last recorded. The header has the first."""
        return self.tree.principals[-1]

    @property
    def place(self) -> Place:
        """Where something that begins now, at the leaf, begins."""
        return Place(self.leaf, self._seen)

    @property
    def tip(self) -> Place:
        """The place of the session's newest entry, on whichever branch that is."""
        return Place(self.tree.newest, len(self.tree.entries))

    async def open(self) -> bool:
        """Read the session, put the leaf at its newest entry, and say whether it exists."""
        await self.storage.read(self.tree.add_lines)
        self.leaf, self._seen = self.tree.newest, len(self.tree.entries)
        return self.tree.header is not None

    async def open_in_thread(self) -> bool:
        """Do as `open`, and leave the event loop free while the lines are decoded."""
        lines: list[bytes] = []
        await self.storage.read(lines.extend)
        await asyncio.to_thread(self.tree.add_lines, lines)
        self.leaf, self._seen = self.tree.newest, len(self.tree.entries)
        return self.tree.header is not None

    async def create(self, session_id: str | None, members: Fields, lines: Sequence[bytes] = ()) -> bool:
        """Write a header with these `members`, and then `lines`. Give False if the session exists by now."""
        fields = {"type": "session", "version": VERSION, "id": session_id or str(uuid.uuid4()), "timestamp": now()}
        fields |= {"cwd": str(Path.cwd()), "instance": new_id()}
        header = encode(fields | {name: value for name, value in members.items() if value is not None})
        created = False

        def compose() -> Sequence[bytes]:
            nonlocal created
            created = not self.tree.header
            return [header, *lines] if created else []

        await self.storage.append(self.tree.add_lines, compose, durable=True)
        self.leaf, self._seen = self.tree.newest, len(self.tree.entries)
        return created

    async def add_copies(self, lines: Sequence[bytes]) -> None:
        """Add another session's entries, as they are, to a session that has none yet."""
        await self.storage.append(self._on_lines, lambda: [] if self.tree.entries else lines, durable=True)

    async def refresh(self) -> None:
        """Take in what others have added."""
        await self._commit_deferred()
        await self.storage.read(self._on_lines)

    def move(self, entry_id: str | None) -> None:
        """Put the leaf at an entry, and keep it there until this session adds the next."""
        if entry_id is not None and not (isinstance(entry_id, str) and entry_id in self.tree.by_id):
            raise UsageError(f"There is no entry {entry_id!r} in {self.storage.location}")
        self.leaf = entry_id
        self._pinned = True

    async def add(self, build: Callable[[str], Fields | None], *, durable: bool = False) -> str | None:
        """Add an entry beneath the leaf. `build` is given its id, may decline, and may be called again."""
        await self._commit_deferred()
        entry_id = new_id()

        def compose() -> Sequence[bytes]:
            return [entry_line(entry_id, self.leaf, fields)] if (fields := build(entry_id)) else []

        await self.storage.append(self._on_lines, compose, durable=durable)
        if entry_id not in self.tree.by_id:
            return None
        self._unpin_at(entry_id)
        return entry_id

    async def commit(
        self, began: Place, entries: Mapping[str, Fields], *, durable: bool = False, claim: ClaimedJournal | None = None
    ) -> None:
        """Add entries, by id, beneath the newest descendant of where they began. Those already there are skipped."""
        self._check_not_deleted()
        continues_leaf = False

        def compose() -> Sequence[bytes]:
            nonlocal continues_leaf
            # A power cut may have taken the entry.
            is_known = began.entry is None or began.entry in self.tree.by_id
            continuation = self.tree.continuation(*began) if is_known else [self.tree.newest]
            missing = [entry_id for entry_id in entries if entry_id not in self.tree.by_id]
            continues_leaf = bool(missing) and self.leaf in continuation
            lines = []
            parent_id = continuation[-1]
            for entry_id in missing:
                lines.append(entry_line(entry_id, parent_id, entries[entry_id]))
                parent_id = entry_id
            return lines

        await self.storage.append(self._on_lines, compose, durable=durable, claim=claim)
        if continues_leaf:
            self._unpin_at(list(entries)[-1])

    async def add_fact(self, fields: Fields, claim: ClaimedJournal | None = None) -> None:
        """Add a fact about the whole session, which belongs to no branch in particular."""
        await self.commit(self.tip, {new_id(): fields}, durable=True, claim=claim)

    async def add_fact_if(self, build: Callable[[], Fields | None], claim: ClaimedJournal) -> None:
        """Add a fact as `add_fact` does, when it depends on the rest. `build` may decline, and may be called again."""
        self._check_not_deleted()

        def compose() -> Sequence[bytes]:
            return [entry_line(new_id(), self.tree.newest, fields)] if (fields := build()) else []

        await self.storage.append(self._on_lines, compose, durable=True, claim=claim)

    async def record_principal(self, principal: Principal) -> None:
        """Record that the owner now has this principal, unless that is what the session says already."""
        if not is_equal(principal, self.principal):
            await self.add_fact(custom(PRINCIPAL_TYPE, {"principal": principal}))

    def known_at(self, entry_id: str | None) -> "KnownAt":
        """Give what is known on the branch that ends at an entry."""
        from toolweave._sessions.lineage import Lineage

        if not (self._lineage and self._lineage.extend_to(self.tree, entry_id)):
            self._lineage = Lineage()
            self._lineage.extend_to(self.tree, entry_id)
        return self._lineage.at(entry_id)

    def has_had(self, principal: Principal) -> bool:
        """Say whether this is the owner's principal, or ever was."""
        return any(is_equal(principal, recorded) for recorded in self.tree.principals)

    def defer_commit(self, began: Place, entries: Mapping[str, Fields]) -> None:
        """Leave entries to be committed before the session is next read or added to."""
        self._deferred.append((began, entries))

    async def delete(self) -> None:
        """Remove the session and its journals, unless one of its runs is running."""
        for name in await self.storage.journals():
            if await self.storage.is_claimed(name):
                raise UsageError(f"Run {name} is running, so its session cannot be deleted")
        await self.storage.delete()
        self._deleted = True

    async def _commit_deferred(self) -> None:
        self._check_not_deleted()
        while self._deferred:
            deferred = self._deferred[0]
            await self.commit(*deferred)
            self._deferred = [other for other in self._deferred if other is not deferred]

    def _check_not_deleted(self) -> None:
        if self._deleted:
            raise StorageError(f"Cannot use {self.storage.location}: it was deleted")

    def _on_lines(self, lines: Sequence[bytes]) -> None:
        """Add lines from storage to the tree. Unless it is pinned, the leaf follows what was added beneath it."""
        self.tree.add_lines(lines)
        if not self._pinned:
            self.leaf = self.tree.continuation(self.leaf, self._seen)[-1]
        self._seen = len(self.tree.entries)

    def _unpin_at(self, entry_id: str) -> None:
        """Move a pinned leaf to an entry that this session has added. Any other leaf has followed already."""
        if self._pinned:
            self.leaf = entry_id
            self._pinned = False
