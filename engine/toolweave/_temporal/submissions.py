"""A script that waits for a worker. It lies beside its session's journals, so that Temporal carries only its id."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from toolweave._arguments import tool_patterns
from toolweave._core.recorded import RecordedRuns, check_is_retry
from toolweave._core.spec import Job, applying_run_id, script_job
from toolweave._journal.lines import AppliedPlan, Approval
from toolweave._results import RunResult
from toolweave._sessions.state import SessionState
from toolweave._storage.claims import require_claim
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.values.checked import json_object
from toolweave_bridge.values.encoding import decode, digest_of, encode

# A worker of an earlier release would run a plan's script without its plan, so it must refuse that version.
_VERSION, _VERSION_WITH_PLAN = 1, 2


class Submission(msgspec.Struct, kw_only=True):
    """A submitted script with its inputs and options, as it is stored."""

    version: int = _VERSION
    code: str
    inputs: dict[str, Any]
    # Only those that were set.
    limits: dict[str, Any] = {}
    tools: tuple[str, ...] | None = None
    dry_run: bool = False

    def as_job(self) -> Job:
        return Job(code=self.code, inputs=encode(self.inputs))


class PlanSubmission(Submission, kw_only=True):
    """The approval of a dry run's plan. The dry run's journal has the rest."""

    applies: str
    approval: Approval


def checked(
    code: object,
    *,
    inputs: Mapping[str, Any] | None,
    limits: Limits | None,
    tools: Iterable[str] | None = None,
    dry_run: bool,
) -> Submission:
    """Make a submission of what a caller gave, or raise `UsageError`."""
    # Only to check them.
    overridden(Limits(), limits)
    return Submission(
        code=_checked_code(code),
        inputs=json_object({} if inputs is None else inputs, "inputs"),
        limits=limits.model_dump(exclude_unset=True) if limits else {},
        tools=tool_patterns(tools),
        dry_run=bool(dry_run),
    )


def _checked_code(code: object) -> str:
    if not isinstance(code, str):
        raise UsageError(f"A script is a str, not a {type(code).__name__}")
    job = script_job(code)
    if job.fault:
        raise UsageError(job.fault.message)
    return job.code or ""


def journal_name_of(run_id: str) -> str:
    """Give the name under which a run's submission is stored."""
    return f"submitted.{run_id}"


async def save(session: SessionState, run_id: str, submission: Submission, seconds: float) -> None:
    """Store a submission for a worker to find. Saving the same again changes nothing, so a caller may retry."""
    if history := await RecordedRuns(session).find(run_id):
        check_is_retry(history, submission.as_job(), run_id, is_dry_run=submission.dry_run)
        if any(getattr(history.limits, name) != value for name, value in submission.limits.items()):
            raise UsageError(f"Run {run_id} has begun under other limits. `toolweave resume --limit` can raise them")
        return
    if run_id in session.tree.runs or run_id in session.header.parent_runs:
        raise UsageError(f"The session has seen the id {run_id}, and no longer has that run's journal")
    if not await _save_once(session, run_id, submission, seconds):
        raise UsageError(f"The session has seen the id {run_id} with another script, or other inputs or limits")


async def save_plan(session: SessionState, plan: AppliedPlan, seconds: float) -> None:
    """Store an approved plan for a worker to apply. Raise `UsageError` if someone else has approved it."""
    run_id = applying_run_id(plan.run_id)
    approved = PlanSubmission(
        version=_VERSION_WITH_PLAN, code="", inputs={}, applies=plan.run_id, approval=plan.approval
    )
    if not await _save_once(session, run_id, approved, seconds):
        first = await read(session, run_id)
        who = first.approval.by if isinstance(first, PlanSubmission) else None
        raise UsageError(f"It was already approved by {who or 'someone else'}, and waits for a worker")


async def _save_once(session: SessionState, run_id: str, submission: Submission, seconds: float) -> bool:
    """Store a submission unless the run has one, and say whether it now has this one."""
    claim = await require_claim(session.storage, journal_name_of(run_id), seconds)
    try:
        if claim.size:
            return digest_of(await _read_json(session, run_id, claim.size)) == digest_of(decode(encode(submission)))
        claim.append([encode(submission), b"\n"])
        await claim.sync()
        return True
    finally:
        await claim.close(is_finished=True)


async def _read_json(session: SessionState, run_id: str, size: int) -> Any:
    return decode(await session.storage.read_journal(journal_name_of(run_id), 0, size) or b"null")


async def read(session: SessionState, run_id: str) -> Submission | None:
    """Give the run's submission, or None if there is none or it is not yet whole."""
    content = await session.storage.read_journal(journal_name_of(run_id))
    if not content or not content.endswith(b"\n"):
        return None
    location = session.storage.journal_location(journal_name_of(run_id))
    try:
        submission = msgspec.json.decode(content, type=Submission)
        if submission.version == _VERSION_WITH_PLAN:
            return msgspec.json.decode(content, type=PlanSubmission)
    except msgspec.DecodeError as error:
        raise StorageError(f"{location} is damaged: {error}") from None
    if submission.version != _VERSION:
        raise StorageError(f"{location} has format version {submission.version}, not {_VERSION}. Upgrade Toolweave")
    return submission


async def discard(session: SessionState, run_id: str) -> None:
    """Remove a submission. Once the run has an outcome, its journal holds all of it."""
    await session.storage.remove_journal(journal_name_of(run_id))


async def cancel(session: SessionState, run_id: str, seconds: float) -> RunResult:
    """End a run for good, whether or not a worker has begun it. Whoever is running it gets `seconds` to stop."""
    runs = RecordedRuns(session)
    if submission := await read(session, run_id):
        await runs.prevent(
            run_id, submission.as_job(), Limits(**submission.limits), is_dry_run=submission.dry_run, seconds=seconds
        )
    result = await runs.cancel(run_id, seconds)
    await discard(session, run_id)
    return result
