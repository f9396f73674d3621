"""`RunManager`: the things that an engine can do to a run, and the way from each to an attempt."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

import msgspec

from toolweave._core.claimed_run import (
    ClaimedRun,
    claim_begun_run,
    claim_new_run,
    read_claimed_run,
    recorded_tool_list,
    wait_for_claim,
)
from toolweave._core.commit import find_history, require_history, run_entry_id
from toolweave._core.direct import DirectRunner
from toolweave._core.engine_state import EngineState, Runtime
from toolweave._core.plans import approved_plan, rules_to_apply_under
from toolweave._core.recorded import CANCELLED, RecordedRuns, check_is_retry, end_for_good, result_of
from toolweave._core.registry import empty_toolbox
from toolweave._core.replay import ReplayRunner, ResumeRunner
from toolweave._core.resume import ResumeOptions, check_tools, needed_tools, next_attempt, principal_now, replay_attempt
from toolweave._core.reuse import load_reusable, record_reuse
from toolweave._core.runner import ABANDONED, LEAST_WAIT_SECONDS, Attempt, Runner, Startup
from toolweave._core.saved_runner import host_nested_scripts
from toolweave._core.saved_scripts import SavedScript
from toolweave._core.script import ScriptRunner
from toolweave._core.spec import Job, RunSpec, ToolList, applying_run_id, may_list_tools, new_run_id
from toolweave._core.stored_sessions import expire_journals_if_due
from toolweave._journal.history import History
from toolweave._journal.lines import AppliedPlan
from toolweave._journal.recovery import pending_calls, tools_heard_from
from toolweave._results import RunEnd, RunError, RunResult, RunStatus, still_running
from toolweave._sessions.branch import carry_taint
from toolweave._sessions.session import SessionAccess
from toolweave._sessions.state import SessionState
from toolweave._storage.interface import ClaimLost
from toolweave_bridge.catalog import AllowedTools
from toolweave_bridge.decisions import Decision
from toolweave_bridge.errors import StorageError
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.policy.policy import tainting_tools
from toolweave_bridge.records import OutputCallback, ProgressCallback

if TYPE_CHECKING:
    from toolweave._core.recordings import Recording

# For the last try at a claim to be answered, which tells a run that is going on from storage that hangs.
_LAST_TRY_SECONDS = 0.1
# How long a cancelled run has to record its outcome and give up its claim.
_WIND_DOWN_SECONDS = 10.0


class _NothingToDecide(Exception):
    """An attempt paused only for subagents that waited for the workspace. That is free, so the next can begin."""


class RunManager:
    """Starts, resumes, applies, replays and cancels the runs of one engine. `RecordedRuns` needs no engine."""

    def __init__(self, engine: EngineState) -> None:
        self._engine = engine

    async def start(
        self,
        job: Job,
        session: SessionAccess | None,
        *,
        run_id: str | None = None,
        is_new: bool = False,
        call_id: str | None = None,
        allowed_tools: AllowedTools = (),
        limits: Limits | None = None,
        deps: Any = None,
        progress: ProgressCallback | None = None,
        on_output: OutputCallback | None = None,
        is_dry_run: bool = False,
        reuse: str | None = None,
    ) -> RunResult:
        """Run a job. If the session has seen its `run_id`, this is a retry, and goes on with that run.

        `is_new` says that the caller has just made up the id, so that no such run need be looked for.
        """
        runtime = self._engine.require_open()
        spec = self._new_spec(
            run_id or new_run_id(),
            job,
            session,
            allowed_tools,
            limits,
            call_id=call_id,
            is_dry_run=is_dry_run,
            progress=progress,
            on_output=on_output,
            deps=deps,
        )
        if job.fault:
            return await _new_runner(runtime, Attempt(spec=spec)).result(RunEnd(job.fault))
        startup = Startup(runtime, spec.limits)
        if not spec.session:
            tool_list, _ = await _list_tools(spec, startup)
            return await _run_unrecorded(spec, startup, tool_list)
        may_exist = run_id is not None and not is_new
        return await self._start_in_session(spec, spec.session, startup, may_exist, limits, reuse)

    async def resume(
        self,
        run_id: str,
        session: SessionAccess,
        *,
        decisions: Mapping[str, Decision],
        limits: Limits | None = None,
        deps: Any = None,
        progress: ProgressCallback | None = None,
        on_output: OutputCallback | None = None,
    ) -> RunResult:
        """Go on with a run that paused, crashed or met a limit. One that cannot get further gives its result again."""
        runtime = self._engine.require_open()
        options = ResumeOptions(
            principal=session.principal,
            allowed_tools=session.allowed_tools,
            limits=limits,
            deps=deps,
            progress=progress,
            on_output=on_output,
            decisions=decisions,
        )
        while True:
            claimed, history = await claim_begun_run(session.state, run_id)
            # If another process took the run while it queued here, it is looked at afresh.
            with suppress(ClaimLost, _NothingToDecide):
                async with claimed:
                    return await self._go_on(runtime, claimed, history, options)

    async def apply(
        self,
        dry_run_id: str,
        session: SessionAccess,
        approval: Decision,
        *,
        limits: Limits | None = None,
        deps: Any = None,
        progress: ProgressCallback | None = None,
        on_output: OutputCallback | None = None,
    ) -> RunResult:
        """Run a dry run's job for real, with its seed and limits. A second time, this is a retry of that run."""
        runtime, state = self._engine.require_open(), session.state
        dry_run = await require_history(state, dry_run_id)
        first, present = dry_run.start_data, self._engine.rules
        principal = principal_now(state, first.principal, session.principal)
        plan = await self.approved_plan(dry_run, state, approval)
        spec = msgspec.structs.replace(
            self._new_spec(
                applying_run_id(dry_run_id),
                Job(code=first.code, tool=first.tool, inputs=bytes(first.inputs)),
                session._replace(principal=principal),
                first.allowed_tools,
                overridden(dry_run.limits, limits),
                progress=progress,
                on_output=on_output,
                deps=deps,
            ),
            requester=self._engine.requester_after(first, principal),
            seed=bytes.fromhex(dry_run.seed),
            has_timers=first.timers,
            mcp_errors=first.mcp_errors,
            rule_sets=rules_to_apply_under(dry_run, present),
            plan=plan,
        )
        # A forgotten option must not use up the plan.
        await check_tools(spec.toolbox, dry_run, needed_tools(dry_run, await recorded_tool_list(state, first)))
        # The script may hold what its own branch had received.
        carried = state.tree.tainted_by.get(run_entry_id(dry_run.outcomes[-1]), frozenset())
        await carry_taint(state, carried, durable=True)
        startup, reuse = Startup(runtime, spec.limits), dry_run.start.reuse
        return await self._start_in_session(spec, state, startup, may_exist=True, own_limits=limits, reuse=reuse)

    async def approved_plan(self, dry_run: History, session: SessionState, approval: Decision) -> AppliedPlan:
        """Give a dry run's plan. Raise `UsageError` if it has none, or if this approval does not cover all of it."""
        identity = self._engine.requester_after(dry_run.start_data, session.principal).identity
        return await approved_plan(session, dry_run, approval, self._engine.rules, identity)

    async def replay(self, run_id: str, session: SessionState) -> RunResult:
        """Run a script again from its journal. No tool executes, and nothing is stored."""
        runtime = self._engine.require_open()
        history = await require_history(session, run_id)
        if history.start_data.code is None:
            return await result_of(history)
        runner = ReplayRunner(runtime, await replay_attempt(session, history))
        result = await runner.result(await runner.execute())
        if result.status == "paused":
            result.pending = await pending_calls(history)
        # The recorded text also has hints from the tools' declarations, which a replay lacks.
        if history.outcome and _facts_of(recorded := await result_of(history)) == _facts_of(result):
            result.text = recorded.text
        return result

    async def cancel(self, run_id: str, session: SessionState, message: str = CANCELLED) -> RunResult:
        """End a run for good. If it is going on in this engine, it is stopped first."""
        self._engine.check_caller()
        seconds, wanted = 0.0, (run_id, session.header.identity)
        for runner in self._engine.runtime.active if self._engine.runtime else ():
            if runner.claimed and (runner.claimed.run_id, runner.claimed.session.header.identity) == wanted:
                runner.claimed.cancelled_as = message
                runner.fail("aborted", message)
                seconds = _WIND_DOWN_SECONDS
        return await RecordedRuns(session).cancel(run_id, seconds, message)

    async def inspect(self, job: Job) -> RunResult:
        """Compile a script and do not run it. The result's value is its uses and calls of `tools`."""
        modules, toolbox = self._engine.modules, empty_toolbox()
        spec = RunSpec(run_id="check", job=job, is_inspection=True, modules=modules, toolbox=toolbox, limits=Limits())
        return await _run_unrecorded(spec, Startup(self._engine.require_open(), spec.limits), ToolList())

    async def test(self, script: SavedScript, recording: "Recording") -> str | None:
        """Run a saved script on a recording's answers, and tell the first difference. No tool executes."""
        from toolweave._core.recording_runner import first_difference

        return await first_difference(self._engine, script, recording)

    def _new_spec(
        self,
        run_id: str,
        job: Job,
        session: SessionAccess | None,
        allowed_tools: AllowedTools,
        limits: Limits | None,
        **others: Any,
    ) -> RunSpec:
        """Describe a new run of this engine. `others` are the members of `RunSpec` that its caller chooses."""
        engine = self._engine
        return RunSpec(
            run_id=run_id,
            job=job,
            has_timers=engine.has_timers,
            mcp_errors=engine.mcp_errors,
            modules=engine.modules,
            has_nested_scripts=engine.registry.has_nested_scripts,
            session=session.state if session and not job.fault else None,
            principal=session.principal if session else None,
            requester=engine.requester if session else None,
            toolbox=engine.toolbox_for(session, allowed_tools),
            limits=engine.limits_for(session, limits),
            rule_sets=[engine.rules] if engine.rules else (),
            live_rules=engine.live_rules,
            command=engine.command,
            hooks=engine.hooks,
            tool_settings=engine.tool_settings,
            approver=engine.approver,
            **others,
        )

    async def _start_in_session(
        self,
        spec: RunSpec,
        session: SessionState,
        startup: Startup,
        may_exist: bool,
        own_limits: Limits | None,
        reuse: str | None,
    ) -> RunResult:
        """Claim the run, and begin it or go on with it. `own_limits` are those that the caller set for this run."""
        if self._engine.retain is not None:
            async with startup.wait():
                await expire_journals_if_due(session, self._engine.retain)
        began = time.monotonic() - startup.waited
        while claimed := await _claim(spec, session, startup, may_exist=may_exist):
            try:
                async with claimed:
                    if claimed.history:
                        return await self._retry(spec, startup, claimed, claimed.history, own_limits)
                    return await _begin(spec, startup, claimed, reuse)
            except ClaimLost:
                # Another process took the run while it queued here.
                pass
            except _NothingToDecide:
                # The journal has the time so far.
                began = time.monotonic()
            # This call is now a retry.
            may_exist, startup.claimed, startup.waited = True, None, time.monotonic() - began
        return await _run_unrecorded(spec, startup, ToolList()) if startup.stopped else still_running(spec.run_id)

    async def _retry(
        self, spec: RunSpec, startup: Startup, claimed: ClaimedRun, history: History, own_limits: Limits | None
    ) -> RunResult:
        check_is_retry(history, spec.job, spec.call_id or spec.run_id, is_dry_run=spec.is_dry_run)
        # Its result may now reach another branch.
        await claimed.branch(claimed.session.place).taint(tainting_tools(spec.rule_sets, tools_heard_from(history)))
        options = ResumeOptions(
            principal=spec.principal,
            allowed_tools=spec.toolbox.allowed_tools,
            limits=own_limits,
            deps=spec.deps,
            progress=spec.progress,
            on_output=spec.on_output,
            waited=startup.waited,
        )
        return await self._go_on(startup.runtime, claimed, history, options)

    async def _go_on(
        self, runtime: Runtime, claimed: ClaimedRun, history: History, options: ResumeOptions
    ) -> RunResult:
        attempt = await next_attempt(self._engine, runtime, claimed, history, options)
        return await _run_recorded(runtime, attempt, claimed) if isinstance(attempt, Attempt) else attempt


async def _claim(spec: RunSpec, session: SessionState, startup: Startup, *, may_exist: bool) -> ClaimedRun | None:
    """Claim the run. Give None if it was stopped, or if someone else has it until its timeout."""
    claim = None
    if not startup.stopped:
        async with startup.wait(startup.seconds_left + _LAST_TRY_SECONDS):
            if not may_exist:
                return await claim_new_run(session, spec.run_id)
            claim = await wait_for_claim(session, spec.run_id, spec.limits.timeout - startup.waited)
    # Read outside the timeout, so that a retry with a short one still gets the result of a long run.
    return await read_claimed_run(session, spec.run_id, claim) if claim else None


async def _begin(spec: RunSpec, startup: Startup, claimed: ClaimedRun, reuse: str | None) -> RunResult:
    """Write the first line of a new run's journal, and make its first attempt."""
    startup.claimed = claimed
    tool_list, has_waited = await _list_tools(spec, startup)
    if startup.stopped:
        reuse = None
    store, branch, reused = b"{}", None, None
    async with startup.wait():
        if has_waited:
            await claimed.session.refresh()
        async with nullcontext() if reuse is None else load_reusable(claimed.session, spec, reuse) as reusable:
            store = await claimed.begin(spec, tool_list, reuse)
            branch = claimed.branch()
            if reusable:
                reused = await record_reuse(claimed, spec, branch, reusable)
    if not branch:
        return await _run_unrecorded(spec, startup, tool_list)
    attempt = Attempt(
        spec=spec,
        tool_list=tool_list,
        store=store,
        waited=startup.waited,
        stopped=startup.stopped,
        branch=branch,
        claimed=claimed,
        reused=reused,
    )
    return await _run_recorded(startup.runtime, attempt, claimed)


async def _list_tools(spec: RunSpec, startup: Startup) -> tuple[ToolList, bool]:
    """Give the tools that the script can list, and whether servers had to be waited for."""
    toolbox = spec.toolbox
    if must_wait := bool(toolbox.all_sources and may_list_tools(spec.job.code or "")):
        # Half of the time, so that one server that hangs does not fail a script that can do without it.
        wait = startup.wait(spec.limits.timeout / 2 - startup.waited, is_optional=True)
        async with startup.claimed.journal.resting() if startup.claimed else nullcontext(), wait:
            await toolbox.wait_for_tools()
    return ToolList(toolbox.catalog.all_tools_json, toolbox.names_like_mcp), must_wait


def _new_runner(runtime: Runtime, attempt: Attempt) -> Runner[Any]:
    kind = DirectRunner if attempt.spec.job.code is None else ResumeRunner if attempt.history else ScriptRunner
    runner: Runner[Any] = kind(runtime, attempt)
    if attempt.spec.has_nested_scripts:
        host_nested_scripts(runner)
    return runner


async def _run_unrecorded(spec: RunSpec, startup: Startup, tool_list: ToolList) -> RunResult:
    """Make an attempt that leaves no journal: the run has no session, or was stopped before it began."""
    attempt = Attempt(spec=spec, tool_list=tool_list, waited=startup.waited, stopped=startup.stopped)
    runner = _new_runner(startup.runtime, attempt)
    return await runner.result(await runner.execute())


async def _run_recorded(runtime: Runtime, attempt: Attempt, claimed: ClaimedRun) -> RunResult:
    """Make an attempt and record its outcome. Raise `ClaimLost` if another process took the run while it queued."""
    runner = _new_runner(runtime, attempt)
    try:
        end = await runner.execute()
        result = await runner.result(end)
    except asyncio.CancelledError:
        # Nobody gets this run's result, so if it may have written, it stays unfinished for someone to find.
        if not (claimed.journal.has_intents or attempt.history or attempt.reused):
            with suppress(StorageError):
                await claimed.record_outcome(await runner.result(ABANDONED), ABANDONED, seconds=LEAST_WAIT_SECONDS)
        raise
    if isinstance(claimed.journal.failure, ClaimLost):
        raise claimed.journal.failure
    if runner.is_replaying:
        return result
    try:
        seconds_left = attempt.spec.limits.timeout - result.usage.wall_ms / 1000
        await claimed.record_outcome(result, end, seconds=max(seconds_left, LEAST_WAIT_SECONDS))
        # Under this same claim, or someone who waits to resume the run could get it first.
        if claimed.cancelled_as and (history := await find_history(claimed.session, claimed.run_id)):
            await end_for_good(claimed, history, claimed.cancelled_as)
    except StorageError as error:
        return await runner.result(RunEnd(RunError("aborted", str(error))))
    is_unfinished = RunStatus.after(result.status, result.error).is_unfinished(result.calls)
    if is_unfinished and (history := await find_history(claimed.session, claimed.run_id)):
        result.pending = await pending_calls(history)
        if result.status == "paused" and history.has_nested and not result.pending:
            raise _NothingToDecide
    return result


def _facts_of(result: RunResult) -> tuple[object, ...]:
    """Give what a result's text is made from."""
    return result.status, result.error, result.value, result.output, [call.status for call in result.calls]
