"""`Engine`, the public front: it checks its arguments and hands the work to a `RunManager`."""

import asyncio
import copy
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self

from toolweave._arguments import (
    allowed_by,
    check_callbacks,
    check_decisions,
    identity_by,
    owner_filter,
    required_walls,
    retention_seconds,
    rules_by,
)
from toolweave._core import overview, stored_sessions
from toolweave._core.engine_state import EngineState
from toolweave._core.manager import RunManager
from toolweave._core.modules import read_modules
from toolweave._core.overview import SessionSummary, WaitingCall
from toolweave._core.recorded import RecordedRuns
from toolweave._core.registry import ToolRegistry, workspace_at
from toolweave._core.saved_scripts import read_scripts
from toolweave._core.spec import call_job, check_run_id, run_id_of, script_job
from toolweave._core.stored_sessions import Finding
from toolweave._inspection import ScriptCheck, check_script
from toolweave._journal.history import History
from toolweave._model_text import prompts
from toolweave._results import RunResult
from toolweave._sessions.session import BaseSession, Session, SessionAccess, access_of, session_state
from toolweave._storage.locations import StrPath
from toolweave_bridge.decisions import Approver, Decision
from toolweave_bridge.discovery import lookups
from toolweave_bridge.errors import UsageError
from toolweave_bridge.hooks import Hooks
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.policy.policy import LiveRules, Policy
from toolweave_bridge.records import OutputCallback, ProgressCallback
from toolweave_bridge.sources import ServerStatus, status_of
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.context import ToolSettings
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.checked import json_object_bytes
from toolweave_bridge.values.encoding import to_valid_unicode
from toolweave_bridge.values.results import Encoder
from toolweave_mcp.callbacks import Answerer, CredentialSource
from toolweave_mcp.config.loading import McpConfig
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.results import McpErrors

if TYPE_CHECKING:
    from toolweave_bridge.models.provider import Provider

_DEFAULT_LIMITS = Limits()


class Engine:
    """Runs scripts and tool calls. Use it in `async with`. With no arguments it grants nothing."""

    def __init__(
        self,
        *,
        tools: Iterable[Tool] = (),
        models: Iterable["Provider"] = (),
        mcp: McpConfig = None,
        mcp_errors: McpErrors = "resolve",
        credentials: CredentialSource | None = None,
        on_question: Answerer | None = None,
        semantic: bool | StrPath = False,
        workspace: StrPath | None = None,
        shell: bool = False,
        hide_keys: bool = False,
        timers: bool = False,
        modules: Mapping[str, StrPath] | None = None,
        scripts: StrPath | None = None,
        skills: bool | StrPath | Iterable[StrPath] = False,
        protect: Iterable[StrPath] = (),
        policy: Policy | None = None,
        identity: Iterable[str] | None = None,
        approver: Approver | None = None,
        hooks: Hooks | None = None,
        encoder: Encoder | None = None,
        mask_errors: bool = False,
        drop_undeclared: bool = False,
        limits: Limits | None = None,
        max_workers: int = 256,
        require_walls: bool | Collection[str] = False,
        retain: float | timedelta | None = None,
    ) -> None:
        if not isinstance(tools, Iterable):
            raise UsageError("`tools` takes a list of tools")
        if not isinstance(hooks, Hooks | None):
            raise UsageError("`hooks` takes Hooks(before_call=..., after_call=...)")
        if not isinstance(max_workers, int) or max_workers < 1:
            raise UsageError("`max_workers` must be a whole number, at least 1")
        if not isinstance(workspace, str | os.PathLike | None):
            raise UsageError(f"`workspace` takes the path of a folder, not a {type(workspace).__name__}")
        if not (approver is None or callable(approver)):
            raise UsageError("`approver` takes a function of one ApprovalRequest")
        if mcp_errors not in ("resolve", "throw"):
            raise UsageError('`mcp_errors` is "resolve" or "throw"')
        check_callbacks(encoder=encoder)
        rules = rules_by(policy)
        server_pool = ServerPool(mcp, workspace=workspace, credentials=credentials, on_question=on_question)
        granted, saved = read_modules(modules), read_scripts(scripts)
        skill_tools, paths = list[Tool](), [*granted.paths, *saved.paths]
        if skills:
            from toolweave._instructions.skills import read_skills

            skill_tools, skill_folders = read_skills(skills, workspace)
            paths += skill_folders
        if paths and not isinstance(protect, str | os.PathLike):
            protect = [*protect, *paths]
        folder = workspace_at(workspace, shell, protect, server_pool, rules)
        own = [*tools, *(folder.tools(shell=shell, hide_keys=bool(hide_keys)) if folder else ()), *skill_tools]
        self._policy = policy
        self._state = EngineState(
            registry=ToolRegistry(own, saved.scripts, server_pool, models, semantic, rules, folder),
            limits=overridden(_DEFAULT_LIMITS, limits),
            live_rules=LiveRules(rules),
            identity=identity_by(identity),
            hooks=hooks or Hooks(),
            tool_settings=ToolSettings(encoder, bool(mask_errors), bool(drop_undeclared)),
            approver=approver,
            has_timers=bool(timers),
            mcp_errors=mcp_errors,
            modules=granted,
            max_workers=max_workers,
            required_walls=required_walls(require_walls),
            retain=retention_seconds(retain),
        )

    def __copy__(self) -> Self:
        """Give an engine that shares this one's workers and servers, and whose settings can change apart."""
        twin: Self = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._state = copy.copy(self._state)
        twin._state.live_rules = LiveRules(self._state.rules)
        return twin

    async def __aenter__(self) -> Self:
        await self._state.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._state.close()

    @property
    def policy(self) -> Policy | None:
        """The policy in force. Set it to change it: a run that has begun is then under both, and the stricter wins."""
        return self._policy

    @policy.setter
    def policy(self, policy: Policy | None) -> None:
        self._state.change_rules(rules_by(policy))
        self._policy = policy

    @property
    def walls(self) -> frozenset[str]:
        """What the operating system holds each worker to: `seccomp`, `landlock`, `no_new_privs`, `rlimits`, `job`."""
        return frozenset(self._state.require_open().pool.walls.names())

    async def session(
        self,
        location: StrPath | None = None,
        *,
        id: str | None = None,
        at: str | None = None,
        principal: Mapping[str, Any] | None = None,
        as_owner: bool = False,
        tools: Iterable[str] | None = None,
        limits: Limits | None = None,
    ) -> Session:
        """Open or make a session: in a file, in a folder under its `id`, or in memory.

        `at` is the entry to go on from. `tools` narrows its tools to these names or glob patterns. `as_owner` opens
        anyone's stored session, with the latest principal that it has recorded.
        """
        self._state.check_caller()
        allowed, owner = allowed_by(tools), self._state.identity.checked(principal)
        # Only to refuse bad limits now.
        self._state.limits_for(None, limits)
        if not as_owner:
            state = await stored_sessions.open_own(location, id, owner, self._state.identity)
        elif location is None or principal is not None:
            raise UsageError("`as_owner` needs the location of a stored session, and takes no `principal`")
        else:
            state = await stored_sessions.open_existing(location, id)
            owner = state.principal
        await stored_sessions.repair(state)
        if self._state.retain is not None:
            await stored_sessions.expire_journals_if_due(state, self._state.retain)
        if at is not None:
            state.move(at)
        return Session(SessionAccess(state, owner, allowed, limits))

    async def sessions(
        self, location: StrPath, *, principal: Mapping[str, Any] | EllipsisType | None = ..., limit: int | None = 100
    ) -> list[SessionSummary]:
        """List the newest sessions of a folder or database: everyone's, or with `principal` those that it can open."""
        self._state.check_caller()
        if limit is not None and (type(limit) is not int or limit < 1):
            raise UsageError("`limit` is a whole number of at least 1, or None for all sessions")
        return await overview.session_summaries(location, limit, owner_filter(principal, self._state.identity))

    async def waiting(
        self, location: StrPath, *, principal: Mapping[str, Any] | EllipsisType | None = ...
    ) -> list[WaitingCall]:
        """List the calls that wait for a decision in a folder or database, oldest first: everyone's, or one's."""
        self._state.check_caller()
        return await overview.waiting_calls(location, owner_filter(principal, self._state.identity))

    async def verify(self, session: BaseSession) -> list[Finding]:
        """Check each run's journal against its hashes and the session, and that no stored value is lost."""
        self._state.check_caller()
        return await stored_sessions.verify(session_state(session))

    async def check(
        self, code: str, *, session: BaseSession | None = None, tools: Iterable[str] | None = None
    ) -> ScriptCheck:
        """Find the tools that a script names and the policy's possible verdicts on each, without running it."""
        if not isinstance(code, str):
            raise UsageError(f"A script is a str, not a {type(code).__name__}")
        return await check_script(self._state, code, self._toolbox_for(session, tools))

    async def run(
        self,
        code: str,
        *,
        session: BaseSession | None = None,
        tools: Iterable[str] | None = None,
        limits: Limits | None = None,
        inputs: Mapping[str, Any] | None = None,
        deps: Any = None,
        run_id: str | None = None,
        reuse: str | None = None,
        dry_run: bool = False,
        progress: ProgressCallback | None = None,
        on_output: OutputCallback | None = None,
    ) -> RunResult:
        """Run a script. Its failure is a result; only the caller's mistakes raise."""
        if not isinstance(code, str):
            raise UsageError(f"A script is a str, not a {type(code).__name__}")
        if run_id is not None:
            check_run_id(run_id)
        if reuse is not None and session is None:
            raise UsageError("`reuse` needs the `session` of the earlier run")
        job = script_job(code, b"{}" if inputs is None else json_object_bytes(inputs, "inputs"))
        check_callbacks(progress=progress, on_output=on_output)
        return await RunManager(self._state).start(
            job,
            _optional(session),
            run_id=run_id,
            allowed_tools=allowed_by(tools),
            limits=limits,
            deps=deps,
            progress=progress,
            on_output=on_output,
            is_dry_run=bool(dry_run),
            reuse=reuse,
        )

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        session: BaseSession | None = None,
        tools: Iterable[str] | None = None,
        limits: Limits | None = None,
        deps: Any = None,
        call_id: str | None = None,
        dry_run: bool = False,
        progress: ProgressCallback | None = None,
        on_output: OutputCallback | None = None,
    ) -> RunResult:
        """Run any call that a model made, `codemode` included. The model's mistakes are results."""
        if not isinstance(name, str) or not isinstance(call_id, str | None):
            raise UsageError("A call's name and id are strings")
        call_id = to_valid_unicode(call_id) if call_id else None
        check_callbacks(progress=progress, on_output=on_output)
        return await RunManager(self._state).start(
            call_job(name, arguments),
            _optional(session),
            run_id=run_id_of(call_id) if call_id else None,
            call_id=call_id,
            allowed_tools=allowed_by(tools),
            limits=limits,
            deps=deps,
            progress=progress,
            on_output=on_output,
            is_dry_run=bool(dry_run),
        )

    async def resume(
        self,
        run_id: str,
        *,
        session: BaseSession,
        decisions: Mapping[str, Decision] | None = None,
        limits: Limits | None = None,
        deps: Any = None,
        progress: ProgressCallback | None = None,
        on_output: OutputCallback | None = None,
    ) -> RunResult:
        """Go on with a run that paused, crashed or met a limit. One that cannot get further gives its result again."""
        access, decisions = access_of(session), {} if decisions is None else decisions
        check_callbacks(progress=progress, on_output=on_output)
        check_decisions(decisions)
        return await RunManager(self._state).resume(
            run_id, access, decisions=decisions, limits=limits, deps=deps, progress=progress, on_output=on_output
        )

    async def apply(
        self,
        dry_run_id: str,
        *,
        session: BaseSession,
        by: str | None = None,
        reviewer: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        deps: Any = None,
        progress: ProgressCallback | None = None,
        on_output: OutputCallback | None = None,
    ) -> RunResult:
        """Approve a dry run's writes, and run its script for real. Applying it again gives that same run."""
        access, approval = access_of(session), Decision("approve", by=by, reviewer=reviewer)
        check_callbacks(progress=progress, on_output=on_output)
        check_decisions({dry_run_id: approval})
        return await RunManager(self._state).apply(
            dry_run_id, access, approval, limits=limits, deps=deps, progress=progress, on_output=on_output
        )

    async def replay(self, run_id: str, *, session: BaseSession) -> RunResult:
        """Run a script again from its journal. No tool executes, and nothing is stored."""
        return await RunManager(self._state).replay(run_id, session_state(session))

    async def unfinished(self, session: BaseSession) -> list[RunResult]:
        """Give the runs that paused or crashed, oldest first."""
        self._state.check_caller()
        return await RecordedRuns(session_state(session)).unfinished()

    async def cancel(self, run_id: str, *, session: BaseSession) -> RunResult:
        """End a run for good. Its finished writes stand."""
        return await RunManager(self._state).cancel(run_id, session_state(session))

    async def definitions(
        self, session: BaseSession | None = None, *, tools: Iterable[str] | None = None
    ) -> list[dict[str, Any]]:
        """Give the tools to declare to a model, each with `name`, `description` and `input_schema`."""
        toolbox, loaded = self._toolbox_for(session, tools), []
        if session:
            await (state := session_state(session)).refresh()
            loaded = state.tree.loaded_at(state.leaf)
        return await prompts.definitions(toolbox, loaded, self._state)

    async def instructions(self, session: BaseSession | None = None, *, tools: Iterable[str] | None = None) -> str:
        """Give a section for the system prompt."""
        return await prompts.instructions(self._toolbox_for(session, tools), self._state.limits_for(_optional(session)))

    async def search(
        self, query: str, *, limit: int = 8, session: BaseSession | None = None, tools: Iterable[str] | None = None
    ) -> list[Tool]:
        """Give the tools that best match a description, best first."""
        if not (isinstance(query, str) and isinstance(limit, int) and limit > 0):
            raise UsageError("`search` takes a query as text, and a `limit` of at least 1")
        matches = await lookups.search(self._toolbox_for(session, tools), to_valid_unicode(query), limit)
        return [match.tool for match in matches]

    async def servers(self, session: BaseSession | None = None) -> list[ServerStatus]:
        """Connect to each MCP server and load each API, if need be, and tell how they stand."""
        toolbox = self._toolbox_for(session)
        self._state.require_open()
        return await asyncio.gather(*map(status_of, toolbox.all_sources))

    def _toolbox_for(self, session: BaseSession | None, tools: Iterable[str] | None = None) -> Toolbox:
        self._state.check_caller()
        return self._state.toolbox_for(_optional(session), allowed_by(tools))


def engine_state(engine: Engine) -> EngineState:
    """Give the inside of an engine, from which a front end makes its `RunManager`."""
    return engine._state  # noqa: SLF001 (a public member would be promised for good)


def engine_view(engine: Engine, *, tools: Iterable[Tool] = (), approver: Approver | None = None) -> Engine:
    """Give the same open engine, with more tools, or with an approver if it has none."""
    view = copy.copy(engine)
    engine_state(view).live_rules = engine_state(engine).live_rules
    engine_state(view).extend(tools, approver)
    return view


def keep_to_policy_file(engine: Engine, history: History) -> None:
    """Put an engine that has no policy under the file that a run was last under, as that file is now."""
    if engine.policy or not (path := history.policy_file):
        return
    if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises where a folder cannot be read)
        engine.policy = Policy.load(path)
    else:
        warnings.warn(f"{path!r} is gone, so only the policy in the run's journal holds. Pass --policy", stacklevel=1)


def _optional(session: BaseSession | None) -> SessionAccess | None:
    return None if session is None else access_of(session)
