"""Messages as lines on a process's pipes. The SDK's own transport has no cap on them, and leaves children behind."""

import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from toolweave_bridge.values.encoding import decode
from toolweave_mcp.client.meter import TOO_LARGE, Meter
from toolweave_mcp.client.process import Child
from toolweave_mcp.client.repair import repaired
from toolweave_mcp.connection_config import ConnectionConfig

_EDGE_BYTES = 200
# SDKs put an answer's id before its result or after it.
_ID = re.compile(rb'\A\{(?:"jsonrpc":"2.0",)?"id":(\d{1,18}),"(?!method)|"id":(\d{1,18})(?:,"jsonrpc":"2.0")?\}\Z')


@asynccontextmanager
async def stdio_transport(child: Child, config: ConnectionConfig, on_closed: Callable[[], None]) -> AsyncIterator[Any]:
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
    with deliver, incoming, outgoing, unsent:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_receive, child, config, deliver, on_closed)
            tasks.start_soon(_send, child, unsent)
            try:
                yield incoming, outgoing
            finally:
                tasks.cancel_scope.cancel()


async def _send(child: Child, unsent: MemoryObjectReceiveStream[SessionMessage]) -> None:
    with unsent, suppress(OSError):
        async for item in unsent:
            child.stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
            await child.stdin.drain()


async def _receive(
    child: Child,
    config: ConnectionConfig,
    deliver: MemoryObjectSendStream[SessionMessage | Exception],
    on_closed: Callable[[], None],
) -> None:
    with deliver, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        async for line, is_whole in _lines(child):
            if message := _parse(line) if is_whole else _in_place_of(line, TOO_LARGE):
                child.has_spoken = True
                await deliver.send(SessionMessage(message))
            elif line.strip():
                config.log(logging.INFO, f"not a message: {line[:10_000].decode(errors='replace')}")
        on_closed()
        # So that the calls which fail now can say how it ended.
        await child.has_exited_within(0.2)


async def _lines(child: Child) -> AsyncIterator[tuple[bytes, bool]]:
    """Of a line that is too large, give only the two ends."""
    pieces: list[bytes] = []
    meter, fits = Meter(), True
    while chunk := await child.stdout.read(1 << 20):
        for number, piece in enumerate(chunk.split(b"\n")):
            if number:
                line, pieces = b"".join(pieces), []
                yield line, fits
                meter = Meter()
            pieces.append(piece)
            if not (fits := meter.admits(piece)):
                pieces = [b"".join(pieces[:_EDGE_BYTES])[:_EDGE_BYTES], b"".join(pieces[-2:])[-_EDGE_BYTES:]]


def _parse(line: bytes) -> types.JSONRPCMessage | None:
    try:
        try:
            value = decode(line)
        except ValueError:
            value = decode(repaired(line).decode(errors="replace"))
        return types.jsonrpc_message_adapter.validate_python(value, by_name=False)
    except (ValueError, RecursionError):
        return _in_place_of(line, "its answer could not be read") if b'"jsonrpc"' in line else None


def _in_place_of(answer: bytes, cause: str) -> types.JSONRPCError | None:
    """Fail the one call, if its id can be found."""
    if not (found := _ID.search(b"".join((answer[:_EDGE_BYTES] + answer[-_EDGE_BYTES:]).split()))):
        return None
    error = types.ErrorData(code=types.PARSE_ERROR, message=cause)
    return types.JSONRPCError(jsonrpc="2.0", id=int(found[1] or found[2]), error=error)
