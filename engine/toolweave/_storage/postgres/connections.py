"""Connections to a database, directly or through a pooler such as PgBouncer, and a pool of them."""

import asyncio
import socket
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlencode

import asyncpg

from toolweave._storage.postgres.parameters import Parameters, context_for_system_roots, read_parameters
from toolweave._storage.urls import DatabaseUrl

_IDLE_SECONDS = 300.0
# A pooler makes up the process id that it gives its client, so only a direct connection gets a row and the setting.
# Under a stricter isolation, hosts that append at once have to try again where they could wait.
_SET_UP_IF_DIRECT = """
    SELECT set_config('default_transaction_isolation', 'read committed', false) WHERE pg_backend_pid() = {}
"""


class Connection(asyncpg.Connection):  # type: ignore[misc]
    """A connection that leaves nothing on the server between two statements, unless that server process is its own."""

    def __init__(self, protocol: object, transport: asyncio.Transport, *others: object) -> None:
        super().__init__(protocol, transport, *others)
        self.socket = transport.get_extra_info("socket")
        self.is_direct = False
        self.idle_since = 0.0
        self._described: dict[str, Any] = {}

    async def run(self, statement: str, *arguments: object) -> list[Any]:
        """Run a statement and give its rows. After its first use, that takes one round trip.

        An argument may be an array only of text. The driver would look up any other, and change a setting to do so.
        """
        if not (prepared := self._described.get(statement)):
            # With its cache off, the driver sends a statement that has no name anew with each use.
            name = f"toolweave_{len(self._described)}" if self.is_direct else ""
            prepared = self._described[statement] = await self.prepare(statement, name=name)
        rows: list[Any] = await prepared.fetch(*arguments)
        return rows


class Pool:
    """Up to `pool_size` connections, made as they are needed. The driver's own forgets what each has prepared."""

    def __init__(self, url: DatabaseUrl) -> None:
        self._url = url
        self._slots = asyncio.Semaphore(url.pool_size)
        self._open: set[Connection] = set()
        self._idle: list[Connection] = []
        self._has_connected = False

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Connection]:
        async with self._slots:
            connection = self._take_idle() or await _connect(self._url, is_first=not self._has_connected)
            self._has_connected = True
            self._open.add(connection)
            try:
                yield connection
            except (asyncpg.SerializationError, asyncpg.DeadlockDetectedError):
                self._give_back(connection)
                raise
            except BaseException:
                # Its server may have gone silent, or have become a standby.
                self._close(connection)
                raise
            self._give_back(connection)

    def close_unused(self) -> None:
        """Close the connections that have been idle for long."""
        while self._idle and self._idle[0].idle_since < time.monotonic() - _IDLE_SECONDS:
            self._close(self._idle.pop(0))

    def close(self) -> None:
        for connection in list(self._open):
            self._close(connection)

    def _take_idle(self) -> Connection | None:
        while self._idle:
            if not (connection := self._idle.pop()).is_closed():
                return connection
            self._close(connection)
        return None

    def _give_back(self, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        self._idle.append(connection)

    def _close(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.terminate()


async def _connect(url: DatabaseUrl, *, is_first: bool) -> Connection:
    """Connect to the first host that answers and is of the kind that `target_session_attrs` asks for."""
    parameters = read_parameters(url)
    given, context = dict(parameters.for_driver), None
    wanted = given.pop("target_session_attrs", "any")
    # Once runs hold leases, a silent host must leave time for the others within one.
    share = url.lease / len(parameters.hosts)
    seconds = parameters.connect_timeout or share
    if not is_first:
        seconds = min(seconds, share)
    failure: Exception | None = None
    try:
        if given.get("sslrootcert") == "system":
            context = await asyncio.to_thread(context_for_system_roots, given)
        for kind in ("standby", "any") if wanted == "prefer-standby" else (wanted,):
            for host in parameters.hosts:
                try:
                    async with asyncio.timeout(seconds):
                        connection = await _log_in(
                            url, parameters, host, given | {"target_session_attrs": kind}, context
                        )
                except (OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched) as error:
                    failure = error
                else:
                    return await _made_ready(connection, parameters)
        assert failure
        raise failure
    except FileNotFoundError:
        if missing := parameters.missing_files():
            raise FileNotFoundError(f"the file that `{missing[0]}` names is not there") from None
        raise


async def _log_in(
    url: DatabaseUrl,
    parameters: Parameters,
    host: tuple[str, int | None],
    given: dict[str, str],
    context: ssl.SSLContext | None,
) -> Connection:
    async def with_password(password: str | None) -> Connection:
        connection: Connection = await asyncpg.connect(
            f"postgresql://?{urlencode(given)}",
            host=host[0] or None,
            port=host[1],
            password=password,
            ssl=context,
            server_settings=parameters.server_settings,
            timeout=None,
            statement_cache_size=0,
            connection_class=Connection,
        )
        return connection

    try:
        return await with_password(None)
    except asyncpg.InvalidPasswordError:
        if not url.other_password:
            raise
        return await with_password(url.other_password)


async def _made_ready(connection: Connection, parameters: Parameters) -> Connection:
    """Set the socket's options, and find out whether a pooler is in between."""
    try:
        if connection.socket.family in (socket.AF_INET, socket.AF_INET6):
            for option in parameters.socket_options:
                # The system may lack the option, or refuse so large a value.
                with suppress(OSError):
                    connection.socket.setsockopt(*option)
        if not parameters.is_behind_pooler:
            status = await connection.execute(_SET_UP_IF_DIRECT.format(connection.get_server_pid()))
            connection.is_direct = status == "SELECT 1"
    except BaseException:
        connection.terminate()
        raise
    return connection
