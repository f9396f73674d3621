"""Answering a short script over HTTP without the SDK, whose way to a handler and back costs more than such a run.

The SDK still decides whom to serve. A request is taken here only if it differs in nothing but its id and its arguments
from one that the SDK lately passed on to the handlers. A run that has more to say than its result goes back to the SDK.
"""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Literal

import msgspec
from mcp import types
from mcp.server.streamable_http import REQUEST_CANCELLED
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolweave._gateway.background_run import BackgroundRun
from toolweave._gateway.handlers import HANDOVER_KEY, PRINCIPAL_KEY, Client, Handlers, Handover
from toolweave._gateway.rate_limit import IDLE_SECONDS, PATH
from toolweave._gateway.run_table import RunTable
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.errors import ToolweaveError
from toolweave_bridge.principals import Principal
from toolweave_bridge.telemetry import is_configured
from toolweave_bridge.values.encoding import encode

_MAX_BODY_BYTES = 1 << 16
_MAX_CLIENTS = 1024
# After so long the SDK gets a client's request again, or it would end the client's session as idle.
_TRUSTED_SECONDS = IDLE_SECONDS / 4
# Most runs that are quick at all end before it is worth a task to watch for the client's leaving.
_UNWATCHED_SECONDS = 0.02
_SESSION = b"mcp-session-id"
# The headers that the SDK looks at begin so.
_JUDGED_HEADERS = (b"mcp-", b"host", b"origin", b"accept", b"content-type", b"authorization")


class _Params(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any]
    meta: dict[str, Any] = msgspec.field(default_factory=dict, name="_meta")


class _Call(msgspec.Struct, tag="tools/call", tag_field="method", forbid_unknown_fields=True):
    jsonrpc: Literal["2.0"]
    id: int | str
    params: _Params


class _Cancelled(msgspec.Struct, tag="notifications/cancelled", tag_field="method"):
    params: dict[str, Any]


_decode = msgspec.json.Decoder(_Call | _Cancelled).decode


@dataclass(eq=False, slots=True)
class _Request:
    """A request for a script whose run was started here."""

    id: str
    client: Client
    principal: Principal
    handover: Handover
    is_cancelled: bool = False


class QuickAnswersMiddleware:
    """Runs a known client's script, and answers with plain JSON if it ends before any progress or question is due."""

    def __init__(self, app: ASGIApp, handlers: Handlers, runs: RunTable, server_info: dict[str, Any]) -> None:
        self._app, self._handlers, self._runs, self._server_info = app, handlers, runs, server_info
        # By `_key_of`, each with when the SDK accepted it. The oldest comes first.
        self._clients: dict[Hashable, tuple[Client, float]] = {}
        # One stays here after it is handed over, or a cancellation could come before the SDK knows of it.
        self._open: set[_Request] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"]) if scope["type"] == "http" and scope["path"] == PATH else {}
        length, connection = headers.get(b"content-length", b""), headers.get(_SESSION, b"").decode("latin-1")
        if connection and scope["method"] == "DELETE":
            self._clients = {key: known for key, known in self._clients.items() if known[0].connection != connection}
            self._cancel(scope, connection)
        if not (length.isdigit() and int(length) <= _MAX_BODY_BYTES and scope["method"] == "POST"):
            await self._app(scope, receive, send)
            return
        received = [await receive()]
        while received[-1].get("more_body"):
            received.append(await receive())

        async def receive_again() -> Message:
            return received.pop(0) if received else await receive()

        match _message_in(received):
            case _Call() as call if call.params.name == CODEMODE and not is_configured():
                await self._serve(call, scope, receive, receive_again, send)
                return
            case _Cancelled({"requestId": request_id}) if connection:
                self._cancel(scope, connection, str(request_id))
        await self._app(scope, receive_again, send)

    async def _serve(self, call: _Call, scope: Scope, receive: Receive, receive_again: Receive, send: Send) -> None:
        key, handover, request = _key_of(call, scope), Handover(), None
        client, accepted_at = self._clients.get(key, (None, 0.0))
        try:
            if client and time.monotonic() - accepted_at < _TRUSTED_SECONDS:
                request = _Request(str(call.id), client, scope.get(PRINCIPAL_KEY), handover)
                self._open.add(request)
                if answer := await self._answer_to(request, call.params.arguments, receive):
                    handover.started = None
                    await _send_json({"jsonrpc": "2.0", "id": call.id, **answer}, client, send)
                    return
            scope[HANDOVER_KEY] = handover
            handover.on_accepted = lambda client: self._remember(key, client)
            await self._app(scope, receive_again, send)
        finally:
            if request:
                self._open.remove(request)
            # No handler took it over, so its client has left.
            if handover.started:
                self._runs.cancel(handover.started.run)

    async def _answer_to(self, request: _Request, arguments: dict[str, Any], receive: Receive) -> dict[str, Any] | None:
        """Run a request's script, and give the answer's `result` or `error`. Give None if the SDK must go on."""
        try:
            started = await self._handlers.start_script(request.client, request.principal, arguments)
            request.handover.started = started
            if not request.is_cancelled:
                await self._wait(started.run, receive)
        except ToolweaveError:
            # Nothing has begun, and the handlers will tell why.
            return None
        if request.is_cancelled:
            self._runs.cancel(started.run)
            return {"error": {"code": REQUEST_CANCELLED, "message": "Request cancelled"}}
        if not (result := await self._handlers.plain_result(started)):
            return None
        members = result.model_dump(by_alias=True, mode="json", exclude_none=True)
        if request.client.is_stateless:
            members["_meta"][types.SERVER_INFO_META_KEY] = self._server_info
        else:
            del members["resultType"]
        return {"result": members}

    async def _wait(self, run: BackgroundRun, receive: Receive) -> None:
        """Wait until the run ends or has something to say, or until its client leaves."""
        await run.wait_for_change(min(_UNWATCHED_SECONDS, self._handlers.silent_seconds))
        if not (run.task.done() or run.reports or run.elicitations or run.is_cancelled):
            leaving = asyncio.ensure_future(receive())
            leaving.add_done_callback(lambda _: run.wake())
            try:
                await run.wait_for_change(self._handlers.silent_seconds - _UNWATCHED_SECONDS)
            finally:
                leaving.cancel()

    def _cancel(self, scope: Scope, connection: str, request_id: str | None = None) -> None:
        """Cancel one of the sender's requests in an MCP session, or all of them."""
        for request in self._open:
            is_named = request.client.connection == connection and request_id in (None, request.id)
            if is_named and self._runs.identity.is_same(request.principal, scope.get(PRINCIPAL_KEY)):
                request.is_cancelled = True
                if started := request.handover.started:
                    self._runs.cancel(started.run)
                    started.run.wake()

    def _remember(self, key: Hashable, client: Client) -> None:
        self._clients.pop(key, None)
        self._clients[key] = client, time.monotonic()
        if len(self._clients) > _MAX_CLIENTS:
            del self._clients[next(iter(self._clients))]


async def _send_json(message: dict[str, Any], client: Client, send: Send) -> None:
    body = encode(message)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if client.connection and not client.is_stateless:
        headers.append((_SESSION, client.connection.encode("latin-1")))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _message_in(received: list[Message]) -> _Call | _Cancelled | None:
    try:
        message: _Call | _Cancelled = _decode(b"".join(part.get("body", b"") for part in received))
    except (ValueError, RecursionError):
        return None
    return message


def _key_of(call: _Call, scope: Scope) -> Hashable:
    """Give a digest of all that the SDK's verdict on a request depends on."""
    headers = [header for header in scope["headers"] if header[0].startswith(_JUDGED_HEADERS)]
    # Clients put ids of their own there, such as a progress token, of which only the type can matter.
    meta = {
        name: value if name.startswith("io.modelcontextprotocol/") else type(value).__name__
        for name, value in call.params.meta.items()
    }
    token = getattr(scope.get("user"), "access_token", None)
    return sha256(encode([headers, meta, token and [token.client_id, token.subject, token.scopes]])).digest()
