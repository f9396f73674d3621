"""How a request waits for a background run, and meanwhile sends the client its progress and questions."""

import asyncio
from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext

from toolweave._gateway.background_run import DISMISSED, BackgroundRun, Elicitation
from toolweave._gateway.elicitation import modes_of
from toolweave._results import RunResult, still_running
from toolweave_bridge.errors import ToolError

RequestContext = ServerRequestContext[Any, Any]

HEARTBEAT_SECONDS = 1.0


def is_stateless(request: RequestContext) -> bool:
    """Tell whether the request is of the newer protocol, in which a server cannot send requests of its own."""
    return request.protocol_version >= "2026"


def take_answers(run: BackgroundRun, responses: types.InputResponses) -> None:
    """Give a run the answers that a stateless client sent with its repeated request."""
    for elicitation in run.elicitations:
        answer = responses.get(elicitation.key)
        if isinstance(answer, types.ElicitResult) and not elicitation.answer.done():
            elicitation.answer.set_result(answer)


async def wait_for_run(
    run: BackgroundRun, request: RequestContext, seconds: float, since: float | None
) -> RunResult | types.InputRequiredResult:
    """Wait for the run's result, until `seconds` after `since` or now. A stateless client may get questions instead.

    A form that is still open when the wait is over is withdrawn, and shown again to whoever collects the run.
    """
    clock = asyncio.get_running_loop().time
    sender = _ProgressSender(run, request)
    began = since or clock()
    deadline, heartbeat = began + seconds, began + HEARTBEAT_SECONDS
    modes = modes_of(request.session.client_capabilities)
    form = None
    try:
        while True:
            await sender.forward_reports()
            if run.task.done():
                if run.task.cancelled():
                    raise ToolError("The run was cancelled")
                return run.task.result()
            unasked = [one for one in run.elicitations if one.params.mode in modes and one.needs_showing]
            if unasked and is_stateless(request):
                # The run waits here, and the client repeats its request with the answers.
                questions: types.InputRequests = {one.key: types.ElicitRequest(params=one.params) for one in unasked}
                return types.InputRequiredResult(input_requests=questions, request_state=run.run_id)
            if clock() >= deadline:
                return still_running(run.run_id)
            if unasked and (not form or form.done()):
                form = _show(unasked[0], request)
                form.add_done_callback(lambda _: run.wake())
            if clock() >= heartbeat:
                heartbeat = clock() + HEARTBEAT_SECONDS
                await sender.send_heartbeat()
            await run.wait_for_change(min(deadline, heartbeat) - clock())
    finally:
        if form:
            form.cancel()


def _show(elicitation: Elicitation, request: RequestContext) -> "asyncio.Future[types.ElicitResult]":
    """Send a question to a stateful client. Cancelling the future withdraws it."""

    def note_answer(form: "asyncio.Future[types.ElicitResult]") -> None:
        elicitation.is_shown = False
        if not (form.cancelled() or elicitation.answer.done()):
            elicitation.answer.set_result(DISMISSED if form.exception() else form.result())

    params, session = elicitation.params, request.session
    form = asyncio.ensure_future(
        session.elicit_url(params.message, params.url, elicitation.key, request.request_id)
        if isinstance(params, types.ElicitRequestURLParams)
        else session.elicit_form(params.message, params.requested_schema, request.request_id)
    )
    elicitation.is_shown = True
    form.add_done_callback(note_answer)
    # The question ends with its call, as when an approval expires.
    elicitation.answer.add_done_callback(lambda _: form.cancel())
    return form


class _ProgressSender:
    """Sends a run's progress as notifications of one request.

    A request's progress must rise, and many calls share it. So it counts up, and the figures go in the message.
    """

    def __init__(self, run: BackgroundRun, request: RequestContext) -> None:
        self._run = run
        self._request = request
        self._last = -1.0

    async def forward_reports(self) -> None:
        while self._run.reports:
            report = self._run.reports.popleft()
            assert report.done is not None
            if report.call.parent_id is None and report.done > self._last:
                await self._send(report.done, report.total, report.message)
            else:
                figures = f"{report.done:g}" + (f" of {report.total:g}" if report.total else "")
                await self._send(self._last + 1, None, f"{report.call.tool}: {figures} {report.message or ''}".rstrip())

    async def send_heartbeat(self) -> None:
        await self._send(self._last + 1, None, f"Running. Calls finished: {self._run.calls_ended:,}")

    async def _send(self, progress: float, total: float | None, message: str | None) -> None:
        self._last = progress
        await self._request.session.report_progress(progress, total, message)
