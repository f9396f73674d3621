"""Going on with a run that paused, crashed or met a limit, and replaying one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from toolweave._journal import records
from toolweave._journal.history import History
from toolweave._journal.recovery import pending_calls
from toolweave._journal.writer import clock_ms
from toolweave._lifecycle import reusing
from toolweave._lifecycle.attempts import attempt
from toolweave._lifecycle.custody import Custody, read_known, take_known
from toolweave._lifecycle.listings import listing_of
from toolweave._lifecycle.recorded import result_of
from toolweave._runs.order import Job, Order, Services, Watcher
from toolweave._runs.result import RunResult
from toolweave._runs.resumed import Replay
from toolweave._sessions.cursor import Cursor
from toolweave_bridge.catalog import Catalog, Reach
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.pipeline.decisions import ACTIONS, Decision
from toolweave_bridge.toolbox import Toolbox, Unavailable
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.checked import json_bytes
from toolweave_bridge.values.encoding import decode, mend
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


async def resume(services: Services, cursor: Cursor, run_id: str, given: Resumption) -> RunResult:
    custody, history = await take_known(cursor, run_id)
    async with custody:
        return await go_on(services, custody, history, given)


async def go_on(services: Services, custody: Custody, history: History, given: Resumption) -> RunResult:
    limits, decisions = overridden(history.limits, given.limits), _new_decisions(history, given.decisions)
    if not (decisions or _may_get_further(history, limits)):
        return result_of(history)
    if lower := [name for name in _REPLAYED_LIMITS if getattr(limits, name) < getattr(history.limits, name)]:
        raise UsageError(f"Run {history.start.run_id} cannot go on with less {' or '.join(lower)} than it had")
    # A run never reaches more than it did at first, nor more than its session does now.
    toolbox = services.toolbox_of(history.setting.principal).narrowed((*history.setting.reach, *given.reach))
    order = await _order_from(custody.cursor, history, toolbox, limits)
    order.deps, order.progress = given.deps, given.progress
    await _check_tools(toolbox, history, order.job)
    values = {i: json_bytes(d.value, "value") for i, d in decisions.items() if d.action == "resolve"}
    journal = custody.journal
    if history.start.reuse and not order.inheritance:
        order.inheritance = await reusing.inherit(custody.cursor, journal, order.run_id, history.start.reuse)
    journal.write(records.Resume(time=clock_ms(), guest=guest_fingerprint(), limits=vars(limits)))
    for call_id, decision in decisions.items():
        by, reason = decision.by and mend(decision.by), decision.reason and mend(decision.reason)
        line = records.Decided(call=call_id, action=decision.action, time=clock_ms(), by=by, reason=reason)
        journal.write(line, values.get(call_id))
        history.calls[call_id].decision = decision
    return await attempt(services, order, custody)


async def replay(services: Services, cursor: Cursor, run_id: str) -> RunResult:
    history = await read_known(cursor, run_id)
    if history.setting.source is None:
        return result_of(history)
    run = Replay(services, await _order_from(cursor, history, Toolbox(Catalog(())), history.limits), history)
    result = run.result(await run.finish())
    if result.status == "paused":
        result.pending = pending_calls(history)
    return result


async def _order_from(cursor: Cursor, history: History, toolbox: Toolbox, limits: Limits) -> Order:
    setting = history.setting
    job = Job(
        source=setting.source,
        tool=setting.tool,
        inputs=bytes(setting.inputs),
        store=bytes(setting.store),
        listing=await listing_of(cursor, setting),
        seed=bytes.fromhex(history.start.seed),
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
        inheritance=reusing.recorded_inheritance(history),
    )


def _may_get_further(history: History, limits: Limits) -> bool:
    if not history.ended:
        return True
    outcome = history.ended.outcome
    if outcome.final or not outcome.error:
        return False
    if outcome.error.kind in ("budget", "timeout"):
        return any(value > getattr(history.limits, name) for name, value in vars(limits).items())
    return True


def _new_decisions(history: History, decisions: Mapping[str, Decision]) -> dict[str, Decision]:
    """One that was already made is left out, so that a caller may retry."""
    if not decisions:
        return {}
    is_over = history.ended and history.ended.outcome.final
    pending, new = {} if is_over else {call.id: call for call in pending_calls(history)}, {}
    for call_id, decision in decisions.items():
        if call_id in pending:
            if decision.action not in (actions := ACTIONS[pending[call_id].reason]):
                raise UsageError(f"Call {call_id} takes one of {', '.join(actions)}, not {decision.action}")
            new[call_id] = decision
        elif call_id not in history.calls or history.calls[call_id].actions[-1:] != [decision.action]:
            waiting = f"These do: {', '.join(pending)}" if pending else "None does"
            raise UsageError(f"Call {call_id} of run {history.start.run_id} does not wait for a decision. {waiting}")
    return new


async def _check_tools(toolbox: Toolbox, history: History, job: Job) -> None:
    """Going on without its tools would fail the run for good, for what is only a forgotten option."""
    if job.source is None:
        needed = {call.record.tool for call in history.calls.values() if call.intents or call.record.read_only}
    else:
        named = {
            *re.findall(r"""\btools\s*[.\[]\W?([\w$]+)""", job.source),
            *(call.record.tool for call in history.calls.values()),
        }
        needed = named & {tool["name"] for tool in decode(job.listing)}
        needed |= {call.record.tool for call in history.calls.values() if call.intents and not call.parent}
    found = {name: await toolbox.find(name) for name in sorted(needed)}
    if missing := {name: why for name, why in found.items() if not isinstance(why, Tool)}:
        causes = "".join({f". {why}" for why in missing.values() if isinstance(why, Unavailable)})
        raise UsageError(f"Run {history.start.run_id} had tools that are not granted now: {', '.join(missing)}{causes}")
