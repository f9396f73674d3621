"""Limits on what each principal may send over HTTP. They apply after authentication, and before the SDK."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mcp.server.auth.provider import AccessToken
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolweave._gateway.handlers import PRINCIPAL_KEY
from toolweave_bridge.errors import UsageError
from toolweave_bridge.principals import Identity

PATH = "/mcp"
IDLE_SECONDS = 1800.0
_BURST_SECONDS = 4
# For each principal. A client of the older protocol holds a session and a stream for as long as it is connected.
_MAX_OPEN_REQUESTS = 512
_MAX_SESSIONS = 256


@dataclass(slots=True)
class _Quota:
    """What one principal has used."""

    # A token bucket, which refills at the rate.
    requests_left: float = math.inf
    last_seen: float = 0.0
    open_requests: int = 0
    # When each MCP session was last used.
    sessions: dict[str, float] = field(default_factory=dict)


class RateLimitMiddleware:
    """Notes each request's principal, and answers 429 if it has too many requests or MCP sessions."""

    def __init__(
        self,
        app: ASGIApp,
        rate: float,
        principal_of: Callable[[AccessToken], Mapping[str, Any]] | None,
        identity: Identity,
    ) -> None:
        self._app = app
        self._rate = rate
        self._principal_of = principal_of
        self._identity = identity
        self._quotas: dict[str, _Quota] = {}
        self._last_sweep = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = getattr(scope.get("user"), "access_token", None)
        # The SDK turns away whoever lacks a token.
        if scope["type"] != "http" or scope["path"] != PATH or (self._principal_of and not token):
            await self._app(scope, receive, send)
            return
        scope[PRINCIPAL_KEY] = self._principal_of(token) if self._principal_of and token else None
        if self._identity.members:
            try:
                scope[PRINCIPAL_KEY] = self._identity.checked(scope[PRINCIPAL_KEY], "principal_of")
            except UsageError as error:
                logging.getLogger("toolweave.gateway").error("%s", error)
                await JSONResponse({"error": "The token does not say who its bearer is"}, 403)(scope, receive, send)
                return
        quota = self._quota_of(scope[PRINCIPAL_KEY])
        headers = Headers(scope=scope)
        if refusal := self._check_quota(quota, headers):
            await JSONResponse({"error": refusal}, 429, {"Retry-After": "1"})(scope, receive, send)
            return

        async def send_noting_session(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] < 300:
                if scope["method"] == "DELETE":
                    quota.sessions.pop(headers.get("mcp-session-id", ""), None)
                elif session := Headers(raw=list(message.get("headers", ()))).get("mcp-session-id"):
                    quota.sessions[session] = time.monotonic()
            await send(message)

        quota.open_requests += 1
        try:
            await self._app(scope, receive, send_noting_session)
        finally:
            quota.open_requests -= 1

    def _check_quota(self, quota: _Quota, headers: Headers) -> str | None:
        """Count a request against the quota. Give the reason to refuse it, if there is one."""
        now = time.monotonic()
        capacity = max(self._rate * _BURST_SECONDS, 1)
        quota.requests_left = min(quota.requests_left + (now - quota.last_seen) * self._rate, capacity)
        quota.last_seen = now
        if quota.requests_left < 1:
            return f"More than {self._rate:g} requests a second"
        quota.requests_left -= 1
        if quota.open_requests >= _MAX_OPEN_REQUESTS:
            return f"More than {_MAX_OPEN_REQUESTS} open requests"
        may_open_session = "mcp-session-id" not in headers and headers.get("mcp-protocol-version", "") < "2026"
        if may_open_session and len(quota.sessions) >= _MAX_SESSIONS:
            quota.sessions = {name: used for name, used in quota.sessions.items() if now - used < IDLE_SECONDS}
            return f"More than {_MAX_SESSIONS} sessions" if len(quota.sessions) >= _MAX_SESSIONS else None
        return None

    def _quota_of(self, principal: Mapping[str, Any] | None) -> _Quota:
        """Give a principal's quota, and now and then forget those that are idle."""
        now = time.monotonic()
        if now - self._last_sweep > IDLE_SECONDS:
            self._last_sweep = now
            self._quotas = {
                key: quota
                for key, quota in self._quotas.items()
                if quota.open_requests or now - quota.last_seen < IDLE_SECONDS
            }
        return self._quotas.setdefault(self._identity.key_of(principal), _Quota())
