"""The runner of a script: it passes the VM's requests to the pipeline and the services, and their answers back."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

from toolweave._core.engine_state import CLOSED, Runtime
from toolweave._core.fetching import Fetches
from toolweave._core.reuse import reuse_run
from toolweave._core.runner import Attempt, Runner
from toolweave._core.services import BadRequest, Options, ServiceRequests
from toolweave._journal import lines
from toolweave._journal.codec import as_data
from toolweave._journal.writer import clock_ms
from toolweave._model_text.result_text import Diagnosis, LatestResults, script_text
from toolweave._results import ErrorKind, RunEnd, RunError
from toolweave._sessions.store import Placements, check_store_changes, place_outside
from toolweave_bridge.errors import StorageError, ToolweaveError
from toolweave_bridge.limits import LimitExceeded, Limits
from toolweave_bridge.models import MODELS_PREFIX
from toolweave_bridge.pipeline.interfaces import ReusableWrites, ScriptRequest
from toolweave_bridge.records import CallRecord, Reply
from toolweave_bridge.tools.secrecy import PATTERN_PREFIX, names_holding
from toolweave_bridge.values.encoding import Json, NotJson, encode
from toolweave_bridge.values.memory import RunMemory, TooLargeToDecode, decode_untrusted
from toolweave_sandbox.host.execution import Execution
from toolweave_sandbox.host.messages import Answer, OutputItem, Program, Request, VmExit
from toolweave_sandbox.host.pool import Worker
from toolweave_sandbox.wire import State
from toolweave_system.interfaces import SandboxUnavailable

_TOOL_PREFIX = "tools."
# A request whose name begins so is a call. Any other is for a service.
_CALL_PREFIXES = (_TOOL_PREFIX, MODELS_PREFIX)
# Room for requests that are not tool calls, beside the `calls` limit.
_SPARE_REQUESTS = 1000
# A dead supervisor takes its idle workers with it, and a run may be handed each before the pool notices.
_MAX_RESTARTS = 300
_SEARCHED_BYTES = 1 << 18

LIMIT_BY_STATE = {
    State.OVER_MEMORY: "memory",
    State.OVER_REQUESTS: "calls",
    State.OVER_TRANSFER: "transfer",
    State.OVER_FUEL: "fuel",
}
_ERROR_BY_STATE: dict[State, tuple[ErrorKind, str]] = {
    State.OVER_OUTPUT: (
        "budget",
        "The run passed the output limit of 16 Mi characters or 100,000 items. Print a summary instead.",
    ),
    State.OVER_VALUE: ("budget", "The returned value passed the limit of 64 MiB. Return a summary instead."),
    State.OVER_STACK: ("script", "RangeError: Maximum call stack size exceeded"),
    State.THREW: ("script", "The script failed with a value that cannot be read"),
    State.TRAPPED: ("sandbox", "The VM stopped on an internal fault"),
    State.STOPPED: ("sandbox", "The worker process was told to stop"),
}


class _Restart(NamedTuple):
    """None of the script has run: its worker was already dead, or it needs the seed of a run that it reuses."""

    reuse: str | None = None


class ScriptRunner(Runner[VmExit | _Restart]):
    """Runs a script in a worker, and is the listener of that `Execution`."""

    # The id of the call that runs it, if it is not the run's own script.
    script_id: str | None = None

    def __init__(self, runtime: Runtime, attempt: Attempt) -> None:
        super().__init__(runtime, attempt, parent_id=attempt.spec.call_id or attempt.spec.run_id)
        self.execution: Execution | None = None
        # What the script's clock shows in its first step.
        self.first_clock: int | None = None
        # The record of each call, by the number of its request.
        self.records_by_request: dict[int, CallRecord] = {}
        self._reused = attempt.reused
        self.worker: Worker | None = None
        self._services: ServiceRequests | None = None
        self._fetches: Fetches | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._latest_results = LatestResults()
        # For the script's next step.
        self._answers: list[Answer] = []
        self._counted_fuel = 0

    def connect(self, parent_id: str | None) -> None:
        super().connect(parent_id)
        if self.journal:
            self.journal.on_idle = self.deliver

    # From the start to the end.

    async def drive(self) -> RunEnd:
        for _ in range(_MAX_RESTARTS):
            try:
                with self.interruptible():
                    await self.borrow_worker()
                    await self.prepare()
            except SandboxUnavailable as error:
                self.fail("sandbox", f"The sandbox could not start: {error}")
            except StorageError as error:
                self.fail("aborted", str(error))
            if self.worker and not self.ending.done():
                self._start_script(self.worker)
            how = await self.ending
            if not isinstance(how, _Restart):
                return how if isinstance(how, RunEnd) else await self.end_from_exit(how)
            self.release()
            self._counted_fuel = 0
            self.ending = self.loop.create_future()
            if how.reuse is not None and (fault := await self._reuse(how.reuse)):
                return RunEnd(fault)
            if not self.runtime.is_open:
                return RunEnd(RunError("aborted", CLOSED))
        return RunEnd(RunError("sandbox", "Worker processes die as they start"))

    async def borrow_worker(self) -> None:
        pool = self.runtime.pool
        async with self.journal.resting() if self.journal and pool.is_full else nullcontext():
            self.worker = await pool.borrow()

    async def prepare(self) -> None:
        """Get ready to start the script, now that it has a worker."""

    def _start_script(self, worker: Worker) -> None:
        spec, tools, reused = self.spec, self.attempt.tool_list, self._reused
        if self.first_clock is None:
            self.first_clock = self._record_step([])
        mode = b'"inspection"' if spec.is_inspection else b'"timers"' if spec.has_timers else b""
        names_like_mcp = encode(tools.names_like_mcp) if tools.names_like_mcp else b""
        level = encode(spec.older_level) if spec.older_level else b""
        modules = encode(list(spec.modules.blobs)) if spec.modules.blobs else b""
        start_data, history = self.start_data, self.attempt.history
        has_outside = bool(start_data and (start_data.outside or start_data.outside_in))
        # A script may catch the error of a full store, so it keeps the limit that it began with.
        limit = history.start.limits.get("store", spec.limits.store) if history else spec.limits.store
        store_settings = b'{"limit":%d,"hasOutside":%d}' % (limit, has_outside)
        program = Program(
            code=(spec.job.code or "").encode(),
            seed=self.seed,
            fuel=spec.limits.fuel,
            memory=spec.limits.memory,
            open_requests=spec.limits.calls + _SPARE_REQUESTS + (len(reused.writes) if reused else 0),
            transfer=spec.limits.transfer,
            # In the order of `Slot` in guest/prelude/slots.js.
            data=(
                tools.json,
                self.attempt.store,
                spec.job.inputs,
                mode,
                names_like_mcp,
                level,
                store_settings,
                modules,
            ),
            may_fetch=has_outside or bool(modules),
        )
        self.execution = Execution(worker, self.pipeline.memory.queued, self)
        self.execution.begin(program, self.first_clock)
        if self.journal:
            self.journal.flush()

    @property
    def seed(self) -> bytes:
        return self._reused.seed if self._reused else self.spec.seed

    @property
    def start_data(self) -> lines.StartData | None:
        """What the run was given, as its journal has it."""
        recorded = self.claimed or self.attempt.history
        return recorded.start_data if recorded else None

    async def _reuse(self, run_id: str) -> RunError | None:
        """Take over the writes of the run that the script's `@options` name. Give the error if that fails."""
        if not self.claimed:
            return RunError("script", "Cannot reuse a run: this one has no session")
        try:
            with self.interruptible():
                self._reused = await reuse_run(self.claimed, self.spec, self.attempt.branch, run_id)
        except ToolweaveError as error:
            return RunError("script", f"Cannot reuse: {error}")
        self.pipeline.reusable = ReusableWrites(self._reused.writes)
        return None

    async def end_from_exit(self, vm_exit: VmExit) -> RunEnd:
        """Give the run's end, now that its VM has stopped."""
        if self.calls.open:
            await self.calls.close_in_slices()
        late_calls = [request for request in vm_exit.late_requests if is_call(request)]
        await self.record_late_calls(late_calls)
        if self.pipeline.exceeded:
            return RunEnd(RunError("budget", str(self.pipeline.exceeded)))
        end = await _read_exit(vm_exit, self.limits, self.pipeline.memory)
        end.tainted_by = sorted(self.attempt.branch.tainted_by)
        if self.spec.is_dry_run:
            end.store_changes = {}
        elif vm_exit.attachments and self.spec.session and not end.error:
            try:
                end.stored_outside = await self._keep_outside(vm_exit.attachments)
            except StorageError as error:
                return RunEnd(RunError("aborted", str(error)))
        return end

    async def _keep_outside(self, values: dict[str, memoryview]) -> Placements:
        """Put large values into blobs, which must be safe before the outcome that names them. A replay keeps none."""
        placements, blobs = await asyncio.to_thread(place_outside, values)
        if self.keeps_values and self.spec.session:
            for name, json in blobs.items():
                await self.spec.session.blobs.keep(name, json)
        return placements

    @property
    def keeps_values(self) -> bool:
        """Whether what it stores outlasts it."""
        return self.claimed is not None

    async def record_late_calls(self, requests: list[Request]) -> None:
        """Record the calls that the script made as it ended. They never start."""
        pacer = self.pipeline.pacer
        for request in requests:
            if pacer.must_wait:
                await pacer.wait()
            self.calls.record_as_cancelled(tool_named_by(request), request.json)

    async def wind_down(self) -> None:
        if self.execution:
            await self.execution.salvage()

    def release(self) -> None:
        if self._services:
            self._services.cancel()
        if self._fetching:
            self._fetching.cancel()
        reusable = True
        if execution := self.execution:
            reusable = execution.close()
            self.output, self.usage.fuel = execution.output, execution.fuel
            self.usage.peak_memory = execution.peak_memory
        if self.worker:
            self.runtime.pool.give_back(self.worker, reusable=reusable)
        self.worker = self.execution = self._services = None
        self._answers = []

    def diagnosis_of(self, calls: Sequence[CallRecord]) -> Diagnosis:
        spec = self.spec
        return Diagnosis(
            code=spec.job.code or "",
            toolbox=spec.toolbox,
            calls=calls,
            results=self._latest_results,
            result_notes=self.pipeline.notes,
            secrets=self.pipeline.secrets,
            has_timers=spec.has_timers,
            module_names=list(spec.modules.blobs),
        )

    def text_for_model(self, end: RunEnd) -> str:
        spec = self.spec
        return script_text(
            end,
            self.output,
            self.diagnosis_of(self.pipeline.records),
            self.limits.output_tokens,
            run_id=spec.run_id if spec.session else None,
            can_be_reused=bool(spec.session) and not spec.is_dry_run,
            unreached=self.pipeline.reusable.unreached,
        )

    # What the execution tells its listener.

    def requested(self, request: Request) -> None:
        if not is_call(request):
            self.serve(request.id, request.name, request.json)
            return
        name, made_by = tool_named_by(request), ScriptRequest(request.id, request.name, request.line)
        on_reply = partial(self.answer, request.id)
        secret = _names_of_secrets(request.json, self.calls.secrets) if self.calls.secrets else ()
        if call := self.calls.start(
            name, request.json, on_reply, reservation=request.reservation, request=made_by, passed_secrets=secret
        ):
            self.records_by_request[request.id] = call.record
            if not len(self.records_by_request) % 1000:
                # The deadline allows for recording the calls so far.
                self.set_deadline(self.limits.timeout)

    def printed(self, output: list[OutputItem]) -> None:
        self.announce_output(output)

    def could_not_read(self, request_id: int) -> None:
        if (record := self.records_by_request.get(request_id)) and record.status in ("ok", "reused"):
            record.status, record.error = "error", f"{record.tool} ran, but the VM cannot hold its result"
            self.pipeline.announce(record)

    def needs_blob(self, name: str) -> None:
        if self.execution and not self.ending.done():
            self._fetching = asyncio.Task(self._fetch(name, self.execution))

    async def _fetch(self, name: str, execution: Execution) -> None:
        self._fetches = self._fetches or Fetches(self.spec, self.start_data, self.pipeline.memory.queued)
        try:
            await self._fetches.serve(name, execution)
        except StorageError as error:
            # The script must not catch this, or a replay that finds the blob would go another way.
            self.fail("aborted", str(error))
        except LookupError:
            self.fail("sandbox", "The script asked for a blob that its run does not have")

    def waiting(self) -> None:
        if self.pipeline.scripts:
            self.count_fuel()
        self.deliver()
        self.pause_if_stuck()
        self.pipeline.waits.note_change()

    def ended(self, vm_exit: VmExit) -> None:
        if self.pipeline.scripts and vm_exit.state not in LIMIT_BY_STATE:
            self.count_fuel()
        self.end(vm_exit)

    def count_fuel(self) -> None:
        """Count a step's fuel against the limits that this script shares with saved ones, or with its callers."""
        if self.execution:
            used, self._counted_fuel = self.execution.fuel - self._counted_fuel, self.execution.fuel
            try:
                self.pipeline.budget.count_fuel(used)
            except LimitExceeded as exceeded:
                self.pipeline.on_limit(exceeded)

    def lost(self, reason: str, *, never_began: bool) -> None:
        if never_began:
            self._restart()
        else:
            self.fail("sandbox", reason)

    def _restart(self, reuse: str | None = None) -> None:
        if not self.ending.done():
            self.ending.set_result(_Restart(reuse))

    # Services.

    def serve(self, request_id: int, name: str, json: Json) -> None:
        """Have a service answer a request, and record the request."""
        self._services = self._services or ServiceRequests(self)
        on_reply = partial(self._answer_for_service, request_id)
        try:
            reply = self._services.start(name, json, on_reply)
        except BadRequest as error:
            self.fail("script", str(error))
            return
        if self.journal and not self.ending.done():
            self.journal.write(lines.Request(request=request_id, name=name, script=self.script_id), as_data(json))
        self._count_transfer(bytes_out=len(json))
        if reply:
            on_reply(reply)

    def _answer_for_service(self, request_id: int, reply: Reply) -> None:
        self._count_transfer(bytes_in=len(reply.json))
        if self.journal and not self.ending.done():
            self.journal.write(lines.Answer(request=request_id, error=reply.error, script=self.script_id), reply.json)
        self.answer(request_id, reply)

    def _count_transfer(self, **sizes: int) -> None:
        try:
            self.pipeline.budget.count_transfer(**sizes)
        except LimitExceeded as exceeded:
            self.pipeline.on_limit(exceeded)

    def remaining_in_vm(self) -> dict[str, float]:
        assert self.execution
        return {
            "timeout": round(self.began + self.limits.timeout - self.loop.time(), 3),
            "fuel": self.pipeline.budget.fuel_left() - (self.execution.fuel - self._counted_fuel),
            "memory": max(0, self.limits.memory - self.execution.peak_memory),
        }

    def apply_options(self, options: Options) -> None:
        self.limits = options.lower(self.limits)
        self.set_deadline(self.limits.timeout)
        if options.reuse is not None and not (self._reused or self.spec.is_inspection):
            if self.pipeline.records:
                raise BadRequest("A run cannot be reused once calls have been made")
            self._restart(options.reuse)
        elif options.reuse and self._reused and options.reuse != self._reused.run_id:
            raise BadRequest(f"Cannot reuse run {options.reuse}: the host has this run reuse {self._reused.run_id}")

    # Answers. They go to the VM in batches, and each batch is one step of the script.

    def answer(self, request_id: int, reply: Reply) -> None:
        """Queue the reply to a request for the script's next step."""
        if self.ending.done() or self.pipeline.exceeded:
            return
        if (record := self.records_by_request.get(request_id)) and reply.error is None:
            self._latest_results.keep(record.tool, reply.json)
        self._answers.append(as_answer(request_id, reply))
        if record and not self.calls.open:
            # No other call could join the batch.
            self.deliver()
        elif len(self._answers) == 1:
            # Calls that finish in this turn of the loop go in one batch.
            self.loop.call_soon(self.deliver)

    def deliver(self) -> None:
        """Start the script's next step, if it waits and has answers."""
        # A script may be faster than its journal, whose queue would then grow without bound.
        if self.journal and self.journal.is_busy:
            return
        if self._answers and self.execution and not self.execution.in_step and not self.ending.done():
            answers, self._answers = self._answers, []
            self.execution.deliver(answers, self._record_step(answers))
            if self.journal:
                self.journal.process_queue()

    def _record_step(self, answers: list[Answer]) -> int:
        """Record which answers a step brings, and give the time that the script's clock shows in it."""
        clock = clock_ms()
        if self.journal:
            self.journal.write(
                lines.Step(clock=clock, answers=[answer.id for answer in answers], script=self.script_id)
            )
        return clock

    @property
    def only_waits(self) -> bool:
        is_being_served = bool(self._services and self._services.are_open)
        return self._is_script_idle and not is_being_served and super().only_waits

    def pause_if_stuck(self) -> None:
        if self._is_script_idle:
            super().pause_if_stuck()

    @property
    def _is_script_idle(self) -> bool:
        """Whether the script waits, and no answer is on its way to it."""
        return self.execution is not None and not (self.execution.in_step or self._answers)


def is_call(request: Request) -> bool:
    return request.name.startswith(_CALL_PREFIXES)


def tool_named_by(request: Request) -> str:
    return request.name.removeprefix(_TOOL_PREFIX)


def as_answer(request_id: int, reply: Reply) -> Answer:
    """Put a reply in the form in which the VM takes it."""
    ok = reply.error is None
    return Answer(request_id, ok, reply.json if ok else encode({"message": reply.error}))


def _names_of_secrets(json: Json, secrets: Collection[str]) -> Collection[str]:
    """List the arguments in which a saved script passes on a secret. If they are too long to search, name them all."""
    if len(json) <= _SEARCHED_BYTES:
        with suppress(NotJson):
            return names_holding(decode_untrusted(json), secrets)
    return [PATTERN_PREFIX]


async def _read_exit(vm_exit: VmExit, limits: Limits, memory: RunMemory) -> RunEnd:
    report = vm_exit.report
    end = RunEnd(
        unhandled=[thrown.message for thrown in report.unhandled],
        notes=report.notes[:2],
        by_script=vm_exit.state not in (State.TRAPPED, State.STOPPED),
    )
    if vm_exit.state is not State.RETURNED:
        end.error = _error_of(vm_exit, limits)
        return end
    try:
        if report.store_changes:
            check_store_changes(report.store_changes)
        if vm_exit.value is not None:
            end.value, reservation = await memory.decode(vm_exit.value)
            end.json = vm_exit.value
            if reservation:
                reservation.release()
    except NotJson as error:
        kind: ErrorKind = "budget" if isinstance(error, TooLargeToDecode) else "script"
        return RunEnd(RunError(kind, f"The script's result cannot be kept: {error}"), by_script=True)
    end.store_changes = report.store_changes
    return end


def _error_of(vm_exit: VmExit, limits: Limits) -> RunError:
    if thrown := vm_exit.report.error:
        return RunError("script", thrown.message, thrown.stack or None)
    if vm_exit.state in LIMIT_BY_STATE:
        return RunError("budget", str(LimitExceeded(limits, LIMIT_BY_STATE[vm_exit.state])))
    return RunError(*_ERROR_BY_STATE[vm_exit.state])
