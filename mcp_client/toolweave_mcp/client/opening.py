"""Finding the transport and protocol era that a server speaks, and following its list of tools until it ends."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from itertools import product
from typing import Any

from toolweave_bridge.errors import ToolError
from toolweave_mcp.client import tasks
from toolweave_mcp.client.connection import STATELESS, Connection
from toolweave_mcp.client.exchange import Exchange, current_exchange
from toolweave_mcp.client.failures import Rejected, as_tool_error, innermost
from toolweave_mcp.client.http import sse_transport, streamable_transport
from toolweave_mcp.client.in_process import in_process_transport
from toolweave_mcp.client.process import proxy_advice, server_process
from toolweave_mcp.client.stdio import Pipes
from toolweave_mcp.connection_config import ConnectionConfig, NeedsSignIn, TimedOut, Transient

# Is given the connection and its tools once it is open, and again whenever the list changes.
OnTools = Callable[[Connection, Sequence[Mapping[str, Any]]], None]

_RETRY_PAUSES = (0.2, 0.8)
_RELIST_PAUSE = 0.02
_FIRST_LISTEN_PAUSE, _LONGEST_LISTEN_PAUSE = 0.5, 30.0


async def run_connection(config: ConnectionConfig, on_tools: OnTools) -> None:
    """Connect to a server, and return when the connection has ended. Raise `ToolError` if none could be made.

    Each transport and handshake that its entry allows is tried in order, for as long as the server rejects them.
    """
    entry = config.entry
    rejections = []
    if config.server_object is not None:
        kinds = ["in process"]
    elif entry.command:
        kinds = ["stdio"]
    elif entry.type:
        kinds = [entry.type]
    else:
        kinds = ["http", "sse"]
    # `initialize` comes first, since an old server may hang or exit on a request that it does not know.
    modes = ["auto"] if entry.protocol == STATELESS else ["legacy", "auto"]
    for kind, mode in product(kinds, modes):
        if (kind, mode) == ("sse", "auto"):
            continue
        try:
            return await _run_with_retries(config, kind, mode, on_tools)
        except NeedsSignIn:
            raise
        except ToolError as failure:
            rejections.append(failure)
            if not isinstance(failure, Rejected):
                break
    raise rejections[0] if rejections else ToolError(f"SSE cannot carry protocol {STATELESS}")


async def _run_with_retries(config: ConnectionConfig, kind: str, mode: str, on_tools: OnTools) -> None:
    """Connect in one way. Over HTTP, try again after a failure that may pass."""
    patience = config.entry.startup_timeout
    for pause in _RETRY_PAUSES if config.entry.url else ():
        try:
            return await _run_once(config, kind, mode, on_tools)
        except Transient as failure:
            if (asked := failure.retry_after or 0) > patience:
                raise
        patience -= asked
        await asyncio.sleep(max(pause, asked))
    return await _run_once(config, kind, mode, on_tools)


async def _run_once(config: ConnectionConfig, kind: str, mode: str, on_tools: OnTools) -> None:
    """Connect and list the tools within the start-up timeout, and then stay until the connection ends."""
    connection = Connection(config)
    opening = Exchange(config.entry.startup_timeout, None)
    current_exchange.set(opening)
    try:
        async with AsyncExitStack() as stack, opening.deadline:
            opening.set_timer()
            if kind == "stdio":
                connection.process = await stack.enter_async_context(server_process(config))
                connection.pipes = Pipes(connection.process, config)
                transport = connection.pipes.transport(connection.retire)
            elif kind == "in process":
                transport = in_process_transport(config, connection.retire, connection.list_changed.set)
            elif kind == "sse":
                transport = sse_transport(config, connection.retire)
            else:
                transport = streamable_transport(config)
            async with connection.attach(transport, mode) as client:
                has_tools = client.server_capabilities.tools is not None
                try:
                    listed = await connection.list_tools()
                except Rejected as rejection:
                    if has_tools:
                        raise ToolError(f"it did not list its tools: {rejection}") from None
                    listed = []
                needs_tasks = any(map(tasks.needs_task, listed))
                if mode == "legacy" and kind != "sse" and needs_tasks and tasks.are_stateless_only(opening.result):
                    raise Rejected(f"some of its tools need protocol {STATELESS}")
                opening.deadline.reschedule(None)
                opening.is_over = True
                on_tools(connection, listed)
                await _follow_tools(connection, on_tools)
    except Exception as error:
        cause = innermost(error)
        failure = cause if isinstance(cause, ToolError) else await as_tool_error(cause, opening, config)
        if not opening.is_over:
            if process := connection.process:
                unread = process.output_details if isinstance(failure, TimedOut) else ""
                told = f"{failure}{unread}{process.exit_details}".strip()
                advice = "" if process.has_sent_message else proxy_advice(config.entry)
                failure.args = (f"{told}\n{advice}".strip(),)
            raise failure from None
        config.log(logging.WARNING, f"the connection ended: {failure}")
    finally:
        connection.is_usable = False


async def _follow_tools(connection: Connection, on_tools: OnTools) -> None:
    """Keep the list of tools up to date until the connection is retired."""
    tools = connection.client.server_capabilities.tools
    connection.spawn(_relist(connection, on_tools))
    if connection.client.protocol_version >= STATELESS and tools and tools.list_changed:
        connection.spawn(_listen(connection))
    try:
        await connection.until_retired()
    finally:
        await connection.stop_background_work()


async def _relist(connection: Connection, on_tools: OnTools) -> None:
    """List the tools again each time that the server says they have changed."""
    while await connection.list_changed.wait():
        connection.list_changed.clear()
        try:
            on_tools(connection, await connection.list_tools())
        except ToolError as error:
            connection.config.log(logging.WARNING, f"its new list of tools could not be read: {error}")
        await asyncio.sleep(_RELIST_PAUSE)


async def _listen(connection: Connection) -> None:
    """Keep a stream open for changes to the list of tools. A stateless server tells of them only there."""
    pause = _FIRST_LISTEN_PAUSE
    while True:
        with suppress(Exception):
            async with connection.client.listen(tools_list_changed=True) as events:
                # The list may have changed while no stream was open.
                connection.list_changed.set()
                async for _ in events:
                    connection.list_changed.set()
                    pause = _FIRST_LISTEN_PAUSE
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_LISTEN_PAUSE)
