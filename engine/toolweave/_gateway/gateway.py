"""`Gateway`."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
import platformdirs
from mcp.server.auth.provider import AccessToken, TokenVerifier
from mcp.server.auth.settings import AuthSettings
from mcp.server.stdio import stdio_server

from toolweave._arguments import check_positive
from toolweave._conversations import Conversations
from toolweave._engine import Engine, engine_state
from toolweave._gateway import http
from toolweave._gateway.door import PATH
from toolweave._gateway.flights import Flights
from toolweave._gateway.offer import COLLECT
from toolweave._gateway.protocol import Handlers
from toolweave._gateway.tokens import Tokens, identity_of, listed_principal
from toolweave._storage.locations import StrPath
from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.checked import json_object

_ABORT_SECONDS = 2.0


class Gateway:
    """Puts an engine's tools behind `codemode`, `tool_search` and `collect`. It opens and closes the engine."""

    def __init__(
        self,
        engine: Engine,
        *,
        sessions: StrPath | None = None,
        principal: Mapping[str, Any] | None = None,
        wait: float = 45.0,
        max_runs: int = 64,
        drain: float = 25.0,
    ) -> None:
        if not isinstance(engine, Engine) or engine_state(engine).is_open:
            raise UsageError("A gateway takes an Engine that is not open")
        check_positive(wait=wait, max_runs=max_runs, drain=drain)
        self.sessions = platformdirs.user_state_path("toolweave") / "sessions" if sessions is None else sessions
        self._engine, self._drain = engine, drain
        self._conversations = Conversations(engine, self.sessions)
        self._flights = Flights(engine, self._conversations, math.ceil(max_runs))
        if (
            getattr(engine_state(engine).registry.toolbox_of(None).catalog.tools.get(COLLECT), "exposure", None)
            == "direct"
        ):
            raise UsageError(f"The gateway has its own `{COLLECT}`, so give your direct tool another name")
        owner = None if principal is None else json_object(principal, "principal")
        self._server = Handlers(engine, self._flights, wait, owner).server()

    async def serve_stdio(self) -> None:
        """Serve one conversation, until standard input closes."""
        await self._serve_stdio(None)

    async def _serve_stdio(self, stdout: anyio.AsyncFile[str] | None) -> None:
        async with self._opened(), stdio_server(stdout=stdout) as (reader, writer):
            await self._server.run(reader, writer, self._server.create_initialization_options())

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
            authentication = http.Authentication(Tokens(tokens), listed_principal)
        with http.listen(host, port, is_authenticated=bool(authentication)) as listener:
            host = http.host_of(listener)
            app = http.make_app(self._server, self._flights, host, authentication, list(origins), rate)
            # The engine closes first, so that requests which still wait are told how their runs ended.
            async with http.serving(app, listener), self._opened():
                yield f"http://{host}:{listener.getsockname()[1]}{PATH}"

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        await self._conversations.check()
        self._flights.is_draining = False
        server_pool, own_answerer = (
            engine_state(self._engine).registry.server_pool,
            engine_state(self._engine).registry.server_pool.on_question,
        )
        server_pool.on_question = own_answerer or self._flights.pass_on
        try:
            async with self._engine:
                sweeping = asyncio.create_task(self._conversations.keep_tidy())
                try:
                    yield
                finally:
                    sweeping.cancel()
                    await self._flights.drain(self._drain)
        finally:
            server_pool.on_question = own_answerer
            await self._flights.drain(_ABORT_SECONDS)
