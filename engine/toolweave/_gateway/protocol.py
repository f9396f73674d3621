"""The gateway's MCP handlers, for either transport and either era."""

import asyncio
import logging
import secrets
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server import Server

from toolweave._conversations import Principal
from toolweave._engine import Engine, engine_state
from toolweave._gateway import asking, offer
from toolweave._gateway.attending import Request, attend, is_stateless, take_answers
from toolweave._gateway.flight import Flight
from toolweave._gateway.flights import Flights, NoSuchRun
from toolweave._results import RunResult
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.discovery.tool_search import TOOL_SEARCH
from toolweave_bridge.errors import ToolError, ToolweaveError
from toolweave_mcp.client.tracing import keep_exporters_off_the_loop

# Where the HTTP layer leaves the principal, in the ASGI scope.
PRINCIPAL_KEY = "toolweave.principal"

_Answer = types.CallToolResult | types.InputRequiredResult


class Handlers:
    def __init__(self, engine: Engine, flights: Flights, wait: float, principal: Principal) -> None:
        self._engine, self._flights, self._wait, self._principal = engine, flights, wait, principal
        self._stdio_conversation = secrets.token_hex(16)

    def server(self) -> Server[Any]:
        keep_exporters_off_the_loop()
        return Server(
            "toolweave",
            version=version("toolweave"),
            instructions="To use several tools, or to reduce a large result, write one `codemode` script.",
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            # No argument travels in a header, so the SDK need not list the tools on each call.
            get_tool_input_schema=lambda name: None,
        )

    def _principal_of(self, request: Request) -> Principal:
        principal: Principal = request.request.scope.get(PRINCIPAL_KEY) if request.request else None
        return self._principal if principal is None else principal

    async def _list_tools(self, request: Request, params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        engine = self._engine
        toolbox = engine_state(engine).registry.toolbox_of(self._principal_of(request))
        takes_session = request.request is not None
        tools = await offer.list_tools(
            toolbox,
            engine_state(engine).limits,
            has_timers=engine_state(engine).has_timers,
            takes_session=takes_session,
        )
        return types.ListToolsResult(tools=tools)

    async def _call_tool(self, request: Request, params: types.CallToolRequestParams) -> _Answer:
        try:
            return await self._answer(request, params)
        except ToolError as error:
            if isinstance(error, NoSuchRun) and params.request_state is not None:
                raise MCPError(types.INVALID_PARAMS, f"Invalid requestState. {error}") from None
            return offer.plain(str(error), is_error=True)
        except ToolweaveError as error:
            # Its message may name the host's files.
            logging.getLogger("toolweave.gateway").error("%s", error)
            return offer.plain("The gateway cannot go on with this run. Its log has the cause.", is_error=True)

    async def _answer(self, request: Request, params: types.CallToolRequestParams) -> _Answer:
        principal, arguments = self._principal_of(request), params.arguments or {}
        toolbox = engine_state(self._engine).registry.toolbox_of(principal)
        modes, unnamed = asking.modes_of(request.session.client_capabilities), None
        if "form" in modes and self._flights.is_shared and is_stateless(request):
            modes |= {asking.ROAMING}
        if params.request_state is not None or params.name == offer.COLLECT:
            if not isinstance(run_id := params.request_state or arguments.get("run_id"), str):
                raise ToolError(f"{offer.COLLECT} takes the `run_id` as text")
            found = await self._flights.find(principal, modes, run_id, self._wait)
        elif params.name == TOOL_SEARCH.name:
            return await self._search(principal, arguments)
        elif await offer.is_listed(toolbox, params.name):
            conversation = self._conversation_of(request, arguments.get("session") if params.name == CODEMODE else None)
            unnamed = None if conversation else secrets.token_hex(8)
            name = conversation or f"named {unnamed}"
            found = self._flights.start(principal, modes, name, params.name, arguments, keep=not unnamed)
        else:
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool {params.name[:100]!r}. A script may reach it")
        outcome = await self._stay_with(found, request, params)
        while asking.ROAMING in modes and isinstance(outcome, RunResult) and (form := asking.PausedForm(outcome)).calls:
            if (decisions := form.decisions(params.input_responses or {}, principal)) is None:
                return form.question()
            if not decisions:
                break
            await self._flights.decide(principal, outcome.run_id, decisions, self._wait)
            found = await self._flights.find(principal, modes, outcome.run_id, self._wait)
            outcome = await self._stay_with(found, request, params)
        if not isinstance(outcome, RunResult):
            return outcome
        return await offer.answer(outcome, toolbox, engine_state(self._engine).limits, unnamed)

    async def _stay_with(
        self, flight: Flight | RunResult, request: Request, params: types.CallToolRequestParams
    ) -> RunResult | types.InputRequiredResult:
        if isinstance(flight, RunResult):
            return flight
        take_answers(flight, params.input_responses or {})
        try:
            return await attend(flight, request, self._wait)
        except asyncio.CancelledError:
            # Whoever only came to collect a run does not end it by leaving.
            if params.name != offer.COLLECT:
                self._flights.cancel(flight)
            raise

    def _conversation_of(self, request: Request, named: object) -> str | None:
        if not request.request:
            return self._stdio_conversation
        if not isinstance(named, str | None) or len(named or "") > offer.MAX_SESSION_CHARACTERS:
            raise ToolError(f"`session` is text of at most {offer.MAX_SESSION_CHARACTERS} characters")
        if named:
            return f"named {named}"
        return None if is_stateless(request) else f"connection {request.request.headers.get('mcp-session-id')}"

    async def _search(self, principal: Principal, arguments: dict[str, Any]) -> types.CallToolResult:
        # In a session of its own, so that nothing is loaded and the list of tools stays as it is.
        session = await self._engine.session(principal=principal)
        result = await self._engine.call(TOOL_SEARCH.name, arguments, session=session)
        return offer.plain(result.text, is_error=not result.ok)
