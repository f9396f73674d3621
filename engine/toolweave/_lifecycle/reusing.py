"""Handing one run's writes to the corrected script that follows it."""

from toolweave._journal import records
from toolweave._journal.history import History
from toolweave._journal.recovery import effects_for_reuse
from toolweave._journal.writer import Journal
from toolweave._lifecycle.commits import parse
from toolweave._lifecycle.custody import check_run_id, take_known
from toolweave._runs.order import Inheritance
from toolweave._sessions.cursor import Cursor
from toolweave._sessions.entries import REUSE_TYPE, custom
from toolweave_bridge.errors import UsageError


async def inherit(cursor: Cursor, journal: Journal, heir: str, run_id: str) -> Inheritance:
    inheritance = await bequeath(cursor, heir, run_id)
    record(journal, inheritance)
    return inheritance


async def bequeath(cursor: Cursor, heir: str, run_id: str) -> Inheritance:
    """The earlier run is ended for good, since resuming it too would repeat what its heir writes.

    A run that was reused before hands on what its latest heir has, which includes all of its own.
    """
    latest, passed = run_id, {heir}
    while latest not in passed:
        passed.add(latest)
        custody, history = await take_known(cursor, latest)
        async with custody:
            await custody.seal(f"Run {heir} took the place of this run")
            later = cursor.tree.heirs.get(latest, heir)
            if later == heir or not await _has_inherited(cursor, later):
                await cursor.note(custom(REUSE_TYPE, {"runId": latest, "by": heir}))
                return Inheritance(run_id, bytes.fromhex(history.seed), effects_for_reuse(history))
        latest = later
    raise UsageError(f"Run {latest} cannot reuse itself")


async def _has_inherited(cursor: Cursor, run_id: str) -> bool:
    """One that crashed before it had recorded its inheritance made no call."""
    check_run_id(run_id)
    if run_id in cursor.tree.expired or await cursor.storage.is_claimed(run_id):
        return True
    history = parse(cursor, run_id, await cursor.storage.read_journal(run_id))
    return bool(history and history.reused_run)


def record(journal: Journal, inheritance: Inheritance) -> None:
    """The results are copied, so that the heir outlives the earlier journal."""
    for effect in inheritance.effects:
        line = records.Inherited(call=effect.call_id, tool=effect.tool, digest=effect.digest, beneath=effect.beneath)
        journal.write(line, effect.result)
        journal.flush_if_long()
    journal.write(records.Reuse(run_id=inheritance.run_id, seed=inheritance.seed.hex(), count=len(inheritance.effects)))


def recorded_inheritance(history: History) -> Inheritance | None:
    if not history.reused_run:
        return None
    return Inheritance(history.reused_run, bytes.fromhex(history.seed), history.inherited)
