"""Handing one run's writes to the corrected script that follows it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from toolweave._journal import records
from toolweave._journal.history import History
from toolweave._journal.outline import Outline
from toolweave._journal.reading import Held, Stored
from toolweave._journal.recovery import effects_for_reuse, tools_heard_from
from toolweave._lifecycle.commits import history_of
from toolweave._lifecycle.custody import Custody, check_run_id, take_known
from toolweave._runs.order import Inheritance, Order
from toolweave._sessions.cursor import Cursor
from toolweave._sessions.entries import REUSE_TYPE, custom
from toolweave_bridge.errors import UsageError
from toolweave_bridge.pipeline.guard import watched
from toolweave_bridge.pipeline.ledger import Effect
from toolweave_bridge.slicing import Pacer


async def inherit(custody: Custody, order: Order, run_id: str) -> Inheritance:
    async with bequeath(custody.cursor, order, run_id) as inheritance:
        return await take_on(custody, order, inheritance)


@asynccontextmanager
async def bequeath(cursor: Cursor, order: Order, run_id: str) -> AsyncIterator[Inheritance]:
    """The earlier run is ended for good, since resuming it too would repeat what its heir writes.

    A run that was reused before hands on what its latest heir has, which includes all of its own. That run stays
    claimed meanwhile, so that its journal cannot expire before the results have been copied.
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
                yield Inheritance(run_id, seed, await effects_for_reuse(history), tools_heard_from(history))
                return
        latest = later
    raise UsageError(f"Run {latest} cannot reuse itself")


async def _has_inherited(cursor: Cursor, run_id: str) -> bool:
    """One that crashed before it had recorded its inheritance made no call."""
    check_run_id(run_id)
    if run_id in cursor.tree.expired or await cursor.storage.is_claimed(run_id):
        return True
    history = await history_of(cursor, run_id, kind=Outline)
    return bool(history and history.reused_run)


async def take_on(custody: Custody, order: Order, inheritance: Inheritance) -> Inheritance:
    """Copy the results, so that the heir outlives the earlier journal. Give the inheritance with the copies."""
    await order.branch.note_sources(watched(order.policies, inheritance.sources))
    run_id, seed, effects, sources = inheritance
    copies, pacer = [], Pacer()
    for effect in effects:
        if pacer.must_wait:
            await pacer.wait()
        copies.append(await _copied(custody, order.run_id, effect))
    custody.journal.write(records.Reuse(run_id=run_id, seed=seed.hex(), count=len(effects), sources=list(sources)))
    # Whoever reuses the earlier run next must find this heir, even while it queues and holds no lock.
    await custody.journal.drain()
    await custody.journal.send()
    return inheritance._replace(effects=copies)


async def _copied(custody: Custody, heir: str, effect: Effect) -> Effect:
    journal, result = custody.journal, effect.result and await effect.result.load()
    line = records.Inherited(call=effect.call_id, tool=effect.tool, digest=effect.digest, beneath=effect.beneath)
    if not result or isinstance(effect.result, Held):
        journal.write(line, result or None)
        journal.flush_if_long()
        return effect
    sealed = await journal.write_long(line, [result])
    start = journal.size - sum(map(len, sealed.chunks[1:]))
    return effect._replace(result=Stored(custody.cursor.storage, heir, start, len(result), sealed.hasher, sealed.hash))


def recorded_inheritance(history: History) -> Inheritance | None:
    if not history.reused_run:
        return None
    return Inheritance(history.reused_run, bytes.fromhex(history.seed), history.inherited, history.inherited_sources)
