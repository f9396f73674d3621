"""One server as the bridge sees it: its tools, its state, and a connection that is made again when it drops."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from toolweave_bridge.errors import ToolError, ToolweaveError, describe
from toolweave_bridge.sources import SourceState
from toolweave_bridge.tools.tool import Namespace, Tool
from toolweave_mcp.backend import ListedTool
from toolweave_mcp.config.entries import ServerEntry
from toolweave_mcp.config.loading import ConfiguredServer
from toolweave_mcp.connection_config import ConnectionConfig, NeedsSignIn, logger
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

    @asynccontextmanager
    async def slot(self, *, writes: bool) -> AsyncIterator[tuple["Connection", CallSlot]]:
        """Wait until a call may start and the server is connected. The slot lasts for the block."""
        if not self.entry:
            raise ToolError(self.problem)
        if self.entry.rate:
            # Calls that were paced while it connects would all arrive at once.
            await self.ready()
        async with self._pool.limiter_of(self.name, self.entry).slot(writes=writes) as slot:
            await self.ready()
            if not (self._connection and self._connection.is_usable):
                raise ToolError(self.problem or f"The MCP server {self.name!r} is not connected")
            with self._connection.in_use():
                yield self._connection, slot

    def still_offers(self, listed: ListedTool) -> bool:
        return listed in self._offered

    async def _run_connection(self, connect_done: asyncio.Event) -> None:
        """Connect, and stay until the connection ends. The SDK is imported here, in a thread, since that is slow."""
        secrets = Secrets()
        try:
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
