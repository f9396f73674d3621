"""A run of a script: it passes the VM's requests to the pipeline, and the answers back in batches."""

from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from toolweave._journal import records
from toolweave._journal.chain import as_data
from toolweave._journal.writer import clock_ms
from toolweave._runs.lookups import Lookups
from toolweave._runs.options import read_options
from toolweave._runs.order import Order, Services
from toolweave._runs.outcomes import ending_of
from toolweave._runs.playback import as_answer
from toolweave._runs.result import RunError
from toolweave._runs.run import CLOSED, Run
from toolweave._runs.text import Ending, script_text
from toolweave._wording.diagnosis import Diagnosis
from toolweave._wording.shapes import LatestResults
from toolweave_bridge.errors import StorageError, ToolweaveError
from toolweave_bridge.limits import LimitPassed
from toolweave_bridge.models import MODELS_PREFIX
from toolweave_bridge.pipeline.invocation import Reply
from toolweave_bridge.pipeline.ledger import Effects, Json, Origin
from toolweave_bridge.pipeline.records import CallRecord
from toolweave_bridge.values.encoding import encode
from toolweave_sandbox.host.execution import Execution
from toolweave_sandbox.host.messages import Answer, Outcome, Program, Request
from toolweave_sandbox.host.pool import Worker
from toolweave_sandbox.host.supervision import SandboxUnavailable

_TOOL_PREFIX = "tools."
_CALL_PREFIXES = (_TOOL_PREFIX, MODELS_PREFIX)
# Room for requests that are not tool calls, beside the `calls` limit.
_SPARE_REQUESTS = 1000
# A dead supervisor takes its idle workers with it, and a run may be handed each before the pool notices.
_MAX_ATTEMPTS = 300


class _Restart(NamedTuple):
    """None of the script has run: its worker was already dead, or it needs the seed of a run that it reuses."""

    reuse: str | None = None


class ScriptRun(Run[Outcome | _Restart]):
    def __init__(self, services: Services, order: Order) -> None:
        super().__init__(services, order, parent_id=order.call_id or order.run_id)
        self._inheritance = order.inheritance
        self._first_clock: int | None = None
        self._worker: Worker | None = None
        self._execution: Execution | None = None
        self._lookups = Lookups(order, self._pipeline.variables)
        self._results = LatestResults()
        self._answers: list[Answer] = []
        self._records: dict[int, CallRecord] = {}
        if order.journal:
            order.journal.on_idle = self._deliver

    async def _drive(self) -> Ending:
        for _ in range(_MAX_ATTEMPTS):
            try:
                with self._preparing():
                    await self._borrow_worker()
                    await self._prepare()
            except SandboxUnavailable as error:
                self.fail("sandbox", f"The sandbox could not start: {error}")
            except StorageError as error:
                self.fail("aborted", str(error))
            if self._worker and not self._ended.done():
                self._begin(self._worker)
            how = await self._ended
            if not isinstance(how, _Restart):
                return how if isinstance(how, Ending) else await self._conclude(how)
            self._release()
            self._ended = self._loop.create_future()
            if how.reuse is not None and (fault := await self._inherit(how.reuse)):
                return Ending(fault)
            if not self._services.is_open:
                return Ending(RunError("aborted", CLOSED))
        return Ending(RunError("sandbox", "Worker processes die as they start"))

    async def _borrow_worker(self) -> None:
        pool = self._services.pool
        async with self._journal.resting() if self._journal and pool.is_full else nullcontext():
            self._worker = await pool.borrow()

    async def _prepare(self) -> None:
        """Get ready to start the script, now that it has a worker."""

    def _begin(self, worker: Worker) -> None:
        job, limits, inherited = self.order.job, self.order.limits, self._inheritance
        if self._first_clock is None:
            self._first_clock = self._record_step([])
        mode = b'"inspection"' if job.is_inspection else b'"timers"' if job.has_timers else b""
        program = Program(
            source=(job.source or "").encode(),
            seed=inherited.seed if inherited else job.seed,
            fuel=limits.fuel,
            memory=limits.memory,
            open_requests=limits.calls + _SPARE_REQUESTS + (len(inherited.effects) if inherited else 0),
            transfer=limits.transfer,
            data=(job.listing, job.store, job.inputs, mode, encode(job.names_like_mcp) if job.names_like_mcp else b""),
        )
        self._execution = Execution(worker, self._pipeline.memory.queued, self)
        self._execution.begin(program, self._first_clock)
        if self._journal:
            self._journal.flush()

    async def _inherit(self, run_id: str) -> RunError | None:
        if not self.order.inherit:
            return RunError("script", "Cannot reuse a run: this one has no session")
        try:
            with self._preparing():
                self._inheritance = await self.order.inherit(run_id)
        except ToolweaveError as error:
            return RunError("script", f"Cannot reuse: {error}")
        self._pipeline.effects = Effects(self._inheritance.effects)
        return None

    async def _conclude(self, outcome: Outcome) -> Ending:
        if self._scope.open:
            await self._scope.close_in_slices()
        await self._list_late([request for request in outcome.late_requests if request.name.startswith(_CALL_PREFIXES)])
        if self._pipeline.passed:
            return Ending(RunError("budget", str(self._pipeline.passed)))
        ending = await ending_of(outcome, self._limits, self._pipeline.memory)
        ending.sources = sorted(self.order.branch.sources)
        if self.order.job.is_dry_run:
            ending.writes = {}
        return ending

    async def _list_late(self, calls: list[Request]) -> None:
        """These were made as the script ended, and never start."""
        pacer = self._pipeline.pacer
        for call in calls:
            if pacer.must_wait:
                await pacer.wait()
            self._scope.list_as_cancelled(call.name.removeprefix(_TOOL_PREFIX), call.json)

    async def _wind_down(self) -> None:
        if self._execution:
            await self._execution.salvage()

    def _release(self) -> None:
        self._lookups.cancel()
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
        order = self.order
        diagnosis = Diagnosis(
            source=order.job.source or "",
            toolbox=order.toolbox,
            calls=self._pipeline.records,
            results=self._results,
            secrets=self._pipeline.secrets,
        )
        return script_text(
            ending,
            self._output,
            diagnosis,
            self._limits.output_tokens,
            run_id=order.kept_id,
            can_be_reused=bool(order.cursor) and not order.job.is_dry_run,
            unreached=self._pipeline.effects.unreached,
        )

    # The execution calls the next five.

    def requested(self, request: Request) -> None:
        if not request.name.startswith(_CALL_PREFIXES):
            self._serve(request.id, request.name, request.json)
            return
        name, origin = request.name.removeprefix(_TOOL_PREFIX), Origin(request.id, request.name)
        reply = partial(self._answer, request.id)
        if invocation := self._scope.start(name, request.json, reply, grant=request.grant, origin=origin):
            self._records[request.id] = invocation.record
            if not len(self._records) % 1000:
                # The deadline allows for recording the calls so far.
                self._set_deadline(self._limits.timeout)

    def could_not_read(self, request_id: int) -> None:
        if (record := self._records.get(request_id)) and record.status in ("ok", "reused"):
            record.status, record.error = "error", f"{record.tool} ran, but the VM cannot hold its result"
            self._pipeline.announce(record)

    def waiting(self) -> None:
        self._deliver()
        self._pause_if_stuck()
        self._pipeline.waits.note_change()

    def ended(self, outcome: Outcome) -> None:
        self.end(outcome)

    def lost(self, reason: str, *, never_began: bool) -> None:
        if never_began:
            self._restart()
        else:
            self.fail("sandbox", reason)

    def _restart(self, reuse: str | None = None) -> None:
        if not self._ended.done():
            self._ended.set_result(_Restart(reuse))

    def _serve(self, request_id: int, name: str, json: Json) -> None:
        """Answer a request that is not a tool call."""
        if self._lookups.serves(name):
            self._note_request(request_id, name, json)
            self._lookups.start(name, json, partial(self._conclude_request, request_id))
            return
        try:
            answer = self._set_options(json) if name == "options" else self._look_up(name)
        except ValueError as error:
            self.fail("script", str(error))
        else:
            self._note_request(request_id, name, json)
            self._conclude_request(request_id, Reply(answer))

    def _note_request(self, request_id: int, name: str, json: Json) -> None:
        if self._journal and not self._ended.done():
            self._journal.write(records.Request(request=request_id, name=name), as_data(json))
        self._charge(bytes_out=len(json))

    def _conclude_request(self, request_id: int, reply: Reply) -> None:
        self._charge(bytes_in=len(reply.json))
        if self._journal and not self._ended.done():
            self._journal.write(records.Answer(request=request_id, error=reply.error), reply.json)
        self._answer(request_id, reply)

    def _charge(self, **sizes: int) -> None:
        try:
            self._pipeline.budget.charge_transfer(**sizes)
        except LimitPassed as passed:
            self._pipeline.on_limit(passed)

    def _set_options(self, json: Json) -> bytes:
        options = read_options(json)
        self._limits = options.lower(self._limits)
        self._set_deadline(self._limits.timeout)
        if options.reuse is not None and not (self._inheritance or self.order.job.is_inspection):
            if self._pipeline.records:
                raise ValueError("A run cannot be reused once calls have been made")
            self._restart(options.reuse)
        elif options.reuse and self._inheritance and options.reuse != self._inheritance.run_id:
            raise ValueError(
                f"Cannot reuse run {options.reuse}: the host has this run reuse {self._inheritance.run_id}"
            )
        return b"null"

    def _look_up(self, name: str) -> bytes:
        if name == "remaining" and self._execution:
            left = {
                "timeout": round(self._began + self._limits.timeout - self._loop.time(), 3),
                "fuel": self._limits.fuel - self._execution.fuel,
                "memory": max(0, self._limits.memory - self._execution.peak_memory),
            }
            return encode(left | self._pipeline.budget.remaining() | self._pipeline.guard.remaining())
        raise ValueError(f"The host has no service named {name[:100]!r}")

    def _answer(self, request_id: int, reply: Reply) -> None:
        if self._ended.done() or self._pipeline.passed:
            return
        if (record := self._records.get(request_id)) and reply.error is None:
            self._results.keep(record.tool, reply.json)
        self._answers.append(as_answer(request_id, reply))
        if record and not self._scope.open:
            # No other call could join the batch.
            self._deliver()
        elif len(self._answers) == 1:
            # Calls that finish in this turn of the loop go in one batch.
            self._loop.call_soon(self._deliver)

    def _deliver(self) -> None:
        # A script may be faster than its journal, whose queue would then grow without bound.
        if self._journal and self._journal.is_busy:
            return
        if self._answers and self._execution and not self._execution.in_step and not self._ended.done():
            answers, self._answers = self._answers, []
            self._execution.deliver(answers, self._record_step(answers))
            if self._journal:
                self._journal.work_ahead()

    def _record_step(self, answers: list[Answer]) -> int:
        clock = clock_ms()
        if self._journal:
            self._journal.write(records.Step(clock=clock, answers=[answer.id for answer in answers]))
        return clock

    @property
    def _only_waits(self) -> bool:
        is_computing = not self._execution or self._execution.in_step or self._answers
        return not (is_computing or self._lookups.are_open) and super()._only_waits

    def _pause_if_stuck(self) -> None:
        if self._execution and not (self._execution.in_step or self._answers):
            super()._pause_if_stuck()
