"""What a run is given."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from toolweave._journal.history import History
from toolweave._journal.recovery import OpenRequest
from toolweave._journal.writer import Journal
from toolweave._runs.result import ErrorKind, RunError
from toolweave._sessions.cursor import Cursor
from toolweave_bridge.limits import Limits
from toolweave_bridge.pipeline.branch import Branch
from toolweave_bridge.pipeline.decisions import Approver
from toolweave_bridge.pipeline.hooks import Hooks
from toolweave_bridge.pipeline.ledger import Effect
from toolweave_bridge.pipeline.records import Progress
from toolweave_bridge.policy.policy import Policy
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.values.memory import HostMemory
from toolweave_sandbox.host.pool import WorkerPool

Watcher = Callable[[Progress], object]


class Stoppable(Protocol):
    """A run that is going on, or that waits to begin."""

    order: "Order"

    def fail(self, kind: ErrorKind, message: str) -> None: ...


@dataclass(slots=True, kw_only=True)
class Services:
    """What an engine lends to all its runs."""

    pool: WorkerPool
    memory: HostMemory
    hooks: Hooks
    policy: Policy | None
    approver: Approver | None
    toolbox_of: Callable[[Mapping[str, Any] | None], Toolbox]
    runs: set[Stoppable] = field(default_factory=set)
    # Tools that outlived their run. The event loop itself keeps only weak references to tasks.
    stragglers: set["asyncio.Task[None]"] = field(default_factory=set)

    @property
    def is_open(self) -> bool:
        return not self.pool.is_closed


@dataclass(slots=True, kw_only=True)
class Job:
    """What stays the same in every attempt at a run: a script with its inputs, or a tool with its arguments."""

    source: str | None = None
    tool: str | None = None
    inputs: bytes = b"{}"
    store: bytes = b"{}"
    listing: bytes = b"[]"
    # The host's own tools whose names the guest would otherwise take for MCP tools'.
    names_like_mcp: Sequence[str] = ()
    seed: bytes = field(default_factory=lambda: os.urandom(32))
    is_dry_run: bool = False
    has_timers: bool = False
    # The script is only compiled, and its value is the places where it uses `tools`.
    is_inspection: bool = False


class Inheritance(NamedTuple):
    """What a corrected script takes from the run before it."""

    run_id: str
    seed: bytes
    effects: Sequence[Effect]
    # The tools whose data those may hold.
    sources: Sequence[str]


@dataclass(slots=True, kw_only=True)
class Order:
    """One attempt at a run."""

    run_id: str
    call_id: str | None
    job: Job
    toolbox: Toolbox
    limits: Limits
    principal: Mapping[str, Any] | None = None
    deps: Any = None
    progress: Watcher | None = None
    policies: Sequence[Policy] = ()
    branch: Branch = field(default_factory=Branch)
    # The seconds that it waited before its first step, and why it must end without one.
    waited: float = 0.0
    stopped: RunError | None = None
    # A run without a session has none of the rest.
    cursor: Cursor | None = None
    journal: Journal | None = None
    history: History | None = None
    # From the history: the writes that must not repeat, and the requests to go on with.
    effects: Sequence[Effect] = ()
    open_requests: Sequence[OpenRequest] = ()
    inheritance: Inheritance | None = None
    inherit: Callable[[str], Awaitable[Inheritance]] | None = None
    # Gives an earlier run's value and output, as JSON.
    recall: Callable[[str], Awaitable[bytes]] | None = None

    @property
    def kept_id(self) -> str | None:
        """The run's id, if a later script can refer to it."""
        return self.run_id if self.cursor else None
