"""The gateway's MCP handlers, for stdio and HTTP, and for stateful and stateless clients."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

from mcp import MCPError, types
from mcp.server import Server

from toolweave._conversations import ID_LENGTH, Conversations
from toolweave._engine import Engine, engine_state
from toolweave._gateway import elicitation
from toolweave._gateway.background_run import BackgroundRun
from toolweave._gateway.files import linked_files, recorded_file, run_and_name_of, saved_files
from toolweave._gateway.results import text_result, tool_result
from toolweave._gateway.run_table import NoSuchRun, RunTable
from toolweave._gateway.tool_list import COLLECT, MAX_SESSION_CHARACTERS, is_listed, list_tools
from toolweave._gateway.waiting import HEARTBEAT_SECONDS, RequestContext, is_stateless, take_answers, wait_for_run
from toolweave._results import RunResult
from toolweave._storage.locations import StrPath, storage_at
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.discovery.tool_search import TOOL_SEARCH, outside_conversation
from toolweave_bridge.errors import ToolError, ToolweaveError
from toolweave_bridge.principals import Principal
from toolweave_mcp.client.tracing import keep_exporters_off_the_loop

# Where the HTTP layer leaves the principal and a `Handover`, in the ASGI scope.
PRINCIPAL_KEY, HANDOVER_KEY = "toolweave.principal", "toolweave.handover"

_Response = types.CallToolResult | types.InputRequiredResult

_logger = logging.getLogger("toolweave.gateway")


class Client(NamedTuple):
    """What a request shows of its client."""

    # The kinds of elicitation that it has.
    modes: frozenset[str]
    is_over_http: bool
    is_stateless: bool
    # The id of its MCP session over HTTP.
    connection: str | None


class Started(NamedTuple):
    """A run that a request has just started."""

    run: BackgroundRun
    # The name of a session that was made for this one call.
    unnamed_session: str | None
    # On the event loop's clock.
    at: float


@dataclass(slots=True)
class Handover:
    """What `quick_answers.py` passes on with a request for a script. A handler takes the run out, if there is one."""

    started: Started | None = None
    on_accepted: Callable[[Client], None] = lambda client: None


class Handlers:
    """Answers `tools/list` and `tools/call`, and over HTTP the requests for resources."""

    def __init__(
        self,
        engine: Engine,
        conversations: Conversations,
        runs: RunTable,
        wait: float,
        principal: Principal,
        output: StrPath | None,
    ) -> None:
        self._engine = engine
        self._conversations = conversations
        self._runs = runs
        self._wait = wait
        # How long a request may wait for its run with nothing sent.
        self.silent_seconds = min(wait, HEARTBEAT_SECONDS)
        self._output = output
        self._principal = principal
        self._stdio_conversation = secrets.token_hex(16)

    def make_server(self, *, over_http: bool) -> Server[Any]:
        keep_exporters_off_the_loop()
        # A client may spend tokens on a server that has resources, and over stdio a file needs none.
        resources: dict[str, Any] = {
            "on_list_resources": _list_no_resources,
            "on_list_resource_templates": _list_no_templates,
            "on_read_resource": self._read_file,
        }
        return Server(
            "toolweave",
            version=version("toolweave"),
            instructions="To use several tools, or to reduce a large result, write one `codemode` script.",
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            # No argument travels in a header, so the SDK need not list the tools on each call.
            get_tool_input_schema=lambda name: None,
            **(resources if over_http else {}),
        )

    def _principal_of(self, request: RequestContext) -> Principal:
        """Give the principal of the request's token, or else the gateway's own."""
        principal: Principal = request.request.scope.get(PRINCIPAL_KEY) if request.request else None
        return self._principal if principal is None else principal

    async def _list_tools(
        self, request: RequestContext, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        engine = engine_state(self._engine)
        toolbox = engine.registry.toolbox_of(self._principal_of(request))
        takes_session = request.request is not None
        tools = await list_tools(toolbox, engine.limits, engine, takes_session=takes_session)
        return types.ListToolsResult(tools=tools)

    async def _call_tool(self, request: RequestContext, params: types.CallToolRequestParams) -> _Response:
        try:
            return await self._respond(request, params)
        except ToolError as error:
            if isinstance(error, NoSuchRun) and params.request_state is not None:
                raise MCPError(types.INVALID_PARAMS, f"Invalid requestState. {error}") from None
            return text_result(str(error), is_error=True)
        except ToolweaveError as error:
            # Its message may name the host's files.
            _logger.error("%s", error)
            return text_result("The gateway cannot go on with this run. Its log has the cause.", is_error=True)

    async def _read_file(
        self, request: RequestContext, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        """Give a file from its run's journal. Another principal's is refused just like one that never was."""
        run_id, name = run_and_name_of(params.uri)
        try:
            history = await self._runs.history(self._principal_of(request), run_id)
            file = await recorded_file(history, name) if history else None
        except ToolweaveError as error:
            _logger.error("%s", error)
            raise MCPError(types.INTERNAL_ERROR, "The gateway cannot read this file. Its log has the cause.") from None
        if not file:
            raise MCPError(types.INVALID_PARAMS, f"There is no file {params.uri[:1000]!r}, or its run has expired")
        contents = types.BlobResourceContents(uri=params.uri, mime_type=file.mime_type, blob=file.data)
        return types.ReadResourceResult(contents=[contents])

    async def _respond(self, request: RequestContext, params: types.CallToolRequestParams) -> _Response:
        """Start the run that the request asks for, or find the one that it comes back to, and wait for it."""
        principal = self._principal_of(request)
        arguments = params.arguments or {}
        toolbox = engine_state(self._engine).registry.toolbox_of(principal)
        client = self._client_of(request)
        modes, started = client.modes, None
        if handover := request.request.scope.get(HANDOVER_KEY) if request.request else None:
            started, handover.started = handover.started, None
            handover.on_accepted(client)

        run: BackgroundRun | RunResult
        if params.request_state is not None or params.name == COLLECT:
            run_id = params.request_state or arguments.get("run_id")
            if not isinstance(run_id, str):
                raise ToolError(f"{COLLECT} takes the `run_id` as text")
            run = await self._runs.find(principal, modes, run_id, self._wait)
        elif params.name == TOOL_SEARCH.name:
            return await self._search(principal, arguments)
        elif await is_listed(toolbox, params.name):
            started = started or await self._start(client, principal, params.name, arguments)
            run = started.run
        else:
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool {params.name[:100]!r}. A script may reach it")

        result = await self._wait_for(run, request, params, started and started.at)
        # Such a client's run pauses for approval, so its form is asked and answered from here.
        while elicitation.ANY_GATEWAY in modes and isinstance(result, RunResult):
            form = elicitation.PausedRunForm(result)
            if not form.calls:
                break
            decisions = form.decisions(params.input_responses or {}, principal)
            if decisions is None:
                history = await self._runs.history(principal, result.run_id)
                return form.question(result.run_id[:ID_LENGTH], history.start_data.code if history else None)
            if not decisions:
                break
            await self._runs.decide(principal, result.run_id, decisions, self._wait)
            run = await self._runs.find(principal, modes, result.run_id, self._wait)
            result = await self._wait_for(run, request, params)
        if not isinstance(result, RunResult):
            return result
        files = (
            linked_files(result, request.protocol_version)
            if request.request
            else await saved_files(result, self._output)
        )
        unnamed_session = started.unnamed_session if started else None
        return await tool_result(result, toolbox, engine_state(self._engine).limits, unnamed_session, files)

    async def start_script(self, client: Client, principal: Principal, arguments: dict[str, Any]) -> Started:
        """Start a call of `codemode`, for a token's principal or else for the gateway's own."""
        return await self._start(client, self._principal if principal is None else principal, CODEMODE, arguments)

    async def plain_result(self, started: Started) -> types.CallToolResult | None:
        """Give a run's result, if it has ended and there is nothing to send but text."""
        run, engine = started.run, engine_state(self._engine)
        if not run.task.done() or run.task.cancelled() or run.task.exception() or run.reports:
            return None
        result = run.task.result()
        if result.status == "paused" or any(item.text is None for item in result.output):
            return None
        toolbox = engine.registry.toolbox_of(run.principal)
        return await tool_result(result, toolbox, engine.limits, started.unnamed_session, ())

    async def _start(self, client: Client, principal: Principal, name: str, arguments: dict[str, Any]) -> Started:
        unnamed_session = None
        if not (conversation := self._conversation_of(client, arguments.get("session") if name == CODEMODE else None)):
            unnamed_session = secrets.token_hex(8)
            conversation = f"named {unnamed_session}"
        run = await self._runs.start(principal, client.modes, conversation, name, arguments, keep=not unnamed_session)
        return Started(run, unnamed_session, asyncio.get_running_loop().time())

    def _client_of(self, request: RequestContext) -> Client:
        modes = elicitation.modes_of(request.session.client_capabilities)
        if "form" in modes and self._runs.is_shared and is_stateless(request):
            modes |= {elicitation.ANY_GATEWAY}
        connection = request.request.headers.get("mcp-session-id") if request.request else None
        return Client(modes, request.request is not None, is_stateless(request), connection)

    async def _wait_for(
        self,
        run: BackgroundRun | RunResult,
        request: RequestContext,
        params: types.CallToolRequestParams,
        since: float | None = None,
    ) -> RunResult | types.InputRequiredResult:
        """Wait for a background run, which is cancelled if the request is. A result is given back as it is."""
        if isinstance(run, RunResult):
            return run
        take_answers(run, params.input_responses or {})
        try:
            return await wait_for_run(run, request, self._wait, since)
        except asyncio.CancelledError:
            # Whoever only came to collect a run does not end it by leaving.
            if params.name != COLLECT:
                self._runs.cancel(run)
            raise

    def _conversation_of(self, client: Client, named: object) -> str | None:
        """Give the name of a client's conversation, or None if it is stateless and names no session."""
        if not client.is_over_http:
            return self._stdio_conversation
        if not isinstance(named, str | None) or len(named or "") > MAX_SESSION_CHARACTERS:
            raise ToolError(f"`session` is text of at most {MAX_SESSION_CHARACTERS} characters")
        if named:
            return f"named {named}"
        return None if client.is_stateless else f"connection {client.connection}"

    async def _search(self, principal: Principal, arguments: dict[str, Any]) -> types.CallToolResult:
        # In a session of its own, so that nothing is loaded or counted, and the list of tools stays as it is.
        session = await self._engine.session(principal=principal)
        token = outside_conversation.set(storage_at(self._conversations.location, "search"))
        try:
            result = await self._engine.call(TOOL_SEARCH.name, arguments, session=session)
        finally:
            outside_conversation.reset(token)
        return text_result(result.text, is_error=not result.ok)


async def _list_no_resources(request: RequestContext, params: object) -> types.ListResourcesResult:
    """List nothing, since a file is known only by the link in its run's result."""
    return types.ListResourcesResult(resources=[])


async def _list_no_templates(request: RequestContext, params: object) -> types.ListResourceTemplatesResult:
    return types.ListResourceTemplatesResult(resource_templates=[])
