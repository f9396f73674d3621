"""An open connection: its requests, and what the server sends unasked."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mcp import Client, types

from toolweave_bridge.errors import ToolError
from toolweave_bridge.tools.context import RunningCall
from toolweave_bridge.tools.secrecy import MASK
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.client import questions
from toolweave_mcp.client.exchange import Exchange, current_exchange, keep_raw_results, named_tools
from toolweave_mcp.client.failures import as_tool_error
from toolweave_mcp.client.stdio import ServerProcess
from toolweave_mcp.connection_config import ConnectionConfig, Dropped, NeedsSignIn, Transient

_MAX_TOOLS = 10_000
_MAX_PAGES = 1000
_MAX_INSTRUCTIONS = 1 << 16
# Members of a result that are the protocol's own, and that a script is not given.
_ENVELOPE = ("resultType", "ttlMs", "cacheScope")
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "notice": logging.INFO, "warning": logging.WARNING}


class Connection:
    """Sends requests to one server through the SDK's `Client`, and turns their failures into `ToolError`s."""

    client: Client

    def __init__(self, config: ConnectionConfig) -> None:
        self.config = config
        self.process: ServerProcess | None = None
        self.is_usable = True
        self.list_changed = asyncio.Event()
        self._exchanges: set[Exchange] = set()
        self._users = 0
        self._used_at = time.monotonic()
        self._retired = asyncio.Event()

    def attach(self, transport: Any, mode: str) -> Client:
        """Make the SDK's client on a transport. Entering it connects, with the handshake that `mode` names."""
        config = self.config
        roots = config.entry.roots

        async def list_roots(context: object) -> types.ListRootsResult:
            paths = (Path(root).absolute() for root in roots)
            return types.ListRootsResult.model_validate({"roots": [{"uri": p.as_uri(), "name": p.name} for p in paths]})

        async def answer(context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
            return await questions.answer(config, self._exchanges, params)

        self.client = Client(
            transport,
            mode=mode,
            client_info=types.Implementation(name="toolweave", version=version("toolweave")),
            list_roots_callback=list_roots if roots else None,
            elicitation_callback=answer if config.on_question else None,
            message_handler=self._on_notification,
            log_level="info",
            middleware=[keep_raw_results],
            # It would raise after the tool has run.
            validate_tool_results=False,
            cache=None,
        )
        return self.client

    @property
    def instructions(self) -> str:
        return self.config.secrets.mask(self.client.instructions or "")[:_MAX_INSTRUCTIONS]

    @property
    def has_resources(self) -> bool:
        return self.client.server_capabilities.resources is not None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the connection from closing during the block, though it may be retired."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._used_at = time.monotonic()
            if not self.is_usable:
                self.retire()

    def retire(self) -> None:
        """Take no more calls, and close once the open ones have ended."""
        self.is_usable = False
        if not self._users:
            self._retired.set()

    async def until_retired(self) -> None:
        """Wait until the connection may close. One with `idle_seconds` retires once it is unused for that long."""
        idle = self.config.idle_seconds
        while not self._retired.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._retired.wait(), idle)
            if idle and not self._users and time.monotonic() - self._used_at >= idle:
                self.retire()

    async def list_tools(self) -> list[dict[str, Any]]:
        """Give the server's tools as it describes them, from all pages."""
        tools: list[dict[str, Any]] = []
        cursors: list[str | None] = [None]

        async def next_page() -> None:
            page = await self.client.list_tools(cursor=cursors[-1])
            # The SDK leaves out tools whose arguments could not go into the headers that they name.
            accepted = {tool.name for tool in page.tools}
            exchange = current_exchange.get()
            tools.extend(tool for tool in named_tools(exchange.result if exchange else {}) if tool["name"] in accepted)
            cursors.append(page.next_cursor)

        # The last page gives None, like the first cursor. A server that goes in a circle repeats a cursor too.
        while len(cursors) == len(set(cursors)):
            if len(tools) > _MAX_TOOLS or len(cursors) > _MAX_PAGES:
                raise ToolError(f"it lists over {_MAX_TOOLS:,} tools or {_MAX_PAGES:,} pages")
            await self._request(next_page, None)
        return tools

    async def call_tool(self, name: str, arguments: dict[str, Any], call: RunningCall) -> dict[str, Any]:
        """Call a tool and give its `CallToolResult`. Each report of progress moves the deadline."""
        if self.config.secrets.has_masked_data and MASK.encode() in encode(arguments):
            raise ToolError(
                f"The arguments hold {MASK}, which stands for a secret and must not be written in its place"
            )

        async def send() -> None:
            exchange = current_exchange.get()

            async def on_progress(progress: float, total: float | None, message: str | None) -> None:
                if exchange and not exchange.is_over:
                    exchange.extend()
                    shown = message and (await call.mask(self.config.secrets.mask(message)))[:1000]
                    if not exchange.is_over:
                        call.report_progress(progress, total, shown)

            await self.client.call_tool(name, arguments, progress_callback=on_progress)

        result = await self._request_for(send, call)
        return result if isinstance(result.get("content"), list) else result | {"content": []}

    async def request_resources(self, method: str, subject: str | None, call: RunningCall) -> dict[str, Any]:
        """Read or list resources. `subject` is a resource's URI, or a list's cursor."""
        senders: dict[str, Callable[[], Awaitable[object]]] = {
            "resources/read": lambda: self.client.read_resource(subject or ""),
            "resources/list": lambda: self.client.list_resources(cursor=subject),
            "resources/templates/list": lambda: self.client.list_resource_templates(cursor=subject),
        }
        return await self._request_for(senders[method], call)

    async def _request_for(self, send: Callable[[], Awaitable[object]], call: RunningCall) -> dict[str, Any]:
        """Make a request for a call. Its result has its secrets masked, and its error names the server."""
        try:
            result = await self._request(send, call)
        except NeedsSignIn:
            raise
        except ToolError as error:
            details = self.process.exit_details if self.process and isinstance(error, Dropped) else ""
            raise type(error)(f"MCP server {self.config.name!r}: {error}{details}") from None
        return self.config.secrets.mask_result({key: value for key, value in result.items() if key not in _ENVELOPE})

    async def _request(self, send: Callable[[], Awaitable[object]], call: RunningCall | None) -> dict[str, Any]:
        """Run `send` under a deadline, and give the raw result. A failure may retire the connection."""
        exchange = Exchange(self.config.entry.timeout if call else self.config.entry.startup_timeout, call)
        token = current_exchange.set(exchange)
        self._exchanges.add(exchange)
        try:
            async with exchange.deadline:
                await send()
            return exchange.result
        except Exception as error:
            failure = await as_tool_error(error, exchange, self.config)
            # A server that has restarted refuses its old sessions with either status.
            has_restarted = exchange.status in (400, 404)
            is_broken = isinstance(failure, Transient) and (exchange.status or 0) < 400
            if has_restarted or is_broken:
                self.retire()
            raise failure from None
        finally:
            exchange.is_over = True
            self._exchanges.discard(exchange)
            current_exchange.reset(token)

    async def _on_notification(self, message: object) -> None:
        """Handle a notification from the server: a change to its list of tools, or a line for the log."""
        if isinstance(message, types.ToolListChangedNotification):
            self.list_changed.set()
        elif isinstance(message, types.LoggingMessageNotification):
            data = message.params.data
            text = data if isinstance(data, str) else encode(data).decode()
            self.config.log(_LEVELS.get(message.params.level, logging.ERROR), text)
