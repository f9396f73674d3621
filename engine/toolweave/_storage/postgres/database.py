"""One event loop's connections to one database, and the renewal of its leases."""

import asyncio
import contextvars
import os
import random
import time
from contextlib import suppress
from typing import Any, Protocol

import asyncpg

from toolweave._storage.postgres.connections import Pool
from toolweave._storage.postgres.parameters import read_parameters
from toolweave._storage.postgres.schema import set_up
from toolweave._storage.urls import DatabaseUrl
from toolweave_bridge.errors import StorageError
from toolweave_bridge.tools.secrecy import masked_text

_FAULTS = (OSError, ValueError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
# Classes of SQLSTATE that are transient: the connection, a conflict, too many connections, a restart, a failover.
_TRANSIENT_STATES = ("08", "40", "53300", "57", "25006")
_RENEWALS_PER_LEASE = 3
_RENEW = """
    UPDATE toolweave.journals SET leased_until = clock_timestamp() + $3 * interval '1 second'
    WHERE key = ANY($1::text[]::bigint[]) AND token = ANY($2::text[]::bigint[]) AND holder IS NOT NULL RETURNING token
"""


class Lease(Protocol):
    """A claim on a journal's row, which runs out unless it is renewed. `token` is new for each claim."""

    key: int
    token: int

    def renewed(self, asked_at: float) -> None:
        """Note that the database renewed it, on a request that was sent at this monotonic time."""

    def lose(self, cause: StorageError | None = None) -> None:
        """Note that it has run out or cannot be renewed, so that nothing more is written under it."""


_databases: dict[tuple[asyncio.AbstractEventLoop, DatabaseUrl], "Database"] = {}


def database_at(url: DatabaseUrl) -> "Database":
    """Give this event loop's `Database` for a URL. Sessions share it, and it lasts as long as the loop."""
    key = asyncio.get_running_loop(), url
    return _databases.get(key) or _databases.setdefault(key, Database(url))


class Database:
    """A pool of connections, and a task that renews the leases in `leases`."""

    def __init__(self, url: DatabaseUrl) -> None:
        self.url = url
        self.leases: set[Lease] = set()
        self._pool = Pool(url)
        self._is_set_up = False
        self._owner = os.getpid()
        self._setting_up = asyncio.Lock()
        self._renewer = asyncio.Task(self._keep_leases(), context=contextvars.Context())

    async def fetch(self, statement: str, *arguments: object, patience: float | None = None) -> list[Any]:
        """Run a statement and give its rows. It may be sent twice, so that must be safe.

        A database that goes away is waited for: `patience` seconds, or by default the length of a lease.
        """
        if os.getpid() != self._owner:
            raise StorageError(f"A forked child cannot use its parent's connections to {self.url.shown}, or its leases")
        deadline = time.monotonic() + (self.url.lease if patience is None else patience)
        pause = 0.02
        while True:
            try:
                if not self._is_set_up:
                    await self._set_up()
                async with asyncio.timeout(self.url.lease), self._pool.borrow() as connection:
                    return await connection.run(statement, *arguments)
            except _FAULTS as error:
                if not (self._is_set_up and _is_transient(error) and time.monotonic() + pause < deadline):
                    cause = masked_text(_cause_of(error), self.url.secrets)
                    raise StorageError(f"Cannot use the database {self.url.shown}: {cause}") from None
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 0.5)

    async def _set_up(self) -> None:
        """Connect for the first time, and see that the tables are there. A server may take long to wake from sleep."""
        parameters = read_parameters(self.url)
        seconds = self.url.lease + (parameters.connect_timeout or 0) * len(parameters.hosts)
        async with asyncio.timeout(seconds), self._setting_up:
            if not self._is_set_up:
                async with self._pool.borrow() as connection:
                    await set_up(connection, self.url.shown)
                self._is_set_up = True

    async def _keep_leases(self) -> None:
        """Renew the leases until the event loop ends, and then close the connections."""
        key = asyncio.get_running_loop(), self.url
        try:
            while True:
                await asyncio.sleep(self.url.lease / _RENEWALS_PER_LEASE)
                self._pool.close_unused()
                if leases := list(self.leases):
                    await self._renew(leases)
        finally:
            _databases.pop(key, None)
            if os.getpid() == self._owner:
                with suppress(RuntimeError):
                    self._pool.close()

    async def _renew(self, leases: list[Lease]) -> None:
        asked_at = time.monotonic()
        keys = [str(lease.key) for lease in leases]
        tokens = [str(lease.token) for lease in leases]
        kept: set[int] = set()
        cause = None
        try:
            kept = {row[0] for row in await self.fetch(_RENEW, keys, tokens, self.url.lease)}
        except StorageError as error:
            cause = error
        for lease in leases:
            if lease.token in kept:
                lease.renewed(asked_at)
            else:
                lease.lose(cause)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return bool(error.sqlstate.startswith(_TRANSIENT_STATES))
    return not isinstance(error, ValueError)


def _cause_of(error: Exception) -> str:
    """Say what went wrong, with advice where the server's own words leave the cure unclear."""
    cause = str(error) or "it does not answer"
    if "unsupported startup parameter" in cause:
        return f"{cause}. The pooler refuses it, so take it out of the URL or PGOPTIONS, or set it with ALTER ROLE"
    if "unrecognized configuration parameter" in cause:
        return f"{cause}. A URL takes libpq's parameters and the server's settings, and this is neither"
    return cause
