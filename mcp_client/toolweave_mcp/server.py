"""One server as the bridge sees it: its tools, its state, and a connection that is made again when it drops."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from toolweave_bridge.errors import ToolError, ToolweaveError, describe
from toolweave_bridge.sources import SourceState
from toolweave_bridge.tools.tool import AnswerLost, Namespace, Tool
from toolweave_mcp.backend import Admitted, ListedTool, Request, Result
from toolweave_mcp.config.entries import ServerEntry
from toolweave_mcp.config.loading import ConfiguredServer
from toolweave_mcp.connection_config import ConnectionConfig, NeedsSignIn, Throttled, TimedOut, Transient, logger
from toolweave_mcp.limiter import CallLimiter, CallSlot
from toolweave_mcp.listing import make_tools
from toolweave_mcp.naming import namespace_of
from toolweave_mcp.secrets import Secrets

if TYPE_CHECKING:
    from toolweave_mcp.client.connection import Connection

# How long after a server first began to connect its tools are still waited for.
_FIRST_CONNECTION_SECONDS = 10.0
# After a failure: until a call that names the server tries again, and until a search or a prompt does.
_CALL_PAUSE, _BACKGROUND_PAUSE = 1.0, 30.0
_FIRST_RETRY_PAUSE, _MAX_THROTTLED_TRIES = 0.2, 5
# How long a server's old process is waited for, since it may hold a lock or a port that the new one needs.
_EXIT_SECONDS = 3.0


class ServerOwner(Protocol):
    """What a server needs of the pool that it is in."""

    is_open: bool
    on_listed: Callable[[], None]

    def spawn(self, work: Coroutine[Any, Any, None]) -> None: ...

    def limiter_of(self, name: str, entry: ServerEntry) -> CallLimiter: ...

    def connection_config(
        self, configured: ConfiguredServer, principal: Mapping[str, Any] | None, secrets: Secrets
    ) -> ConnectionConfig: ...


class Server:
    """The `ToolSource` of one MCP server. It connects when it is needed, and keeps the tools that were last listed."""

    def __init__(self, configured: ConfiguredServer, pool: ServerOwner, principal: Mapping[str, Any] | None) -> None:
        self.name, self.entry, self.problem = configured.name, configured.entry, configured.problem
        self.namespace = Namespace(namespace_of(self.name), self.entry.description if self.entry else "")
        self.prefix = f"{self.namespace.name}__"
        self.tools: Sequence[Tool] = ()
        self.instructions, self.has_resources = "", False
        self.exposures = frozenset({self.entry.exposure, *self.entry.tool_exposure.values()} if self.entry else ())
        self.secret_names = frozenset(self.entry.secret if self.entry else ())
        self._configured, self._pool, self._principal = configured, pool, principal
        self._state: SourceState
        if self.entry:
            self._state = "connecting"
        elif self.problem:
            self._state = "invalid"
        else:
            self._state = "disabled"
            self.problem = f"The MCP server {self.name!r} is disabled"
        self._offered: dict[ListedTool, Tool] = {}
        self.listed: Sequence[Mapping[str, Any]] = ()
        self._connection: Connection | None = None
        # Of the latest try to connect. It is set once that has succeeded or failed.
        self._connect_done: asyncio.Event | None = None
        self._first_began = self._failed_at = float("-inf")

    @property
    def state(self) -> SourceState:
        has_dropped = self._state == "connected" and not (self._connection and self._connection.is_usable)
        return "disconnected" if has_dropped else self._state

    def start(self, pause: float = 0.0) -> None:
        """Begin to connect, unless that is done, is under way, or failed less than `pause` seconds ago."""
        is_due = self.state != "connected" and time.monotonic() - self._failed_at >= pause
        is_connecting = self._connect_done is not None and not self._connect_done.is_set()
        if self.entry and self._pool.is_open and is_due and not is_connecting:
            if not self._connect_done:
                self._first_began = time.monotonic()
            self._connect_done = asyncio.Event()
            self._pool.spawn(self._run_connection(self._connect_done))

    async def ready(self) -> None:
        """Connect if need be, and return once that has succeeded or failed."""
        # A sign-in may have just happened, and asking again is cheap.
        self.start(0 if self._state == "needs sign-in" else _CALL_PAUSE)
        if self._connect_done:
            await self._connect_done.wait()

    async def wait_for_tools(self) -> None:
        """Wait briefly for a first connection, so that one slow server cannot hold up the rest."""
        if not self.tools:
            self.start(_BACKGROUND_PAUSE)
        if self._connect_done and not self._connect_done.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._connect_done.wait(), self._first_began + _FIRST_CONNECTION_SECONDS - time.monotonic()
                )

    def slot(self, listed: ListedTool | None = None) -> "_Admission":
        """Give a block that begins once a call may start and the server is connected. No tool means a read."""
        if not self.entry:
            raise ToolError(self.problem)
        return _Admission(self, self._pool.limiter_of(self.name, self.entry), listed, CallSlot())

    async def admit(self, limiter: CallLimiter, listed: ListedTool | None, slot: CallSlot) -> "Connection":
        """Wait for the server's other writes, its rate and a working connection. Give that."""
        if writes := bool(listed and listed.writes):
            await limiter.wait_for_writes(slot)
        connection = self._connection
        # Asked again after each wait. Calls that were paced while it connects again would all arrive at once.
        while not (connection and connection.is_ready(writes) and (slot.turn or not limiter.has_rate)):
            slot.end_turn(is_sent=False)
            connection = await self._working_connection(writes)
            await limiter.take_turn(slot)
        if listed and listed not in self._offered:
            raise ToolError(f"The MCP server {self.name!r} has withdrawn or changed {listed.name}")
        return connection

    async def _working_connection(self, writes: bool) -> "Connection":
        """Give a connection that is believed to work, once the server takes requests. Make a new one if need be."""
        if connection := self._connection:
            while (pause := connection.health.not_before - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            await connection.check(before_write=writes)
        await self.ready()
        if not (self._connection and self._connection.is_usable):
            raise ToolError(self.problem or f"The MCP server {self.name!r} is not connected")
        return self._connection

    async def send(self, request: Request[Result], admitted: Admitted, *, may_repeat: bool, tries: int = 1) -> Result:
        """Make a request in the slot that it was admitted to. If it `may_repeat`, some failures are tried again."""
        connection, slot = admitted
        if slot.turn:
            slot.end_turn(is_sent=True)
        try:
            return await request(connection)
        except asyncio.CancelledError:
            slot.is_unanswered = connection.is_usable
            raise
        except ToolError as failure:
            slot.is_unanswered = connection.is_usable and isinstance(failure, AnswerLost)
            if not may_repeat or (pause := await _pause_after(failure, connection, tries)) is None:
                raise
        await asyncio.sleep(pause)
        async with self.slot() as readmitted:
            return await self.send(request, readmitted, may_repeat=True, tries=tries + 1)

    async def _run_connection(self, connect_done: asyncio.Event) -> None:
        """Connect, and stay until the connection ends. The SDK is imported here, in a thread, since that is slow."""
        secrets = Secrets()
        try:
            if self._connection and self._connection.process:
                await self._connection.process.has_exited_within(_EXIT_SECONDS)
            config = await asyncio.to_thread(self._pool.connection_config, self._configured, self._principal, secrets)
            opening = await asyncio.to_thread(import_module, "toolweave_mcp.client.opening")
            await opening.run_connection(config, partial(self._on_tools, connect_done))
        except Exception as error:
            cause = secrets.mask(str(error) if isinstance(error, ToolweaveError) else describe(error))
            if connect_done.is_set():
                logger.warning("[%s] the connection ended: %s", self.name, cause)
            else:
                self._fail(cause, needs_sign_in=isinstance(error, NeedsSignIn))
        finally:
            connect_done.set()

    def _fail(self, cause: str, *, needs_sign_in: bool) -> None:
        self._state = "needs sign-in" if needs_sign_in else "failed"
        self._failed_at = time.monotonic()
        self.problem = cause if needs_sign_in else f"The MCP server {self.name!r} could not connect: {cause}"
        logger.log(logging.WARNING, "%s", self.problem)

    def _on_tools(
        self, connect_done: asyncio.Event, connection: "Connection", listed: Sequence[Mapping[str, Any]]
    ) -> None:
        """Take up a connection and its tools: once it has connected, and again whenever its list changes."""
        assert self.entry
        if connect_done is not self._connect_done:
            return
        if (earlier := self._connection) and earlier is not connection:
            connection.is_restart, connection.health.not_before = not self.entry.url, earlier.health.not_before
        self._connection = connection
        self._state = "connected"
        self.problem = None
        self.instructions, self.has_resources = connection.instructions, connection.has_resources
        if listed != self.listed or not listed:
            first_line = self.instructions.strip().partition("\n")[0].lstrip("# ")[:1000]
            self.namespace = Namespace(self.namespace.name, self.entry.description or first_line)
            self._offered = make_tools(listed, self.entry, self)
            self.tools, self.listed = tuple(self._offered.values()), listed
            self._pool.on_listed()
        connect_done.set()


class _Admission(msgspec.Struct):
    """The block of `Server.slot`. It holds the call's slot, and keeps its connection from closing."""

    server: Server
    limiter: CallLimiter
    listed: ListedTool | None
    slot: CallSlot
    connection: "Connection | None" = None

    async def __aenter__(self) -> Admitted:
        try:
            self.connection = await self.server.admit(self.limiter, self.listed, self.slot)
        except BaseException:
            self.limiter.release(self.slot)
            raise
        self.connection.begin_use()
        return self.connection, self.slot

    async def __aexit__(self, *_: object) -> None:
        assert self.connection
        self.connection.end_use()
        self.limiter.release(self.slot)


async def _pause_after(failure: ToolError, connection: "Connection", tries: int) -> float | None:
    """Give the seconds after which a read that has failed so often is sent again, or None if it is not."""
    if isinstance(failure, Transient):
        is_told_to_wait = isinstance(failure, Throttled) or failure.retry_after is not None
        pause = max(failure.retry_after or 0, _FIRST_RETRY_PAUSE * 2.0 ** (tries - 1))
        has_tries_left = tries < (_MAX_THROTTLED_TRIES if is_told_to_wait else 2)
        return pause if has_tries_left and pause <= connection.config.entry.timeout else None
    if tries > 1 or isinstance(failure, TimedOut) or not connection.health.is_in_doubt:
        return None
    # A refusal may mean only that the session has expired.
    await connection.check()
    return None if connection.is_usable else 0
