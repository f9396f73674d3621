"""Making a later attempt at a run from its journal."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from toolweave._core.claimed_run import ClaimedRun, recorded_tool_list
from toolweave._core.commit import require_history
from toolweave._core.engine_state import EngineState, Runtime
from toolweave._core.modules import Modules
from toolweave._core.recorded import ONLY_DECIDED, new_decisions, result_of
from toolweave._core.registry import empty_toolbox, missing_tools
from toolweave._core.reuse import recorded_reuse, reuse_run
from toolweave._core.runner import Attempt, Startup
from toolweave._core.saved_scripts import SavedScript, parse_script
from toolweave._core.saved_work import SavedWork
from toolweave._core.spec import Job, RunSpec, ToolList, named_tools
from toolweave._journal import lines
from toolweave._journal.history import History
from toolweave._journal.past import PastCall
from toolweave._journal.recovery import (
    open_requests,
    tools_heard_from,
    unfinished_calls,
    waiting_calls,
    writes_for_resume,
)
from toolweave._journal.writer import clock_ms
from toolweave._results import RunEnd, RunResult, RunStatus
from toolweave._sessions.state import SessionState
from toolweave_bridge.catalog import SUBAGENT, AllowedTools
from toolweave_bridge.decisions import Decision
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.models import CLASSIFY, GENERATE_IMAGES
from toolweave_bridge.policy.policy import recorded_rules, tainting_tools
from toolweave_bridge.principals import Principal, is_equal
from toolweave_bridge.records import OutputCallback, ProgressCallback
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_bridge.values.encoding import decode, encode
from toolweave_sandbox.paths import guest_fingerprint

# The VM enforces these, so under lower ones it might not get as far as its journal.
_REPLAYED_LIMITS = ("fuel", "memory", "calls", "transfer")


@dataclass(frozen=True, slots=True, kw_only=True)
class ResumeOptions:
    """What the caller brings to a later attempt. All else comes from the journal."""

    principal: Principal
    allowed_tools: AllowedTools
    limits: Limits | None
    deps: Any
    progress: ProgressCallback | None
    on_output: OutputCallback | None
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    # The seconds spent waiting for the run's claim.
    waited: float = 0.0


async def next_attempt(
    engine: EngineState, runtime: Runtime, claimed: ClaimedRun, history: History, options: ResumeOptions
) -> Attempt | RunResult:
    """Record that the run goes on, and give its next attempt. If it cannot get further, give its result instead."""
    limits, decisions = overridden(history.limits, options.limits), new_decisions(history, options.decisions)
    if not (decisions or _may_get_further(history, limits, has_approver=bool(engine.approver))):
        return await result_of(history)
    if lower := [name for name in _REPLAYED_LIMITS if getattr(limits, name) < getattr(history.limits, name)]:
        raise UsageError(f"Run {claimed.run_id} cannot go on with less {' or '.join(lower)} than it had")

    first = history.start_data
    principal = principal_now(claimed.session, first.principal, options.principal)
    saved = await SavedWork.of(history) if history.has_nested else None
    registry = engine.registry.with_scripts(_recorded_scripts(saved, history)) if saved else engine.registry
    # A run may never use more tools than it could at first, nor more than its session allows now.
    toolbox = registry.toolbox_of(principal).narrowed((*first.allowed_tools, *options.allowed_tools))
    tool_list, past_writes = await recorded_tool_list(claimed.session, first), await writes_for_resume(history)
    needed = needed_tools(history, tool_list)
    if options.decisions and _lacks_subagents(toolbox, needed):
        # Only its agent has the models, and acts on the decisions when it next runs.
        for call_id, decision in decisions.items():
            claimed.journal.decided(call_id, decision)
        await claimed.journal.sync()
        result = await result_of(await require_history(claimed.session, claimed.run_id))
        result.text = ONLY_DECIDED
        return result
    startup = Startup(runtime, limits, options.waited)
    startup.claimed = claimed
    if toolbox.all_sources:
        async with claimed.journal.resting(), startup.wait():
            await check_tools(toolbox, history, needed)
    else:
        await check_tools(toolbox, history, needed)
    if startup.stopped:
        return await result_of(history, instead=RunEnd(startup.stopped))

    # The policy that the run began under holds for all of it, and the one now in force holds too.
    new_rules = engine.rules if engine.rules and engine.rules.hash != history.start.policy else None
    if not engine.rules and history.later_policy:
        new_rules = recorded_rules(await history.later_policy.load())
    first_rules = recorded_rules(bytes(first.policy)) if history.start.policy else None
    plan_rules = recorded_rules(bytes(first.plan.policy)) if first.plan and first.plan.policy else None
    spec = msgspec.structs.replace(
        _recorded_spec(claimed.session, history, toolbox),
        modules=Modules(first.modules, engine.modules.sources),
        has_nested_scripts=registry.has_nested_scripts,
        principal=principal,
        requester=engine.requester_after(first, principal),
        limits=limits,
        rule_sets=[rules for rules in (new_rules, first_rules, plan_rules) if rules],
        live_rules=engine.live_rules,
        plan=first.plan,
        hooks=engine.hooks,
        tool_settings=engine.tool_settings,
        approver=engine.approver,
        progress=options.progress,
        on_output=options.on_output,
        deps=options.deps,
    )
    branch, reused = claimed.branch(), recorded_reuse(history)
    if history.start.reuse and not reused:
        reused = await reuse_run(claimed, spec, branch, history.start.reuse)
    if spec.rule_sets:
        await branch.taint(tainting_tools(spec.rule_sets, tools_heard_from(history)))

    policy_hash = engine.rules.hash if engine.rules else None
    line = lines.Resume(time=clock_ms(), guest=guest_fingerprint(), limits=vars(limits), policy=policy_hash)
    line.policy_file = engine.rules.file_name if engine.rules else None
    line.principal = None if principal is first.principal else encode(principal).decode()
    claimed.journal.write(line, new_rules.json if new_rules and engine.rules else None)
    for call_id, decision in decisions.items():
        history.calls[call_id].decide(claimed.journal.decided(call_id, decision), decision.value)
    return Attempt(
        spec=spec,
        tool_list=tool_list,
        store=bytes(first.store),
        waited=startup.waited,
        branch=branch,
        claimed=claimed,
        reused=reused,
        history=history,
        earlier_output=await _earlier_output(history) if options.on_output else 0,
        past_writes=past_writes,
        open_requests=deque(await open_requests(history.script)),
        saved=saved,
    )


async def replay_attempt(session: SessionState, history: History) -> Attempt:
    """Give an attempt that has no tools and records nothing."""
    return Attempt(
        spec=_recorded_spec(session, history, empty_toolbox()),
        tool_list=await recorded_tool_list(session, history.start_data),
        store=bytes(history.start_data.store),
        reused=recorded_reuse(history),
        history=history,
        past_writes=await writes_for_resume(history),
        saved=await SavedWork.of(history) if history.has_nested else None,
    )


def _recorded_scripts(saved: SavedWork, history: History) -> list[SavedScript]:
    """Give the saved scripts that a run has called, as they were then."""
    with history.decoding():
        return [parse_script(name, data.text) for name, data in saved.scripts.items()]


def principal_now(session: SessionState, first: Principal, callers: Principal) -> Principal:
    """Give the principal that a run goes on with: the caller's, if both that and its first are the session owner's.

    An operator may start a run in anyone's session for someone else, and such a run keeps its principal.
    """
    has_changed = not is_equal(first, callers) and session.has_had(first) and session.has_had(callers)
    return callers if has_changed else first


def _recorded_spec(session: SessionState, history: History, toolbox: Toolbox) -> RunSpec:
    start, data = history.start, history.start_data
    return RunSpec(
        run_id=start.run_id,
        call_id=start.call_id,
        job=Job(code=data.code, tool=data.tool, inputs=bytes(data.inputs)),
        seed=bytes.fromhex(start.seed),
        is_dry_run=start.dry_run,
        has_timers=data.timers,
        mcp_errors=data.mcp_errors,
        modules=Modules(data.modules),
        older_level=data.level if data.level < lines.LEVEL else None,
        session=session,
        principal=data.principal,
        toolbox=toolbox,
        limits=history.limits,
    )


async def _earlier_output(history: History) -> int:
    """Count the items of output that the run's latest result had."""
    return len((await history.outcome_data(history.outcomes[-1])).output) if history.outcomes else 0


def _may_get_further(history: History, limits: Limits, *, has_approver: bool) -> bool:
    """Say whether an attempt that brings no decision could end otherwise than the last one did."""
    if history.status is RunStatus.PAUSED:
        # An approver may decide, and a request that has expired is denied.
        waiting = waiting_calls(history)
        asked = [history.calls[call] for call, reason in waiting.items() if reason == "approval"]
        return not waiting or any(has_approver or (call.expires and call.expires <= clock_ms()) for call in asked)
    if history.status is RunStatus.OVER_LIMIT:
        return any(value > getattr(history.limits, name) for name, value in vars(limits).items())
    return history.status.is_interrupted


async def check_tools(toolbox: Toolbox, history: History, needed: set[str]) -> None:
    """Raise `UsageError` if the `needed` tools, or those of the run's saved scripts, are not granted now.

    Going on without them would fail the run for good, for what is only a forgotten option.
    """
    if _lacks_subagents(toolbox, needed):
        raise UsageError(f"Run {history.start.run_id} has subagents. Continue its agent, or grant --subagent-model")
    for name in {call.record.tool for call in unfinished_calls(history.script)} & history.saved.keys():
        data = await history.saved_data(name)
        needed = needed | (named_tools(data.text) & _names_in(bytes(data.tools)))
    if missing := await missing_tools(toolbox, needed):
        raise UsageError(f"Run {history.start.run_id} had tools that are not granted now: {missing}")
    for call in unfinished_calls(history.script):
        if (backend := toolbox.backend_named(call.record.tool)) and backend.delegates and _has_begun(call):
            try:
                await backend.validator.validate(decode(await call.latest_arguments.load()), is_large=True)
            except InvalidArguments as error:
                raise UsageError(f"Run {history.start.run_id} had a model that is not granted now: {error}") from None


def _lacks_subagents(toolbox: Toolbox, needed: set[str]) -> bool:
    return SUBAGENT in needed and not toolbox.catalog.has_exact_name(SUBAGENT)


def needed_tools(history: History, tool_list: ToolList) -> set[str]:
    """Name the tools that the run had, and has called or may call. A name that never found a tool is left out."""
    calls, code = history.calls.values(), history.start_data.code
    if code is None:
        return {call.record.tool for call in calls if _has_begun(call) or call.record.read_only}
    named, listed = {*named_tools(code), *(call.record.tool for call in calls)}, _names_in(tool_list.json)
    begun = {call.record.tool for call in calls if _has_begun(call) and call.made_by}
    reads = {call.record.tool for call in calls if call.record.read_only}
    return (named & listed) | begun | (reads & {CLASSIFY, GENERATE_IMAGES})


def _names_in(tools: bytes) -> set[str]:
    return {tool["name"] for tool in decode(tools)}


def _has_begun(call: PastCall) -> bool:
    return bool(call.intents or call.script or call.subagent or call.held or call.record.status == "planned")
