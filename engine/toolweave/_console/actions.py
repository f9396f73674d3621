"""What a reviewer can do to runs: decide their calls, apply a plan, cancel them, and have them go on."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from toolweave._audit.export import PAST_TENSE
from toolweave._audit.filters import is_visible
from toolweave._console.access import Reviewer
from toolweave._console.background import Background, Going
from toolweave._console.deciding import Judgement, Wish, ending_of, judge, surprises_in
from toolweave._console.wording import NO_SUCH_RUN, Notice, calls_were, cause_of
from toolweave._core.manager import RunManager
from toolweave._core.recorded import RecordedRuns
from toolweave._core.spec import applying_run_id, check_run_id
from toolweave._engine import Engine, engine_state
from toolweave._journal.history import History
from toolweave._results import RunIsRunning, RunResult
from toolweave._sessions.state import SessionState
from toolweave._storage.interface import RunKey, Survey
from toolweave_bridge.decisions import Decision
from toolweave_bridge.errors import StorageError, ToolweaveError, UsageError

# How long a reviewer waits for a run that someone else has, for the outcome of runs, and for a plan's run to begin.
_CLAIM_SECONDS, _OUTCOME_SECONDS, _BEGINNING_SECONDS = 5.0, 2.0, 30.0
_RUNS_AT_ONCE = 16
_NOTHING_DECIDED = Judgement({}, [], ())


class Actions:
    """Carries out reviewers' actions. Each gives what came of it, or raises `UsageError` if nothing was done."""

    def __init__(self, engine: Engine, survey: Survey, background: Background) -> None:
        self.background = background
        self._engine, self._survey = engine, survey

    async def decide(self, reviewer: Reviewer, wishes: Sequence[Wish]) -> list[Notice]:
        """Record each decision whose request still waits as it was shown, and have those runs go on."""
        by_run: dict[RunKey, dict[str, Wish]] = {}
        for wish in wishes:
            by_run.setdefault(wish.choice.key, {})[wish.choice.call] = wish
        sessions: dict[str, asyncio.Task[SessionState]] = {}
        places, made = asyncio.Semaphore(_RUNS_AT_ONCE), Counter[str]()
        started: dict[Going, tuple[RunKey, Judgement]] = {}

        async def decide_run(key: RunKey) -> list[Notice]:
            async with places:
                if key.session not in sessions:
                    sessions[key.session] = asyncio.Task(self._open(key.session))
                try:
                    judgement = await _record(reviewer, await sessions[key.session], key, by_run[key])
                except UsageError as error:
                    return [Notice("refused", cause_of(error))]
                except StorageError as error:
                    return [Notice("refused", f"A decision may not have been recorded. {cause_of(error)}", key)]
            made.update(decision.action for decision in judgement.decisions.values())
            if judgement.decisions:
                started[self.background.resume(key, lambda: sessions[key.session])] = key, judgement
            return [Notice("refused", text, key) for text in judgement.refusals]

        refused = [notice for notices in await asyncio.gather(*map(decide_run, by_run)) for notice in notices]
        only_run = next(iter(by_run)) if len(by_run) == 1 else None
        done = [Notice("done", f"{calls_were(count)} {PAST_TENSE[one]}.", only_run) for one, count in made.items()]
        return [*done, *refused, *await _outcomes_of(started)]

    async def go_on(self, reviewer: Reviewer, key: RunKey) -> list[Notice]:
        """Have a run go on that was decided or interrupted."""
        await self._find(reviewer, key)
        going = self.background.resume(key, partial(self._open, key.session))
        return await _outcomes_of({going: (key, _NOTHING_DECIDED)}) or [Notice("done", "The run goes on.", key)]

    def go_on_with_decided(self, keys: Iterable[RunKey]) -> None:
        """Take up runs whose console stopped between a decision and going on."""
        for key in keys:
            self.background.resume(key, partial(self._open, key.session))

    async def apply(self, reviewer: Reviewer, key: RunKey, shown_hash: str) -> list[Notice]:
        """Apply the plan that a page showed, unless someone else has."""
        session, dry_run = await self._find(reviewer, key)
        if not (dry_run.outcome and dry_run.outcome.hash == shown_hash):
            raise UsageError("The plan has changed since this page showed it, so it was not applied")
        applied, runs = RunKey(key.session, applying_run_id(key.run)), RecordedRuns(session)
        approval, going = reviewer.decides("approve"), None
        if not (history := await runs.find(applied.run)):
            going = self.background.apply(applied, session, dry_run, approval)
            history = await _once_begun(runs, applied.run, going)
        plan = history.start_data.plan if history else None
        if not going or (plan and (plan.approval.by, plan.approval.reviewer) != (approval.by, approval.reviewer)):
            by = f" by {plan.approval.by}" if plan and plan.approval.by else ""
            return [Notice("refused", f"The plan was already applied{by}. It is not applied twice.", applied)]
        if plan:
            outcomes = await _outcomes_of({going: (applied, _NOTHING_DECIDED)})
            return [Notice("done", "The plan is approved, and its script runs for real.", applied), *outcomes]
        if going.done() and not going.cancelled() and going.result() is None:
            return [Notice("done", "The plan is approved, and waits for a worker.")]
        going.cancel()
        cause = self.background.problems.pop(applied, "Its run did not begin. Try again.")
        return [Notice("refused", f"The plan was not applied. {cause}")]

    async def cancel(self, reviewer: Reviewer, key: RunKey, reason: str | None) -> list[Notice]:
        """End a run for good, wherever it is running, if storage can take it from there."""
        session, history = await self._find(reviewer, key)
        if history.status.is_final:
            raise UsageError(ending_of(history))
        message = f"The run was cancelled by {reviewer.name}" + (f": {reason}" if reason else "")
        result = await self._cancel(session, key, message)
        if not (result.error and result.error.message == message):
            raise UsageError(ending_of(await RecordedRuns(session).history(key.run)))
        self.background.problems.pop(key, None)
        with suppress(ToolweaveError):
            await self.background.wake(key)
        notices = [Notice("done", "The run is cancelled. What it had already done stands.")]
        if cut_off := sum(call.status == "uncertain" for call in result.calls):
            notices.append(Notice("warning", f"{calls_were(cut_off)} cut off, and may have taken effect."))
        return notices

    async def _cancel(self, session: SessionState, key: RunKey, message: str) -> RunResult:
        deadline = time.monotonic() + _CLAIM_SECONDS
        while time.monotonic() < deadline:
            # Tried again, since a run that this engine has only just claimed cannot yet be stopped.
            with suppress(RunIsRunning):
                return await RunManager(engine_state(self._engine)).cancel(key.run, session, message)
            await session.storage.revoke(key.run)
        raise UsageError("Another process is running this run, so it was not cancelled. Try again when it pauses")

    async def _open(self, name: str) -> SessionState:
        session = SessionState(await self._survey.storage_of(name))
        if not await session.open_in_thread():
            raise UsageError(NO_SUCH_RUN)
        return session

    async def _find(self, reviewer: Reviewer, key: RunKey) -> tuple[SessionState, History]:
        session = await self._open(key.session)
        return session, await _visible_history(reviewer, session, key)


async def _visible_history(reviewer: Reviewer, session: SessionState, key: RunKey) -> History:
    check_run_id(key.run)
    history = await RecordedRuns(session).find(key.run)
    if not (history and is_visible(history.start_data.principal, reviewer.visible)):
        raise UsageError(NO_SUCH_RUN)
    return history


async def _record(reviewer: Reviewer, session: SessionState, key: RunKey, wishes: Mapping[str, Wish]) -> Judgement:
    """Write the decisions that count into one run's journal."""
    judgement = _NOTHING_DECIDED

    async def choose(history: History) -> dict[str, Decision]:
        nonlocal judgement
        judgement = await judge(history, wishes)
        return judgement.decisions

    deadline = time.monotonic() + _CLAIM_SECONDS
    # Judged first with no claim, so that the loser of a race is told at once, while the winner's run goes on.
    while await choose(await _visible_history(reviewer, session, key)):
        with suppress(RunIsRunning):
            await RecordedRuns(session).decide_by(key.run, choose)
            break
        if time.monotonic() > deadline:
            busy = f"{calls_were(len(judgement.decisions))} not decided, since the run is busy with an earlier call."
            return Judgement({}, [*judgement.refusals, f"{busy} Try again shortly."], ())
    return judgement


async def _once_begun(runs: RecordedRuns, run_id: str, going: Going) -> History | None:
    """Wait until a run has its first line, or its task has ended."""
    deadline = time.monotonic() + _BEGINNING_SECONDS
    while True:
        await asyncio.wait([going], timeout=0.05)
        has_ended = going.done() or time.monotonic() > deadline
        if (history := await runs.find(run_id)) or has_ended:
            return history


async def _outcomes_of(started: Mapping[Going, tuple[RunKey, Judgement]]) -> list[Notice]:
    """Wait a moment for runs that were set going, and tell of those that could not go on or went wrong."""
    if started:
        await asyncio.wait(started, timeout=_OUTCOME_SECONDS)
    notices = []
    for going, (key, judgement) in started.items():
        outcome = going.result() if going.done() and not going.cancelled() else None
        if isinstance(outcome, str):
            notices.append(Notice("refused", f"The run cannot go on yet. {outcome}", key))
        elif outcome and (surprises := surprises_in(outcome, judgement)):
            notices.append(Notice("warning", surprises, key))
    return notices
