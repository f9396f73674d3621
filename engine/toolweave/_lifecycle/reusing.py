"""Handing one run's writes to the corrected script that follows it."""

from toolweave._journal import records
from toolweave._journal.history import History
from toolweave._journal.recovery import effects_for_reuse
from toolweave._journal.writer import Journal
from toolweave._lifecycle.custody import take_known
from toolweave._runs.order import Inheritance
from toolweave._sessions.cursor import Cursor
from toolweave_bridge.errors import UsageError


async def inherit(cursor: Cursor, journal: Journal, heir: str, run_id: str) -> Inheritance:
    inheritance = await bequeath(cursor, heir, run_id)
    record(journal, inheritance)
    return inheritance


async def bequeath(cursor: Cursor, heir: str, run_id: str) -> Inheritance:
    """The earlier run is ended for good, since resuming it too would repeat what its heir writes."""
    if run_id == heir:
        raise UsageError(f"Run {run_id} cannot reuse itself")
    custody, history = await take_known(cursor, run_id)
    async with custody:
        await custody.seal(f"Run {heir} took the place of this run")
    return Inheritance(run_id, bytes.fromhex(history.seed), effects_for_reuse(history))


def record(journal: Journal, inheritance: Inheritance) -> None:
    """The results are copied, so that the heir outlives the earlier journal."""
    for effect in inheritance.effects:
        journal.write(records.Inherited(call=effect.call_id, tool=effect.tool, digest=effect.digest), effect.result)
        journal.flush_if_long()
    journal.write(records.Reuse(run_id=inheritance.run_id, seed=inheritance.seed.hex(), count=len(inheritance.effects)))


def recorded_inheritance(history: History) -> Inheritance | None:
    if not history.reused_run:
        return None
    return Inheritance(history.reused_run, bytes.fromhex(history.seed), history.inherited)
