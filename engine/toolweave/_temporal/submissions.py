"""A script that waits for a worker. It lies beside its session's journals, so that Temporal carries only its id."""

from typing import Any

import msgspec

from toolweave._lifecycle import oversight, starting
from toolweave._lifecycle.commits import history_of
from toolweave._lifecycle.custody import take_named
from toolweave._lifecycle.oversight import CANCELLED
from toolweave._lifecycle.recorded import still_running
from toolweave._runs.order import Job, Order
from toolweave._runs.result import RunError, RunResult
from toolweave._runs.text import Ending
from toolweave._sessions.cursor import Cursor
from toolweave._storage.claims import claim_within
from toolweave_bridge.catalog import Catalog
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.pipeline.ledger import digest_of
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.values.encoding import decode, encode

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
        return Job(source=self.code, inputs=encode(self.inputs), is_dry_run=self.dry_run)


def _name_of(run_id: str) -> str:
    return f"submitted.{run_id}"


async def keep(cursor: Cursor, run_id: str, submission: Submission, seconds: float) -> None:
    """Keeping the same again changes nothing, so a caller may retry."""
    if history := await history_of(cursor, run_id):
        starting.check_same(submission.as_job(), history, run_id)
        if any(getattr(history.limits, name) != value for name, value in submission.limits.items()):
            raise UsageError(f"Run {run_id} has begun under other limits. `toolweave resume --limit` can raise them")
        return
    if run_id in cursor.tree.runs or run_id in cursor.header.parent_runs:
        raise UsageError(f"The session has seen the id {run_id}, and no longer has that run's journal")
    if not (log := await claim_within(cursor.storage, _name_of(run_id), seconds)):
        raise StorageError(f"Another process keeps {cursor.storage.journal_location(_name_of(run_id))} locked")
    try:
        if not log.size:
            log.append([encode(submission), b"\n"])
            await log.sync()
        elif digest_of(await _kept(cursor, run_id, log.size)) != digest_of(decode(encode(submission))):
            raise UsageError(f"The session has seen the id {run_id} with another script, or other inputs or limits")
    finally:
        await log.close(is_finished=True)


async def _kept(cursor: Cursor, run_id: str, size: int) -> Any:
    return decode(await cursor.storage.read_journal(_name_of(run_id), 0, size) or b"null")


async def read(cursor: Cursor, run_id: str) -> Submission | None:
    if not (content := await cursor.storage.read_journal(_name_of(run_id))) or not content.endswith(b"\n"):
        return None
    location = cursor.storage.journal_location(_name_of(run_id))
    try:
        submission = msgspec.json.decode(content, type=Submission)
    except msgspec.DecodeError as error:
        raise StorageError(f"{location} is damaged: {error}") from None
    if submission.version != _VERSION:
        raise StorageError(f"{location} has format version {submission.version}, not {_VERSION}. Upgrade Toolweave")
    return submission


async def discard(cursor: Cursor, run_id: str) -> None:
    """Once the run has an outcome, its journal holds all of it."""
    await cursor.storage.remove_journal(_name_of(run_id))


async def cancel(cursor: Cursor, run_id: str, seconds: float) -> RunResult:
    """Whoever has the run is waited for so long. One that no worker began gets a journal that reaches no tool."""
    if (kept := await read(cursor, run_id)) and (custody := await take_named(cursor, run_id, seconds)):
        async with custody:
            if not custody.history:
                job, toolbox = kept.as_job(), Toolbox(Catalog(())).narrowed(((),))
                order = Order(run_id=run_id, call_id=None, job=job, toolbox=toolbox, limits=Limits(**kept.limits))
                order.principal = cursor.header.principal
                await starting.begin(custody, order, None)
                await custody.conclude(_never_run(run_id), Ending(RunError("aborted", CANCELLED)), for_good=True)
    result = await oversight.seal(cursor, run_id, seconds)
    await discard(cursor, run_id)
    return result


def _never_run(run_id: str) -> RunResult:
    failed = {"status": "failed", "error": RunError("aborted", CANCELLED), "text": f"{CANCELLED} before it began."}
    return still_running(run_id).model_copy(update=failed)
