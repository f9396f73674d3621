"""The gateway over Streamable HTTP."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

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

# Room for a script of 1 MiB, even if JSON escapes much of it.
_MAX_BODY_BYTES = 4 << 20
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


class Authentication(NamedTuple):
    """How a bearer token is verified, and which principal it stands for."""

    verifier: TokenVerifier
    principal_of: Callable[[AccessToken], Mapping[str, Any]]
    settings: AuthSettings | None = None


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
