"""The body of an HTTP response, as the SDK is given it: decompressed, capped, and with its messages repaired."""

import asyncio
import html
import re
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import httpx2
from mcp import types

from toolweave_bridge.slicing import Pacer
from toolweave_bridge.values.encoding import decode, encode
from toolweave_mcp.client.exchange import Exchange
from toolweave_mcp.client.raw_messages import (
    TOO_LARGE,
    Found,
    MessageCap,
    as_json,
    long_answer,
    lost_answer,
    messages_in,
    proper_answer,
    repaired,
    words_of,
)
from toolweave_mcp.results import LONG_BYTES

# A longer message is left to the SDK, since reading it twice would cost too much.
_MENDED_BYTES, _EDGE_BYTES = 1 << 16, 200
_ERROR_SECONDS = 2.0
# How long the end of a stream may follow its answer.
_END_SECONDS = 0.1
_LINE_FEED, _RETURN = b"\n\r"
_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
# What SDKs write before an event's data.
_LONE_DATA = re.compile(rb"(?:(?:event: ?message|id:.{0,200}|:.{0,200})\r?\n){0,4}data: ?")
_MARKUP = re.compile(r"<(script|style)\b.*?(?:</\1>|\Z)|<[^<>]*>", re.DOTALL | re.IGNORECASE)


class Body(httpx2.AsyncByteStream):
    """Takes the place of a response's stream. The cap holds for each event in it, or else for the whole."""

    def __init__(
        self,
        response: httpx2.Response,
        exchange: Exchange | None,
        request_id: int | None,
        on_closed: Callable[[], None] | None = None,
    ) -> None:
        """`request_id` is that of the request which the body must answer, if there is one."""
        self._encoding = response.headers.pop("content-encoding", "")
        # Its decoders give a megabyte at a time, so the cap stops a small body that would expand without end.
        self._source = httpx2.Response(200, headers={"content-encoding": self._encoding}, stream=response.stream)
        self._exchange, self._request_id, self._on_closed = exchange, request_id, on_closed
        self._has_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        self._cap = MessageCap()
        self._chunks = self._source.aiter_bytes()
        self.answers_tool_call = False
        if request_id is not None and not self._has_events:
            response.headers["content-type"] = "application/json"

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            if self._has_events:
                async for event in self._events(self._chunks):
                    yield event
            else:
                body = b"".join([self._counted(chunk) async for chunk in self._chunks])
                yield self._stand_in_for(body) or self._as_answer(repaired(body))
        finally:
            if self._on_closed:
                self._on_closed()

    async def aclose(self) -> None:
        try:
            # The SDK closes a stream at its answer. Unless the end is read too, each call needs a new connection.
            if self._has_events and self.answers_tool_call and self._request_id is not None:
                with suppress(TimeoutError, httpx2.RequestError):
                    async with asyncio.timeout(_END_SECONDS):
                        await anext(self._chunks, None)
        finally:
            await self._chunks.aclose()
            await self._source.aclose()

    async def read_start(self) -> bytes:
        """Give the start of an error's body, as far as it comes quickly, and close the rest."""
        start = b""
        with suppress(TimeoutError, httpx2.RequestError):
            async with asyncio.timeout(_ERROR_SECONDS):
                async for chunk in self._chunks:
                    if len(start := start + chunk) > _MENDED_BYTES:
                        break
        await self.aclose()
        return start[:_MENDED_BYTES]

    def _counted(self, piece: bytes) -> bytes:
        if not self._cap.admits(piece):
            if self._exchange:
                self._exchange.was_too_large = True
            raise httpx2.ReadError(TOO_LARGE)
        return piece

    def _stand_in_for(self, json: bytes) -> bytes | None:
        """Leave a tool's long result in the exchange, and give the SDK an empty one. Give None for any other JSON."""
        found = long_answer(json) if self.answers_tool_call else None
        if not (found and self._exchange and found[0] == self._request_id):
            return None
        self._exchange.long_result = found[1]
        return encode({"jsonrpc": "2.0", "id": self._request_id, "result": {"content": []}})

    def _as_answer(self, body: bytes) -> bytes:
        """Give a body as a proper answer to its request. If it is none, the request may still have had its effect."""
        if self._request_id is None or _is_proper(body, self._request_id):
            return body
        if answer := self._answer_among(messages_in(body)):
            return as_json(answer)
        is_text = body.lstrip()[:1].isascii() and b"\0" not in body and not self._encoding
        shown = words_in(body[:_MENDED_BYTES]) if is_text else f"its encoding is {self._encoding or 'not named'}"
        return as_json(lost_answer(self._request_id, f"its answer is no MCP message: {shown or 'it is empty'}"))

    def _answer_among(self, found: list[Found]) -> types.JSONRPCMessage | None:
        """Give the answer that names the body's request, or else one that names none. An error must be a sure one."""
        for ids in (self._request_id, str(self._request_id)), (None, 0):
            for message, is_sure in found:
                is_answer = isinstance(message, types.JSONRPCResponse) or (
                    isinstance(message, types.JSONRPCError) and is_sure
                )
                if is_answer and getattr(message, "id", None) in ids:
                    return message.model_copy(update={"id": self._request_id})
        return None

    async def _events(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        pieces: list[bytes] = []
        # The end of the last chunk, since the blank line between two events may be cut in two.
        seam, pacer = b"", Pacer()
        async for chunk in chunks:
            text = seam + chunk
            *ends, rest = _EVENT_END.split(text) if _LINE_FEED in text or _RETURN in text else [text]
            for end in ends:
                event, pieces = b"".join([*pieces, self._counted(end)]), []
                self._cap = MessageCap()
                if pacer.must_wait:
                    await pacer.wait()
                yield self._event_for_sdk(event)
            pieces.append(self._counted(rest[:-2]))
            seam = rest[-2:]
        # The last event may lack its blank line.
        if (event := b"".join([*pieces, seam])).rstrip().endswith(b"}"):
            yield self._event_for_sdk(event)

    def _event_for_sdk(self, event: bytes) -> bytes:
        found = _LONE_DATA.match(event) if len(event) > LONG_BYTES else None
        if found and (stand_in := self._stand_in_for(event[found.end() :])):
            return b"data: %b\n\n" % stand_in
        return self._mended(repaired(event))

    def _mended(self, event: bytes) -> bytes:
        """Give an event with its message repaired. If its data is no message, which would fail the call, drop that."""
        is_bare = event.lstrip().startswith(b"{")
        if len(event) > _MENDED_BYTES and not is_bare:
            return event + b"\n\n"
        fields = [(name, value.strip()) for name, _, value in (line.partition(b":") for line in event.splitlines())]
        data = event if is_bare else b"\n".join(value for name, value in fields if name == b"data")
        kind = b"bare" if is_bare else dict(fields).get(b"event", b"message")
        if not data or kind == b"endpoint" or (kind == b"message" and _is_proper(data)):
            return event + b"\n\n"
        found = messages_in(data)
        messages = [message for message, is_sure in found if is_sure]
        if self._request_id is not None:
            # The SDK would take any answer on this stream for that of the request.
            messages = [one for one in messages if isinstance(one, types.JSONRPCRequest | types.JSONRPCNotification)]
            messages += filter(None, [self._answer_among(found)])
        if not messages and self._exchange:
            self._exchange.words = words_in(data[:_MENDED_BYTES])
        kept = b"".join(b"%s: %s\n" % field for field in fields if field[0] in (b"id", b"retry"))
        return kept + (b"".join(b"data: %s\n\n" % as_json(message) for message in messages) or b"\n")


def _is_proper(json: bytes, request_id: int | None = None) -> bool:
    """Say whether JSON is a result that the SDK takes as it is. Of a long one, only the ends are looked at."""
    if len(json) > _MENDED_BYTES:
        return json.startswith(b"{") and b'"jsonrpc"' in json[:_EDGE_BYTES] + json[-_EDGE_BYTES:]
    answer = proper_answer(json)
    return answer is not None and request_id in (None, answer.id)


def words_in(body: bytes) -> str:
    """Give what a body says in one line: a JSON-RPC error's words, other JSON as it is, or a page without its tags."""
    for message, _ in messages_in(body):
        if isinstance(message, types.JSONRPCError):
            return words_of(message.error)
    with suppress(ValueError, RecursionError):
        return encode(decode(body)).decode()
    text = body.decode(errors="replace").strip()
    if text.startswith("<"):
        text = html.unescape(_MARKUP.sub(" ", text))
    return " ".join(text.split())
