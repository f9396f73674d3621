"""Finding the transport and protocol era that a server speaks, and following its list of tools until it ends."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from itertools import product
from typing import Any

from toolweave_bridge.errors import ToolError
from toolweave_mcp.client.connection import Connection
from toolweave_mcp.client.exchange import Exchange, current
from toolweave_mcp.client.failures import Rejected, innermost, interpret
from toolweave_mcp.client.http import sse_transport, streamable_transport
from toolweave_mcp.client.process import running
from toolweave_mcp.client.stdio import stdio_transport
from toolweave_mcp.connection_config import ConnectionConfig, NeedsSignIn, Transient

Adopt = Callable[[Connection, Sequence[Mapping[str, Any]]], None]

_STATELESS = "2026-07-28"
_RETRY_PAUSES = (0.2, 0.8)
_RELIST_PAUSE, _LISTEN_PAUSES = 0.02, (0.5, 30.0)


async def serve(config: ConnectionConfig, adopt: Adopt) -> None:
    """Return when the connection has ended. Raise `ToolError` if none could be made."""
    entry, rejections = config.entry, []
    kinds = ["stdio"] if entry.command else [entry.type] if entry.type else ["http", "sse"]
    # `initialize` comes first, since an old server may hang or exit on a request that it does not know.
    modes = ["auto"] if entry.protocol == _STATELESS else ["legacy", "auto"]
    for kind, mode in [pair for pair in product(kinds, modes) if pair != ("sse", "auto")]:
        try:
            return await _serve_patiently(config, kind, mode, adopt)
        except NeedsSignIn:
            raise
        except ToolError as failure:
            rejections.append(failure)
            if not isinstance(failure, Rejected):
                break
    raise rejections[0] if rejections else ToolError(f"SSE cannot carry protocol {_STATELESS}")


async def _serve_patiently(config: ConnectionConfig, kind: str, mode: str, adopt: Adopt) -> None:
    for pause in _RETRY_PAUSES if kind != "stdio" else ():
        with suppress(Transient):
            return await _serve_once(config, kind, mode, adopt)
        await asyncio.sleep(pause)
    return await _serve_once(config, kind, mode, adopt)


async def _serve_once(config: ConnectionConfig, kind: str, mode: str, adopt: Adopt) -> None:
    connection, opening = Connection(config), Exchange(config.entry.startup_timeout, None)
    current.set(opening)
    try:
        async with AsyncExitStack() as stack, opening.deadline:
            if kind == "stdio":
                connection.child = await stack.enter_async_context(running(config))
                transport = stdio_transport(connection.child, config, connection.retire)
            else:
                transport = sse_transport(config, connection.retire) if kind == "sse" else streamable_transport(config)
            async with connection.attach(transport, mode) as client:
                has_tools = client.server_capabilities.tools is not None
                try:
                    listed = await connection.list_tools()
                except Rejected as rejection:
                    if has_tools:
                        raise ToolError(f"it did not list its tools: {rejection}") from None
                    listed = []
                opening.deadline.reschedule(None)
                opening.is_over = True
                adopt(connection, listed)
                await _follow(connection, adopt)
    except Exception as error:
        cause = innermost(error)
        failure = cause if isinstance(cause, ToolError) else await interpret(cause, opening, config)
        if not opening.is_over:
            raise type(failure)(f"{failure}{connection.child.last_words if connection.child else ''}".strip()) from None
        config.log(logging.WARNING, f"the connection ended: {failure}")
    finally:
        connection.is_usable = False


async def _follow(connection: Connection, adopt: Adopt) -> None:
    tools = connection.client.server_capabilities.tools
    tasks = [asyncio.create_task(_relist(connection, adopt))]
    if connection.client.protocol_version >= _STATELESS and tools and tools.list_changed:
        tasks.append(asyncio.create_task(_listen(connection)))
    try:
        await connection.until_retired()
    finally:
        connection.is_usable = False
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _relist(connection: Connection, adopt: Adopt) -> None:
    while await connection.list_changed.wait():
        connection.list_changed.clear()
        try:
            adopt(connection, await connection.list_tools())
        except ToolError as error:
            connection.config.log(logging.WARNING, f"its new list of tools could not be read: {error}")
        await asyncio.sleep(_RELIST_PAUSE)


async def _listen(connection: Connection) -> None:
    """A stateless server tells of changes only on a stream that the client keeps open."""
    pause, longest = _LISTEN_PAUSES
    while True:
        with suppress(Exception):
            async with connection.client.listen(tools_list_changed=True) as events:
                # The list may have changed while no stream was open.
                connection.list_changed.set()
                async for _ in events:
                    connection.list_changed.set()
                    pause = _LISTEN_PAUSES[0]
        await asyncio.sleep(pause)
        pause = min(2 * pause, longest)
