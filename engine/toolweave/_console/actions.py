"""What a reviewer can do to runs: decide their calls, apply a plan, cancel them, and have them go on."""

import asyncio
import copy
import logging
import time
from collections import Counter
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from toolweave._audit.filters import is_visible
from toolweave._audit.masking import Mask
from toolweave._console.access import Reviewer
from toolweave._console.cards import Choice, offered_as_known
from toolweave._core.manager import RunManager
from toolweave._core.recorded import RecordedRuns, request_ids
from toolweave._core.spec import applying_run_id, check_run_id
from toolweave._engine import Engine, engine_state, keep_to_policy_file
from toolweave._journal.history import History
from toolweave._journal.recovery import evidence_of, waiting_calls
from toolweave._results import RunIsRunning, RunStatus
from toolweave._sessions.session import SessionAccess
from toolweave._sessions.state import SessionState
from toolweave._storage.interface import RunKey, Survey
from toolweave_bridge.decisions import ACTIONS, Decision
from toolweave_bridge.errors import StorageError, ToolweaveError, UsageError
from toolweave_bridge.policy.reviewers import refusal_of
from toolweave_bridge.principals import Identity

if TYPE_CHECKING:
    from toolweave._temporal.client import Runs

NO_SUCH_RUN = "There is no such run, or it is not yours to see"
PAST_TENSE = {"approve": "approved", "deny": "denied", "retry": "run again", "resolve": "marked as done"}

# How long a decision waits for a run that someone else has, and a page for the runs that it set going.
_CLAIM_SECONDS, _OUTCOME_SECONDS = 5.0, 2.0
_POLL_SECONDS = 0.25
_RUNS_AT_ONCE = 16

_logger = logging.getLogger("toolweave.console")


class Notice(NamedTuple):
    """Tells a reviewer what came of an action."""

    kind: Literal["done", "refused"]
    text: str
    key: RunKey | None = None


class Wish(NamedTuple):
    """A decision on the request that a page showed."""

    choice: Choice
    decision: Decision
    makes_known: bool = False


class Actions:
    """Carries out reviewers' actions. A run goes on in this engine, or on a worker if there is a Temporal client."""

    def __init__(self, engine: Engine, survey: Survey, temporal: "Runs | None", deps: Any) -> None:
        self._engine, self._survey, self._temporal, self._deps = engine, survey, temporal, deps
        self._places = asyncio.Semaphore(_RUNS_AT_ONCE)
        self._tasks: dict[asyncio.Task[Notice | None], RunKey] = {}
        self._is_draining = False
        # Why a run could not go on, the last time that it was tried here.
        self.problems: dict[RunKey, str] = {}

    def is_going_on(self, key: RunKey) -> bool:
        return key in self._tasks.values()

    async def decide(self, reviewer: Reviewer, wishes: Sequence[Wish]) -> list[Notice]:
        """Record each decision whose request still waits as it was shown, and have those runs go on."""
        by_run: dict[RunKey, dict[str, Wish]] = {}
        for wish in wishes:
            by_run.setdefault(wish.choice.key, {})[wish.choice.call] = wish
        sessions: dict[str, asyncio.Task[SessionState]] = {}
        places, made, started = asyncio.Semaphore(_RUNS_AT_ONCE), Counter[str](), []

        async def decide_run(key: RunKey) -> list[Notice]:
            async with places:
                if key.session not in sessions:
                    sessions[key.session] = asyncio.Task(self._open(key.session))
                try:
                    session = await sessions[key.session]
                    decisions, refusals = await self._record(reviewer, session, key, by_run[key])
                except ToolweaveError as error:
                    return [_refusal(error, key)]
            made.update(decision.action for decision in decisions.values())
            if decisions:
                started.append(self._start(key, self._go_on(session, key)))
            return [Notice("refused", text, key) for text in refusals]

        refused = [notice for notices in await asyncio.gather(*map(decide_run, by_run)) for notice in notices]
        done = [Notice("done", f"{_calls(count)} {PAST_TENSE[action]}.") for action, count in made.items()]
        return [*done, *refused, *await _problems_of(started)]

    async def go_on(self, reviewer: Reviewer, key: RunKey) -> list[Notice]:
        """Have a run go on that was decided or interrupted."""
        session, _ = await self._find(reviewer, key)
        return await _problems_of([self._start(key, self._go_on(session, key))]) or [Notice("done", "The run goes on.")]

    def go_on_with_decided(self, keys: Iterable[RunKey]) -> None:
        """Take up runs whose console stopped between a decision and going on."""

        async def go_on(key: RunKey) -> None:
            await self._go_on(await self._open(key.session), key)

        for key in keys:
            if not self.is_going_on(key):
                self._start(key, go_on(key))

    async def apply(self, reviewer: Reviewer, key: RunKey, shown_hash: str) -> list[Notice]:
        """Apply the plan that a page showed, unless someone else has."""
        session, dry_run = await self._find(reviewer, key)
        applied = RunKey(key.session, applying_run_id(key.run))
        if not (dry_run.outcome and dry_run.outcome.hash == shown_hash):
            raise UsageError("The plan has changed since this page showed it, so it was not applied")
        runs, approval = RecordedRuns(session), reviewer.decides("approve")
        is_first = not (self.is_going_on(applied) or await runs.find(applied.run))
        if is_first and await _problems_of([self._start(applied, self._apply(session, applied, dry_run, approval))]):
            return [Notice("refused", f"The plan was not applied. {self.problems.pop(applied)}")]
        history = await runs.find(applied.run)
        plan = history and history.start_data.plan
        if is_first and not (plan and (plan.approval.by, plan.approval.reviewer) != (approval.by, approval.reviewer)):
            return [Notice("done", "The plan is approved, and its script runs for real.", applied if plan else None)]
        who = f" by {plan.approval.by}" if plan and plan.approval.by else ""
        return [Notice("refused", f"The plan was already applied{who}. It is not applied twice.", applied)]

    async def cancel(self, reviewer: Reviewer, key: RunKey, reason: str | None) -> list[Notice]:
        """End a run for good, wherever it is running, if storage can take it from there."""
        session, history = await self._find(reviewer, key)
        if history.status.is_final:
            raise UsageError(_ending_of(history))
        message = f"The run was cancelled by {reviewer.name}" + (f": {reason}" if reason else "")
        try:
            result = await RunManager(engine_state(self._engine)).cancel(key.run, session, message)
        except RunIsRunning:
            await session.storage.revoke(key.run)
            result = await RecordedRuns(session).cancel(key.run, _CLAIM_SECONDS, message)
        if not (result.error and result.error.message == message):
            raise UsageError(_ending_of(await RecordedRuns(session).history(key.run)))
        self.problems.pop(key, None)
        if self._temporal:
            # Its workflow finds that it has ended.
            with suppress(ToolweaveError):
                await self._temporal.decide(key.run, {}, session=key.session)
        return [Notice("done", "The run is cancelled. What it had already done stands.")]

    async def drain(self, seconds: float) -> None:
        """Start no further run, and wait up to `seconds` for those that are going on. The rest can go on later."""
        self._is_draining = True
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=seconds)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    async def _open(self, name: str) -> SessionState:
        session = SessionState(await self._survey.storage_of(name))
        if not await session.open_in_thread():
            raise UsageError(NO_SUCH_RUN)
        return session

    async def _find(self, reviewer: Reviewer, key: RunKey) -> tuple[SessionState, History]:
        session = await self._open(key.session)
        return session, await _visible_history(reviewer, session, key)

    async def _record(
        self, reviewer: Reviewer, session: SessionState, key: RunKey, wishes: Mapping[str, Wish]
    ) -> tuple[dict[str, Decision], list[str]]:
        """Write the decisions that count into one run's journal. Give those, and say why each other does not."""
        decisions: dict[str, Decision] = {}
        refusals: list[str] = []

        async def choose(history: History) -> dict[str, Decision]:
            decisions.clear()
            refusals[:] = await _judge(history, wishes, decisions)
            return decisions

        deadline = time.monotonic() + _CLAIM_SECONDS
        # Judged first with no claim, so that the loser of a race is told at once, while the winner's run goes on.
        while await choose(await _visible_history(reviewer, session, key)):
            try:
                await RecordedRuns(session).decide_by(key.run, choose)
                break
            except RunIsRunning:
                if time.monotonic() > deadline:
                    return {}, [*refusals, f"{_calls(len(decisions))} not decided, since the run is busy. Try again."]
        return decisions, refusals

    def _start(self, key: RunKey, work: Coroutine[Any, Any, object]) -> "asyncio.Task[Notice | None]":
        """Do work on a run in the background. Its task gives a notice if the run cannot go on."""

        async def run() -> Notice | None:
            self.problems.pop(key, None)
            try:
                async with self._places:
                    if self._is_draining:
                        raise UsageError("The console is shutting down")
                    await work
            except ToolweaveError as error:
                _logger.error("Run %s cannot go on: %s", key.run, error)
                self.problems[key] = _refusal(error, None).text
                return Notice("refused", f"The run cannot go on yet. {self.problems[key]}", key)
            finally:
                work.close()
            return None

        task = asyncio.Task(run())
        self._tasks[task] = key
        task.add_done_callback(self._tasks.pop)
        return task

    async def _go_on(self, session: SessionState, key: RunKey) -> None:
        if self._temporal:
            await self._temporal.decide(key.run, {}, session=key.session)
            return
        manager, access = self._manager_for(await RecordedRuns(session).history(key.run)), _as_owner(session)
        while True:
            # Whoever has the run may only be deciding, and then does not go on with it.
            with suppress(RunIsRunning):
                result = await manager.resume(key.run, access, decisions={}, deps=self._deps)
                break
            await asyncio.sleep(_POLL_SECONDS)
        # A replay that diverges records nothing, so nobody would learn of it.
        if result.error and (await RecordedRuns(session).history(key.run)).status.is_interrupted:
            raise StorageError(result.error.message)

    async def _apply(self, session: SessionState, key: RunKey, dry_run: History, approval: Decision) -> None:
        manager = self._manager_for(dry_run)
        if self._temporal:
            from toolweave._temporal.submissions import save_plan

            await save_plan(session, await manager.approved_plan(dry_run, session, approval), _CLAIM_SECONDS)
            await self._temporal.decide(key.run, {}, session=key.session)
        else:
            await manager.apply(dry_run.start.run_id, _as_owner(session), approval, deps=self._deps)

    def _manager_for(self, history: History) -> RunManager:
        engine = self._engine if self._engine.policy else copy.copy(self._engine)
        keep_to_policy_file(engine, history)
        return RunManager(engine_state(engine))


async def _visible_history(reviewer: Reviewer, session: SessionState, key: RunKey) -> History:
    check_run_id(key.run)
    history = await RecordedRuns(session).find(key.run)
    if not (history and is_visible(history.start_data.principal, reviewer.visible)):
        raise UsageError(NO_SUCH_RUN)
    return history


async def _judge(history: History, wishes: Mapping[str, Wish], decisions: dict[str, Decision]) -> list[str]:
    """Add the decisions that count to `decisions`, and say why each other does not."""
    requests, reasons, refusals = await request_ids(history), waiting_calls(history), Counter[str]()
    mask = await Mask.of(history) if any(wish.makes_known for wish in wishes.values()) else None
    for call_id, (choice, decision, makes_known) in wishes.items():
        if requests.get(call_id) != choice.request:
            refusals[_why_not_waiting(history, call_id, is_waiting=call_id in requests)] += 1
        elif refusal := _refusal_on(history, call_id, decision, ACTIONS[reasons[call_id]]):
            refusals[refusal] += 1
        elif makes_known and mask and decision.action == "approve":
            unknown = (await evidence_of(history, history.calls[call_id])).unknown
            decisions[call_id] = replace(decision, known=offered_as_known(unknown, mask))
        else:
            decisions[call_id] = decision
    return [f"{_calls(count)} not decided by you. {why}." for why, count in refusals.items()]


def _why_not_waiting(history: History, call_id: str, *, is_waiting: bool) -> str:
    call = history.calls.get(call_id)
    if call and call.decisions:
        last = call.decisions[-1]
        anew = ", and now waits for another decision" if is_waiting else ""
        return f"{call.record.tool} was already {PAST_TENSE[last.action]} by {last.by or 'the host'}{anew}"
    if history.status.is_final:
        return _ending_of(history)
    return "It has changed since the page showed it" if is_waiting else "It no longer waits"


def _refusal_on(history: History, call_id: str, decision: Decision, actions: Sequence[str]) -> str | None:
    call = history.calls[call_id]
    if decision.action not in actions:
        return (
            "It may already have happened, so it takes a decision of its own"
            if "retry" in actions
            else "It has not run"
        )
    if decision.action != "deny" and call.expires and call.expires <= time.time() * 1000:
        return "The request has expired, and can only be denied"
    hold, principal = call.hold, history.start_data.principal
    refusal = hold and refusal_of(decision, hold.reviewers, principal, Identity(hold.identity))
    return f"It is for another reviewer: {refusal}" if refusal else None


def _ending_of(history: History) -> str:
    error = history.outcome.line.error if history.outcome else None
    return error.message if error and history.status is RunStatus.CANCELLED else "The run has already ended"


async def _problems_of(tasks: Sequence["asyncio.Task[Notice | None]"]) -> list[Notice]:
    """Wait a moment for runs that were set going, and tell of those that could not go on."""
    done, _ = await asyncio.wait(tasks, timeout=_OUTCOME_SECONDS) if tasks else ((), ())
    return [notice for task in done if not task.cancelled() and (notice := task.result())]


def _refusal(error: ToolweaveError, key: RunKey | None) -> Notice:
    """Word an error for a reviewer. One of storage may name the host's files, and so goes only to the log."""
    if isinstance(error, UsageError):
        return Notice("refused", f"{error}.", None if str(error) == NO_SUCH_RUN else key)
    _logger.error("%s", error)
    return Notice("refused", "Something went wrong. The console's log has the cause.", key)


def _as_owner(session: SessionState) -> SessionAccess:
    return SessionAccess(session, session.principal)


def _calls(count: int) -> str:
    return "1 call was" if count == 1 else f"{count:,} calls were"
