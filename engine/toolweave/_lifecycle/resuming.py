"""Going on with a run that paused, crashed or met a limit, and replaying one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from toolweave._journal import records
from toolweave._journal.history import History
from toolweave._journal.recovery import (
    effects_for_resume,
    open_requests,
    pending_calls,
    tools_heard_from,
    waiting_calls,
)
from toolweave._journal.writer import clock_ms
from toolweave._lifecycle import reusing
from toolweave._lifecycle.attempts import attempt
from toolweave._lifecycle.custody import Custody, read_known, take_known
from toolweave._lifecycle.listings import listing_of
from toolweave._lifecycle.recorded import result_of
from toolweave._lifecycle.waiting import Wait, seconds_left
from toolweave._runs.order import Job, Order, Services, Watcher
from toolweave._runs.result import RunResult
from toolweave._runs.resumed import Replay
from toolweave._runs.text import Ending
from toolweave._sessions.cursor import Cursor
from toolweave._storage.interface import Overtaken
from toolweave_bridge.catalog import Catalog, Reach
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.models import CLASSIFY, GENERATE_IMAGES
from toolweave_bridge.pipeline.decisions import ACTIONS, Decision
from toolweave_bridge.pipeline.guard import watched
from toolweave_bridge.policy.policy import recorded_policy
from toolweave_bridge.toolbox import Toolbox, Unavailable
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.checked import json_bytes
from toolweave_bridge.values.encoding import decode
from toolweave_sandbox.paths import guest_fingerprint

# The VM enforces these, so under lower ones it might not get as far as its journal.
_REPLAYED_LIMITS = ("fuel", "memory", "calls", "transfer")


@dataclass(slots=True, kw_only=True)
class Resumption:
    """What the caller brings to a later attempt. All else comes from the journal."""

    reach: Reach
    limits: Limits | None
    deps: Any
    progress: Watcher | None
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    # The seconds spent waiting for the run's claim.
    waited: float = 0.0


async def resume(services: Services, cursor: Cursor, run_id: str, given: Resumption) -> RunResult:
    while True:
        custody, history = await take_known(cursor, run_id)
        # If another process took the run while it queued here, it is looked at afresh.
        with suppress(Overtaken):
            async with custody:
                return await go_on(services, custody, history, given)


async def go_on(services: Services, custody: Custody, history: History, given: Resumption) -> RunResult:
    limits, decisions = overridden(history.limits, given.limits), _new_decisions(history, given.decisions)
    if not (decisions or _may_get_further(history, limits, has_approver=bool(services.approver))):
        return await result_of(history)
    if lower := [name for name in _REPLAYED_LIMITS if getattr(limits, name) < getattr(history.limits, name)]:
        raise UsageError(f"Run {history.start.run_id} cannot go on with less {' or '.join(lower)} than it had")
    # A run never reaches more than it did at first, nor more than its session does now.
    toolbox = services.toolbox_of(history.setting.principal).narrowed((*history.setting.reach, *given.reach))
    order = await _order_from(custody.cursor, history, toolbox, limits)
    order.deps, order.progress, order.waited, order.journal = given.deps, given.progress, given.waited, custody.journal
    if toolbox.all_sources:
        async with custody.journal.resting(), Wait(services, order, seconds_left(order)):
            await _check_tools(toolbox, history, order.job)
    else:
        await _check_tools(toolbox, history, order.job)
    if order.stopped:
        return await result_of(history, instead=Ending(order.stopped))
    # The policy that the run began under holds for all of it, and the one now in force holds too.
    now = services.policy if services.policy and services.policy._hash != history.start.policy else None
    first = recorded_policy(bytes(history.setting.policy)) if history.start.policy else None
    order.policies = [policy for policy in (now, first) if policy]
    order.branch = custody.branch()
    if history.start.reuse and not order.inheritance:
        order.inheritance = await reusing.inherit(custody, order, history.start.reuse)
    if order.policies:
        await order.branch.note_sources(watched(order.policies, tools_heard_from(history)))
    line = records.Resume(time=clock_ms(), guest=guest_fingerprint(), limits=vars(limits))
    line.policy = services.policy._hash if services.policy else None
    custody.journal.write(line, now._json if now else None)
    for call_id, decision in decisions.items():
        history.calls[call_id].decide(custody.journal.decided(call_id, decision), decision.value)
    order.open_requests = await open_requests(history)
    return await attempt(services, order, custody)


async def record_decisions(cursor: Cursor, run_id: str, decisions: Mapping[str, Decision], seconds: float) -> None:
    """Leave them in the journal, for whoever goes on with the run. One who has it now is waited for so long."""
    if not _new_decisions(await read_known(cursor, run_id), decisions):
        return
    custody, history = await take_known(cursor, run_id, seconds)
    async with custody:
        for call_id, decision in _new_decisions(history, decisions).items():
            custody.journal.decided(call_id, decision)
        await custody.journal.sync()


async def replay(services: Services, cursor: Cursor, run_id: str) -> RunResult:
    history = await read_known(cursor, run_id)
    if history.setting.source is None:
        return await result_of(history)
    run = Replay(services, await _order_from(cursor, history, Toolbox(Catalog(())), history.limits), history)
    result = await run.result(await run.finish())
    if result.status == "paused":
        result.pending = await pending_calls(history)
    # The text also has hints from the tools' declarations, which a replay lacks.
    if history.ended and _told_by(recorded := await result_of(history)) == _told_by(result):
        result.text = recorded.text
    return result


def _told_by(result: RunResult) -> tuple[object, ...]:
    return result.status, result.error, result.value, result.output, [call.status for call in result.calls]


async def _order_from(cursor: Cursor, history: History, toolbox: Toolbox, limits: Limits) -> Order:
    setting = history.setting
    job = Job(
        source=setting.source,
        tool=setting.tool,
        inputs=bytes(setting.inputs),
        store=bytes(setting.store),
        listing=await listing_of(cursor, setting),
        names_like_mcp=setting.names_like_mcp,
        seed=bytes.fromhex(history.start.seed),
        is_dry_run=history.start.dry_run,
        has_timers=setting.timers,
    )
    return Order(
        run_id=history.start.run_id,
        call_id=history.start.call_id,
        job=job,
        toolbox=toolbox,
        limits=limits,
        principal=setting.principal,
        cursor=cursor,
        history=history,
        effects=await effects_for_resume(history),
        inheritance=reusing.recorded_inheritance(history),
    )


def _may_get_further(history: History, limits: Limits, *, has_approver: bool) -> bool:
    if not history.ended:
        return True
    outcome = history.ended.outcome
    if outcome.final:
        return False
    if not outcome.error:
        asked = [history.calls[call].expires for call, reason in waiting_calls(history).items() if reason == "approval"]
        return any(has_approver or (expiry and expiry <= clock_ms()) for expiry in asked)
    if outcome.error.kind in ("budget", "timeout"):
        return any(value > getattr(history.limits, name) for name, value in vars(limits).items())
    return True


def _new_decisions(history: History, decisions: Mapping[str, Decision]) -> dict[str, Decision]:
    """One that was already made is left out, so that a caller may retry."""
    if not decisions:
        return {}
    is_over = history.ended and history.ended.outcome.final
    pending, new = {} if is_over else waiting_calls(history), {}
    for call_id, decision in decisions.items():
        earlier = [decided.action for decided in history.calls[call_id].decisions] if call_id in history.calls else []
        if call_id in pending and not (decision.action == "approve" and "approve" in earlier):
            if decision.action not in (actions := ACTIONS[pending[call_id]]):
                raise UsageError(f"Call {call_id} takes one of {', '.join(actions)}, not {decision.action}")
            json_bytes(decision.value, "value")
            new[call_id] = decision
        elif decision.action not in earlier:
            waiting = f"These do: {', '.join(pending)}" if pending else "None does"
            raise UsageError(f"Call {call_id} of run {history.start.run_id} does not wait for a decision. {waiting}")
    return new


async def _check_tools(toolbox: Toolbox, history: History, job: Job) -> None:
    """Going on without its tools would fail the run for good, for what is only a forgotten option."""
    if job.source is None:
        needed = {c.record.tool for c in history.calls.values() if c.intents or c.held or c.record.read_only}
    else:
        named = {
            *re.findall(r"""\btools\s*[.\[]\W?([\w$]+)""", job.source),
            *(call.record.tool for call in history.calls.values()),
        }
        needed = named & {tool["name"] for tool in decode(job.listing)}
        needed |= {
            call.record.tool for call in history.calls.values() if (call.intents or call.held) and not call.parent
        }
        operations = (call.record for call in history.calls.values() if call.record.read_only)
        needed |= {record.tool for record in operations if record.tool in (CLASSIFY, GENERATE_IMAGES)}
    found = {name: await toolbox.find(name) for name in sorted(needed)}
    if missing := {name: why for name, why in found.items() if not isinstance(why, Tool)}:
        causes = "".join({f". {why}" for why in missing.values() if isinstance(why, Unavailable)})
        raise UsageError(f"Run {history.start.run_id} had tools that are not granted now: {', '.join(missing)}{causes}")
