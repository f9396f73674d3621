"""The sessions of a host that serves many conversations, each known by a name."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

from toolweave._core import stored_sessions
from toolweave._engine import Engine, engine_state
from toolweave._sessions.session import Session, SessionAccess, session_state
from toolweave._storage.locations import StrPath, ids_with_old_journals, storage_at
from toolweave_bridge.errors import StorageError, ToolweaveError, UsageError
from toolweave_bridge.principals import Principal
from toolweave_bridge.values.encoding import digest_of

# An open session holds all its entries in memory. One that is stored can be opened again.
_MAX_OPEN_SESSIONS = 1024
_MAX_OPEN_ENTRIES = 20_000
ID_LENGTH = 24
_SWEEP_SECONDS = 3600


class ConversationId(NamedTuple):
    """The id of a conversation's session, and the one that it had if it is older than the engine's `identity`."""

    current: str
    earlier: str | None = None


class Conversations:
    """Opens sessions by id, and caches those that were used most recently.

    With no `location` they are in memory, so one that leaves the cache is lost.
    """

    def __init__(self, engine: Engine, location: StrPath | None) -> None:
        self.location = location
        self.identity = engine_state(engine).identity
        self._engine = engine
        # Each with its count of entries, the least recently used first.
        self._open: dict[str, tuple[Session, int]] = {}
        self._entries = 0
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def id_of(self, principal: Principal, name: str) -> ConversationId:
        """Derive a conversation's session id. Two identities never share one, whatever names they choose."""
        whole = digest_of([principal, name])[:ID_LENGTH]
        if not self.identity.members:
            return ConversationId(whole)
        return ConversationId(digest_of([self.identity.of(self.identity.checked(principal)), name])[:ID_LENGTH], whole)

    async def locate(self, conversation: ConversationId) -> str:
        """Give the id under which a conversation is stored, or will be.

        One that is older than `identity` stays where it is. A shared document then leads there from its current id, so
        that it is still found once its principal has changed.
        """
        current, earlier = conversation
        if earlier is None or self.location is None or current in self._open:
            return current
        storage, document = storage_at(self.location, current), f"conversation-{current}"
        if moved := await storage.read_shared(document):
            return moved.decode(errors="replace")
        if earlier == current or not await self._exists(earlier) or await self._exists(current):
            return current
        await storage.write_shared(document, earlier.encode())
        return earlier

    async def check(self) -> None:
        """Raise if no session can be kept there, before a client finds out."""
        session = await self._engine.session(self.location, id=f"check-{os.urandom(8).hex()}")
        await session.delete()

    async def open(self, principal: Principal, conversation: ConversationId, *, keep: bool = True) -> Session:
        """Open or create a conversation's session, with the principal as it is now. With `keep`, it is cached."""
        session_id = await self.locate(conversation) if keep else conversation.current
        async with self._locks.setdefault(session_id, asyncio.Lock()):
            session = self._forget(session_id)
            if not session:
                session = await self._engine.session(self.location, id=session_id, principal=principal)
            elif self.identity.members:
                stored, owner = session_state(session), self.identity.checked(principal)
                await stored.refresh()
                await stored.record_principal(owner)
                session = Session(SessionAccess(stored, owner))
            if keep:
                self._remember(session_id, session)
            return session

    @asynccontextmanager
    async def as_its_owner(self, session_id: str, *, create: bool) -> AsyncIterator[Session]:
        """Use a session as its owner, for a host that is told which one to work in.

        After a fault in storage, it leaves the cache and is opened anew.
        """
        assert self.location is not None
        async with self._locks.setdefault(session_id, asyncio.Lock()):
            session = self._forget(session_id)
            if not session:
                if create:
                    stored = await stored_sessions.open_any(self.location, session_id, None)
                else:
                    stored = await stored_sessions.open_existing(self.location, session_id)
                session = Session(SessionAccess(stored, stored.principal))
            self._remember(session_id, session)
        try:
            # Another host may have recorded a change of role.
            await (stored := session_state(session)).refresh()
            yield Session(SessionAccess(stored, stored.principal))
        except StorageError:
            self._forget(session_id)
            raise

    async def find(self, principal: Principal, session_id: str) -> Session | None:
        """Give a stored session if it exists and is this principal's."""
        assert self.location is not None
        try:
            stored = await stored_sessions.open_existing(self.location, session_id)
        except UsageError:
            return None
        is_own = await stored_sessions.admit(stored, principal, self.identity)
        return Session(SessionAccess(stored, principal)) if is_own else None

    async def keep_expiring_journals(self) -> None:
        """Remove expired journals from all the stored sessions, again and again until cancelled.

        The engine removes old journals only from a session that is used, and most never are again.
        """
        while self.location is not None and (retain := engine_state(self._engine).retain) is not None:
            with _logging_errors():
                for session_id in await ids_with_old_journals(self.location, retain):
                    with _logging_errors():
                        stored = await stored_sessions.open_existing(self.location, session_id)
                        await stored_sessions.expire_journals_if_due(stored, retain)
                    await asyncio.sleep(0)
            await asyncio.sleep(min(max(retain, 1), _SWEEP_SECONDS))

    async def _exists(self, session_id: str) -> bool:
        lines: list[bytes] = []
        await storage_at(self.location, session_id).read(lines.extend)
        return bool(lines)

    def _remember(self, session_id: str, session: Session) -> None:
        """Cache a session, and drop the least recently used while the cache is too large."""
        entries = len(session_state(session).tree.entries)
        self._open[session_id] = session, entries
        self._entries += entries
        while len(self._open) > _MAX_OPEN_SESSIONS or (
            self.location and len(self._open) > 1 and self._entries > _MAX_OPEN_ENTRIES
        ):
            self._forget(next(iter(self._open)))

    def _forget(self, session_id: str) -> Session | None:
        """Take a session out of the cache, and give it if it was there."""
        session, entries = self._open.pop(session_id, (None, 0))
        self._entries -= entries
        return session


@contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except ToolweaveError as error:
        logging.getLogger("toolweave").warning("%s", error)
