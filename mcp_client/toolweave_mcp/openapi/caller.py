"""Sending an API's requests: with its credentials, within its limits, and never a write twice."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from toolweave_bridge.callbacks import call_back
from toolweave_bridge.errors import ToolError, UsageError
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.context import Note, RunningCall
from toolweave_bridge.tools.tool import AnswerLost, Tool
from toolweave_mcp.callbacks import CredentialRequest
from toolweave_mcp.config.entries import ApiEntry
from toolweave_mcp.config.variables import is_secure
from toolweave_mcp.connection_config import ConnectionConfig, TimedOut, Transient
from toolweave_mcp.limiter import CallLimiter, CallSlot
from toolweave_mcp.openapi.addresses import BaseUrl, without_secrets
from toolweave_mcp.openapi.answers import AnswerReader, refusal_of
from toolweave_mcp.openapi.requests import Request, RequestBuilder, joined
from toolweave_mcp.openapi.security import Credentials, Scheme, Security
from toolweave_mcp.openapi.transport import Response, Transport, with_credentials
from toolweave_mcp.secrets import Secrets
from toolweave_sandbox.wire import MAX_VALUE_BYTES

MAX_REDIRECTS = 5
# A script that is refused in a loop must not run the entry's commands for each call.
_RENEWAL_PAUSE = 5.0


class Access:
    """An API's entry with its values expanded, and the connections to it."""

    def __init__(self, config: ConnectionConfig, expand_again: Callable[[], Awaitable[ConnectionConfig]]) -> None:
        self.config, self._expand_again = config, expand_again
        self.base = BaseUrl(self.entry.url or "")
        self._transport: Transport | None = None
        self._preparing = asyncio.Lock()

    @property
    def entry(self) -> ApiEntry:
        assert isinstance(self.config.entry, ApiEntry)
        return self.config.entry

    async def transport(self) -> Transport:
        """Give the transport, which is made on first use, since loading certificates is slow."""
        async with self._preparing:
            if not self._transport:
                # A principal's token goes unencrypted only to this machine, and so past any proxy.
                url = str(self.base)
                is_direct = bool(self.config.credentials) and url.startswith("http:") and is_secure(url)
                try:
                    self._transport = await asyncio.to_thread(Transport, is_direct=is_direct)
                except (ImportError, ValueError, OSError) as error:
                    raise ToolError(f"The environment's proxy or certificates cannot be used: {error}") from None
            return self._transport

    async def renew(self) -> None:
        """Expand the entry again, so that its commands and files can give a new token."""
        self.config = await self._expand_again()

    async def token_of(self, principal: Mapping[str, Any] | None) -> str | None:
        """Ask the host's `credentials` for a principal's token, if that function serves this API."""
        config, url = self.config, str(self.base)
        if not config.credentials or self.base.login or not is_secure(url):
            return None
        request = CredentialRequest(server=config.name, url=url, provider=None, principal=principal)
        return await call_back(config.credentials, request)

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()


class Caller:
    """Makes the calls of one API, for all principals."""

    def __init__(
        self, access: Access, schemes: Mapping[str, Scheme | None], limiter: CallLimiter, declared_path: str
    ) -> None:
        """`declared_path` is that of the document's own server, which a user may have left out of `url`."""
        self._access, self._schemes, self._limiter, self._declared_path = access, schemes, limiter, declared_path
        self.security = self._new_security()
        self._is_refused, self._renewed_at, self._renewing = False, float("-inf"), asyncio.Lock()

    def _new_security(self) -> Security:
        return Security(self._access.entry, self._access.base, self._schemes, self._access.config.secrets)

    @asynccontextmanager
    async def slot(self, *, writes: bool) -> AsyncIterator[CallSlot]:
        """Give a block that begins once a call may start."""
        slot = CallSlot()
        try:
            await self._access.transport()
            if writes:
                await self._limiter.wait_for_writes(slot)
            await self._renew_if_refused()
            await self._limiter.take_turn(slot)
            yield slot
        finally:
            self._limiter.release(slot)

    async def _renew_if_refused(self) -> None:
        async with self._renewing:
            if self._is_refused and time.monotonic() - self._renewed_at > _RENEWAL_PAUSE:
                self._renewed_at = time.monotonic()
                try:
                    await self._access.renew()
                    self.security, self._is_refused = self._new_security(), False
                except UsageError as error:
                    raise ToolError(f"The API {self._access.config.name!r} cannot be used: {error}") from None

    async def call(
        self, tool: Tool, builder: RequestBuilder, arguments: Mapping[str, Any], call: RunningCall, slot: CallSlot
    ) -> dict[str, Any]:
        """Make a call in the slot that it was admitted to. Only a read is ever tried again."""
        operation = builder.operation
        request = await sliced(builder.build, arguments)
        token = await self._access.token_of(call.principal)
        # A copy, so that no principal's token outlasts its call.
        secrets = copy.copy(self._access.config.secrets)
        try:
            credentials = self.security.credentials(operation.security, token, secrets)
            response = await self._send_until_answered(
                builder, request, credentials, slot, may_repeat=tool.read_only, secrets=secrets
            )
        except (ToolError, UsageError) as failure:
            kind = type(failure) if isinstance(failure, ToolError) else ToolError
            raise kind(f"{tool.name}: {secrets.mask(str(failure))}") from None
        if request.left_out:
            names = ", ".join(request.left_out[:20])
            call.add_note(Note(f"{tool.name} was called without {names}, since an empty value cannot be sent there."))
        if response.is_redirect:
            call.add_note(Note(self._on_redirect(tool, request, response)))
        try:
            return await AnswerReader(tool.name, call, secrets).result(response, self.security, operation.answer_kind)
        except (ValueError, RecursionError):
            raise AnswerLost(f"{tool.name}: it answered {response.status_line}, which cannot be read") from None

    async def _send_until_answered(
        self,
        builder: RequestBuilder,
        request: Request,
        credentials: Credentials,
        slot: CallSlot,
        *,
        may_repeat: bool,
        secrets: Secrets,
    ) -> Response:
        tries = 1
        while True:
            try:
                response = await self._send(builder, request, credentials, slot)
                if response.status < 400:
                    return response
                self._is_refused |= response.status == 401 and not self._access.config.credentials
                raise refusal_of(response, secrets, self._advice_on(response))
            except Transient as failure:
                pause = failure.pause_after(tries, longest=self._access.entry.timeout) if may_repeat else None
                if pause is None:
                    raise
            tries += 1
            await asyncio.sleep(pause)
            await self._limiter.take_turn(slot)

    async def _send(
        self, builder: RequestBuilder, request: Request, credentials: Credentials, slot: CallSlot
    ) -> Response:
        """Send a request once. For GET and HEAD, follow its redirects as far as they stay beneath `url`."""
        access, url = self._access, request.url
        headers = {**request.headers, **({"cookie": joined(request.cookies, "; ")} if request.cookies else {})}
        if not access.base.holds(url):
            raise ToolError("the request would leave the API's `url`, so it was not sent")
        transport, deadline = await access.transport(), time.monotonic() + access.entry.timeout
        slot.end_turn(is_sent=True)
        for hop in range(MAX_REDIRECTS + 1):
            sent = with_credentials(request.method, url, headers, request.content, credentials)
            seconds = round(max(deadline - time.monotonic(), 0.001), 3) if hop else access.entry.timeout
            try:
                response = await transport.exchange(sent, seconds=seconds, max_bytes=MAX_VALUE_BYTES)
            except (TimedOut, asyncio.CancelledError):
                slot.is_unanswered = True
                raise
            target = response.redirect_target
            if response.status in (307, 308) and request.method not in ("GET", "HEAD"):
                where = without_secrets(str(target or "another address"))[:500]
                raise ToolError(f"it was not carried out, since it answered {response.status_line} for {where}")
            if not (target and request.method in ("GET", "HEAD") and access.base.holds(target)):
                return response
            if rival := builder.routes.restricted_at(builder.route, access.base.path_within(target)):
                raise ToolError(f"it redirects to the operation {rival}, which scripts may not call freely")
            url = target
        raise ToolError(f"it redirected more than {MAX_REDIRECTS} times")

    def _advice_on(self, response: Response) -> str:
        if response.status == 404 and self._declared_path and not self._access.base.path:
            return f"the entry's `url` has no path, and the document's server has {self._declared_path[:100]}"
        if response.status == 401:
            return "only the user can change the credentials"
        return ""

    def _on_redirect(self, tool: Tool, request: Request, response: Response) -> str:
        start = f"{tool.name} answered {response.status_line}, which was not followed"
        if request.method in ("GET", "HEAD"):
            return f"{start}, since it leads outside the API. `.headers.location` has the address."
        return f"{start}, since a {request.method} is never sent twice. `.headers.location` has the address."
