"""One session in the database."""

import asyncio
import random
import time
import uuid
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from toolweave._storage.interface import EVERYTHING, ClaimedJournal, Extent, OnLines
from toolweave._storage.postgres.database import database_at
from toolweave._storage.postgres.journal import PostgresJournal
from toolweave._storage.urls import DatabaseUrl
from toolweave_bridge.errors import StorageError

_READ = """
    SELECT s.key, l.line FROM toolweave.sessions s
    LEFT JOIN toolweave.lines l ON l.session = s.key AND l.number > $2
    WHERE s.id = $1 ORDER BY l.number
"""
# $2 to $4 are what `_packed` gives.
_ADD_LINES = """
    INSERT INTO toolweave.lines
    SELECT key, before + n, substring($2::bytea FROM start::integer FOR size::integer)
    FROM moved, unnest($3::text[], $4::text[]) WITH ORDINALITY AS new (start, size, n)
    RETURNING session
"""
_CREATE = f"""
    WITH moved AS (
        INSERT INTO toolweave.sessions (id, lines) VALUES ($1, cardinality($3::text[]))
        ON CONFLICT DO NOTHING RETURNING key, 0 AS before
    ) {_ADD_LINES}
"""
# It adds nothing unless the session has as many lines as this host has seen, and the claim, if any, still stands.
_APPEND = f"""
    WITH moved AS (
        UPDATE toolweave.sessions SET lines = lines + cardinality($3::text[]), modified = now()
        WHERE key = $1 AND lines = $5
        AND ($6::bigint IS NULL OR EXISTS (SELECT FROM toolweave.journals WHERE key = $6 AND token = $7 FOR SHARE))
        RETURNING key, $5::bigint AS before
    ) {_ADD_LINES}
"""
_IS_HELD = "SELECT FROM toolweave.journals WHERE key = $1 AND token = $2"
# The holder lets a try whose answer was lost be made again.
_CLAIM = """
    INSERT INTO toolweave.journals AS j (session, name, token, holder, leased_until)
    VALUES ($1, $2, nextval('toolweave.tokens'), $3, clock_timestamp() + $4 * interval '1 second')
    ON CONFLICT (session, name) DO UPDATE
    SET token = excluded.token, holder = $3, leased_until = excluded.leased_until
    WHERE j.holder IS NULL OR j.holder = $3 OR j.leased_until < clock_timestamp()
    RETURNING key, token, size
"""
_REVOKE = """
    UPDATE toolweave.journals SET token = nextval('toolweave.tokens'), holder = NULL, leased_until = NULL
    WHERE session = $1 AND name = $2
"""
_IS_CLAIMED = "SELECT FROM toolweave.journals WHERE session = $1 AND name = $2 AND leased_until >= clock_timestamp()"
_JOURNALS = "SELECT name, size, modified FROM toolweave.journals WHERE session = $1"
_READ_JOURNAL = """
    SELECT substring(
        c.data FROM (greatest($3 - c.start, 0) + 1)::integer
        FOR (least($4 - c.start, length(c.data)) - least(greatest($3 - c.start, 0), length(c.data)))::integer
    )
    FROM toolweave.journals j LEFT JOIN toolweave.chunks c ON c.journal = j.key AND c.start < $4::bigint
    AND c.start >= (SELECT max(start) FROM toolweave.chunks WHERE journal = j.key AND start <= $3::bigint)
    WHERE j.session = $1 AND j.name = $2 ORDER BY c.start
"""
_EXISTING_JOURNALS = """
    SELECT s.id, j.name FROM unnest($1::text[], $2::text[]) AS wanted (id, name)
    JOIN toolweave.sessions s ON s.id = wanted.id
    JOIN toolweave.journals j ON j.session = s.key AND j.name = wanted.name
"""
# A shared document is the one line of a row whose id no session can have. A table of its own would need a migration,
# for which a host may lack the right.
_SHARED_PREFIX = ".shared/"
_WRITE_SHARED = """
    WITH owner AS (
        INSERT INTO toolweave.sessions (id, lines) VALUES ($1, 1)
        ON CONFLICT (id) DO UPDATE SET modified = now() RETURNING key
    )
    INSERT INTO toolweave.lines SELECT key, 1, $2::bytea FROM owner
    ON CONFLICT (session, number) DO UPDATE SET line = excluded.line
"""
_SWAP_SHARED = """
    UPDATE toolweave.lines SET line = $3::bytea
    WHERE session = (SELECT key FROM toolweave.sessions WHERE id = $1) AND number = 1 AND line = $2::bytea
    RETURNING number
"""
_SESSIONS = {
    "all": "SELECT id, modified FROM toolweave.sessions WHERE id NOT LIKE '.%' ORDER BY modified DESC LIMIT $1",
    "unfinished": """
        SELECT id, modified FROM toolweave.sessions WHERE key IN (
            SELECT session FROM toolweave.journals
            WHERE NOT finished AND size > 0 AND name NOT LIKE '%.%' AND coalesce(leased_until < now(), true)
        ) ORDER BY modified LIMIT $1
    """,
    "older": """
        SELECT id, modified FROM toolweave.sessions WHERE key IN (
            SELECT session FROM toolweave.journals
            WHERE finished AND name NOT LIKE '%.%' AND modified < now() - $1 * interval '1 second'
        )
    """,
}


async def find_sessions(url: DatabaseUrl, which: str, bound: float | None = None) -> dict[str, float]:
    """Give when each session was modified, by its id.

    `which` is `all`, `unfinished` or `older`. `bound` is how many at most, or for `older` an age in seconds.
    """
    return {row[0]: row[1].timestamp() for row in await database_at(url).fetch(_SESSIONS[which], bound)}


async def find_headers(url: DatabaseUrl, which: str) -> list[tuple[str, float, bytes]]:
    """Give the id, the time of modification and the first line of `all` or the `unfinished` sessions, newest first."""
    statement = f"""
        SELECT id, found.modified, line FROM ({_SESSIONS[which]}) AS found JOIN toolweave.sessions s USING (id)
        JOIN toolweave.lines ON session = s.key AND number = 1 ORDER BY found.modified DESC
    """
    return [(row[0], row[1].timestamp(), row[2]) for row in await database_at(url).fetch(statement, None)]


async def find_journals(url: DatabaseUrl, wanted: Sequence[tuple[str, str]]) -> set[tuple[str, str]]:
    """Give those of the journals that exist. Each is a session's id and a name."""
    ids, names = [session_id for session_id, _ in wanted], [name for _, name in wanted]
    return set(map(tuple, await database_at(url).fetch(_EXISTING_JOURNALS, ids, names)))


def _packed(lines: Sequence[bytes]) -> tuple[bytes, list[str], list[str]]:
    """Give the lines in one piece, with the start and size of each, since an array may hold only text."""
    sizes = [len(line) for line in lines]
    return b"".join(lines), list(map(str, accumulate(sizes[:-1], initial=1))), list(map(str, sizes))


class PostgresStorage:
    """A `Storage` in PostgreSQL, which many hosts may share."""

    is_lasting = True

    def __init__(self, url: DatabaseUrl, session_id: str) -> None:
        self.location = f"{url.shown}#{session_id}"
        self._url, self._id = url, session_id
        # Of the session's row, once it is known to exist.
        self._key: int | None = None
        # How many lines have been passed on.
        self._line_count = 0
        # Lines must be passed on in order, and this host's own appends need not race each other.
        self._lock = asyncio.Lock()

    async def locate(self) -> None:
        """Find the session without reading it, which is enough for reading its journals."""
        rows = await self._fetch("SELECT key FROM toolweave.sessions WHERE id = $1", self._id)
        self._key = rows[0][0] if rows else None

    async def read(self, on_lines: OnLines) -> None:
        async with self._lock:
            await self._read_new(on_lines)

    async def append(
        self,
        on_lines: OnLines,
        compose: Callable[[], Sequence[bytes]],
        *,
        durable: bool = False,
        claim: ClaimedJournal | None = None,
    ) -> None:
        """Append as `Storage.append` says. Whoever loses a race composes again, on top of what the winner added."""
        lease = claim if isinstance(claim, PostgresJournal) else None
        try:
            async with self._lock:
                await self._read_new(on_lines)
                while (lines := list(compose())) and not await self._try_to_add(lines, on_lines, lease):
                    await asyncio.sleep(random.uniform(0, 0.002))
        except StorageError as error:
            # The run ends, and can be resumed. Its script must not get this error and fail for good.
            if lease:
                lease.lose(error)
            raise

    async def delete(self) -> None:
        await self._fetch("DELETE FROM toolweave.sessions WHERE key = $1", self._key)

    async def journals(self) -> dict[str, Extent]:
        return {name: Extent(size, at.timestamp()) for name, size, at in await self._fetch(_JOURNALS, self._key)}

    async def claim(self, name: str) -> ClaimedJournal | None:
        asked_at = time.monotonic()
        if not (rows := await self._fetch(_CLAIM, self._key, name, uuid.uuid4(), self._url.lease)):
            return None
        key, token, size = rows[0]
        return PostgresJournal(database_at(self._url), self.journal_location(name), key, token, size, asked_at)

    async def revoke(self, name: str) -> None:
        await self._fetch(_REVOKE, self._key, name)

    async def is_claimed(self, name: str) -> bool:
        return bool(await self._fetch(_IS_CLAIMED, self._key, name))

    async def read_journal(self, name: str, start: int = 0, size: int = EVERYTHING) -> bytes | None:
        rows = await self._fetch(_READ_JOURNAL, self._key, name, start, start + size)
        return b"".join(row[0] or b"" for row in rows) if rows else None

    async def remove_journal(self, name: str) -> None:
        await self._fetch("DELETE FROM toolweave.journals WHERE session = $1 AND name = $2", self._key, name)

    def journal_location(self, name: str) -> str:
        return f"the journal {name} of {self.location}"

    async def read_shared(self, name: str) -> bytes | None:
        rows = await self._fetch(_READ, _SHARED_PREFIX + name, 0)
        return rows[0][1] if rows else None

    async def write_shared(self, name: str, data: bytes) -> None:
        await self._fetch(_WRITE_SHARED, _SHARED_PREFIX + name, data)

    async def swap_shared(self, name: str, old: bytes | None, new: bytes) -> bool:
        if old is None:
            swapped = await self._fetch(_CREATE, _SHARED_PREFIX + name, *_packed([new]))
        else:
            swapped = await self._fetch(_SWAP_SHARED, _SHARED_PREFIX + name, old, new)
        # It may be there already, from a try whose answer was lost.
        return bool(swapped) or await self.read_shared(name) == new

    async def _fetch(self, statement: str, *arguments: object) -> list[Any]:
        return await database_at(self._url).fetch(statement, *arguments)

    async def _read_new(self, on_lines: OnLines) -> list[bytes]:
        """Pass on the lines that were added since the last read, and give them too."""
        rows = await self._fetch(_READ, self._id, self._line_count)
        key = rows[0][0] if rows else None
        if self._key not in (None, key):
            raise StorageError(f"{self.location} was deleted or replaced while it was open. Open it again")
        self._key = key
        if lines := [line for _, line in rows if line is not None]:
            on_lines(lines)
            self._line_count += len(lines)
        return lines

    async def _try_to_add(self, lines: list[bytes], on_lines: OnLines, lease: PostgresJournal | None) -> bool:
        """Add lines, and say whether they are in. If another host was first, pass on its lines instead."""
        if self._key is None:
            added = await self._fetch(_CREATE, self._id, *_packed(lines))
        else:
            fence = (lease.key, lease.token) if lease else (None, None)
            added = await self._fetch(_APPEND, self._key, *_packed(lines), self._line_count, *fence)
        if added:
            self._key = added[0][0]
            on_lines(lines)
            self._line_count += len(lines)
            return True
        # They may be there already, from a try whose answer was lost.
        new = await self._read_new(on_lines)
        if new[: len(lines)] == lines:
            return True
        if lease and not await self._fetch(_IS_HELD, lease.key, lease.token):
            lease.lose()
            lease.check_claim()
        if not new:
            raise StorageError(f"{self.location} has fewer lines than it had, as after a restore. Open it again")
        return False
