"""`Gateway`: an engine served as an MCP server, over stdio or HTTP."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from mcp.server.auth.provider import AccessToken, TokenVerifier
from mcp.server.auth.settings import AuthSettings
from mcp.server.stdio import stdio_server
from starlette.types import ASGIApp

from toolweave import _http
from toolweave._arguments import check_positive
from toolweave._conversations import Conversations
from toolweave._engine import Engine, engine_state
from toolweave._gateway import http, stdio
from toolweave._gateway.handlers import Handlers
from toolweave._gateway.rate_limit import PATH
from toolweave._gateway.run_table import RunTable
from toolweave._gateway.tool_list import COLLECT
from toolweave._storage.locations import StrPath, default_location
from toolweave._tokens import TokenTable, identity_of, listed_principal
from toolweave_bridge.errors import UsageError

if TYPE_CHECKING:
    from toolweave._console.console import Console

# For the runs that closing the engine aborted to end.
_ABORT_SECONDS = 2.0


class Gateway:
    """Puts an engine's tools behind `codemode`, `tool_search` and `collect`. It opens and closes the engine."""

    def __init__(
        self,
        engine: Engine,
        *,
        sessions: StrPath | None = None,
        output: StrPath | None = None,
        principal: Mapping[str, Any] | None = None,
        wait: float = 45.0,
        max_runs: int = 64,
        drain: float = 25.0,
    ) -> None:
        if not isinstance(engine, Engine) or engine_state(engine).is_open:
            raise UsageError("A gateway takes an Engine that is not open")
        check_positive(wait=wait, max_runs=max_runs, drain=drain)
        if not isinstance(output, str | os.PathLike | None) or "\0" in str(output):
            raise UsageError(f"`output` takes the path of a folder, not {output!r}")
        self.sessions = default_location() if sessions is None else sessions
        self._engine = engine
        self._drain_seconds = drain
        self._conversations = Conversations(engine, self.sessions)
        self._runs = RunTable(engine, self._conversations, math.ceil(max_runs))
        namesake = engine_state(engine).registry.toolbox_of(None).catalog.tools.get(COLLECT)
        if namesake and namesake.exposure == "direct":
            raise UsageError(f"The gateway has its own `{COLLECT}`, so give your direct tool another name")
        owner = self._conversations.identity.checked(principal)
        self._handlers = Handlers(engine, self._conversations, self._runs, wait, owner, output)

    async def serve_stdio(self) -> None:
        """Serve one conversation, until standard input closes."""
        await self._serve_stdio(None, None)

    @asynccontextmanager
    async def serving_http(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        tokens: Mapping[str, Mapping[str, Any]] | None = None,
        verifier: TokenVerifier | None = None,
        auth: AuthSettings | None = None,
        principal_of: Callable[[AccessToken], Mapping[str, Any]] = identity_of,
        origins: Iterable[str] = (),
        rate: float = 50.0,
    ) -> AsyncIterator[str]:
        """Serve while the block lasts, and give the URL. Leaving the block drains the gateway."""
        check_positive(rate=rate)
        if (tokens is not None and verifier) or (auth and not verifier):
            raise UsageError("Pass `tokens`, or a `verifier` and perhaps its `auth` settings")
        authentication = http.Authentication(verifier, principal_of, auth) if verifier else None
        if tokens is not None:
            authentication = http.Authentication(TokenTable(tokens, self._conversations.identity), listed_principal)
        with _http.listen(host, port, partial(self._check_address, bool(authentication))) as listener:
            app = self._make_app(_http.host_of(listener), authentication, list(origins), rate)
            # The engine closes first, so that requests which still wait are told how their runs ended.
            async with _http.serving(app, listener), self._opened():
                yield _http.url_of(listener) + PATH

    def _check_address(self, is_authenticated: bool, address: _http.Address) -> None:
        if not (is_authenticated or address.is_loopback):
            raise UsageError(f"Others could reach {address}, so the gateway needs tokens or a verifier to listen there")

    def _make_app(self, host: str, auth: http.Authentication | None, origins: list[str], rate: float) -> ASGIApp:
        return http.make_app(self._handlers, self._runs, host, auth, origins, rate)

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        """Keep the engine open while the block lasts, and then drain the runs."""
        await self._conversations.check()
        self._runs.is_draining = False
        server_pool = engine_state(self._engine).registry.server_pool
        own_answerer = server_pool.on_question
        server_pool.on_question = own_answerer or self._runs.forward_question
        try:
            async with self._engine:
                sweeping = asyncio.Task(self._conversations.keep_expiring_journals())
                try:
                    yield
                finally:
                    sweeping.cancel()
                    await self._runs.drain(self._drain_seconds)
        finally:
            server_pool.on_question = own_answerer
            await self._runs.drain(_ABORT_SECONDS)

    async def _serve_stdio(self, stdin: Any, stdout: Any) -> None:
        server = self._handlers.make_server(over_http=False)
        async with self._opened(), stdio_server(stdin, stdout) as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())


class CommandLineGateway(Gateway):
    """The command line's gateway, which also chooses its streams and may have a console beside it.

    On `Gateway` those would be public for good.
    """

    console: "Console | None" = None

    async def drain(self) -> None:
        """Drain now, and not at the end of serving, so that the console can drain meanwhile."""
        await self._runs.drain(self._drain_seconds)
        self._drain_seconds = 0.0

    def _check_address(self, is_authenticated: bool, address: _http.Address) -> None:
        super()._check_address(is_authenticated, address)
        if self.console:
            self.console.check_address(address)

    def _make_app(self, host: str, auth: http.Authentication | None, origins: list[str], rate: float) -> ASGIApp:
        app = super()._make_app(host, auth, origins, rate)
        return self.console.beside(app) if self.console else app

    async def serve_streams(self, stdin: int, stdout: BinaryIO) -> None:
        """Do as `serve_stdio`, with these in the place of the standard streams."""
        await self._serve_stdio(stdio.lines_of(stdin), stdio.Output(stdout))
