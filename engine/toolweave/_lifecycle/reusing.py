"""Handing one run's writes to the corrected script that follows it."""

from toolweave._journal import records
from toolweave._journal.history import History
from toolweave._journal.recovery import effects_for_reuse, tools_heard_from
from toolweave._lifecycle.commits import parse
from toolweave._lifecycle.custody import Custody, check_run_id, take_known
from toolweave._runs.order import Inheritance, Order
from toolweave._sessions.cursor import Cursor
from toolweave._sessions.entries import REUSE_TYPE, custom
from toolweave_bridge.errors import UsageError
from toolweave_bridge.pipeline.guard import watched


async def inherit(custody: Custody, order: Order, run_id: str) -> Inheritance:
    inheritance = await bequeath(custody.cursor, order, run_id)
    await take_on(custody, order, inheritance)
    return inheritance


async def bequeath(cursor: Cursor, order: Order, run_id: str) -> Inheritance:
    """The earlier run is ended for good, since resuming it too would repeat what its heir writes.

    A run that was reused before hands on what its latest heir has, which includes all of its own.
    """
    heir, is_for_real = order.run_id, not order.job.is_dry_run
    latest, passed = run_id, {heir}
    while latest not in passed:
        passed.add(latest)
        custody, history = await take_known(cursor, latest)
        async with custody:
            if history.start.dry_run:
                raise UsageError(f"Run {latest} was a dry run, and has no writes to reuse")
            if is_for_real:
                await custody.seal(f"Run {heir} took the place of this run")
            later = cursor.tree.heirs.get(latest, heir)
            if later == heir or not await _has_inherited(cursor, later):
                if is_for_real:
                    await cursor.note(custom(REUSE_TYPE, {"runId": latest, "by": heir}), custody.journal.log)
                seed = bytes.fromhex(history.seed)
                return Inheritance(run_id, seed, effects_for_reuse(history), tools_heard_from(history))
        latest = later
    raise UsageError(f"Run {latest} cannot reuse itself")


async def _has_inherited(cursor: Cursor, run_id: str) -> bool:
    """One that crashed before it had recorded its inheritance made no call."""
    check_run_id(run_id)
    if run_id in cursor.tree.expired or await cursor.storage.is_claimed(run_id):
        return True
    history = parse(cursor, run_id, await cursor.storage.read_journal(run_id))
    return bool(history and history.reused_run)


async def take_on(custody: Custody, order: Order, inheritance: Inheritance) -> None:
    """The results are copied, so that the heir outlives the earlier journal."""
    await order.branch.note_sources(watched(order.policies, inheritance.sources))
    journal = custody.journal
    for effect in inheritance.effects:
        line = records.Inherited(call=effect.call_id, tool=effect.tool, digest=effect.digest, beneath=effect.beneath)
        journal.write(line, effect.result)
        journal.flush_if_long()
    run_id, seed, effects, sources = inheritance
    journal.write(records.Reuse(run_id=run_id, seed=seed.hex(), count=len(effects), sources=list(sources)))


def recorded_inheritance(history: History) -> Inheritance | None:
    if not history.reused_run:
        return None
    return Inheritance(history.reused_run, bytes.fromhex(history.seed), history.inherited, history.inherited_sources)
