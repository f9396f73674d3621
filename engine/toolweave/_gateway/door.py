"""What each principal may send over HTTP. It stands between authentication and the SDK."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mcp.server.auth.provider import AccessToken
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolweave._gateway.protocol import PRINCIPAL_KEY
from toolweave_bridge.values.encoding import digest_of

PATH = "/mcp"
IDLE_SECONDS = 1800.0
_BURST_SECONDS = 4
# For each principal. A client of the older protocol holds a session and a stream for as long as it is connected.
_OPEN_REQUESTS, _SESSIONS = 512, 256


@dataclass(slots=True)
class _Account:
    credit: float = math.inf
    seen: float = 0.0
    open_requests: int = 0
    # When each was last used.
    sessions: dict[str, float] = field(default_factory=dict)


class Door:
    def __init__(
        self, app: ASGIApp, rate: float, principal_of: Callable[[AccessToken], Mapping[str, Any]] | None
    ) -> None:
        self._app, self._rate, self._principal_of = app, rate, principal_of
        self._accounts: dict[str, _Account] = {}
        self._swept = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = getattr(scope.get("user"), "access_token", None)
        # The SDK turns away whoever lacks a token.
        if scope["type"] != "http" or scope["path"] != PATH or (self._principal_of and not token):
            await self._app(scope, receive, send)
            return
        scope[PRINCIPAL_KEY] = self._principal_of(token) if self._principal_of and token else None
        account, headers = self._account_of(scope[PRINCIPAL_KEY]), Headers(scope=scope)
        if refusal := self._refusal(account, headers):
            await JSONResponse({"error": refusal}, 429, {"Retry-After": "1"})(scope, receive, send)
            return

        async def send_noting_session(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] < 300:
                if scope["method"] == "DELETE":
                    account.sessions.pop(headers.get("mcp-session-id", ""), None)
                elif session := Headers(raw=list(message.get("headers", ()))).get("mcp-session-id"):
                    account.sessions[session] = time.monotonic()
            await send(message)

        account.open_requests += 1
        try:
            await self._app(scope, receive, send_noting_session)
        finally:
            account.open_requests -= 1

    def _refusal(self, account: _Account, headers: Headers) -> str | None:
        now = time.monotonic()
        account.credit = min(account.credit + (now - account.seen) * self._rate, max(self._rate * _BURST_SECONDS, 1))
        account.seen = now
        if account.credit < 1:
            return f"More than {self._rate:g} requests a second"
        account.credit -= 1
        if account.open_requests >= _OPEN_REQUESTS:
            return f"More than {_OPEN_REQUESTS} open requests"
        may_open_session = "mcp-session-id" not in headers and headers.get("mcp-protocol-version", "") < "2026"
        if may_open_session and len(account.sessions) >= _SESSIONS:
            account.sessions = {name: used for name, used in account.sessions.items() if now - used < IDLE_SECONDS}
            return f"More than {_SESSIONS} sessions" if len(account.sessions) >= _SESSIONS else None
        return None

    def _account_of(self, principal: Mapping[str, Any] | None) -> _Account:
        if (now := time.monotonic()) - self._swept > IDLE_SECONDS:
            self._swept = now
            self._accounts = {k: a for k, a in self._accounts.items() if a.open_requests or now - a.seen < IDLE_SECONDS}
        return self._accounts.setdefault(digest_of(principal), _Account())
