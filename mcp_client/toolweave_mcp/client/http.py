"""Streamable HTTP and legacy SSE: the SDK's transports, with credentials, a cap and a view of each status."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from toolweave_mcp.client.credentials import auth_for
from toolweave_mcp.client.exchange import Exchange, current_exchange
from toolweave_mcp.client.raw_messages import TOO_LARGE, MessageCap, repaired
from toolweave_mcp.connection_config import ConnectionConfig

# Each request has a deadline of its own, which progress moves.
_TIMEOUT = httpx2.Timeout(30, read=None, pool=None)
_CONNECTIONS = httpx2.Limits(max_connections=None, max_keepalive_connections=32)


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
    """Make an HTTP client that adds credentials, notes each status, and caps each message.

    `on_closed` is for legacy SSE, which ends with its one stream or at any failed request.
    """

    async def note_token(request: httpx2.Request) -> None:
        config.secrets.remember("authorization", request.headers.get("authorization", ""))

    async def watch(response: httpx2.Response) -> None:
        exchange = current_exchange.get()
        method = response.request.method
        if exchange and (method == "POST" or on_closed):
            exchange.status = response.status_code
        if on_closed and response.is_error and response.status_code not in (401, 403):
            on_closed()
        # A compressed body would be counted at a fraction of its size.
        if response.headers.get("content-encoding", "identity") != "identity":
            raise httpx2.DecodingError("the server compressed its answer, though asked not to")
        is_sse_stream = method == "GET" and response.is_success
        response.stream = _CappedStream(response, exchange, on_closed if is_sse_stream else None)

    return httpx2.AsyncClient(
        headers={"Accept-Encoding": "identity", **config.entry.headers},
        auth=auth_for(config),
        timeout=_TIMEOUT,
        limits=_CONNECTIONS,
        event_hooks={"request": [note_token], "response": [watch]},
    )


class _CappedStream(httpx2.AsyncByteStream):
    """A response's body with its JSON repaired, and a cap on each event in it or else on the whole."""

    def __init__(
        self, response: httpx2.Response, exchange: Exchange | None, on_closed: Callable[[], None] | None
    ) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        self._stream, self._exchange, self._on_closed = response.stream, exchange, on_closed
        self._has_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        cap = MessageCap()
        # The end of the last chunk, since the blank line between two events may be cut in two.
        seam = b""
        pieces: list[bytes] = []
        try:
            async for chunk in self._stream:
                if self._has_events and any(gap in seam + chunk for gap in (b"\n\n", b"\n\r\n", b"\r\r")):
                    cap = MessageCap()
                if not cap.admits(chunk):
                    if self._exchange:
                        self._exchange.was_too_large = True
                    raise httpx2.ReadError(TOO_LARGE)
                seam = chunk[-2:]
                # Whole lines, so that no escape is cut in two.
                end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1 if self._has_events else 0
                if end:
                    lines, pieces = b"".join([*pieces, chunk[:end]]), []
                    yield repaired(lines)
                pieces.append(chunk[end:])
            yield repaired(b"".join(pieces))
        finally:
            if self._on_closed:
                self._on_closed()

    async def aclose(self) -> None:
        await self._stream.aclose()
