"""What scripts and direct calls share: a pipeline, a deadline and a single ending."""

import asyncio
import contextvars
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, TypeVar

from toolweave._journal.history import History
from toolweave._journal.recovery import restore_budget
from toolweave._runs.order import Order, Services
from toolweave._runs.result import ErrorKind, RunError, RunResult, Usage, spending
from toolweave._runs.text import Ending
from toolweave_bridge.limits import LimitPassed
from toolweave_bridge.pipeline.approvals import Desk
from toolweave_bridge.pipeline.budget import Budget
from toolweave_bridge.pipeline.guard import Guard
from toolweave_bridge.pipeline.ledger import Effects
from toolweave_bridge.pipeline.scope import Pipeline, Scope
from toolweave_bridge.pipeline.waits import Waits
from toolweave_bridge.policy.charges import COST
from toolweave_bridge.slicing import sliced
from toolweave_bridge.telemetry import begin_trace
from toolweave_bridge.values.memory import RunMemory
from toolweave_sandbox.host.messages import OutputItem

# How long cancelled tools have to clean up before the result is returned without them.
_CLEANUP_SECONDS = 0.02
# A tiny timeout still leaves storage the time to record the run, or to find that it has ended.
LEAST_WAIT_SECONDS = 1.0
# A run's outcome lists every call. A run with very many is stopped early enough to write that by its deadline.
_CALLS_RECORDED_AT_ONCE, _SECONDS_TO_RECORD_A_CALL = 10_000, 5e-6

CLOSED = "The engine was closed"
_ABANDONED = Ending(RunError("aborted", "The run's caller was cancelled"))

Success = TypeVar("Success")


class Run(ABC, Generic[Success]):
    def __init__(self, services: Services, order: Order, parent_id: str | None) -> None:
        self.order = order
        self._services, self._limits, self._journal = services, order.limits, order.journal
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time() - order.waited
        self._deadline = asyncio.timeout_at(self._began + order.limits.timeout)
        self._ended: asyncio.Future[Success | Ending] = self._loop.create_future()
        self._clock_stopped_at: float | None = None
        self._is_clock_review_due = self._is_preparing = False
        self._usage = Usage()
        self._output: list[OutputItem] = []
        approver, variables = services.approver, contextvars.copy_context()
        self._pipeline = Pipeline(
            run_id=order.run_id,
            toolbox=order.toolbox,
            budget=Budget(order.limits),
            hooks=services.hooks,
            memory=RunMemory(services.memory),
            principal=order.principal,
            deps=order.deps,
            on_limit=lambda passed: self.fail("budget", str(passed)),
            on_hold=self._pause_if_stuck,
            progress=order.progress,
            ledger=order.journal,
            waits=Waits(self._review_clock_soon),
            variables=variables,
            guard=Guard(
                policies=order.policies,
                principal=order.principal,
                limits=order.limits,
                branch=order.branch,
                desk=Desk(approver, order.run_id, order.principal, variables) if approver else None,
                is_dry_run=order.job.is_dry_run,
            ),
        )
        self._scope = Scope(self._pipeline, parent_id)
        if order.journal:
            order.journal.on_failure = lambda error: self.fail("aborted", str(error))
        if order.history:
            self._restore(order.history)
        if order.inheritance and not (order.history and order.history.reused_run):
            self._pipeline.effects = Effects(order.inheritance.effects)

    @property
    def is_caught_up(self) -> bool:
        """It has come as far as its journal, so how it ends belongs there."""
        return True

    def end(self, how: Success | Ending) -> None:
        """Completion, failure, a pause, a limit and the engine's closing all come here, and the earliest decides."""
        if not self._ended.done():
            self._ended.set_result(how)
            # Now, so that no queued call starts before the run's task wakes.
            self._scope.stop()
            if self._is_preparing and not self._deadline.expired():
                self._deadline.reschedule(0)

    def fail(self, kind: ErrorKind, message: str) -> None:
        self.end(Ending(RunError(kind, message)))

    async def finish(self) -> Ending:
        self._services.runs.add(self)
        trace = self._pipeline.trace = begin_trace(self.order.run_id, is_script=self.order.job.source is not None)
        began, before, ending = self._loop.time(), trace and self._used(), _ABANDONED
        try:
            try:
                async with self._deadline:
                    stopped = self.order.stopped if self._services.is_open else RunError("aborted", CLOSED)
                    ending = Ending(stopped) if stopped else await self._drive()
            except TimeoutError:
                ending = self._interruption()
            self._ended.cancel()
            self._scope.stop()
            await self._wind_down()
            if self._scope.open:
                await self._scope.close_in_slices()
            if self._pipeline.tasks:
                await asyncio.wait(self._pipeline.tasks, timeout=_CLEANUP_SECONDS)
        finally:
            self._services.runs.discard(self)
            self._ended.cancel()
            self._scope.close()
            self._review_clock()
            self._release()
            for task in self._pipeline.tasks:
                self._services.stragglers.add(task)
                task.add_done_callback(self._services.stragglers.discard)
            if trace and before:
                used = {name: amount - before[name] for name, amount in self._used().items()}
                trace.end(ending.status, ending.error.kind if ending.error else None, self._loop.time() - began, used)
        return ending

    def _interruption(self) -> Ending:
        """Tell why the work was cut short: the run was ended while it prepared, or else its time ran out."""
        if self._ended.done() and not self._ended.cancelled() and isinstance(how := self._ended.result(), Ending):
            return how
        return Ending(RunError("timeout", str(LimitPassed(self._limits, "timeout"))))

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Let the run's end interrupt a wait for something else, such as a worker."""
        self._is_preparing = True
        try:
            yield
        finally:
            self._is_preparing = False

    def _used(self) -> dict[str, float]:
        budget, cost = self._pipeline.budget, float(self._pipeline.guard.totals.get(COST, 0))
        counts = {"calls": budget.calls, "bytes_in": budget.bytes_in, "bytes_out": budget.bytes_out}
        return {**counts, "fuel": self._usage.fuel, "cost": cost}

    async def result(self, ending: Ending) -> RunResult:
        budget, usage = self._pipeline.budget, self._usage
        usage.calls, usage.bytes_in, usage.bytes_out = budget.calls, budget.bytes_in, budget.bytes_out
        if totals := self._pipeline.guard.totals:
            usage = replace(usage, **spending(totals))
        usage.wall_ms = round((self._loop.time() - self._began) * 1000, 3)
        return RunResult(
            run_id=self.order.run_id,
            call_id=self.order.call_id,
            status=ending.status,
            value=ending.value,
            output=self._output,
            error=ending.error,
            calls=self._pipeline.records,
            pending=[],
            usage=usage,
            text=await sliced(self._text, ending),
        )

    @abstractmethod
    async def _drive(self) -> Ending:
        """Do the work, under the deadline."""

    @abstractmethod
    def _text(self, ending: Ending) -> str: ...

    async def _wind_down(self) -> None:
        """Collect what is left, after the deadline if need be. Skipped when the caller cancels."""

    def _release(self) -> None:
        """Give back what the run holds, however it ended."""

    def _pause_if_stuck(self) -> None:
        if self._scope.is_stuck:
            self._scope.suspend()
            self.end(Ending(is_paused=True))

    def _set_deadline(self, seconds: float) -> None:
        if not (self._deadline.expired() or self._ended.done()):
            seconds -= max(len(self._pipeline.records) - _CALLS_RECORDED_AT_ONCE, 0) * _SECONDS_TO_RECORD_A_CALL
            self._deadline.reschedule(self._began + seconds if self._clock_stopped_at is None else None)

    @property
    def _only_waits(self) -> bool:
        """Whether a person is being asked, and nothing else of the run goes on."""
        return bool(self._pipeline.waits.open_questions) and self._scope.only_waits

    def _review_clock_soon(self) -> None:
        """Review the clock once for all that changes in this turn of the loop."""
        if not self._is_clock_review_due:
            self._is_clock_review_due = True
            self._loop.call_soon(self._review_clock)

    def _review_clock(self) -> None:
        """Stop the clock while the run only waits, and start it again after."""
        self._is_clock_review_due = False
        should_stop = not self._ended.done() and self._only_waits
        if should_stop and self._clock_stopped_at is None:
            self._clock_stopped_at = self._loop.time()
        elif not should_stop and self._clock_stopped_at is not None:
            self._began += self._loop.time() - self._clock_stopped_at
            self._clock_stopped_at = None
        else:
            return
        self._set_deadline(self._limits.timeout)

    def _restore(self, history: History) -> None:
        calls = [call for call in history.calls.values() if not call.is_late]
        self._pipeline.records += (call.record for call in calls)
        self._pipeline.effects = Effects(self.order.effects)
        self._scope.count = sum(not call.parent for call in calls)
        restore_budget(history, self._pipeline.budget)
        self._pipeline.guard.totals = dict(history.totals)

    def _take_over(self, history: History) -> None:
        """The time that earlier attempts took counts against the limit, and the time to replay them does not."""
        # A wait for the run's claim was spent on an earlier attempt, so the two are not added.
        self._began = self._loop.time() - max(history.spent_ms / 1000, self.order.waited)
        self._set_deadline(self._limits.timeout)
        try:
            self._pipeline.budget.charge_transfer()
            if history.spent_ms >= self._limits.timeout * 1000:
                self.fail("timeout", str(LimitPassed(self._limits, "timeout")))
        except LimitPassed as passed:
            self._pipeline.on_limit(passed)
