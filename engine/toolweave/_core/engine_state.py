"""What an engine keeps for all its runs: its settings and tools, and while it is open, its workers."""

import asyncio
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import msgspec

from toolweave._core.claimed_run import ClaimedRun
from toolweave._core.modules import Modules
from toolweave._core.registry import ToolRegistry
from toolweave._journal.lines import Command, StartData
from toolweave._results import ErrorKind
from toolweave._sessions.session import SessionAccess
from toolweave_bridge.catalog import AllowedTools
from toolweave_bridge.decisions import Approver
from toolweave_bridge.errors import StartError, UsageError
from toolweave_bridge.hooks import Hooks
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.policy.policy import LiveRules, RuleSet
from toolweave_bridge.principals import Identity, Principal, Requester
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.context import ToolSettings
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.memory import HostMemory
from toolweave_mcp.results import McpErrors
from toolweave_sandbox.host.pool import WorkerPool
from toolweave_system.interfaces import SandboxUnavailable, Wall

if TYPE_CHECKING:
    from toolweave._core.subagent_queue import SubagentQueue

CLOSED = "The engine was closed"


class ActiveRun(Protocol):
    """A run that is going on in this engine, or that waits here to begin."""

    @property
    def claimed(self) -> ClaimedRun | None: ...

    def fail(self, kind: ErrorKind, message: str) -> None: ...


@dataclass(slots=True, kw_only=True)
class Runtime:
    """What an engine has only while it is open. A run keeps the one that it began with."""

    pool: WorkerPool
    memory: HostMemory
    # Where the engine was opened.
    process_id: int
    loop: asyncio.AbstractEventLoop
    active: set[ActiveRun] = field(default_factory=set)
    # Made when the first subagent comes.
    subagents: "SubagentQueue | None" = None
    # Tools that outlived their run. The event loop itself keeps only weak references to tasks.
    stragglers: set["asyncio.Task[None]"] = field(default_factory=set)

    @property
    def is_open(self) -> bool:
        return not self.pool.is_closed


# A struct, since a gateway copies it for each run.
class EngineState(msgspec.Struct, kw_only=True):
    """The inside of an `Engine`, with its arguments checked."""

    registry: ToolRegistry
    limits: Limits
    # Shared with the views of the engine.
    live_rules: LiveRules
    identity: Identity
    hooks: Hooks
    tool_settings: ToolSettings
    approver: Approver | None
    has_timers: bool
    mcp_errors: McpErrors
    modules: Modules
    # The seconds for which the journal of a finished run is kept, or None for ever.
    retain: float | None
    max_workers: int
    required_walls: Wall
    # Set by the command line, so that it can later say how to go on with a run.
    command: Command | None = None
    runtime: Runtime | None = None

    @property
    def rules(self) -> RuleSet | None:
        return self.live_rules.rules

    @property
    def is_open(self) -> bool:
        return self.runtime is not None

    @property
    def module_names(self) -> Sequence[str]:
        return list(self.modules.blobs)

    async def open(self) -> None:
        """Start the workers, and begin to connect to the servers."""
        if self.runtime:
            raise UsageError("This engine is already open")
        pool = WorkerPool(self.max_workers, self.required_walls)
        try:
            await self.registry.open()
            await pool.start()
        except BaseException as error:
            await asyncio.gather(pool.close(), self.registry.close())
            if isinstance(error, SandboxUnavailable):
                raise StartError(f"The sandbox could not start: {error}") from error
            raise
        self.runtime = Runtime(pool=pool, memory=HostMemory(), process_id=os.getpid(), loop=asyncio.get_running_loop())

    async def close(self) -> None:
        """Abort the runs that are going on, and stop the workers and the servers."""
        if not (runtime := self.runtime):
            return
        # Once its loop has stopped, another loop may close it.
        if runtime.process_id != os.getpid() or runtime.loop.is_running():
            self.check_caller()
        self.runtime, runtime.pool.is_closed = None, True
        for run in runtime.active:
            run.fail("aborted", CLOSED)
        await asyncio.gather(runtime.pool.close(), self.registry.close())

    def require_open(self) -> Runtime:
        """Give the runtime, or raise `UsageError` if the caller cannot use it."""
        if not self.runtime:
            raise UsageError("The engine is not open. Use `async with Engine(...) as engine`")
        self.check_caller()
        return self.runtime

    def check_caller(self) -> None:
        """Refuse use from a process or event loop in which the engine's workers and servers would never answer."""
        if not self.runtime:
            return
        if self.runtime.process_id != os.getpid():
            raise UsageError("This engine was opened before this process was forked. Open an engine in each process")
        # A thread with no loop can only read `walls`, which is harmless.
        if running_loop() not in (self.runtime.loop, None):
            raise UsageError(
                "This engine was opened in another event loop. Open an engine in each loop, "
                "or hand the work to that one with asyncio.run_coroutine_threadsafe"
            )

    def toolbox_for(self, session: SessionAccess | None, of_run: AllowedTools = ()) -> Toolbox:
        """Give the tools that a run may use: those that both its session and its own `tools` allow."""
        if not session:
            return self.registry.toolbox_of(None).narrowed(of_run)
        return self.registry.toolbox_of(session.principal).narrowed((*session.allowed_tools, *of_run))

    @property
    def requester(self) -> Requester | None:
        """What a new run needs to know beside its principal, or None if that says it all."""
        return Requester(self.identity) if self.identity.members else None

    def requester_after(self, first: StartData, principal: Principal) -> Requester:
        """Give that for a run which goes on from another's start. Who it acts for must not depend on who resumes it."""
        identity = Identity(first.identity) if first.identity else self.identity
        return Requester(identity, None if principal is first.principal else first.principal)

    def limits_for(self, session: SessionAccess | None, of_run: Limits | None = None) -> Limits:
        """Give the engine's limits, overridden by the session's and then by the run's."""
        of_session = overridden(self.limits, session.limits if session else None)
        return overridden(of_session, of_run)

    def change_rules(self, rules: RuleSet | None) -> None:
        """Put the engine under another policy, and its runs too from their next call."""
        self.registry.take_rules(rules)
        self.live_rules.rules = rules

    def extend(self, tools: Iterable[Tool], approver: Approver | None) -> None:
        """Add tools, and an approver if there is none. It is for a copy of an open engine's state."""
        self.require_open()
        self.registry, self.approver = self.registry.extended(tools), self.approver or approver


def running_loop() -> asyncio.AbstractEventLoop | None:
    """Give this thread's running event loop, if it has one."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
