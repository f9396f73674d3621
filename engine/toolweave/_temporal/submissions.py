"""A script that waits for a worker. It lies beside its session's journals, so that Temporal carries only its id."""

from typing import Any

import msgspec

from toolweave._core.recorded import RecordedRuns, check_is_retry
from toolweave._core.spec import Job
from toolweave._results import RunResult
from toolweave._sessions.state import SessionState
from toolweave._storage.claims import claim_within
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.values.encoding import decode, digest_of, encode

_VERSION = 1


class Submission(msgspec.Struct, kw_only=True):
    version: int = _VERSION
    code: str
    inputs: dict[str, Any]
    # Only those that were set.
    limits: dict[str, Any] = {}
    tools: tuple[str, ...] | None = None
    dry_run: bool = False

    def as_job(self) -> Job:
        return Job(code=self.code, inputs=encode(self.inputs))


def _name_of(run_id: str) -> str:
    return f"submitted.{run_id}"


async def keep(state: SessionState, run_id: str, submission: Submission, seconds: float) -> None:
    """Keeping the same again changes nothing, so a caller may retry."""
    if history := await RecordedRuns(state).find(run_id):
        check_is_retry(history, submission.as_job(), run_id, is_dry_run=submission.dry_run)
        if any(getattr(history.limits, name) != value for name, value in submission.limits.items()):
            raise UsageError(f"Run {run_id} has begun under other limits. `toolweave resume --limit` can raise them")
        return
    if run_id in state.tree.runs or run_id in state.header.parent_runs:
        raise UsageError(f"The session has seen the id {run_id}, and no longer has that run's journal")
    if not (log := await claim_within(state.storage, _name_of(run_id), seconds)):
        raise StorageError(f"Another process keeps {state.storage.journal_location(_name_of(run_id))} locked")
    try:
        if not log.size:
            log.append([encode(submission), b"\n"])
            await log.sync()
        elif digest_of(await _kept(state, run_id, log.size)) != digest_of(decode(encode(submission))):
            raise UsageError(f"The session has seen the id {run_id} with another script, or other inputs or limits")
    finally:
        await log.close(is_finished=True)


async def _kept(state: SessionState, run_id: str, size: int) -> Any:
    return decode(await state.storage.read_journal(_name_of(run_id), 0, size) or b"null")


async def read(state: SessionState, run_id: str) -> Submission | None:
    if not (content := await state.storage.read_journal(_name_of(run_id))) or not content.endswith(b"\n"):
        return None
    location = state.storage.journal_location(_name_of(run_id))
    try:
        submission = msgspec.json.decode(content, type=Submission)
    except msgspec.DecodeError as error:
        raise StorageError(f"{location} is damaged: {error}") from None
    if submission.version != _VERSION:
        raise StorageError(f"{location} has format version {submission.version}, not {_VERSION}. Upgrade Toolweave")
    return submission


async def discard(state: SessionState, run_id: str) -> None:
    """Once the run has an outcome, its journal holds all of it."""
    await state.storage.remove_journal(_name_of(run_id))


async def cancel(state: SessionState, run_id: str, seconds: float) -> RunResult:
    """End a run for good, whether or not a worker has begun it. Whoever is running it gets `seconds` to stop."""
    runs = RecordedRuns(state)
    if kept := await read(state, run_id):
        await runs.prevent(run_id, kept.as_job(), Limits(**kept.limits), is_dry_run=kept.dry_run, seconds=seconds)
    result = await runs.cancel(run_id, seconds)
    await discard(state, run_id)
    return result
