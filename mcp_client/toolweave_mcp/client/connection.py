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
from toolweave_mcp.client.exchange import Exchange, current, keep_raw_results, named_tools
from toolweave_mcp.client.failures import interpret
from toolweave_mcp.client.process import Child
from toolweave_mcp.connection_config import ConnectionConfig, Dropped, NeedsSignIn, Transient

_MAX_TOOLS, _MAX_PAGES, _MAX_INSTRUCTIONS = 10_000, 1000, 1 << 16
_ENVELOPE = ("resultType", "ttlMs", "cacheScope")
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "notice": logging.INFO, "warning": logging.WARNING}


class Connection:
    client: Client

    def __init__(self, config: ConnectionConfig) -> None:
        self.config = config
        self.child: Child | None = None
        self.is_usable = True
        self.list_changed = asyncio.Event()
        self._exchanges: set[Exchange] = set()
        self._users, self._used_at, self._retired = 0, time.monotonic(), asyncio.Event()

    def attach(self, transport: Any, mode: str) -> Client:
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
            message_handler=self._notice,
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
        self._users += 1
        try:
            yield
        finally:
            self._users, self._used_at = self._users - 1, time.monotonic()
            if not self.is_usable:
                self.retire()

    def retire(self) -> None:
        """Take no more calls, and close once the open ones have ended."""
        self.is_usable = False
        if not self._users:
            self._retired.set()

    async def until_retired(self) -> None:
        idle = self.config.idle_seconds
        while not self._retired.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._retired.wait(), idle)
            if idle and not self._users and time.monotonic() - self._used_at >= idle:
                self.retire()

    async def list_tools(self) -> list[dict[str, Any]]:
        tools: list[dict[str, Any]] = []
        cursors: list[str | None] = [None]

        async def next_page() -> None:
            page = await self.client.list_tools(cursor=cursors[-1])
            # The SDK leaves out tools whose arguments could not go into the headers that they name.
            exchange, accepted = current.get(), {tool.name for tool in page.tools}
            tools.extend(tool for tool in named_tools(exchange.result if exchange else {}) if tool["name"] in accepted)
            cursors.append(page.next_cursor)

        while len(cursors) == len(set(cursors)):
            if len(tools) > _MAX_TOOLS or len(cursors) > _MAX_PAGES:
                raise ToolError(f"it lists over {_MAX_TOOLS:,} tools or {_MAX_PAGES:,} pages")
            await self._request(next_page, None)
        return tools

    async def call_tool(self, name: str, arguments: dict[str, Any], call: RunningCall) -> dict[str, Any]:
        if self.config.secrets.has_masked_data and MASK.encode() in encode(arguments):
            raise ToolError(
                f"The arguments hold {MASK}, which stands for a secret and must not be written in its place"
            )

        async def send() -> None:
            exchange = current.get()

            async def advance(progress: float, total: float | None, message: str | None) -> None:
                if exchange and not exchange.is_over:
                    exchange.extend()
                    shown = message and (await call.mask(self.config.secrets.mask(message)))[:1000]
                    if not exchange.is_over:
                        call.report_progress(progress, total, shown)

            await self.client.call_tool(name, arguments, progress_callback=advance)

        result = await self._request_for(send, call)
        return result if isinstance(result.get("content"), list) else result | {"content": []}

    async def read(self, method: str, subject: str | None, call: RunningCall) -> dict[str, Any]:
        """`subject` is a resource's URI, or a list's cursor."""
        senders: dict[str, Callable[[], Awaitable[object]]] = {
            "resources/read": lambda: self.client.read_resource(subject or ""),
            "resources/list": lambda: self.client.list_resources(cursor=subject),
            "resources/templates/list": lambda: self.client.list_resource_templates(cursor=subject),
        }
        return await self._request_for(senders[method], call)

    async def _request_for(self, send: Callable[[], Awaitable[object]], call: RunningCall) -> dict[str, Any]:
        try:
            result = await self._request(send, call)
        except NeedsSignIn:
            raise
        except ToolError as error:
            words = self.child.last_words if self.child and isinstance(error, Dropped) else ""
            raise type(error)(f"MCP server {self.config.name!r}: {error}{words}") from None
        return self.config.secrets.mask_result({key: value for key, value in result.items() if key not in _ENVELOPE})

    async def _request(self, send: Callable[[], Awaitable[object]], call: RunningCall | None) -> dict[str, Any]:
        exchange = Exchange(self.config.entry.timeout if call else self.config.entry.startup_timeout, call)
        token = current.set(exchange)
        self._exchanges.add(exchange)
        try:
            async with exchange.deadline:
                await send()
            return exchange.result
        except Exception as error:
            failure = await interpret(error, exchange, self.config)
            # A server that has restarted refuses its old sessions with either status.
            if exchange.status in (400, 404) or (isinstance(failure, Transient) and (exchange.status or 0) < 400):
                self.retire()
            raise failure from None
        finally:
            exchange.is_over = True
            self._exchanges.discard(exchange)
            current.reset(token)

    async def _notice(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.list_changed.set()
        elif isinstance(message, types.LoggingMessageNotification):
            data = message.params.data
            text = data if isinstance(data, str) else encode(data).decode()
            self.config.log(_LEVELS.get(message.params.level, logging.ERROR), text)
