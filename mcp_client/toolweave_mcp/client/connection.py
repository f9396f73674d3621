"""An open connection: its requests, and what the server sends unasked."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from mcp import Client, types
from mcp.client.extension import advertise
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from toolweave_bridge.errors import ToolError
from toolweave_bridge.tools.context import Note, RunningCall
from toolweave_bridge.tools.secrecy import MASK
from toolweave_bridge.values.encoding import decode, encode
from toolweave_mcp.client import questions, tasks
from toolweave_mcp.client.exchange import Exchange, current_exchange
from toolweave_mcp.client.failures import as_tool_error
from toolweave_mcp.client.health import Health, casts_doubt
from toolweave_mcp.client.middleware import leniently, named_tools
from toolweave_mcp.client.process import ServerProcess
from toolweave_mcp.client.stdio import Pipes
from toolweave_mcp.connection_config import ConnectionConfig, Dropped, NeedsSignIn, Throttled, TimedOut, Transient
from toolweave_mcp.paging import all_pages
from toolweave_mcp.results import ENVELOPE, LongResult, as_tool_result
from toolweave_mcp.secrets import MASK_NOTE

STATELESS = "2026-07-28"

_PROTOCOL_KEYS = "io.modelcontextprotocol/"
# A request gets its timer only if it is still open after so long, since a timer costs a tenth of a quick call.
_UNTIMED_SECONDS = 0.01
_MAX_TOOLS = 10_000
_MAX_PAGES = 1000
_MAX_INSTRUCTIONS = 1 << 16
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "notice": logging.INFO, "warning": logging.WARNING}

Outcome = TypeVar("Outcome")


class Connection:
    """Sends requests to one server, most kinds through the SDK, and turns their failures into `ToolError`s."""

    client: Client

    def __init__(self, config: ConnectionConfig) -> None:
        self.config = config
        self.process: ServerProcess | None = None
        self.pipes: Pipes | None = None
        self.is_usable = True
        self.health = Health(config.entry.timeout)
        # Its server was started anew for it, and no call has been told so yet.
        self.is_restart = False
        self.list_changed = asyncio.Event()
        self._exchanges: set[Exchange] = set()
        self._setting_timers: asyncio.TimerHandle | None = None
        self._users = 0
        self._used_at = time.monotonic()
        self._retired, self._visit_ended = asyncio.Event(), asyncio.Event()
        self._background: set[asyncio.Task[Any]] = set()
        self._probing: asyncio.Task[None] | None = None
        self._task_tools: set[str] = set()
        # What the protocol has each request say of its client. It is copied from the SDK's `tools/list`.
        self._meta: dict[str, Any] = {}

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
            middleware=[leniently],
            # An older server may refuse a capability that it does not know.
            extensions=None if mode == "legacy" else [advertise(tasks.EXTENSION)],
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

    def is_ready(self, is_for_write: bool) -> bool:
        """Say whether a call can be sent now, with no pause and no check first."""
        is_held = self.health.not_before > time.monotonic()
        return self.is_usable and not (is_held or self.health.needs_check(before_write=is_for_write))

    def begin_use(self) -> None:
        """Keep the connection from closing until `end_use`, though it may be retired."""
        self._users += 1

    def end_use(self) -> None:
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

    def spawn(self, work: Coroutine[Any, Any, Outcome]) -> "asyncio.Task[Outcome]":
        """Run work in the background until it ends or the connection does. It is no call's, so it has no context."""
        task = asyncio.Task(work, context=contextvars.Context())
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def stop_background_work(self) -> None:
        self.is_usable = False
        for task in self._background:
            task.cancel()
        if self._background:
            await asyncio.wait(self._background)

    # Health.

    async def check(self, *, before_write: bool = False) -> None:
        """Make sure that the server still answers here, if there is cause to doubt it, and retire if it does not."""
        if self.is_usable and self.health.needs_check(before_write=before_write):
            if not self._probing or self._probing.done():
                self._probing = self.spawn(self._probe())
            await asyncio.wait([self._probing])

    async def _probe(self) -> None:
        answered = self.spawn(self._answers())
        while not answered.done():
            await asyncio.wait([answered], timeout=self.health.seconds_to_answer)
            if not (self.health.may_be_busy or any(exchange.call for exchange in self._exchanges)):
                break
        self.health.checked()
        if not (answered.done() and answered.result()):
            self.config.log(logging.WARNING, "it no longer answers on this connection, so a new one is made")
            self.retire()

    async def _answers(self) -> bool:
        # Not `ping`, which some servers ignore, and which the stateless protocol lacks.
        exchange = Exchange(None, None)
        try:
            await self._request(self.client.list_tools, exchange)
        except ToolError as failure:
            has_no_tools = self.client.server_capabilities.tools is None
            return isinstance(failure, Throttled) or (has_no_tools and not casts_doubt(failure, exchange))
        return True

    # Requests.

    async def list_tools(self) -> list[dict[str, Any]]:
        """Give the server's tools as it describes them, from all pages."""

        async def fetch(cursor: Any) -> tuple[list[dict[str, Any]], Any]:
            exchange = Exchange(self.config.entry.startup_timeout, None)
            page = await self._request(lambda: self.client.list_tools(cursor=_with_cursor(exchange, cursor)), exchange)
            self._meta = {key: value for key, value in exchange.meta.items() if key.startswith(_PROTOCOL_KEYS)}
            # The SDK leaves out tools whose arguments could not go into the headers that they name.
            accepted = {tool.name for tool in page.tools}
            tools = [tool for tool in named_tools(exchange.result) if tool["name"] in accepted]
            return tools, exchange.result.get("nextCursor")

        listed = await all_pages(fetch, itemgetter("name"), most_pages=_MAX_PAGES, most_items=_MAX_TOOLS)
        if self.client.protocol_version < STATELESS:
            self._task_tools = {tool["name"] for tool in listed if tasks.needs_task(tool)}
        return listed

    async def call_tool(self, name: str, arguments: dict[str, Any], call: RunningCall) -> dict[str, Any] | LongResult:
        """Call a tool and give its `CallToolResult`."""
        secrets = self.config.secrets
        if secrets.has_masked_data and MASK.encode() in encode(arguments):
            raise ToolError(
                f"The arguments hold {MASK}, which stands for a secret and must not be written in its place"
            )
        exchange = Exchange(self.config.entry.timeout, call)
        await self._request(partial(self._send_call, name, arguments, exchange), exchange)
        if long_result := exchange.long_result:
            if not secrets.may_be_in(long_result.json):
                return long_result
            exchange.result = decode(long_result.json)
        return as_tool_result(self._shown(exchange.result, call))

    async def _send_call(self, name: str, arguments: dict[str, Any], exchange: Exchange) -> None:
        """Leave a call's result in its exchange. On pipes the SDK is left out, unless the answer needs more rounds."""
        on_progress = partial(self._on_progress, exchange)
        if asks_for_task := name in self._task_tools:
            exchange.extra_params = {"task": {}}
        # A traced call takes the SDK's way, which makes its span and tells the server of it.
        if self.pipes and not (asks_for_task or (exchange.call and exchange.call.is_traced)):
            answer = await self.pipes.call_tool(name, arguments, self._meta, on_progress)
            if isinstance(answer, LongResult):
                exchange.long_result = answer
            elif answer.get("resultType") == "input_required":
                exchange.first_answer = answer
                await self.client.call_tool(name, arguments, progress_callback=on_progress)
            else:
                exchange.result = answer
        else:
            await self.client.call_tool(name, arguments, progress_callback=on_progress)
        if state := tasks.task_in(exchange.result, was_asked=asks_for_task):
            exchange.has_task = True
            task = tasks.Task(self.client.session, exchange, state, partial(on_progress, 0, None))
            try:
                exchange.result = await task.result(self.config.entry.timeout)
            finally:
                if not task.has_ended and self.is_usable:
                    self.spawn(task.cancel())

    async def _on_progress(self, exchange: Exchange, done: float, total: float | None, message: str | None) -> None:
        """Pass on a report of a call's progress, which also moves its deadline."""
        if (call := exchange.call) and not exchange.is_over:
            exchange.extend()
            shown = message and (await call.mask(self.config.secrets.mask(message)))[:1000]
            if not exchange.is_over:
                call.report_progress(done, total, shown)

    async def request_resources(self, method: str, subject: Any, call: RunningCall) -> dict[str, Any]:
        """Read or list resources. `subject` is a resource's URI, or a list's cursor."""
        client, exchange = self.client, Exchange(self.config.entry.timeout, call)
        senders: dict[str, Callable[[], Awaitable[object]]] = {
            "resources/read": lambda: client.read_resource(subject),
            "resources/list": lambda: client.list_resources(cursor=_with_cursor(exchange, subject)),
            "resources/templates/list": lambda: client.list_resource_templates(cursor=_with_cursor(exchange, subject)),
        }
        await self._request(senders[method], exchange)
        return self._shown(exchange.result, call)

    def _shown(self, result: dict[str, Any], call: RunningCall) -> dict[str, Any]:
        """Give a result without the protocol's own members, and with its secrets masked."""
        if not ENVELOPE.isdisjoint(result):
            result = {key: value for key, value in result.items() if key not in ENVELOPE}
        if (masked := self.config.secrets.mask_result(result)) is not result:
            call.add_note(Note(MASK_NOTE))
        return masked

    async def _request(self, send: Callable[[], Awaitable[Outcome]], exchange: Exchange) -> Outcome:
        """Run `send` under the exchange's deadline. A failure may retire the connection, or put it in doubt."""
        token = current_exchange.set(exchange)
        self._exchanges.add(exchange)
        if not self._setting_timers:
            self._setting_timers = asyncio.get_running_loop().call_later(
                _UNTIMED_SECONDS, self._set_timers, context=contextvars.Context()
            )
        if self.is_restart and exchange.call:
            self.is_restart = False
            restarted = f"The MCP server {self.config.name!r} was restarted"
            exchange.call.add_note(Note(f"{restarted}, so it has lost what it kept only in memory."))
        try:
            async with exchange.deadline:
                try:
                    outcome = await send()
                except MCPError as refusal:
                    outcome = await questions.after_visits(refusal, send, self.config, exchange, self._visit_ended)
        except asyncio.CancelledError:
            if exchange.call:
                self.health.gave_up(exchange)
            raise
        except Exception as error:
            exchange.is_over = True
            failure = await as_tool_error(error, exchange, self.config)
            self.health.failed(failure, exchange)
            if isinstance(error, SessionNotFoundError) or (isinstance(failure, Transient) and exchange.status < 400):
                self.retire()
            if exchange.call and not isinstance(failure, NeedsSignIn):
                failure.args = (f"MCP server {self.config.name!r}: {failure}{self._details_of(failure)}",)
            raise failure from None
        finally:
            exchange.is_over = True
            self._exchanges.discard(exchange)
            current_exchange.reset(token)
        self.health.answered(exchange)
        return outcome

    def _set_timers(self) -> None:
        self._setting_timers = None
        for exchange in self._exchanges:
            exchange.set_timer()

    def _details_of(self, failure: ToolError) -> str:
        """Give what a server's process shows of why a request got no answer."""
        if not (self.process and isinstance(failure, Dropped | TimedOut)):
            return ""
        return self.process.exit_details if isinstance(failure, Dropped) else self.process.output_details

    async def _on_notification(self, message: object) -> None:
        """Act on a notification from the server."""
        if isinstance(message, types.ToolListChangedNotification):
            self.list_changed.set()
        elif isinstance(message, types.ProgressNotification):
            self.health.progressed()
        elif isinstance(message, types.ElicitCompleteNotification):
            self._visit_ended.set()
        elif isinstance(message, types.LoggingMessageNotification):
            data = message.params.data
            text = data if isinstance(data, str) else encode(data).decode()
            self.config.log(_LEVELS.get(message.params.level, logging.ERROR), text)


def _with_cursor(exchange: Exchange, cursor: Any) -> str | None:
    """Have a request carry a cursor as the server wrote it. Give the text that the SDK wants in its place."""
    if cursor is None:
        return None
    exchange.extra_params = {"cursor": cursor}
    return str(cursor)
