"""An engine's MCP servers, and the tasks that keep them connected."""

import asyncio
import contextvars
import os
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from toolweave_bridge.errors import UsageError
from toolweave_mcp.callbacks import Answerer, CredentialSource
from toolweave_mcp.config.entries import Entry
from toolweave_mcp.config.loading import Configured, McpConfig, load
from toolweave_mcp.config.places import PROJECT_FILE
from toolweave_mcp.config.variables import Expander
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_mcp.limiter import CallLimiter
from toolweave_mcp.naming import namespace_of
from toolweave_mcp.secrets import Secrets
from toolweave_mcp.server import Server

_CLOSING_SECONDS = 3.0
# A principal's own connections end when they have not been used for so long.
_IDLE_SECONDS = 300.0


class ServerPool:
    def __init__(
        self,
        config: McpConfig,
        *,
        workspace: str | os.PathLike[str] | None = None,
        credentials: CredentialSource | None = None,
        on_question: Answerer | None = None,
    ) -> None:
        if not all(callback is None or callable(callback) for callback in (credentials, on_question)):
            raise UsageError("`credentials` and `on_question` take functions")
        self._workspace = None if workspace is None else Path(workspace).absolute()
        self._credentials, self.on_question = credentials, on_question
        self.configured, self.files = load(config, self._workspace or Path.cwd())
        self.files += [self._workspace / PROJECT_FILE.parent] if self._workspace else []
        self.files += [Path(one.entry.env_file) for one in self.configured if one.entry and one.entry.env_file]
        self.prefixes = tuple(f"{namespace_of(one.name)}__" for one in self.configured)
        self.is_personal = any(map(self._takes_credentials, self.configured))
        self.is_open = False
        self.on_listed: Callable[[], None] = lambda: None
        self._shared = {one.name: Server(one, self, None) for one in self.configured}
        self._limiters: dict[str, CallLimiter] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def open(self) -> None:
        """Connect in the background."""
        self.is_open = True
        for one in self.configured:
            if one.problem:
                warnings.warn(one.problem, stacklevel=1)
            elif not self._takes_credentials(one):
                self._shared[one.name].start()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Each server connects when it is first needed."""
        self.is_open = True
        try:
            yield
        finally:
            await self.close()

    async def close(self) -> None:
        self.is_open = False
        # A second cancellation cuts short a goodbye that a server does not answer.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=_CLOSING_SECONDS)
        self._shared, self._limiters = {one.name: Server(one, self, None) for one in self.configured}, {}

    def servers_of(self, principal: Mapping[str, Any] | None) -> list[Server]:
        """Where the host supplies credentials, each principal has a connection and a list of tools of their own."""
        return [
            Server(one, self, principal)
            if principal is not None and self._takes_credentials(one)
            else self._shared[one.name]
            for one in self.configured
        ]

    def limiter_of(self, name: str, entry: Entry) -> CallLimiter:
        return self._limiters.get(name) or self._limiters.setdefault(name, CallLimiter(entry))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        # In a context of its own, since it outlives whichever call made it connect.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def connection_config(
        self, configured: Configured, principal: Mapping[str, Any] | None, secrets: Secrets
    ) -> ConnectionConfig:
        """It may run the entry's commands, and so block."""
        assert configured.entry
        return ConnectionConfig(
            name=configured.name,
            entry=Expander(self._workspace or Path.cwd(), secrets, runs_commands=True).entry(configured.entry),
            secrets=secrets,
            principal=principal,
            credentials=self._credentials if self._takes_credentials(configured) else None,
            on_question=self.on_question,
            idle_seconds=None if principal is None else _IDLE_SECONDS,
        )

    def _takes_credentials(self, configured: Configured) -> bool:
        entry = configured.entry
        if not (self._credentials and entry and entry.url) or configured.scope == "project":
            return False
        return entry.oauth is None and "authorization" not in map(str.lower, entry.headers)
