"""Going on with runs in the background: in the console's own engine, or on a worker if there is a Temporal client."""

import asyncio
import copy
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from toolweave._console.wording import cause_of
from toolweave._core.manager import RunManager
from toolweave._core.recorded import RecordedRuns
from toolweave._engine import Engine, engine_state, keep_to_policy_file
from toolweave._journal.history import History
from toolweave._results import RunIsRunning, RunResult
from toolweave._sessions.session import SessionAccess
from toolweave._sessions.state import SessionState
from toolweave._storage.interface import RunKey
from toolweave_bridge.decisions import Decision
from toolweave_bridge.errors import StorageError, UsageError

if TYPE_CHECKING:
    from toolweave._temporal.client import Runs

_RUNS_AT_ONCE = 16
_POLL_SECONDS, _CLAIM_SECONDS = 0.25, 5.0

# It gives the run's result if the run went on here, or else the words for why it cannot go on, or else None.
Going = asyncio.Task[RunResult | str | None]


class Background:
    """Resumes runs and applies plans, each in a task of its own."""

    def __init__(self, engine: Engine, temporal: "Runs | None", deps: Any) -> None:
        self.has_workers = temporal is not None
        # Why a run could not go on, the last time that it was tried here.
        self.problems: dict[RunKey, str] = {}
        self._engine, self._temporal, self._deps = engine, temporal, deps
        self._places = asyncio.Semaphore(_RUNS_AT_ONCE)
        self._tasks: dict[Going, RunKey] = {}
        self._is_draining = False

    def has(self, key: RunKey) -> bool:
        return key in self._tasks.values()

    def resume(self, key: RunKey, open_session: Callable[[], Awaitable[SessionState]]) -> Going:
        """Go on with a run once there is a place for it. Until then, its decisions are safe in its journal."""

        async def work() -> RunResult | None:
            return await self.wake(key) if self._temporal else await self._resume_here(key, await open_session())

        return self._start(key, work, self._places)

    def apply(self, key: RunKey, session: SessionState, dry_run: History, approval: Decision) -> Going:
        """Apply a plan as the run `key`. It waits for no place, since its approval is kept only once it has begun."""

        async def work() -> RunResult | None:
            if not self._temporal:
                manager = self._manager_for(dry_run)
                return await manager.apply(dry_run.start.run_id, _as_owner(session), approval, deps=self._deps)
            from toolweave._temporal.submissions import save_plan

            plan = await RunManager(engine_state(self._engine)).approved_plan(dry_run, session, approval)
            await save_plan(session, plan, _CLAIM_SECONDS)
            return await self.wake(key)

        return self._start(key, work, nullcontext())

    async def wake(self, key: RunKey) -> RunResult | None:
        """Have the run's workflow look at it again, if there are workers."""
        if self._temporal:
            await self._temporal.decide(key.run, {}, session=key.session)
        return None

    async def drain(self, seconds: float) -> None:
        """Start no further run, and wait up to `seconds` for those that are going on. The rest can go on later."""
        self._is_draining = True
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=seconds)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    def _start(
        self, key: RunKey, work: Callable[[], Awaitable[RunResult | None]], place: AbstractAsyncContextManager[None]
    ) -> Going:
        async def run() -> RunResult | str | None:
            self.problems.pop(key, None)
            try:
                async with place:
                    if self._is_draining:
                        raise UsageError("The console is shutting down")
                    return await work()
            except Exception as error:
                self.problems[key] = cause = cause_of(error)
                logging.getLogger("toolweave.console").error("Run %s cannot go on. %s", key.run, cause)
                return cause

        task = asyncio.Task(run())
        self._tasks[task] = key
        task.add_done_callback(self._tasks.pop)
        return task

    async def _resume_here(self, key: RunKey, session: SessionState) -> RunResult | None:
        runs = RecordedRuns(session)
        manager = self._manager_for(await runs.history(key.run))
        while True:
            with suppress(RunIsRunning):
                result = await manager.resume(key.run, _as_owner(session), decisions={}, deps=self._deps)
                break
            # Whoever has the run is going on with it, unless they only came to decide a call.
            if not (await runs.history(key.run)).is_decided:
                return None
            await asyncio.sleep(_POLL_SECONDS)
        # A replay that diverges records nothing, so nobody would learn of it.
        if result.error and (await runs.history(key.run)).status.is_interrupted:
            raise StorageError(result.error.message)
        return result

    def _manager_for(self, history: History) -> RunManager:
        if history.start_data.has_deps and self._deps is None:
            # Its tools would fail, and use up the approval.
            raise UsageError("A program gave this run `deps`, so it goes on only in that program")
        engine = self._engine if self._engine.policy else copy.copy(self._engine)
        keep_to_policy_file(engine, history)
        return RunManager(engine_state(engine))


def _as_owner(session: SessionState) -> SessionAccess:
    return SessionAccess(session, session.principal)
