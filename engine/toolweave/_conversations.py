"""The sessions of a host that serves many conversations, each known by a name."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from weakref import WeakValueDictionary

from toolweave._core import stored_sessions
from toolweave._engine import Engine, engine_state
from toolweave._sessions.session import Session, SessionAccess, session_state
from toolweave._storage.locations import StrPath, ids_with_old_journals
from toolweave_bridge.errors import StorageError, ToolweaveError, UsageError
from toolweave_bridge.values.encoding import digest_of

Principal = Mapping[str, Any] | None

# An open session holds all its entries in memory. One that is stored can be opened again.
_MAX_OPEN_SESSIONS = 1024
_MAX_OPEN_ENTRIES = 20_000
ID_LENGTH = 24
_SWEEP_SECONDS = 3600


def session_id_of(principal: Principal, name: str) -> str:
    """Derive a conversation's session id. Two principals never share one, whatever names they choose."""
    return digest_of([principal, name])[:ID_LENGTH]


class Conversations:
    """Opens sessions by id, and caches those that were used most recently.

    With no `location` they are in memory, so one that leaves the cache is lost.
    """

    def __init__(self, engine: Engine, location: StrPath | None) -> None:
        self.location = location
        self._engine = engine
        # Each with its count of entries, the least recently used first.
        self._open: dict[str, tuple[Session, int]] = {}
        self._entries = 0
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def id_of(self, principal: Principal, name: str) -> str:
        """Derive a conversation's session id. Two principals never share one, whatever names they choose."""
        return session_id_of(principal, name)

    async def check(self) -> None:
        """Raise if no session can be kept there, before a client finds out."""
        session = await self._engine.session(self.location, id=f"check-{os.urandom(8).hex()}")
        await session.delete()

    async def open(self, principal: Principal, session_id: str, *, keep: bool = True) -> Session:
        """Open or create a principal's session. With `keep`, it stays in the cache."""
        async with self._locks.setdefault(session_id, asyncio.Lock()):
            session = self._forget(session_id)
            if not session:
                session = await self._engine.session(self.location, id=session_id, principal=principal)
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
                session = Session(SessionAccess(stored, stored.header.principal))
            self._remember(session_id, session)
        try:
            yield session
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
        is_own = digest_of(stored.header.principal) == digest_of(principal)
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
