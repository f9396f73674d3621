"""Starting a run, or finding that the session has seen it."""

import asyncio
import re
from contextlib import nullcontext, suppress

import msgspec

from toolweave._journal import records
from toolweave._journal.history import History
from toolweave._journal.recovery import tools_heard_from
from toolweave._journal.writer import clock_ms
from toolweave._lifecycle import reusing
from toolweave._lifecycle.attempts import attempt, new_run
from toolweave._lifecycle.custody import Custody, take_named, take_new
from toolweave._lifecycle.listings import MAX_INLINE_BYTES, keep_listing
from toolweave._lifecycle.recorded import still_running
from toolweave._lifecycle.resuming import Resumption, go_on
from toolweave._runs.order import Job, Order, Services
from toolweave._runs.result import RunResult
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.pipeline.guard import watched
from toolweave_bridge.pipeline.ledger import digest_of
from toolweave_bridge.values.encoding import decode
from toolweave_sandbox.paths import guest_fingerprint

# The list of tools is fixed as a script starts. A false match only makes it wait for servers that are connecting.
_LISTS_TOOLS = re.compile(r"ALL_TOOLS|\btools\b(?![.\[])")


async def start(
    services: Services, order: Order, *, is_named: bool, limits: Limits | None, reuse: str | None = None
) -> RunResult:
    """`limits` are those that the caller set for this run itself."""
    cursor, job = order.cursor, order.job
    if order.toolbox.all_sources and _LISTS_TOOLS.search(job.source or ""):
        with suppress(TimeoutError):
            await asyncio.wait_for(order.toolbox.settle(), order.limits.timeout)
    job.listing, job.names_like_mcp = order.toolbox.catalog.listing, order.toolbox.names_like_mcp
    if not cursor:
        run = new_run(services, order)
        return run.result(await run.finish())
    custody = await (
        take_named(cursor, order.run_id, order.limits.timeout) if is_named else take_new(cursor, order.run_id)
    )
    if not custody:
        return still_running(order.run_id)
    async with custody:
        if history := custody.history:
            check_same(job, history, order.call_id or order.run_id)
            # Its result may now reach another branch.
            await custody.branch(cursor.place).note_sources(watched(order.policies, tools_heard_from(history)))
            again = Resumption(reach=order.toolbox.reach, limits=limits, deps=order.deps, progress=order.progress)
            return await go_on(services, custody, history, again)
        async with nullcontext() if reuse is None else reusing.bequeath(cursor, order, reuse) as inheritance:
            await begin(custody, order, reuse)
            order.branch = custody.branch()
            if inheritance:
                order.inheritance = await reusing.take_on(custody, order, inheritance)
        return await attempt(services, order, custody)


async def begin(custody: Custody, order: Order, reuse: str | None) -> None:
    cursor, job = custody.cursor, order.job
    principal = None if order.principal is None else dict(order.principal)
    setting = records.Setting(
        source=job.source, tool=job.tool, inputs=msgspec.Raw(job.inputs), principal=principal, reach=order.toolbox.reach
    )
    if job.source is not None:
        if len(job.listing) > MAX_INLINE_BYTES:
            setting.tools_in = await keep_listing(cursor, job.listing)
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
