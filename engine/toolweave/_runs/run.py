"""What scripts and direct calls share: a pipeline, a deadline and a single ending."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from toolweave._runs.result import RunError, RunResult, Usage
from toolweave._runs.text import Ending
from toolweave._sessions.session import Session
from toolweave_bridge.catalog import Catalog
from toolweave_bridge.limits import LimitPassed, Limits
from toolweave_bridge.pipeline.budget import Budget
from toolweave_bridge.pipeline.hooks import Hooks
from toolweave_bridge.pipeline.records import Progress
from toolweave_bridge.pipeline.scope import Pipeline, Scope
from toolweave_bridge.values.memory import HostMemory, RunMemory
from toolweave_sandbox.host.messages import OutputItem
from toolweave_sandbox.host.pool import WorkerPool

# How long cancelled tools have to clean up before the result is returned without them.
_CLEANUP_SECONDS = 0.02

Success = TypeVar("Success")


@dataclass(slots=True, kw_only=True)
class Services:
    """What an engine lends to all its runs."""

    pool: WorkerPool
    memory: HostMemory
    hooks: Hooks
    # Tools that outlived their run. The event loop itself keeps only weak references to tasks.
    stragglers: set["asyncio.Task[None]"]


@dataclass(slots=True, kw_only=True)
class Order:
    """What the caller asked of one run."""

    run_id: str
    call_id: str | None
    session: Session
    catalog: Catalog
    limits: Limits
    deps: Any
    progress: Callable[[Progress], object] | None


class Run(ABC, Generic[Success]):
    def __init__(self, services: Services, order: Order, parent_id: str | None) -> None:
        self._services, self._order, self._limits = services, order, order.limits
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._deadline = asyncio.timeout_at(self._began + order.limits.timeout)
        self._ended: asyncio.Future[Success | RunError] = self._loop.create_future()
        self._usage = Usage()
        self._output: list[OutputItem] = []
        self._pipeline = Pipeline(
            run_id=order.run_id,
            catalog=order.catalog,
            budget=Budget(order.limits),
            hooks=services.hooks,
            memory=RunMemory(services.memory),
            principal=order.session.principal,
            deps=order.deps,
            on_limit=lambda passed: self.end(RunError("budget", str(passed))),
            progress=order.progress,
        )
        self._scope = Scope(self._pipeline, parent_id)

    def end(self, how: Success | RunError) -> None:
        """Completion, failure, a limit and the engine's closing all come here, and the earliest decides."""
        if not self._ended.done():
            self._ended.set_result(how)
            # Now, so that no queued call starts before the run's task wakes.
            self._scope.close()

    async def finish(self) -> RunResult:
        try:
            try:
                async with self._deadline:
                    ending = await self._drive()
            except TimeoutError:
                ending = Ending(RunError("timeout", str(LimitPassed(self._limits, "timeout"))))
            self._ended.cancel()
            self._scope.close()
            await self._wind_down()
            if self._pipeline.tasks:
                await asyncio.wait(self._pipeline.tasks, timeout=_CLEANUP_SECONDS)
        finally:
            self._ended.cancel()
            self._scope.close()
            self._release()
            for task in self._pipeline.tasks:
                self._services.stragglers.add(task)
                task.add_done_callback(self._services.stragglers.discard)
        return self._result(ending)

    @abstractmethod
    async def _drive(self) -> Ending:
        """Do the work, under the deadline."""

    @abstractmethod
    def _text(self, ending: Ending) -> str: ...

    async def _wind_down(self) -> None:
        """Collect what is left, after the deadline if need be. Skipped when the caller cancels."""

    def _release(self) -> None:
        """Give back what the run holds, however it ended."""

    def _result(self, ending: Ending) -> RunResult:
        budget, usage = self._pipeline.budget, self._usage
        usage.calls, usage.bytes_in, usage.bytes_out = budget.calls, budget.bytes_in, budget.bytes_out
        usage.wall_ms = round((self._loop.time() - self._began) * 1000, 3)
        return RunResult(
            run_id=self._order.run_id,
            status="failed" if ending.error else "completed",
            value=ending.value,
            output=self._output,
            error=ending.error,
            calls=self._pipeline.records,
            usage=usage,
            text=self._text(ending),
        )
