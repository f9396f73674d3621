"""Sending a resource as a plain JSON body, to a client of the older protocol.

The SDK answers such a client with an event stream, and its own client drops the connection at an event over 1 MiB.
"""

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_READ = "resources/read"
_DATA = b"\ndata: {"


class _Request(msgspec.Struct):
    method: str = ""


class PlainResourcesMiddleware:
    """Turns the stream that answers `resources/read`, whose one message is the answer, into that message alone."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request: list[bytes] = []
        held: list[Message] = []
        answers: list[bytes] = []

        async def receive_and_keep() -> Message:
            message = await receive()
            request.append(message.get("body", b""))
            return message

        async def send_or_hold(message: Message) -> None:
            if message["type"] == "http.response.start":
                if _is_stream(message) and _reads_resource(b"".join(request)):
                    held.append(message)
                request.clear()
            if not held:
                await send(message)
            elif (at := message.get("body", b"").find(_DATA)) >= 0:
                answers.append(message["body"][at + len(_DATA) - 1 :])

        await self._app(scope, receive_and_keep, send_or_hold)
        if held:
            session = Headers(raw=list(held[0]["headers"])).get("mcp-session-id")
            # A stream with no answer was cut off by a shutdown.
            body, status = (answers[-1], 200) if answers else (b"", 503)
            headers = {"mcp-session-id": session} if session else None
            await Response(body, status, headers, "application/json")(scope, receive, send)


def _is_stream(start: Message) -> bool:
    return Headers(raw=list(start.get("headers", ()))).get("content-type", "").startswith("text/event-stream")


def _reads_resource(body: bytes) -> bool:
    try:
        return _READ.encode() in body and msgspec.json.decode(body, type=_Request).method == _READ
    except (ValueError, RecursionError):
        return False
