"""One event loop's connections to one database, and the renewal of its leases."""

import asyncio
import contextvars
import os
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol

import asyncpg

from toolweave._storage.postgres.schema import set_up
from toolweave._storage.urls import DatabaseUrl
from toolweave_bridge.errors import StorageError
from toolweave_bridge.tools.secrecy import masked_text

_FAULTS = (OSError, ValueError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
# Classes of SQLSTATE that may pass: the connection, a conflict, too many connections, a restart, a failover.
_PASSING = ("08", "40", "53300", "57", "25006")
_RENEWALS_A_LEASE = 3
# Under a stricter default, hosts that append at once would fail where they should wait.
_SETTINGS = {"application_name": "toolweave", "default_transaction_isolation": "read committed"}
_RENEW = """
    UPDATE toolweave.journals SET leased_until = clock_timestamp() + $3 * interval '1 second'
    WHERE key = ANY($1) AND token = ANY($2) AND holder IS NOT NULL RETURNING token
"""


class Lease(Protocol):
    key: int
    token: int

    def renewed(self, asked_at: float) -> None: ...

    def lose(self, cause: StorageError | None = None) -> None: ...


_open: dict[tuple[asyncio.AbstractEventLoop, DatabaseUrl], "Database"] = {}


def database_at(url: DatabaseUrl) -> "Database":
    """Sessions share it, and it lasts as long as its event loop."""
    key = asyncio.get_running_loop(), url
    return _open.get(key) or _open.setdefault(key, Database(url))


class Database:
    def __init__(self, url: DatabaseUrl) -> None:
        self.url = url
        self.leases: set[Lease] = set()
        self._pool: Any = None
        self._owner = os.getpid()
        self._connecting = asyncio.Lock()
        self._keeper = asyncio.create_task(self._keep(), context=contextvars.Context())

    async def fetch(self, statement: str, *arguments: object, patience: float | None = None) -> list[Any]:
        """A database that goes away is waited for, a lease long. So every statement must be safe to send twice."""
        if os.getpid() != self._owner:
            raise StorageError(f"A forked child cannot use its parent's connections to {self.url.shown}, or its leases")
        deadline, pause = time.monotonic() + (self.url.lease if patience is None else patience), 0.02
        while True:
            try:
                async with asyncio.timeout(self.url.lease):
                    async with _borrowed(self._pool or await self._connect()) as connection:
                        rows: list[Any] = await connection.fetch(statement, *arguments)
                        return rows
            except _FAULTS as error:
                if not (self._pool and _may_pass(error) and time.monotonic() + pause < deadline):
                    cause = masked_text(str(error) or "it does not answer", self.url.secrets)
                    raise StorageError(f"Cannot use the database {self.url.shown}: {cause}") from None
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 0.5)

    async def _connect(self) -> Any:
        async with self._connecting:
            if not self._pool:
                pool = await asyncpg.create_pool(
                    self.url.for_driver,
                    min_size=0,
                    max_size=self.url.pool_size,
                    reset=_leave_as_it_is,
                    server_settings=_SETTINGS,
                )
                try:
                    async with _borrowed(pool) as connection:
                        await set_up(connection, self.url.shown)
                except BaseException:
                    pool.terminate()
                    raise
                self._pool = pool
        return self._pool

    async def _keep(self) -> None:
        key = asyncio.get_running_loop(), self.url
        try:
            while True:
                await asyncio.sleep(self.url.lease / _RENEWALS_A_LEASE)
                if leases := list(self.leases):
                    await self._renew(leases)
        finally:
            _open.pop(key, None)
            if self._pool and os.getpid() == self._owner:
                with suppress(RuntimeError):
                    self._pool.terminate()

    async def _renew(self, leases: list[Lease]) -> None:
        asked_at, keys, tokens = time.monotonic(), [one.key for one in leases], [one.token for one in leases]
        try:
            kept, cause = {row[0] for row in await self.fetch(_RENEW, keys, tokens, self.url.lease)}, None
        except StorageError as error:
            kept, cause = set(), error
        for lease in leases:
            if lease.token in kept:
                lease.renewed(asked_at)
            else:
                lease.lose(cause)


@asynccontextmanager
async def _borrowed(pool: Any) -> AsyncIterator[Any]:
    async with pool.acquire() as connection:
        try:
            yield connection
        except asyncio.CancelledError:
            # The pool would wait until the server had confirmed the cancellation, and it may have gone silent.
            connection.terminate()
            raise


def _may_pass(error: Exception) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return bool(error.sqlstate.startswith(_PASSING))
    return not isinstance(error, ValueError)


async def _leave_as_it_is(connection: object) -> None:
    """No statement here leaves state on a connection, so the pool's own reset would be a round trip wasted."""
