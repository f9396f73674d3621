"""What can be done to a session's runs with no engine: looking at them, deciding their calls, and cancelling them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from hashlib import sha256

from toolweave._core.claimed_run import ClaimedRun, claim_begun_run, read_claimed_run, wait_for_claim
from toolweave._core.commit import find_history, is_finished, open_histories, require_history, run_journals
from toolweave._core.registry import empty_toolbox
from toolweave._core.spec import Job, RunSpec, ToolList
from toolweave._journal.history import History
from toolweave._journal.recovery import pending_calls, restore_budget, waiting_calls
from toolweave._model_text.result_text import Diagnosis, call_text, script_text
from toolweave._results import RunEnd, RunError, RunResult, RunStatus, Usage, spending, still_running
from toolweave._sessions.state import SessionState
from toolweave_bridge.decisions import ACTIONS, Decision
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.pipeline.state import Budget
from toolweave_bridge.policy.reviewers import refusal_of
from toolweave_bridge.principals import Identity
from toolweave_bridge.records import CallRecord
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.values.checked import json_bytes
from toolweave_bridge.values.encoding import decode, digest_of

CANCELLED = "The run was cancelled"
ONLY_DECIDED = "The decisions are recorded. The run has subagents, so it goes on when its agent does."


class RecordedRuns:
    """The runs of one session, as their journals have them. No script runs and no tool executes."""

    def __init__(self, session: SessionState) -> None:
        self._session = session

    async def ids(self) -> list[str]:
        """List the runs that have a journal."""
        return list(await run_journals(self._session))

    async def unfinished_ids(self) -> list[str]:
        """List the runs that have begun and that the session does not show as finished, without reading them."""
        sizes = {run_id: extent.size for run_id, extent in (await run_journals(self._session)).items()}
        return [run_id for run_id, size in sizes.items() if size and not is_finished(self._session, run_id, size)]

    async def history(self, run_id: str) -> History:
        """Read a run's journal. Raise `UsageError` if there is no such run."""
        return await require_history(self._session, run_id)

    async def find(self, run_id: str) -> History | None:
        """Read a run's journal, or give None if it has not begun."""
        return await find_history(self._session, run_id)

    async def is_running(self, run_id: str) -> bool:
        """Say whether some process has claimed the run."""
        return await self._session.storage.is_claimed(run_id)

    async def unfinished(self) -> list[RunResult]:
        """Give the runs that paused or crashed, oldest first."""
        return [await result_of(history) for history in await self.unfinished_histories()]

    async def unfinished_histories(self) -> list[History]:
        """Read the journals of those runs."""
        results, damage = [], []
        async for found in open_histories(self._session):
            if isinstance(found, StorageError):
                damage.append(found)
            elif found.is_unfinished:
                results.append(found)
        if damage:
            raise damage[0]
        return results

    async def decide(self, run_id: str, decisions: Mapping[str, Decision], seconds: float) -> None:
        """Leave decisions in the journal, for whoever resumes the run. One who has it now gets `seconds` to end."""
        if new_decisions(await self.history(run_id), decisions):
            await self.decide_by(run_id, lambda _: asyncio.sleep(0, decisions), seconds)

    async def decide_by(
        self, run_id: str, choose: Callable[[History], Awaitable[Mapping[str, Decision]]], seconds: float = 0.0
    ) -> None:
        """Do as `decide`, with decisions that are chosen while nobody else can add to the run."""
        claimed, history = await claim_begun_run(self._session, run_id, seconds)
        async with claimed:
            for call_id, decision in new_decisions(history, await choose(history)).items():
                claimed.journal.decided(call_id, decision)
            await claimed.journal.sync()

    async def cancel(self, run_id: str, seconds: float = 0.0, message: str = CANCELLED) -> RunResult:
        """End a run for good. Whoever is running it gets `seconds` to stop."""
        claimed, history = await claim_begun_run(self._session, run_id, seconds)
        async with claimed:
            return await end_for_good(claimed, history, message)

    async def prevent(self, run_id: str, job: Job, limits: Limits, *, is_dry_run: bool, seconds: float) -> None:
        """Record a run that has not begun as cancelled, so that it never will. One that has begun is left as it is."""
        session = self._session
        if not (claim := await wait_for_claim(session, run_id, seconds)):
            return
        async with await read_claimed_run(session, run_id, claim) as claimed:
            if claimed.history:
                return
            spec = RunSpec(
                run_id=run_id,
                job=job,
                is_dry_run=is_dry_run,
                principal=session.principal,
                # Allowed no tool, should anyone run it from its journal.
                toolbox=empty_toolbox().narrowed(((),)),
                limits=limits,
            )
            await claimed.begin(spec, ToolList())
            end, result = RunEnd(RunError("aborted", CANCELLED)), still_running(run_id)
            result.status, result.error, result.text = end.status, end.error, f"{CANCELLED} before it began."
            await claimed.record_outcome(result, end, for_good=True)


async def end_for_good(claimed: ClaimedRun, history: History, message: str) -> RunResult:
    """Record a run as cancelled, unless it can never go on anyway. Give its result."""
    if history.status.is_final:
        return await result_of(history)
    end = RunEnd(RunError("aborted", message))
    if not history.outcome:
        end.known = {
            authority: sorted(fingerprints) for authority, fingerprints in history.learned.items() if fingerprints
        }
    result = await result_of(history, instead=end)
    await claimed.record_outcome(result, end, for_good=True)
    return result


def new_decisions(history: History, decisions: Mapping[str, Decision]) -> dict[str, Decision]:
    """Check decisions against the calls that wait. Leave out those already made, so that a caller may retry."""
    if not decisions:
        return {}
    waiting = {} if history.status.is_final else waiting_calls(history)
    new = {}
    for call_id, decision in decisions.items():
        earlier = [decided.action for decided in history.calls[call_id].decisions] if call_id in history.calls else []
        is_repeat = decision.action == "approve" and "approve" in earlier and waiting.get(call_id) != "approval"
        if call_id in waiting and not is_repeat:
            if decision.action not in (actions := ACTIONS[waiting[call_id]]):
                raise UsageError(f"Call {call_id} takes one of {', '.join(actions)}, not {decision.action}")
            json_bytes(decision.value, "value")
            if hold := history.calls[call_id].hold:
                principal, identity = history.start_data.principal, Identity(hold.identity)
                if refusal := refusal_of(decision, hold.reviewers, principal, identity):
                    raise UsageError(f"Call {call_id} is for a reviewer to decide: {refusal}")
            new[call_id] = decision
        elif decision.action not in earlier:
            others = f"These do: {', '.join(waiting)}" if waiting else "None does"
            raise UsageError(f"Call {call_id} of run {history.start.run_id} does not wait for a decision. {others}")
    return new


async def request_ids(history: History) -> dict[str, str]:
    """Give, by call, an id for each request for a decision. A call that is asked about anew gets another.

    It covers the arguments, secret ones too. The run's seed keeps anyone from guessing those by it.
    """
    ids, pacer = {}, Pacer()
    for call_id, reason in ({} if history.status.is_final else waiting_calls(history)).items():
        if pacer.must_wait:
            await pacer.wait()
        call = history.calls[call_id]
        arguments = sha256(await call.latest_arguments.load()).hexdigest()
        asked_by = [call.hold.rule, call.hold.reviewers] if call.hold and reason == "approval" else None
        facts = [call_id, call.record.tool, arguments, reason, asked_by, call.intents, len(call.decisions)]
        ids[call_id] = digest_of([history.start.seed, history.start.session, *facts])[:24]
    return ids


def has_plan(run: History) -> bool:
    """Say whether a run is a dry run that has come to its end."""
    return bool(run.start.dry_run and run.outcome) and run.status not in (RunStatus.PAUSED, RunStatus.CANCELLED)


def writes_in_plan(records: Iterable[CallRecord]) -> list[CallRecord]:
    """List the calls that applying a dry run approves. A write that was too long to show whole is not one."""
    return [record for record in records if record.status == "planned" and isinstance(record.arguments, dict)]


def check_is_retry(history: History, job: Job, given_id: str, *, is_dry_run: bool) -> None:
    """Raise `UsageError` unless a job that came with a known id is the one that the id was first used for."""
    first, seen = history.start_data, f"The session has seen the id {given_id}"
    if (job.code, job.tool) != (first.code, first.tool):
        raise UsageError(f"{seen} with another script or tool")
    if is_dry_run != history.start.dry_run:
        raise UsageError(f"{seen} {'in' if history.start.dry_run else 'outside'} a dry run")
    if digest_of(decode(job.inputs)) != digest_of(decode(bytes(first.inputs))):
        raise UsageError(f"{seen} with other {'arguments' if job.tool else 'inputs'}")


async def result_of(history: History, *, instead: RunEnd | None = None) -> RunResult:
    """Give a run's result from its journal, or as it is if the run ends as `instead`. A crashed run is paused."""
    result = await _result_at_outcome(history) or _result_so_far(history)
    if instead or not history.outcome:
        end, tokens = instead or RunEnd(is_paused=True), history.limits.output_tokens
        result.status, result.error = end.status, end.error
        if history.start_data.code is None:
            result.text = call_text(end, result.calls, tokens, None)
        else:
            diagnosis = Diagnosis(code="", toolbox=empty_toolbox(), calls=result.calls)
            result.text = script_text(end, result.output, diagnosis, tokens, run_id=result.run_id, can_be_reused=True)
    if history.is_unfinished and not instead:
        result.pending = await pending_calls(history)
    return result


async def _result_at_outcome(history: History) -> RunResult | None:
    if not history.outcome:
        return None
    line, data = history.outcome.line, await history.outcome_data(history.outcome)
    with history.decoding():
        value = decode(bytes(data.value)) if data.value else None
    return RunResult(
        run_id=history.start.run_id,
        call_id=history.start.call_id,
        status=line.status,
        value=value,
        output=data.output,
        error=line.error,
        calls=data.calls,
        pending=[],
        usage=line.usage,
        text=data.text,
    )


def _result_so_far(history: History) -> RunResult:
    budget = Budget(history.limits)
    restore_budget(history, budget)
    return RunResult(
        run_id=history.start.run_id,
        call_id=history.start.call_id,
        status="paused",
        output=[],
        calls=[call.record for call in history.calls.values()],
        pending=[],
        usage=Usage(
            wall_ms=history.spent_ms,
            calls=budget.calls,
            bytes_in=budget.bytes_in,
            bytes_out=budget.bytes_out,
            **spending(history.totals),
        ),
        text="",
    )
