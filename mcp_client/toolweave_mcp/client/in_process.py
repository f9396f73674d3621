"""The transport to a server object in this process, which runs as a task for as long as its connection lasts.

Each message crosses as JSON, as on a pipe, so both sides keep their own objects and the same cap holds. The SDK's
memory streams handle a message in a copy of the context that sent it. That gives a tool its caller's variables.
"""

import asyncio
import contextvars
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any, Self

from mcp import types
from mcp.server import Server
from mcp.server.lowlevel import NotificationOptions
from mcp.server.mcpserver import MCPServer
from mcp.server.subscriptions import ToolsListChanged
from mcp.shared.memory import create_client_server_memory_streams
from mcp.shared.message import ServerMessageMetadata, SessionMessage
from pydantic_core import PydanticSerializationError

from toolweave_bridge.errors import ToolError, describe
from toolweave_mcp.client.exchange import Exchange, current_exchange
from toolweave_mcp.client.failures import innermost
from toolweave_mcp.client.raw_messages import TOO_LARGE, MessageCap, as_json, lost_answer, messages_in
from toolweave_mcp.connection_config import ConnectionConfig, logger

# How long a server has for its open requests and the end of its lifespan.
_STOP_SECONDS = 3.0

_Answer = types.JSONRPCResponse | types.JSONRPCError
# The requests that the server has not answered, by their ids.
_OpenRequests = dict[types.RequestId, Exchange]


@asynccontextmanager
async def in_process_transport(
    config: ConnectionConfig, on_closed: Callable[[], None], on_tools_changed: Callable[[], None]
) -> AsyncIterator[Any]:
    """Run the server, and give the pair of streams that the SDK takes as a transport.

    Raise `ToolError` after the block if the server has raised, as when its lifespan fails.
    """
    server = _low_level(config.server_object)
    open_requests: _OpenRequests = {}
    async with create_client_server_memory_streams() as ((incoming, to_server), (requests, to_client)):

        async def serve() -> Exception | None:
            options = server.create_initialization_options(NotificationOptions(tools_changed=True))
            try:
                with _watching_tools(config.server_object, on_tools_changed):
                    await server.run(requests, _ToClient(to_client, open_requests), options)
            except Exception as error:
                logger.error("[%s] the server raised an exception", config.name, exc_info=error)
                return error
            finally:
                requests.close()
                to_client.close()
                on_closed()
            return None

        # A task of its own, so that closing the engine ends its lifespan in the ordinary way, and does not cancel it.
        serving = asyncio.Task(serve(), context=contextvars.Context())
        try:
            yield incoming, _ToServer(to_server, open_requests)
        except Exception:
            # A lost connection says less than the server's own exception.
            if not (serving.done() and _failure_of(serving)):
                raise
        finally:
            to_server.close()
            incoming.close()
            await _stop(serving, config)
        if failure := _failure_of(serving):
            raise ToolError(f"it raised {describe(innermost(failure))}")


def _low_level(server: Any) -> Server[Any]:
    """Give the SDK's low-level server, on which the other kinds are built."""
    if isinstance(server, MCPServer):
        server = server._lowlevel_server  # noqa: SLF001 (the SDK has no public way to serve it on streams)
    elif not isinstance(server, Server):
        server = server._mcp_server  # noqa: SLF001 (nor has FastMCP)
    low_level: Server[Any] = server
    return low_level


@contextmanager
def _watching_tools(server: object, on_changed: Callable[[], None]) -> Iterator[None]:
    """Hear of an `MCPServer`'s `notify_tools_changed`, which it sends only to clients of the stateless protocol."""
    loop = asyncio.get_running_loop()

    def listener(event: object) -> None:
        # The same object may be serving other clients from another thread.
        if isinstance(event, ToolsListChanged):
            loop.call_soon_threadsafe(on_changed)

    with ExitStack() as stack:
        if isinstance(server, MCPServer):
            stack.callback(server._subscriptions.subscribe(listener))  # noqa: SLF001 (it does not give out its bus)
        yield


def _failure_of(serving: "asyncio.Task[Exception | None]") -> Exception | None:
    return serving.result() if serving.done() and not serving.cancelled() else None


async def _stop(serving: "asyncio.Task[Any]", config: ConnectionConfig) -> None:
    """Wait for a server whose input has ended. One that takes too long is cancelled, and left if it resists."""
    try:
        await asyncio.wait([serving], timeout=_STOP_SECONDS)
    finally:
        if serving.cancel():
            config.log(logging.WARNING, f"it did not stop within {_STOP_SECONDS:.0f} s, so it was cancelled")
            # A tool that runs in a thread cannot be stopped.
            await asyncio.wait([serving], timeout=0.1)


class _Sender:
    """One direction's stream, as the SDK writes to it."""

    def __init__(self, stream: Any, open_requests: _OpenRequests) -> None:
        self._stream, self._open = stream, open_requests

    async def aclose(self) -> None:
        self._stream.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        self._stream.close()


class _ToServer(_Sender):
    """Sends our messages in the caller's context, and notes whose each request is."""

    async def send(self, item: SessionMessage) -> None:
        match message := item.message:
            case types.JSONRPCRequest() if (exchange := current_exchange.get()) and exchange.call:
                self._open[message.id] = exchange
            case types.JSONRPCNotification(method="notifications/cancelled", params={"requestId": request_id}):
                self._open.pop(request_id, None)
        for found in messages_in(_json_of(message)):
            await self._stream.send(SessionMessage(found.message))


class _ToClient(_Sender):
    """Sends the server's messages, each in the context of the call that it is about, or else in an empty one.

    The context that the server sends from cannot be trusted: a task that one call began may be serving another.
    """

    async def send(self, item: SessionMessage) -> None:
        message, text = item.message, _json_of(item.message)
        arrived = [found.message for found in messages_in(text)] if (fits := MessageCap().admits(text)) else []
        if isinstance(message, _Answer) and message.id is not None:
            self._open.pop(message.id, None)
            # An answer goes to the task that awaits it, so its context is of no account.
            stand_in = lost_answer(message.id, "its answer could not be read" if fits else TOO_LARGE)
            await self._stream.send(SessionMessage(arrived[0] if arrived else stand_in))
        elif arrived:
            await asyncio.Task(self._stream.send(SessionMessage(arrived[0])), context=self._context_of(item))

    def _context_of(self, item: SessionMessage) -> contextvars.Context:
        about = item.metadata.related_request_id if isinstance(item.metadata, ServerMessageMetadata) else None
        if about is None or not (exchange := self._open.get(about)):
            return contextvars.Context()
        context = exchange.variables.copy()
        context.run(current_exchange.set, exchange)
        return context


def _json_of(message: types.JSONRPCMessage) -> bytes:
    try:
        return as_json(message)
    except PydanticSerializationError:
        # Half a surrogate pair, as in a file's name that is not UTF-8. It is repaired as it is read.
        return json.dumps(message.model_dump(by_alias=True, exclude_unset=True)).encode()
