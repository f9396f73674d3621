"""What an MCP server and an HTTP API have in common: a state, and tools that are loaded when they are needed."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from toolweave_bridge.sources import SourceState
from toolweave_bridge.tools.tool import Namespace, Tool
from toolweave_mcp.config.entries import ServerEntry
from toolweave_mcp.config.loading import ConfiguredServer
from toolweave_mcp.connection_config import ConnectionConfig, logger
from toolweave_mcp.limiter import CallLimiter
from toolweave_mcp.secrets import Secrets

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


class Source(ABC):
    """The `ToolSource` of one entry of the configuration."""

    def __init__(self, configured: ConfiguredServer, pool: ServerOwner) -> None:
        self.name, self.entry, self.problem = configured.name, configured.entry, configured.problem
        self.namespace = Namespace(configured.namespace, self.entry.description if self.entry else "")
        self.prefix = f"{self.namespace.name}__"
        self.tools: Sequence[Tool] = ()
        self.instructions = ""
        self.skipped: Sequence[str] = ()
        self.exposures = frozenset({self.entry.exposure, *self.entry.tool_exposure.values()} if self.entry else ())
        self.secret_names = frozenset(self.entry.secret if self.entry else ())
        self._configured, self._pool = configured, pool
        self._state: SourceState
        if self.entry:
            self._state = "connecting"
        elif self.problem:
            self._state = "invalid"
        else:
            self._state = "disabled"
            self.problem = f"{configured.label} is disabled"
        # Of the latest try to connect. It is set once that has succeeded or failed.
        self._connect_done: asyncio.Event | None = None
        self._first_began = self._failed_at = float("-inf")

    @property
    def state(self) -> SourceState:
        return self._state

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

    @abstractmethod
    async def _run_connection(self, connect_done: asyncio.Event) -> None:
        """Connect, set the event whether or not that succeeded, and stay until the connection ends."""

    def _fail(self, state: SourceState, problem: str) -> None:
        self._state, self.problem, self._failed_at = state, problem, time.monotonic()
        logger.warning("%s", problem)
