"""One request's time with a run: its progress and questions go out, until it ends or the wait is over."""

import asyncio
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext

from toolweave._gateway.flight import Ask, Flight
from toolweave._lifecycle.recorded import still_running
from toolweave._runs.result import RunResult
from toolweave_bridge.errors import ToolError

Request = ServerRequestContext[Any, Any]

_HEARTBEAT_SECONDS = 1.0


def is_stateless(request: Request) -> bool:
    return request.protocol_version >= "2026"


def take_answers(flight: Flight, responses: types.InputResponses) -> None:
    for ask in flight.asks:
        if isinstance(answer := responses.get(ask.key), types.ElicitResult) and not ask.answer.done():
            ask.answer.set_result(answer)


async def attend(flight: Flight, request: Request, seconds: float) -> RunResult | types.InputRequiredResult:
    clock, meter = asyncio.get_running_loop().time, _Meter(flight, request)
    deadline, heartbeat = clock() + seconds, clock() + _HEARTBEAT_SECONDS
    while True:
        await meter.pass_on_reports()
        if flight.task.done():
            if flight.task.cancelled():
                raise ToolError("The run was cancelled")
            return flight.task.result()
        if asks := [ask for ask in flight.asks if not (ask.answer.done() or ask.is_being_asked)]:
            if is_stateless(request):
                # The run waits here, and the client repeats its request with the answers.
                questions: types.InputRequests = {ask.key: types.ElicitRequest(params=ask.params) for ask in asks}
                return types.InputRequiredResult(input_requests=questions, request_state=flight.run_id)
            await _elicit(asks[0], request)
            deadline = clock() + seconds
        elif clock() >= deadline:
            return still_running(flight.run_id)
        else:
            if clock() >= heartbeat:
                heartbeat = clock() + _HEARTBEAT_SECONDS
                await meter.beat()
            await flight.changed(min(deadline, heartbeat) - clock())


async def _elicit(ask: Ask, request: Request) -> None:
    params, session = ask.params, request.session
    asking = asyncio.ensure_future(
        session.elicit_url(params.message, params.url, ask.key, request.request_id)
        if isinstance(params, types.ElicitRequestURLParams)
        else session.elicit_form(params.message, params.requested_schema, request.request_id)
    )
    ask.is_being_asked = True
    try:
        # The question ends with its call, as when an approval expires.
        await asyncio.wait([asking, ask.answer], return_when=asyncio.FIRST_COMPLETED)
        if not ask.answer.done():
            ask.answer.set_result(asking.result())
    except (MCPError, ValueError):
        ask.answer.set_result(types.ElicitResult(action="cancel"))
    finally:
        ask.is_being_asked = False
        asking.cancel()


class _Meter:
    """A request's progress must rise, and many calls share it. So it counts, and the figures go in the message."""

    def __init__(self, flight: Flight, request: Request) -> None:
        self._flight, self._request, self._last = flight, request, -1.0

    async def pass_on_reports(self) -> None:
        while self._flight.reports:
            report = self._flight.reports.popleft()
            assert report.done is not None
            if report.call.parent_id is None and report.done > self._last:
                await self._send(report.done, report.total, report.message)
            else:
                figures = f"{report.done:g}" + (f" of {report.total:g}" if report.total else "")
                await self._send(self._last + 1, None, f"{report.call.tool}: {figures} {report.message or ''}".rstrip())

    async def beat(self) -> None:
        await self._send(self._last + 1, None, f"Running. Calls finished: {self._flight.calls_ended:,}")

    async def _send(self, progress: float, total: float | None, message: str | None) -> None:
        self._last = progress
        await self._request.session.report_progress(progress, total, message)
