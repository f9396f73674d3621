"""Starting a run, or finding that the session has seen it."""

import re
import time
from contextlib import nullcontext, suppress

import msgspec

from toolweave._journal import records
from toolweave._journal.history import History
from toolweave._journal.recovery import tools_heard_from
from toolweave._journal.writer import clock_ms
from toolweave._lifecycle import opening, reusing
from toolweave._lifecycle.attempts import attempt, new_run
from toolweave._lifecycle.custody import Custody, claim_named, take_claimed, take_new
from toolweave._lifecycle.listings import MAX_INLINE_BYTES, keep_listing
from toolweave._lifecycle.recorded import still_running
from toolweave._lifecycle.resuming import Resumption, go_on
from toolweave._lifecycle.waiting import Wait, seconds_left
from toolweave._runs.order import Job, Order, Services
from toolweave._runs.result import RunResult
from toolweave._sessions.cursor import Cursor
from toolweave._storage.interface import Overtaken
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.pipeline.guard import watched
from toolweave_bridge.pipeline.ledger import digest_of
from toolweave_bridge.values.encoding import decode
from toolweave_sandbox.paths import guest_fingerprint

# The list of tools is fixed as a script starts. A false match only makes it wait for servers that are connecting.
_LISTS_TOOLS = re.compile(r"ALL_TOOLS|\btools\b(?![.\[])")
# For the last try at a claim to be answered, which tells a run that is going on from storage that hangs.
_LAST_TRY_SECONDS = 0.1


async def start(
    services: Services,
    order: Order,
    *,
    is_named: bool,
    limits: Limits | None,
    reuse: str | None = None,
    retain: float | None = None,
) -> RunResult:
    """Run it, or go on with the run that has its id. `limits` are those that the caller set for this run itself."""
    if not (cursor := order.cursor):
        await _list_tools(services, order)
        return await _run_unrecorded(services, order)
    if retain is not None:
        async with Wait(services, order, seconds_left(order)):
            await opening.tidy(cursor, retain)
    began = time.monotonic() - order.waited
    while custody := await _take(services, order, cursor, is_named=is_named):
        with suppress(Overtaken):
            async with custody:
                if custody.history:
                    return await _start_again(services, order, custody, custody.history, limits)
                return await _start_anew(services, order, custody, reuse)
        # Another process took the run while it queued here, so this call is now a retry.
        is_named, order.journal, order.inheritance, order.waited = True, None, None, time.monotonic() - began
    return await _run_unrecorded(services, order) if order.stopped else still_running(order.run_id)


async def _run_unrecorded(services: Services, order: Order) -> RunResult:
    run = new_run(services, order)
    return await run.result(await run.finish())


async def _take(services: Services, order: Order, cursor: Cursor, *, is_named: bool) -> Custody | None:
    """Claim the run. Give None if it was stopped, or if someone else has it until its timeout."""
    log = None
    if not order.stopped:
        async with Wait(services, order, seconds_left(order) + _LAST_TRY_SECONDS):
            if not is_named:
                return await take_new(cursor, order.run_id)
            log = await claim_named(cursor, order.run_id, order.limits.timeout - order.waited)
    # Reading is no wait: a retry gets the result of a long run, however short its own timeout.
    return await take_claimed(cursor, order.run_id, log) if log else None


async def _start_again(
    services: Services, order: Order, custody: Custody, history: History, limits: Limits | None
) -> RunResult:
    check_same(order.job, history, order.call_id or order.run_id)
    # Its result may now reach another branch.
    await custody.branch(custody.cursor.place).note_sources(watched(order.policies, tools_heard_from(history)))
    again = Resumption(
        reach=order.toolbox.reach, limits=limits, deps=order.deps, progress=order.progress, waited=order.waited
    )
    return await go_on(services, custody, history, again)


async def _start_anew(services: Services, order: Order, custody: Custody, reuse: str | None) -> RunResult:
    cursor, order.journal = custody.cursor, custody.journal
    has_waited = await _list_tools(services, order)
    if order.stopped:
        reuse = None
    async with Wait(services, order, seconds_left(order)):
        if has_waited:
            await cursor.refresh()
        async with nullcontext() if reuse is None else reusing.bequeath(cursor, order, reuse) as inheritance:
            await begin(custody, order, reuse)
            order.branch = custody.branch()
            if inheritance:
                order.inheritance = await reusing.take_on(custody, order, inheritance)
    return await (attempt(services, order, custody) if custody.has_begun else _run_unrecorded(services, order))


async def _list_tools(services: Services, order: Order) -> bool:
    """Fix the tools that the script can list, and say whether servers had to be waited for."""
    job, toolbox = order.job, order.toolbox
    if must_wait := bool(toolbox.all_sources and _LISTS_TOOLS.search(job.source or "")):
        # Half of the time, so that one server that hangs does not fail a script that can do without it.
        wait = Wait(services, order, order.limits.timeout / 2 - order.waited, is_optional=True)
        async with order.journal.resting() if order.journal else nullcontext(), wait:
            await toolbox.settle()
    job.listing, job.names_like_mcp = toolbox.catalog.listing, toolbox.names_like_mcp
    return must_wait


async def begin(custody: Custody, order: Order, reuse: str | None) -> None:
    cursor, job = custody.cursor, order.job
    principal = None if order.principal is None else dict(order.principal)
    setting = records.Setting(
        source=job.source, tool=job.tool, inputs=msgspec.Raw(job.inputs), principal=principal, reach=order.toolbox.reach
    )
    if job.source is not None:
        if len(job.listing) > MAX_INLINE_BYTES:
            setting.tools_in = await keep_listing(cursor, job.listing, custody.journal)
        else:
            setting.tools = msgspec.Raw(job.listing)
        setting.timers, setting.names_like_mcp = job.has_timers, list(job.names_like_mcp)
        job.store = cursor.tree.store_at(cursor.leaf).json
        setting.store = msgspec.Raw(job.store)
    line = records.Start(
        version=records.VERSION,
        run_id=order.run_id,
        session=cursor.header.identity,
        entry=cursor.place.entry,
        position=cursor.place.position,
        time=clock_ms(),
        seed=job.seed.hex(),
        guest=guest_fingerprint(),
        limits=vars(order.limits),
        call_id=order.call_id,
        reuse=reuse,
        dry_run=job.is_dry_run,
    )
    for policy in order.policies:
        line.policy, setting.policy = policy._hash, msgspec.Raw(policy._json)
    custody.begin(line, setting)


def check_same(job: Job, history: History, name: str) -> None:
    setting = history.setting
    if (job.source, job.tool) != (setting.source, setting.tool):
        raise UsageError(f"The session has seen the id {name} with another script or tool")
    if job.is_dry_run != history.start.dry_run:
        raise UsageError(f"The session has seen the id {name} {'in' if history.start.dry_run else 'outside'} a dry run")
    if digest_of(decode(job.inputs)) != digest_of(decode(bytes(setting.inputs))):
        raise UsageError(f"The session has seen the id {name} with other {'arguments' if job.tool else 'inputs'}")
