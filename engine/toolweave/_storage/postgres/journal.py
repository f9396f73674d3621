"""A journal under a lease. Each append names the lease's token, and the database refuses one that is stale."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from toolweave._storage.interface import Chunks
from toolweave._storage.postgres.database import Database
from toolweave_bridge.errors import StorageError

_BATCH_BYTES = 8 << 20
# The size may be the new one already, if the answer to an earlier try was lost.
_APPEND = """
    WITH held AS (
        UPDATE toolweave.journals
        SET size = $3::bigint + length($4::bytea), modified = now(), finished = false,
            leased_until = clock_timestamp() + $5 * interval '1 second'
        WHERE key = $1 AND token = $2 AND holder IS NOT NULL AND size IN ($3::bigint, $3::bigint + length($4::bytea))
        RETURNING key
    ), added AS (
        INSERT INTO toolweave.chunks SELECT key, $3::bigint, $4::bytea FROM held ON CONFLICT DO NOTHING
    )
    SELECT FROM held
"""
_RELEASE = """
    UPDATE toolweave.journals SET holder = NULL, leased_until = NULL, finished = finished OR $3
    WHERE key = $1 AND token = $2
"""


class PostgresJournal:
    """The `ClaimedJournal` of a `PostgresStorage`, and its `Lease`. A task sends what is appended, in batches."""

    is_kept_at_once = False

    def __init__(self, database: Database, location: str, key: int, token: int, size: int, asked_at: float) -> None:
        self.key, self.token, self.size = key, token, size
        self._database, self._location = database, location
        self._held_until = asked_at + database.url.lease
        self._sent_size = size
        self._unsent: deque[bytes] = deque()
        self._sending: asyncio.Task[None] | None = None
        self._failure: StorageError | None = None
        database.leases.add(self)

    def append(self, chunks: Chunks) -> None:
        self._raise_failure()
        data = b"".join(chunks)
        self._unsent.append(data)
        self.size += len(data)
        if not self._sending:
            self._sending = asyncio.Task(self._send_all())

    async def sync(self) -> None:
        while self._sending:
            await asyncio.shield(self._sending)
        self._raise_failure()

    def check_claim(self) -> None:
        """Raise if the lease has run out by this host's clock, which began to count before the database's did."""
        if time.monotonic() >= self._held_until:
            self.lose()
        self._raise_failure()

    def rest(self) -> None:
        """Do nothing, since it holds no descriptor."""

    async def wake(self) -> None:
        pass

    async def close(self, *, is_finished: bool = False) -> None:
        await asyncio.shield(self._release(is_finished))

    def renewed(self, asked_at: float) -> None:
        self._held_until = max(self._held_until, asked_at + self._database.url.lease)

    def lose(self, cause: StorageError | None = None) -> None:
        self._database.leases.discard(self)
        lost = StorageError(f"This host's lease on {self._location} has run out, so it may do no more of that run")
        self._failure = self._failure or cause or lost

    def _raise_failure(self) -> None:
        if self._failure:
            raise StorageError(*self._failure.args)

    async def _send_all(self) -> None:
        try:
            while self._unsent and not self._failure:
                await self._send(self._next_batch())
        except StorageError as error:
            self.lose(error)
        finally:
            self._sending = None

    def _next_batch(self) -> bytes:
        batch, size = [], 0
        while self._unsent and size < _BATCH_BYTES:
            batch.append(self._unsent.popleft())
            size += len(batch[-1])
        return b"".join(batch)

    async def _send(self, data: bytes) -> None:
        asked_at = time.monotonic()
        start = self._sent_size
        if not await self._database.fetch(_APPEND, self.key, self.token, start, data, self._database.url.lease):
            self.lose()
        self._sent_size += len(data)
        self.renewed(asked_at)

    async def _release(self, is_finished: bool) -> None:
        """Send what is left, and end the lease. If the database cannot be told, the lease runs out by itself."""
        with suppress(StorageError):
            await self.sync()
        self._database.leases.discard(self)
        with suppress(StorageError):
            is_whole = not self._failure
            await self._database.fetch(
                _RELEASE, self.key, self.token, is_finished and is_whole, patience=None if is_whole else 0
            )
