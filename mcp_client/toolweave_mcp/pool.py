"""An engine's MCP servers and HTTP APIs, and the tasks that keep them connected."""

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
from toolweave_mcp.config.entries import ApiEntry, ServerEntry
from toolweave_mcp.config.loading import ConfiguredServer, McpConfig, load
from toolweave_mcp.config.places import PROJECT_FILE
from toolweave_mcp.config.variables import Expander
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_mcp.limiter import CallLimiter
from toolweave_mcp.sdk import sdk_problem
from toolweave_mcp.secrets import Secrets
from toolweave_mcp.server import Server
from toolweave_mcp.source import Source

_CLOSE_SECONDS = 3.0
# A principal's own connections end when they have not been used for so long.
_IDLE_SECONDS = 300.0


class ServerPool:
    """Loads the configuration, and holds a `Source` for each entry in it and the tasks of their connections."""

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
        self._check_sdk()
        # `files` are kept from the workspace tools.
        if self._workspace:
            self.files.append(self._workspace / PROJECT_FILE.parent)
        self.prefixes = tuple(f"{one.namespace}__" for one in self.configured)
        # Whether some server has a connection for each principal.
        self.is_personal = any(map(self._is_personal, self.configured))
        self.is_open = False
        self.on_listed: Callable[[], None] = lambda: None
        self._shared = self._new_sources()
        self._limiters: dict[str, CallLimiter] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def _new_sources(self) -> dict[str, Source]:
        return {one.name: _api_source(one, self) if one.is_api else Server(one, self, None) for one in self.configured}

    def _check_sdk(self) -> None:
        """If the SDK cannot be used, refuse servers that the host named, and switch off those of the usual files.

        The usual files serve every environment, so they must not keep Python tools from working in this one.
        """
        enabled = [one for one in self.configured if one.entry and not one.is_api]
        if enabled and (problem := sdk_problem()):
            if any(one.scope in ("file", "program") for one in enabled):
                raise UsageError(problem)
            for one in enabled:
                one.entry, one.problem = None, problem

    def open(self) -> None:
        """Begin to connect the shared servers in the background, and warn of those that cannot be used."""
        self.is_open = True
        for problem in dict.fromkeys(one.problem for one in self.configured if one.problem):
            warnings.warn(problem, stacklevel=1)
        for one in self.configured:
            if not (one.problem or self._is_personal(one)):
                self._shared[one.name].start()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Keep the pool open during the block. Each server connects when it is first needed."""
        self.is_open = True
        try:
            yield
        finally:
            await self.close()

    async def close(self) -> None:
        """End every connection. The pool can be opened again."""
        self.is_open = False
        # A second cancellation cuts short a goodbye that a server does not answer.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)
        self._shared = self._new_sources()
        self._limiters = {}

    def servers_of(self, principal: Mapping[str, Any] | None) -> list[Source]:
        """Give the servers as a principal has them.

        Where the host supplies credentials, each principal has a connection and a list of tools of their own.
        """
        servers: list[Source] = []
        for configured in self.configured:
            if principal is not None and self._is_personal(configured):
                servers.append(Server(configured, self, principal))
            else:
                servers.append(self._shared[configured.name])
        return servers

    def limiter_of(self, name: str, entry: ServerEntry) -> CallLimiter:
        """Give a server's limiter, which all its principals share."""
        return self._limiters.get(name) or self._limiters.setdefault(name, CallLimiter(entry))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a connection's task until it ends or the pool closes."""
        # In a context of its own, since it outlives whichever call made it connect.
        task = asyncio.Task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def connection_config(
        self, configured: ConfiguredServer, principal: Mapping[str, Any] | None, secrets: Secrets
    ) -> ConnectionConfig:
        """Expand a server's entry for a new connection. It may run the entry's commands, and so block."""
        assert configured.entry
        return ConnectionConfig(
            name=configured.name,
            entry=Expander(self._workspace or Path.cwd(), secrets, runs_commands=True).entry(configured.entry),
            secrets=secrets,
            server_object=configured.server_object,
            principal=principal,
            credentials=self._credentials if self._takes_credentials(configured) else None,
            on_question=self.on_question,
            idle_seconds=None if principal is None else _IDLE_SECONDS,
        )

    def _is_personal(self, configured: ConfiguredServer) -> bool:
        """Say whether each principal connects anew. An API's tools are shared, and each call asks for its token."""
        return not configured.is_api and self._takes_credentials(configured)

    def _takes_credentials(self, configured: ConfiguredServer) -> bool:
        """Say whether the host's `credentials` serve a server. They never go to one that a project names."""
        entry = configured.entry
        if not (self._credentials and entry and entry.url) or configured.scope == "project":
            return False
        if isinstance(entry, ApiEntry) and entry.security:
            return False
        return entry.oauth is None and not entry.headers_helper and "authorization" not in map(str.lower, entry.headers)


def _api_source(configured: ConfiguredServer, pool: ServerPool) -> Source:
    # Only an engine that has an API imports this.
    from toolweave_mcp.openapi.source import ApiSource

    return ApiSource(configured, pool)
