"""A run of a script: it passes the VM's requests to the pipeline, and the answers back in batches."""

import os
import time
from functools import partial

from toolweave._runs.options import read_options
from toolweave._runs.outcomes import error_of
from toolweave._runs.result import ErrorKind, RunError
from toolweave._runs.run import Order, Run, Services
from toolweave._runs.text import Ending, script_text
from toolweave._sessions.store import check_writes
from toolweave_bridge.limits import LimitPassed
from toolweave_bridge.pipeline.invocation import Reply
from toolweave_bridge.pipeline.records import CallRecord
from toolweave_bridge.values.encoding import NotJson, encode
from toolweave_bridge.values.memory import TooHeavy
from toolweave_sandbox.host.execution import Execution
from toolweave_sandbox.host.messages import Answer, Outcome, Program, Request
from toolweave_sandbox.host.pool import Worker
from toolweave_sandbox.host.supervision import SandboxUnavailable
from toolweave_sandbox.wire import State

MAX_SOURCE_BYTES = 1 << 20

_TOOL_PREFIX = "tools."
# Room for requests that are not tool calls, beside the `calls` limit.
_SPARE_REQUESTS = 1000
# A dead supervisor takes its idle workers with it, and a run may be handed each before the pool notices.
_MAX_ATTEMPTS = 300


class _NeverBegan:
    """The worker was already dead, so another may take the script."""


class ScriptRun(Run[Outcome | _NeverBegan]):
    def __init__(self, services: Services, order: Order, source: bytes, inputs: bytes) -> None:
        super().__init__(services, order, parent_id=order.call_id or order.run_id)
        self._program = Program(
            source=source,
            seed=os.urandom(32),
            fuel=order.limits.fuel,
            memory=order.limits.memory,
            open_requests=order.limits.calls + _SPARE_REQUESTS,
            transfer=order.limits.transfer,
            data=(order.catalog.listing, order.session._store.json, inputs),
        )
        self._worker: Worker | None = None
        self._execution: Execution | None = None
        self._answers: list[Answer] = []
        self._records: dict[int, CallRecord] = {}

    async def _drive(self) -> Ending:
        if len(self._program.source) > MAX_SOURCE_BYTES:
            return Ending(RunError("budget", "The script passed the source limit of 1 MiB. Pass data as inputs."))
        for _ in range(_MAX_ATTEMPTS):
            try:
                self._worker = await self._services.pool.borrow()
            except SandboxUnavailable as error:
                self.end(RunError("sandbox", f"The sandbox could not start: {error}"))
            if self._worker and not self._ended.done():
                self._execution = Execution(self._worker, self._pipeline.memory.queued, self)
                self._execution.begin(self._program, _clock_ms())
            how = await self._ended
            if not isinstance(how, _NeverBegan):
                return Ending(how) if isinstance(how, RunError) else await self._conclude(how)
            self._release()
            self._ended = self._loop.create_future()
        return Ending(RunError("sandbox", "Worker processes die as they start"))

    async def _conclude(self, outcome: Outcome) -> Ending:
        for request in outcome.late_requests:
            if request.name.startswith(_TOOL_PREFIX):
                self._scope.list_as_cancelled(request.name.removeprefix(_TOOL_PREFIX), request.json)
        ending = Ending(unhandled=[thrown.message for thrown in outcome.report.unhandled])
        if outcome.state is not State.RETURNED:
            ending.error = error_of(outcome, self._limits)
            return ending
        try:
            check_writes(outcome.report.writes)
            if outcome.value is not None:
                ending.value, grant = await self._pipeline.memory.decode(outcome.value)
                ending.json = outcome.value
                if grant:
                    grant.release()
        except NotJson as error:
            kind: ErrorKind = "budget" if isinstance(error, TooHeavy) else "script"
            return Ending(RunError(kind, f"The script's result cannot be kept: {error}"))
        self._order.session._commit(outcome.report.writes)
        return ending

    async def _wind_down(self) -> None:
        if self._execution:
            await self._execution.salvage()

    def _release(self) -> None:
        reusable = True
        if execution := self._execution:
            reusable = execution.close()
            self._output, self._usage.fuel = execution.output, execution.fuel
            self._usage.peak_memory = execution.peak_memory
        if self._worker:
            self._services.pool.give_back(self._worker, reusable=reusable)
        self._worker = self._execution = None
        self._answers = []

    def _text(self, ending: Ending) -> str:
        return script_text(ending, self._output, self._pipeline.records, self._limits.output_tokens)

    # The execution calls the next five.

    def requested(self, request: Request) -> None:
        reply = partial(self._answer, request.id)
        if request.name.startswith(_TOOL_PREFIX):
            name = request.name.removeprefix(_TOOL_PREFIX)
            if invocation := self._scope.start(name, request.json, reply, grant=request.grant):
                self._records[request.id] = invocation.record
            return
        try:
            answer = self._serve(request)
            self._pipeline.budget.charge_transfer(bytes_in=len(answer), bytes_out=len(request.json))
            reply(Reply(answer))
        except ValueError as error:
            self.end(RunError("script", str(error)))
        except LimitPassed as passed:
            self._pipeline.on_limit(passed)

    def could_not_read(self, request_id: int) -> None:
        if (record := self._records.get(request_id)) and record.status == "ok":
            record.status, record.error = "error", f"{record.tool} ran, but its result is too deep or large for the VM"
            self._pipeline.announce(record)

    def waiting(self) -> None:
        self._deliver()

    def ended(self, outcome: Outcome) -> None:
        self.end(outcome)

    def lost(self, reason: str, *, never_began: bool) -> None:
        if never_began and not self._ended.done():
            self._ended.set_result(_NeverBegan())
        else:
            self.end(RunError("sandbox", reason))

    def _serve(self, request: Request) -> bytes:
        """Answer a request that is not a tool call."""
        if request.name == "options":
            self._limits = read_options(request.json).lower(self._limits)
            if not self._deadline.expired():
                self._deadline.reschedule(self._began + self._limits.timeout)
            return b"null"
        if request.name == "remaining" and self._execution:
            left = {
                "timeout": round(self._began + self._limits.timeout - self._loop.time(), 3),
                "fuel": self._limits.fuel - self._execution.fuel,
                "memory": max(0, self._limits.memory - self._execution.peak_memory),
            }
            return encode(left | self._pipeline.budget.remaining())
        raise ValueError(f"The host has no service named {request.name[:100]!r}")

    def _answer(self, request_id: int, reply: Reply) -> None:
        if self._ended.done():
            return
        ok = reply.error is None
        self._answers.append(Answer(request_id, ok, reply.json if ok else encode({"message": reply.error})))
        if len(self._answers) == 1:
            # Calls that finish in this turn of the loop go in one batch.
            self._loop.call_soon(self._deliver)

    def _deliver(self) -> None:
        if self._answers and self._execution and not self._execution.in_step and not self._ended.done():
            answers, self._answers = self._answers, []
            self._execution.deliver(answers, _clock_ms())


def _clock_ms() -> float:
    return time.time_ns() // 1_000_000
