"""An `Attempt` at a run, and the `Runner` that carries it out.

The runners of scripts and of direct calls share what is here: a pipeline, a deadline and a single ending.
"""

import asyncio
import contextvars
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from toolweave._core.claimed_run import ClaimedRun
from toolweave._core.engine_state import CLOSED, Runtime
from toolweave._core.plans import plan_of
from toolweave._core.received import received_results
from toolweave._core.reuse import ReusedRun
from toolweave._core.saved_work import SavedWork
from toolweave._core.spec import RunSpec, ToolList
from toolweave._journal.history import History
from toolweave._journal.past import PastScript
from toolweave._journal.recovery import OpenRequest, restore_budget
from toolweave._results import ErrorKind, RunEnd, RunError, RunResult, Usage, spending
from toolweave_bridge.callbacks import notify
from toolweave_bridge.charges import COST
from toolweave_bridge.decisions import ApprovalRequest
from toolweave_bridge.discovery.tool_search import outside_conversation
from toolweave_bridge.limits import LimitExceeded, Limits
from toolweave_bridge.pipeline.approvals import ApprovalBatcher
from toolweave_bridge.pipeline.eager import ReadyCalls
from toolweave_bridge.pipeline.groups import CallGroup
from toolweave_bridge.pipeline.interfaces import PastWrite, ReusableWrites
from toolweave_bridge.pipeline.run_policy import Branch, RunPolicy
from toolweave_bridge.pipeline.stages import run_stages
from toolweave_bridge.pipeline.state import Budget, PipelineState, Waits
from toolweave_bridge.records import CallRecord
from toolweave_bridge.slicing import sliced
from toolweave_bridge.telemetry import begin_trace
from toolweave_bridge.values.memory import RunMemory
from toolweave_sandbox.host.messages import OutputItem

if TYPE_CHECKING:
    from toolweave_bridge.policy.ledger import Ledger
    from toolweave_bridge.telemetry.spans import RunTrace

# A tiny timeout still leaves storage the time to record the run, or to find that it has ended.
LEAST_WAIT_SECONDS = 1.0
ABANDONED = RunEnd(RunError("aborted", "The run's caller was cancelled"))
# How long cancelled tools have to clean up before the result is returned without them.
_CLEANUP_SECONDS = 0.02
# A run's outcome lists every call. A run with very many is stopped early enough to write that by its deadline.
_CALLS_RECORDED_AT_ONCE, _SECONDS_TO_RECORD_A_CALL = 10_000, 5e-6

Completion = TypeVar("Completion")


class Startup:
    """The time before an attempt's first step, in which it may wait for storage or for servers.

    That time counts against the run's timeout, and the run can be stopped during it.
    """

    def __init__(self, runtime: Runtime, limits: Limits, waited: float = 0.0) -> None:
        self.runtime, self.limits, self.waited = runtime, limits, waited
        # Set once the run is claimed, since `cancel` finds it by that.
        self.claimed: ClaimedRun | None = None
        # Why the run must end without a step.
        self.stopped: RunError | None = None

    @property
    def seconds_left(self) -> float:
        return max(self.limits.timeout, LEAST_WAIT_SECONDS) - self.waited

    def wait(self, seconds: float | None = None, *, is_optional: bool = False) -> "_Wait":
        """Give a block for `async with` that is cut short after `seconds`, or when the run is stopped.

        It raises nothing of its own, and sets `stopped`. If it `is_optional`, the run goes on when the time is up.
        """
        return _Wait(self, self.seconds_left if seconds is None else seconds, is_optional)


class _Wait:
    """One block of `Startup.wait`. While it lasts, it stands for the run among the engine's active ones."""

    def __init__(self, startup: Startup, seconds: float, is_optional: bool) -> None:
        self._startup, self._is_optional = startup, is_optional
        self._began, self._timeout = time.monotonic(), asyncio.timeout(seconds)

    @property
    def claimed(self) -> ClaimedRun | None:
        return self._startup.claimed

    def fail(self, kind: ErrorKind, message: str) -> None:
        self._startup.stopped = self._startup.stopped or RunError(kind, message)
        if not self._timeout.expired():
            self._timeout.reschedule(0)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._startup.runtime.active.add(self)
        if not self._startup.runtime.is_open:
            self.fail("aborted", CLOSED)

    async def __aexit__(self, *exception: Any) -> bool:
        startup = self._startup
        startup.runtime.active.discard(self)
        startup.waited += time.monotonic() - self._began
        try:
            await self._timeout.__aexit__(*exception)
        except TimeoutError:
            if not (startup.stopped or self._is_optional):
                startup.stopped = RunError("timeout", str(LimitExceeded(startup.limits, "timeout")))
            return True
        return False


class Attempt(msgspec.Struct, frozen=True, kw_only=True):
    """All that one attempt at a run starts from."""

    spec: RunSpec
    tool_list: ToolList = ToolList()
    # The stored values that the script sees, as JSON.
    store: bytes = b"{}"
    # From its `Startup`.
    waited: float = 0.0
    stopped: RunError | None = None
    branch: Branch = msgspec.field(default_factory=Branch)
    # None if the attempt is not recorded.
    claimed: ClaimedRun | None = None
    reused: ReusedRun | None = None

    # What earlier attempts left: their journal, the writes that must not repeat, and the requests to go on with.
    history: History | None = None
    past_writes: Sequence[PastWrite] = ()
    # How many items of output a caller has already had. The script prints them again as it is replayed.
    earlier_output: int = 0
    # The run takes them out, so that their JSON does not stay in memory.
    open_requests: deque[OpenRequest] | None = None
    # What its saved scripts have done so far.
    saved: SavedWork | None = None
    # Set if it is not the run's own script that goes on, but this saved one.
    past_script: PastScript | None = None


class Runner(ABC, Generic[Completion]):
    """Carries out one attempt.

    A subclass does the work in `drive`, which waits for the future `ending`. That gets the subclass's `Completion` if
    the work stops by itself, or a `RunEnd` if a limit, a pause or a failure stops it first.
    """

    def __init__(self, runtime: Runtime, attempt: Attempt, parent_id: str | None) -> None:
        spec = attempt.spec
        self.runtime, self.attempt, self.spec, self.claimed = runtime, attempt, spec, attempt.claimed
        self.journal = attempt.claimed.journal if attempt.claimed else None
        # A script's `@options` may lower them.
        self.limits = spec.limits
        self.usage = Usage()
        self.output: list[OutputItem] = []
        self._announced_output = attempt.earlier_output
        self.loop = asyncio.get_running_loop()
        # The moment from which the run's time counts. It moves on by the time for which the clock was stopped.
        self.began = self.loop.time() - attempt.waited
        self.ending: asyncio.Future[Completion | RunEnd] = self.loop.create_future()
        self._deadline = asyncio.timeout_at(self.began + spec.limits.timeout)
        self._clock_stopped_at: float | None = None
        self._is_clock_review_due = self._is_interruptible = False
        self.saved = attempt.saved
        # The calls that a pause has left for a later attempt.
        self.suspended: Sequence[CallRecord] = ()
        self.connect(parent_id)

    def connect(self, parent_id: str | None) -> None:
        """Make the pipeline and the group of its calls, as earlier attempts left them, and listen to the journal."""
        attempt, spec = self.attempt, self.spec
        self.pipeline = self._new_pipeline()
        self.calls = CallGroup(self.pipeline, parent_id, run_stages, serves_script=parent_id is not None, can_hold=True)
        if self.journal:
            self.journal.on_failure = lambda error: self.fail("aborted", str(error))
        elif spec.approver:
            # With no journal to read them from, results are kept in case a call comes to wait.
            self.pipeline.open_origin_finder()
        if attempt.history:
            self._restore(attempt.history)
        if attempt.reused and not (attempt.history and attempt.history.reused_run):
            self.pipeline.reusable = ReusableWrites(attempt.reused.writes)

    def _new_pipeline(self) -> PipelineState:
        spec, variables = self.spec, contextvars.copy_context()
        # A direct call's inputs are its arguments, which a model wrote.
        inputs = b"{}" if spec.job.code is None else spec.job.inputs
        branch, open_ledger = self.attempt.branch, partial(_open_ledger, spec)
        return PipelineState(
            run_id=spec.run_id,
            toolbox=spec.toolbox,
            hooks=spec.hooks,
            tool_settings=spec.tool_settings,
            principal=spec.principal,
            requester=spec.requester,
            deps=spec.deps,
            is_dry_run=spec.is_dry_run,
            throws_reported_errors=spec.mcp_errors == "throw",
            progress=spec.progress,
            recorder=self.journal,
            approvals=ApprovalBatcher(spec.approver, _about(spec), variables) if spec.approver else None,
            variables=variables,
            documents=spec.session.storage if spec.session else None,
            on_limit=lambda exceeded: self.fail("budget", str(exceeded)),
            on_hold=self.pause_if_stuck,
            loop=self.loop,
            ready=ReadyCalls(self.loop),
            budget=Budget(spec.limits),
            policy=RunPolicy(spec.rule_sets, spec.live_rules, spec.limits, branch, inputs, open_ledger),
            plan=plan_of(spec.plan, self.attempt.history) if spec.plan else None,
            load_results=partial(received_results, self.claimed, branch) if self.claimed else None,
            memory=RunMemory(self.runtime.memory),
            waits=Waits(self.review_clock_soon),
        )

    def _restore(self, history: History) -> None:
        """Take over the calls and the totals of earlier attempts."""
        calls = [call for call in history.calls.values() if not call.is_late]
        self.pipeline.records += (call.record for call in calls)
        self.pipeline.reusable = ReusableWrites(self.attempt.past_writes)
        self.calls.count = sum(not call.parent for call in calls)
        restore_budget(history, self.pipeline.budget)
        self.pipeline.policy.totals = dict(history.totals)
        self.pipeline.notes |= history.script.notes
        if history.learned:
            knowledge = self.pipeline.policy.knowledge
            knowledge.learned, knowledge.failures = deepcopy(history.learned), dict(history.trust_failures)

    # What the manager calls.

    async def execute(self) -> RunEnd:
        """Drive the run under its deadline, and clean up however it ends."""
        self.runtime.active.add(self)
        trace = self.begin_trace()
        began, used_before, end = self.loop.time(), self._used() if trace else {}, ABANDONED
        try:
            try:
                async with self._deadline:
                    stopped = self.attempt.stopped if self.runtime.is_open else RunError("aborted", CLOSED)
                    end = RunEnd(stopped) if stopped else await self.drive()
            except TimeoutError:
                end = self._interruption()
            self.ending.cancel()
            self.calls.stop()
            await self.wind_down()
            if self.calls.open:
                await self.calls.close_in_slices()
            if self.pipeline.tasks:
                await asyncio.wait(self.pipeline.tasks, timeout=_CLEANUP_SECONDS)
        finally:
            self.runtime.active.discard(self)
            self.ending.cancel()
            self.calls.close()
            self._review_clock()
            self.release()
            self.disconnect()
            self.announce_output(self.output)
            if self.saved:
                self.output = self.saved.output_with(self.output)
                # The budget also has that of saved scripts which were cut off, which a replay could not tell.
                counted = 0 if end.by_script else self.pipeline.budget.fuel
                self.usage.fuel = max(self.usage.fuel + self.saved.fuel, counted)
            for task in self.pipeline.tasks:
                self.runtime.stragglers.add(task)
                task.add_done_callback(self.runtime.stragglers.discard)
            if trace:
                used = {name: amount - used_before[name] for name, amount in self._used().items()}
                trace.end(end.status, end.error.kind if end.error else None, self.loop.time() - began, used)
        if self.saved:
            end = self.saved.with_stored(end, self.attempt.branch.tainted_by)
        if knowledge := self.pipeline.policy.knowledge_so_far:
            return replace(end, known=knowledge.new_to_branch())
        return end

    async def result(self, end: RunEnd) -> RunResult:
        """Build the run's result from its end, its calls and its usage."""
        budget, usage = self.pipeline.budget, self.usage
        usage.calls, usage.bytes_in, usage.bytes_out = budget.calls, budget.bytes_in, budget.bytes_out
        if totals := self.pipeline.policy.totals:
            usage = replace(usage, **spending(totals))
        usage.wall_ms = round((self.loop.time() - self.began) * 1000, 3)
        return RunResult(
            run_id=self.spec.run_id,
            call_id=self.spec.call_id,
            status=end.status,
            value=end.value,
            output=self.output,
            error=end.error,
            calls=self.pipeline.records,
            pending=[],
            usage=usage,
            text=await sliced(self.text_for_model, end),
        )

    @property
    def is_replaying(self) -> bool:
        """Whether it has yet to come as far as its journal. If it ends meanwhile, that outcome is not recorded."""
        return False

    def announce_output(self, output: list[OutputItem]) -> None:
        """Show the `on_output` callback a copy of each item of the output so far that it has not seen."""
        if self.saved:
            output = self.saved.output_with(output)
        if callback := self.spec.on_output:
            for item in output[self._announced_output :]:
                self._announced_output += 1
                notify(callback, replace(item), self.pipeline.variables, "on_output")

    def begin_trace(self) -> "RunTrace | None":
        self.pipeline.trace = begin_trace(self.spec.run_id, is_script=self.spec.job.code is not None)
        return self.pipeline.trace

    # What a subclass provides.

    @abstractmethod
    async def drive(self) -> RunEnd:
        """Do the work. The deadline cancels it."""

    @abstractmethod
    def text_for_model(self, end: RunEnd) -> str: ...

    async def wind_down(self) -> None:
        """Collect what is left, after the deadline if need be. This is skipped when the caller cancels."""

    def release(self) -> None:
        """Give back what the run holds, however it ended."""

    # Ending.

    def end(self, how: Completion | RunEnd) -> None:
        """End the run. Completion, failure, a pause, a limit and the engine's closing come here. The first counts."""
        if not self.ending.done():
            self.ending.set_result(how)
            # Now, so that no queued call starts before the run's task wakes.
            self.calls.stop()
            if self._is_interruptible and not self._deadline.expired():
                self._deadline.reschedule(0)

    def fail(self, kind: ErrorKind, message: str) -> None:
        self.end(RunEnd(RunError(kind, message)))

    def pause_if_stuck(self) -> None:
        """Pause the run if nothing more can happen in it until someone decides."""
        if self.calls.is_stuck:
            self.suspended = self.calls.suspend()
            self.end(RunEnd(is_paused=True))

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let `end` interrupt `drive` while it waits for something other than `ending`, such as a worker."""
        self._is_interruptible = True
        try:
            yield
        finally:
            self._is_interruptible = False

    def disconnect(self) -> None:
        """Drop the callbacks that lead back here.

        Each makes a cycle, which would keep the run and its whole session in memory until a full garbage collection.
        """
        pipeline = self.pipeline
        pipeline.on_limit = pipeline.on_hold = pipeline.waits.on_change = ignore
        pipeline.scripts = None
        if self.journal:
            self.journal.on_failure = self.journal.on_idle = None

    def _interruption(self) -> RunEnd:
        """Tell why `drive` was cancelled: the run was ended while it was interruptible, or else its time ran out."""
        if self.ending.done() and not self.ending.cancelled() and isinstance(how := self.ending.result(), RunEnd):
            return how
        return RunEnd(RunError("timeout", str(LimitExceeded(self.limits, "timeout"))))

    def _used(self) -> dict[str, float]:
        budget, cost = self.pipeline.budget, float(self.pipeline.policy.totals.get(COST, 0))
        counts = {"calls": budget.calls, "bytes_in": budget.bytes_in, "bytes_out": budget.bytes_out}
        return {**counts, "fuel": self.usage.fuel, "cost": cost}

    # The clock.

    def set_deadline(self, seconds: float) -> None:
        """Let the run last so long in all."""
        if not (self._deadline.expired() or self.ending.done()):
            seconds -= max(len(self.pipeline.records) - _CALLS_RECORDED_AT_ONCE, 0) * _SECONDS_TO_RECORD_A_CALL
            self._deadline.reschedule(self.began + seconds if self._clock_stopped_at is None else None)

    def continue_from(self, history: History) -> None:
        """Count the time and bytes of earlier attempts against the limits. The time to replay them does not count."""
        # A wait for the run's claim was spent on an earlier attempt, so the two are not added.
        self.began = self.loop.time() - max(history.spent_ms / 1000, self.attempt.waited)
        self.set_deadline(self.limits.timeout)
        try:
            self.pipeline.budget.count_transfer()
            if history.spent_ms >= self.limits.timeout * 1000:
                self.fail("timeout", str(LimitExceeded(self.limits, "timeout")))
        except LimitExceeded as exceeded:
            self.pipeline.on_limit(exceeded)

    @property
    def only_waits(self) -> bool:
        """Whether a person is being asked, and nothing else of the run goes on."""
        return bool(self.pipeline.waits.open_questions) and self.calls.only_waits

    def review_clock_soon(self) -> None:
        """Review the clock once for all that changes in this turn of the loop."""
        if not self._is_clock_review_due:
            self._is_clock_review_due = True
            self.loop.call_soon(self._review_clock)

    def _review_clock(self) -> None:
        """Stop the clock while the run only waits, and start it again after."""
        self._is_clock_review_due = False
        should_stop = not self.ending.done() and self.only_waits
        if should_stop and self._clock_stopped_at is None:
            self._clock_stopped_at = self.loop.time()
        elif not should_stop and self._clock_stopped_at is not None:
            self.began += self.loop.time() - self._clock_stopped_at
            self._clock_stopped_at = None
        else:
            return
        self.set_deadline(self.limits.timeout)


def _about(spec: RunSpec) -> ApprovalRequest:
    """Give what an approver is told of a run."""
    session_id = spec.session.header.id if spec.session else None
    return ApprovalRequest(
        run_id=spec.run_id, principal=spec.principal, calls=[], script=spec.job.code, session_id=session_id
    )


def _open_ledger(spec: RunSpec) -> "Ledger | None":
    """Give the account of a run's principal, if it has one and its session is in a lasting place."""
    from toolweave_bridge.policy.ledger import Ledger

    storage = spec.session.storage if spec.session and spec.session.storage.is_lasting else outside_conversation.get()
    who = spec.requester.identity.of(spec.principal) if spec.requester else spec.principal
    return Ledger(storage, who) if storage and who else None


def ignore(*_: object) -> None:
    """Stand in for a callback that is no longer wanted."""
