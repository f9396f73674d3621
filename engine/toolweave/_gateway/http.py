"""The gateway over Streamable HTTP."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any, NamedTuple

import uvicorn
from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend
from mcp.server.auth.provider import AccessToken, TokenVerifier
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from toolweave._gateway.handlers import Handlers
from toolweave._gateway.plain_answers import PlainResourcesMiddleware
from toolweave._gateway.quick_answers import QuickAnswersMiddleware
from toolweave._gateway.rate_limit import IDLE_SECONDS, PATH, RateLimitMiddleware
from toolweave._gateway.run_table import RunTable
from toolweave_bridge.errors import UsageError
from toolweave_sandbox.host.forking import withhold

# Room for a script of 1 MiB, even if JSON escapes much of it.
_MAX_BODY_BYTES = 4 << 20
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_SHUTDOWN_SECONDS = 1


class Authentication(NamedTuple):
    """How a bearer token is verified, and which principal it stands for."""

    verifier: TokenVerifier
    principal_of: Callable[[AccessToken], Mapping[str, Any]]
    settings: AuthSettings | None = None


def listen(host: str, port: int, *, is_authenticated: bool) -> socket.socket:
    """Open the listening socket. Without authentication, only a loopback address is allowed."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (is_authenticated or ipaddress.ip_address(address[0]).is_loopback):
            raise UsageError(f"Others could reach {host}, so the gateway needs tokens or a verifier to listen there")
        listener = withhold(socket.create_server(address[:2], family=family, backlog=1024))
    except (OSError, OverflowError, UnicodeError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}") from None
    # Accepted sockets inherit it. Otherwise each answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def host_of(listener: socket.socket) -> str:
    """Give the socket's address as a URL has it."""
    host: str = listener.getsockname()[0]
    return f"[{host}]" if ":" in host else host


def make_app(
    handlers: Handlers, runs: RunTable, host: str, auth: Authentication | None, origins: Sequence[str], rate: float
) -> Starlette:
    """Build the ASGI app: the SDK's endpoint behind authentication and rate limits, and `/health`."""

    async def health(request: Request) -> JSONResponse:
        status = "draining" if runs.is_draining else "ok"
        return JSONResponse({"status": status}, 503 if runs.is_draining else 200)

    server = handlers.make_server(over_http=True)
    local = [f"{name}{port}" for name in (*_LOOPBACK, host) for port in ("", ":*")]
    app = server.streamable_http_app(
        streamable_http_path=PATH,
        max_request_body_size=_MAX_BODY_BYTES,
        session_idle_timeout=IDLE_SECONDS,
        # A page that rebinds a name has no token, and a proxy may pass on any host.
        transport_security=TransportSecuritySettings(
            validate_host=not auth,
            allowed_hosts=local,
            allowed_origins=[*origins, *(f"http://{name}" for name in local)],
        ),
        auth=auth and auth.settings,
        token_verifier=auth and auth.verifier,
        custom_starlette_routes=[Route("/health", health)],
    )
    if auth and not auth.settings:
        app.user_middleware.append(Middleware(AuthenticationMiddleware, backend=BearerAuthBackend(auth.verifier)))
    app.user_middleware.append(Middleware(RateLimitMiddleware, rate, auth and auth.principal_of, runs.identity))
    app.user_middleware.append(Middleware(QuickAnswersMiddleware, handlers, runs, server.server_info_stamp))
    app.user_middleware.append(Middleware(PlainResourcesMiddleware))
    return app


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leave signals alone, since Uvicorn would close the streams of runs that are still draining."""
        return nullcontext()


@asynccontextmanager
async def serving(app: Starlette, listener: socket.socket) -> AsyncIterator["asyncio.Task[None]"]:
    """Serve the app on the socket while the block lasts."""
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
    # Longer than clients and proxies keep a connection, or one may send a call just as it is closed.
    config.timeout_keep_alive = 120
    server = _Server(config)
    task = asyncio.Task(server.serve([listener]))
    try:
        yield task
    finally:
        server.should_exit = True
        await task
