"""One server as the bridge sees it: its tools, its state, and a connection that is made again when it drops."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import msgspec

from toolweave_bridge.errors import ToolError, ToolweaveError, describe
from toolweave_bridge.sources import SourceState
from toolweave_bridge.tools.tool import AnswerLost, Namespace, Tool
from toolweave_mcp.backend import Admitted, ListedTool, Request, Result
from toolweave_mcp.config.loading import ConfiguredServer
from toolweave_mcp.connection_config import NeedsSignIn, TimedOut, Transient, logger
from toolweave_mcp.limiter import CallLimiter, CallSlot
from toolweave_mcp.listing import make_tools
from toolweave_mcp.secrets import Secrets
from toolweave_mcp.source import ServerOwner, Source

if TYPE_CHECKING:
    from toolweave_mcp.client.connection import Connection

# How long a server's old process is waited for, since it may hold a lock or a port that the new one needs.
_EXIT_SECONDS = 3.0


class Server(Source):
    """The `ToolSource` of one MCP server. It connects when it is needed, and keeps the tools that were last listed."""

    def __init__(self, configured: ConfiguredServer, pool: ServerOwner, principal: Mapping[str, Any] | None) -> None:
        super().__init__(configured, pool)
        self._principal, self.has_resources = principal, False
        self._offered: dict[ListedTool, Tool] = {}
        self.listed: Sequence[Mapping[str, Any]] = ()
        self._connection: Connection | None = None

    @property
    def state(self) -> SourceState:
        has_dropped = self._state == "connected" and not (self._connection and self._connection.is_usable)
        return "disconnected" if has_dropped else self._state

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
                self._fail_to_connect(cause, needs_sign_in=isinstance(error, NeedsSignIn))
        finally:
            connect_done.set()

    def _fail_to_connect(self, cause: str, *, needs_sign_in: bool) -> None:
        if needs_sign_in:
            self._fail("needs sign-in", cause)
        else:
            self._fail("failed", f"The MCP server {self.name!r} could not connect: {cause}")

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
        return failure.pause_after(tries, longest=connection.config.entry.timeout)
    if tries > 1 or isinstance(failure, TimedOut) or not connection.health.is_in_doubt:
        return None
    # A refusal may mean only that the session has expired.
    await connection.check()
    return None if connection.is_usable else 0
