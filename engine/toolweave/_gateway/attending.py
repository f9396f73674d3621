"""One request's time with a run: its progress and questions go out, until it ends or the wait is over."""

import asyncio
from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext

from toolweave._gateway.asking import modes_of
from toolweave._gateway.flight import DISMISSED, Ask, Flight
from toolweave._results import RunResult, still_running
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
    """A form that is still open when the wait is over is withdrawn, and shown again to whoever collects the run."""
    clock, meter = asyncio.get_running_loop().time, _Meter(flight, request)
    deadline, heartbeat = clock() + seconds, clock() + _HEARTBEAT_SECONDS
    modes, form = modes_of(request.session.client_capabilities), None
    try:
        while True:
            await meter.pass_on_reports()
            if flight.task.done():
                if flight.task.cancelled():
                    raise ToolError("The run was cancelled")
                return flight.task.result()
            asks = [a for a in flight.asks if a.params.mode in modes and not (a.answer.done() or a.is_being_asked)]
            if asks and is_stateless(request):
                # The run waits here, and the client repeats its request with the answers.
                questions: types.InputRequests = {ask.key: types.ElicitRequest(params=ask.params) for ask in asks}
                return types.InputRequiredResult(input_requests=questions, request_state=flight.run_id)
            if clock() >= deadline:
                return still_running(flight.run_id)
            if asks and (not form or form.done()):
                form = _show(asks[0], request)
                form.add_done_callback(lambda _: flight.wake())
            if clock() >= heartbeat:
                heartbeat = clock() + _HEARTBEAT_SECONDS
                await meter.beat()
            await flight.changed(min(deadline, heartbeat) - clock())
    finally:
        if form:
            form.cancel()


def _show(ask: Ask, request: Request) -> "asyncio.Future[types.ElicitResult]":
    def note_answer(form: "asyncio.Future[types.ElicitResult]") -> None:
        ask.is_being_asked = False
        if not (form.cancelled() or ask.answer.done()):
            ask.answer.set_result(DISMISSED if form.exception() else form.result())

    params, session = ask.params, request.session
    form = asyncio.ensure_future(
        session.elicit_url(params.message, params.url, ask.key, request.request_id)
        if isinstance(params, types.ElicitRequestURLParams)
        else session.elicit_form(params.message, params.requested_schema, request.request_id)
    )
    ask.is_being_asked = True
    form.add_done_callback(note_answer)
    # The question ends with its call, as when an approval expires.
    ask.answer.add_done_callback(lambda _: form.cancel())
    return form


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
