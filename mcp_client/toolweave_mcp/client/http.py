"""Streamable HTTP and legacy SSE: the SDK's transports, with credentials and a view of each response."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from toolweave_mcp.client.credentials import auth_for
from toolweave_mcp.client.exchange import current_exchange
from toolweave_mcp.client.http_body import Body, words_in
from toolweave_mcp.connection_config import ConnectionConfig, seconds_in

# Each request has a deadline of its own, which progress moves.
_TIMEOUT = httpx2.Timeout(30, read=None, pool=None)
_CONNECTIONS = httpx2.Limits(max_connections=None, max_keepalive_connections=32)
# How the SDK begins a request. The same client also carries notifications, replies and OAuth.
_REQUEST = re.compile(rb'\{"jsonrpc": ?"2.0", ?"id": ?(?:(\d+)|"[^"]*"), ?"method"(: ?"tools/call")?')


@asynccontextmanager
async def streamable_transport(config: ConnectionConfig) -> AsyncIterator[Any]:
    async with (
        _client(config, None) as client,
        streamable_http_client(
            config.entry.url or "", http_client=client, max_sse_event_size=None, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def sse_transport(config: ConnectionConfig, on_closed: Callable[[], None]) -> Any:
    def client(headers: object = None, timeout: object = None, auth: object = None) -> httpx2.AsyncClient:
        return _client(config, on_closed)

    return sse_client(config.entry.url or "", httpx_client_factory=client, max_sse_event_size=None)


def _client(config: ConnectionConfig, on_closed: Callable[[], None] | None) -> httpx2.AsyncClient:
    """Make an HTTP client that adds credentials, and tells each request's `Exchange` what the SDK's errors leave out.

    `on_closed` is for legacy SSE, which ends with its one stream or at any failed request.
    """

    async def note_token(request: httpx2.Request) -> None:
        config.secrets.remember("authorization", request.headers.get("authorization", ""))

    async def watch(response: httpx2.Response) -> None:
        exchange, request = current_exchange.get(), response.request
        sent = _REQUEST.match(b"".join(request.stream)) if isinstance(request.stream, httpx2.ByteStream) else None
        is_sse_stream = bool(on_closed) and "text/event-stream" in request.headers.get("accept", "") and not sent
        # On legacy SSE, every answer comes on the one stream.
        request_id = int(sent[1]) if sent and sent[1] and response.status_code == 200 and not on_closed else None
        body = Body(response, exchange, request_id, on_closed if is_sse_stream and response.is_success else None)
        body.answers_tool_call = bool(sent and sent[2])
        start = await body.read_start() if response.is_error else None
        response.stream = body if start is None else httpx2.ByteStream(start)
        if exchange and (sent or is_sse_stream):
            exchange.status, exchange.words = response.status_code, words_in(start) if start else ""
            exchange.retry_after = seconds_in(response.headers.get("retry-after", "")) if response.is_error else None
            exchange.has_session = "mcp-session-id" in request.headers
        if on_closed and response.is_error and response.status_code not in (401, 403):
            on_closed()
            if exchange and sent:
                # The SDK would leave the request waiting.
                exchange.expire()

    return httpx2.AsyncClient(
        headers={"Accept-Encoding": "identity", **config.entry.headers},
        auth=auth_for(config),
        timeout=_TIMEOUT,
        limits=_CONNECTIONS,
        event_hooks={"request": [note_token], "response": [watch]},
    )
