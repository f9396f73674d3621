"""`Engine`: the tools, the workers, and every way to start a run."""

import asyncio
import copy
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Self

from toolweave import _prompts
from toolweave._arguments import (
    check_decisions,
    check_progress,
    check_session,
    required_walls,
    retention_seconds,
    tool_patterns,
)
from toolweave._grants import Grants, workspace_tools
from toolweave._lifecycle import opening, oversight, resuming, starting
from toolweave._lifecycle.attempts import new_run
from toolweave._lifecycle.custody import check_run_id
from toolweave._runs.jobs import Unfit, call_job, script_job
from toolweave._runs.order import Job, Order, Services, Watcher
from toolweave._runs.result import RunResult
from toolweave._runs.run import CLOSED
from toolweave._runs.text import Ending
from toolweave._sessions.session import Session
from toolweave._storage.locations import StrPath
from toolweave_bridge.discovery import lookups
from toolweave_bridge.errors import StartError, UsageError
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.pipeline.decisions import Approver, Decision
from toolweave_bridge.pipeline.hooks import Hooks
from toolweave_bridge.policy.policy import Policy
from toolweave_bridge.sources import ServerStatus, status_of
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.checked import json_object, json_object_bytes
from toolweave_bridge.values.encoding import mend
from toolweave_bridge.values.memory import HostMemory
from toolweave_mcp.callbacks import Answerer, CredentialSource
from toolweave_mcp.config.loading import McpConfig
from toolweave_mcp.hub import Hub
from toolweave_sandbox.host.pool import WorkerPool, wall_names
from toolweave_sandbox.host.supervision import SandboxUnavailable

if TYPE_CHECKING:
    from toolweave_bridge.models.provider import Provider

_DEFAULT_LIMITS = Limits()


def run_id_of(call_id: str) -> str:
    """A call's id may be any text, and a run's names a file."""
    return sha256(call_id.encode()).hexdigest()[:16]


class Engine:
    """Runs scripts and tool calls. Use it in `async with`. With no arguments it grants nothing."""

    def __init__(
        self,
        *,
        tools: Iterable[Tool] = (),
        models: Iterable["Provider"] = (),
        mcp: McpConfig = None,
        credentials: CredentialSource | None = None,
        on_question: Answerer | None = None,
        semantic: bool | StrPath = False,
        workspace: StrPath | None = None,
        shell: bool = False,
        timers: bool = False,
        protect: Iterable[StrPath] = (),
        policy: Policy | None = None,
        approver: Approver | None = None,
        hooks: Hooks | None = None,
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
        if not isinstance(policy, Policy | None):
            raise UsageError('`policy` takes a Policy, such as Policy.load("policy.toml")')
        if not (approver is None or callable(approver)):
            raise UsageError("`approver` takes a function of one ApprovalRequest")
        self._policy, self._approver, self._timers = policy, approver, bool(timers)
        hub = Hub(mcp, workspace=workspace, credentials=credentials, on_question=on_question)
        own = [*tools, *workspace_tools(workspace, shell, protect, hub, policy)]
        self._grants = Grants(own, hub, models, semantic, policy)
        self._hooks = hooks or Hooks()
        self._limits = overridden(_DEFAULT_LIMITS, limits)
        self._max_workers, self._required_walls = max_workers, required_walls(require_walls)
        self._retain = retention_seconds(retain)
        self._services: Services | None = None
        # The process and the event loop in which it was opened.
        self._home: tuple[int, asyncio.AbstractEventLoop] | None = None

    async def __aenter__(self) -> Self:
        if self._services:
            raise UsageError("This engine is already open")
        pool = WorkerPool(self._max_workers, self._required_walls)
        try:
            await self._grants.open()
            await pool.start()
        except BaseException as error:
            await asyncio.gather(pool.close(), self._grants.close())
            if isinstance(error, SandboxUnavailable):
                raise StartError(f"The sandbox could not start: {error}") from error
            raise
        self._home = os.getpid(), asyncio.get_running_loop()
        self._services = Services(
            pool=pool,
            memory=HostMemory(),
            hooks=self._hooks,
            policy=self._policy,
            approver=self._approver,
            toolbox_of=self._grants.toolbox_of,
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        # Once its loop has stopped, another loop may close it.
        if self._home and (self._home[0] != os.getpid() or self._home[1].is_running()):
            self._check_home()
        services, self._services, self._home = self._services, None, None
        if services:
            services.pool.is_closed = True
            for active in services.runs:
                active.fail("aborted", CLOSED)
            await asyncio.gather(services.pool.close(), self._grants.close())

    @property
    def walls(self) -> frozenset[str]:
        """What the operating system holds each worker to: `seccomp`, `landlock`, `no_new_privs` and `rlimits`."""
        return frozenset(wall_names(self._open_services().pool.walls))

    async def session(
        self,
        location: StrPath | None = None,
        *,
        id: str | None = None,
        at: str | None = None,
        principal: Mapping[str, Any] | None = None,
        tools: Iterable[str] | None = None,
        limits: Limits | None = None,
    ) -> Session:
        """Open or make a session: in a file, in a folder under its `id`, or in memory.

        `at` is the entry to go on from. `tools` narrows what it reaches to these names or glob patterns.
        """
        self._check_home()
        patterns, owner = tool_patterns(tools), None if principal is None else json_object(principal, "principal")
        overridden(self._limits, limits)
        cursor = await opening.open_own(location, id, owner)
        await opening.settle(cursor)
        if self._retain is not None:
            await opening.tidy(cursor, self._retain)
        if at is not None:
            cursor.move(at)
        return Session(cursor, owner, () if patterns is None else (patterns,), limits)

    async def run(
        self,
        code: str,
        *,
        session: Session | None = None,
        limits: Limits | None = None,
        inputs: Mapping[str, Any] | None = None,
        deps: Any = None,
        run_id: str | None = None,
        reuse: str | None = None,
        dry_run: bool = False,
        progress: Watcher | None = None,
    ) -> RunResult:
        """Run a script. Its failure is a result; only the caller's mistakes raise."""
        if not isinstance(code, str):
            raise UsageError(f"A script is a str, not a {type(code).__name__}")
        if run_id is not None:
            check_run_id(run_id)
        if reuse is not None and session is None:
            raise UsageError("`reuse` needs the `session` of the earlier run")
        job = partial(script_job, code, b"{}" if inputs is None else json_object_bytes(inputs, "inputs"))
        return await self._start(job, session, limits, deps, progress, run_id=run_id, dry_run=dry_run, reuse=reuse)

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        session: Session | None = None,
        limits: Limits | None = None,
        deps: Any = None,
        call_id: str | None = None,
        dry_run: bool = False,
        progress: Watcher | None = None,
    ) -> RunResult:
        """Run any call that a model made, `codemode` included. The model's mistakes are results."""
        if not isinstance(name, str) or not isinstance(call_id, str | None):
            raise UsageError("A call's name and id are strings")
        call_id = mend(call_id) if call_id else None
        run_id = call_id and run_id_of(call_id)
        job = partial(call_job, name, arguments)
        return await self._start(job, session, limits, deps, progress, run_id=run_id, dry_run=dry_run, call_id=call_id)

    async def resume(
        self,
        run_id: str,
        *,
        session: Session,
        decisions: Mapping[str, Decision] | None = None,
        limits: Limits | None = None,
        deps: Any = None,
        progress: Watcher | None = None,
    ) -> RunResult:
        """Go on with a run that paused, crashed or met a limit. One that cannot get further gives its result again."""
        check_session(session)
        check_progress(progress)
        check_decisions({} if decisions is None else decisions)
        given = resuming.Resumption(
            reach=session._reach, limits=limits, deps=deps, progress=progress, decisions=decisions or {}
        )
        return await resuming.resume(self._open_services(), session._cursor, run_id, given)

    async def replay(self, run_id: str, *, session: Session) -> RunResult:
        """Run a script again from its journal. No tool executes, and nothing is stored."""
        check_session(session)
        return await resuming.replay(self._open_services(), session._cursor, run_id)

    async def unfinished(self, session: Session) -> list[RunResult]:
        """Give the runs that paused or crashed, oldest first."""
        check_session(session)
        self._check_home()
        return await oversight.unfinished(session._cursor)

    async def cancel(self, run_id: str, *, session: Session) -> RunResult:
        """End a run for good. Its finished writes stand."""
        check_session(session)
        self._check_home()
        return await oversight.cancel(self._services, session._cursor, run_id)

    async def definitions(self, session: Session | None = None) -> list[dict[str, Any]]:
        """Give the tools to declare to a model, each with `name`, `description` and `input_schema`."""
        toolbox, _ = self._grant(session)
        if session:
            await session._cursor.refresh()
        return await _prompts.definitions(
            toolbox, session._tree.loaded_at(session.leaf) if session else (), self._timers
        )

    async def instructions(self, session: Session | None = None) -> str:
        """Give a section for the system prompt."""
        return await _prompts.instructions(*self._grant(session))

    async def search(self, query: str, *, limit: int = 8, session: Session | None = None) -> list[Tool]:
        """Give the tools that best match a description, best first."""
        if not (isinstance(query, str) and isinstance(limit, int) and limit > 0):
            raise UsageError("`search` takes a query as text, and a `limit` of at least 1")
        return list((await lookups.search(self._grant(session)[0], mend(query), limit)).values())

    async def servers(self, session: Session | None = None) -> list[ServerStatus]:
        """Connect to each MCP server that is not connected, and tell how they stand."""
        check_session(session, optional=True)
        toolbox = self._open_services().toolbox_of(session.principal if session else None)
        return await asyncio.gather(*map(status_of, toolbox.all_sources))

    def _view(self, *, tools: Iterable[Tool] = (), approver: Approver | None = None) -> Self:
        """The same open engine, with more tools, or with an approver if it has none."""
        view = copy.copy(self)
        view._grants = self._grants.extended(tools)
        view._services = replace(
            self._open_services(), toolbox_of=view._grants.toolbox_of, approver=self._approver or approver
        )
        return view

    def _open_services(self) -> Services:
        if not self._services:
            raise UsageError("The engine is not open. Use `async with Engine(...) as engine`")
        self._check_home()
        return self._services

    def _check_home(self) -> None:
        """Refuse use from a process or event loop in which the engine's workers and servers would never answer."""
        if not self._home:
            return
        process, loop = self._home
        if process != os.getpid():
            raise UsageError("This engine was opened before this process was forked. Open an engine in each process")
        # A thread with no loop can only read `walls`, which is harmless.
        if asyncio._get_running_loop() not in (loop, None):
            raise UsageError(
                "This engine was opened in another event loop. Open an engine in each loop, "
                "or hand the work to that one with asyncio.run_coroutine_threadsafe"
            )

    def _grant(self, session: Session | None) -> tuple[Toolbox, Limits]:
        check_session(session, optional=True)
        self._check_home()
        if not session:
            return self._grants.toolbox_of(None), self._limits
        toolbox = self._grants.toolbox_of(session.principal).narrowed(session._reach)
        return toolbox, overridden(self._limits, session._limits)

    async def _start(
        self,
        make_job: Callable[[], Job],
        session: Session | None,
        limits: Limits | None,
        deps: Any,
        progress: Watcher | None,
        *,
        run_id: str | None,
        dry_run: bool,
        call_id: str | None = None,
        reuse: str | None = None,
    ) -> RunResult:
        check_progress(progress)
        services, (toolbox, granted) = self._open_services(), self._grant(session)
        order = Order(
            run_id=run_id or os.urandom(8).hex(),
            call_id=call_id,
            job=Job(),
            toolbox=toolbox,
            limits=overridden(granted, limits),
            deps=deps,
            progress=progress,
            policies=[self._policy] if self._policy else (),
        )
        try:
            order.job = make_job()
            order.job.is_dry_run, order.job.has_timers = bool(dry_run), self._timers
        except Unfit as unfit:
            order.job = unfit.job
            return await new_run(services, order).result(Ending(unfit.error))
        if session:
            order.cursor, order.principal = session._cursor, session.principal
        return await starting.start(
            services, order, is_named=run_id is not None, limits=limits, reuse=reuse, retain=self._retain
        )


def run(
    code: str,
    *,
    tools: Iterable[Tool] = (),
    models: Iterable["Provider"] = (),
    mcp: McpConfig = None,
    workspace: StrPath | None = None,
    shell: bool = False,
    timers: bool = False,
    protect: Iterable[StrPath] = (),
    policy: Policy | None = None,
    approver: Approver | None = None,
    hooks: Hooks | None = None,
    limits: Limits | None = None,
    inputs: Mapping[str, Any] | None = None,
    deps: Any = None,
    dry_run: bool = False,
) -> RunResult:
    """Run one script on an engine of its own, and block until it ends."""
    if asyncio._get_running_loop():
        raise UsageError("toolweave.run blocks. In async code, use `async with Engine(...)` and `await engine.run`")
    results = []

    async def once() -> None:
        engine = Engine(
            tools=tools,
            models=models,
            mcp=mcp,
            workspace=workspace,
            shell=shell,
            timers=timers,
            protect=protect,
            policy=policy,
            approver=approver,
            hooks=hooks,
        )
        async with engine:
            # Not returned, since asyncio takes the repr of a task's result, which is slow for a large one.
            results.append(await engine.run(code, limits=limits, inputs=inputs, deps=deps, dry_run=dry_run))

    asyncio.run(once())
    return results[0]
