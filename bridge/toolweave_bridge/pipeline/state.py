"""What all the calls of one run share: its budget, its policy, and which of them only wait."""

import asyncio
import contextvars
import dataclasses
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from toolweave_bridge.callbacks import notify
from toolweave_bridge.hooks import Hooks
from toolweave_bridge.learning.memory import ShapeOwner, SharedDocuments
from toolweave_bridge.limits import LimitExceeded, Limits
from toolweave_bridge.pipeline.approvals import ApprovalBatcher
from toolweave_bridge.pipeline.eager import ReadyCalls
from toolweave_bridge.pipeline.interfaces import (
    NO_REUSABLE_WRITES,
    CallRecorder,
    Plan,
    ResultLoader,
    ReusableWrites,
    ScriptHost,
)
from toolweave_bridge.pipeline.run_policy import RunPolicy
from toolweave_bridge.pipeline.semaphore import FastSemaphore
from toolweave_bridge.pipeline.turns import Turns
from toolweave_bridge.principals import WHOLE_PRINCIPAL, Identity, Requester
from toolweave_bridge.records import CallRecord, Progress, ProgressCallback
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.context import Note, ToolSettings
from toolweave_bridge.tools.tool import ConcurrencyLimit
from toolweave_bridge.values.memory import RunMemory

if TYPE_CHECKING:
    from toolweave_bridge.pipeline.origins import OriginFinder
    from toolweave_bridge.telemetry.spans import RunTrace


class Budget:
    """Counts a run's calls and bytes, at any depth, and raises `LimitExceeded` at its limits."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        # The calls that were made, less those that reused a result. This is `Usage.calls`.
        self.calls = 0
        # Those of them whose tool was run.
        self.executed = 0
        self.bytes_in = self.bytes_out = 0
        # Counted only where a run may have saved scripts, since each VM enforces the limit only on itself.
        self.fuel = 0

    def count_call(self, size: int, reusable: int) -> None:
        """Count a call and its bytes as it is made. An invalid or denied one counts too, since it leaves a record.

        Up to `reusable` of the calls so far may yet turn out free, so the limit is checked again at execution.
        """
        if self.calls >= self.limits.calls + reusable:
            raise LimitExceeded(self.limits, "calls")
        self.calls += 1
        self.count_transfer(0, size)

    def uncount_call(self) -> None:
        self.calls -= 1

    def count_execution(self) -> None:
        if self.executed >= self.limits.calls:
            raise LimitExceeded(self.limits, "calls")
        self.executed += 1

    def count_transfer(self, bytes_in: int = 0, bytes_out: int = 0) -> None:
        self.bytes_in += bytes_in
        self.bytes_out += bytes_out
        if self.bytes_in + self.bytes_out > self.limits.transfer:
            raise LimitExceeded(self.limits, "transfer")

    def count_fuel(self, amount: int) -> None:
        self.fuel += amount
        if self.fuel > self.limits.fuel:
            raise LimitExceeded(self.limits, "fuel")

    def fuel_left(self) -> int:
        return self.limits.fuel - self.fuel

    def remaining(self) -> dict[str, int]:
        return {
            "calls": max(0, self.limits.calls - self.calls),
            "transfer": self.limits.transfer - self.bytes_in - self.bytes_out,
        }


class Waits:
    """Knows which calls only wait, by id. The run's clock stops while a person is asked and nothing else goes on."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.open_questions = 0
        self.on_change = on_change
        self._waiting: dict[str, int] = {}

    def __contains__(self, call_id: str) -> bool:
        return call_id in self._waiting

    def note_change(self) -> None:
        """Tell the run that some of its work began or ended, if that could stop or start its clock."""
        if self.open_questions:
            self.on_change()

    def in_queue(self, call_id: str) -> "_Queued":
        """Mark a call as queued during a block, perhaps behind one that waits for a person."""
        return _Queued(self, call_id)

    def count(self, call_id: str, change: int) -> None:
        """Note that a call has begun or ended one of its waits."""
        if waits := self._waiting.pop(call_id, 0) + change:
            self._waiting[call_id] = waits
        if self.open_questions:
            self.on_change()

    @contextmanager
    def for_person(self, call_id: str) -> Iterator[None]:
        """Mark a call as waiting for an approval, or for the answer to its server's question."""
        self.open_questions += 1
        try:
            with self.in_queue(call_id):
                yield
        finally:
            self.open_questions -= 1
            self.on_change()


class _Queued(msgspec.Struct, gc=False):
    """The block of `Waits.in_queue`. Each call to a server has one, and a generator would cost several times more."""

    waits: Waits
    call_id: str

    def __enter__(self) -> None:
        self.waits.count(self.call_id, 1)

    def __exit__(self, *_: object) -> None:
        self.waits.count(self.call_id, -1)


@dataclass(slots=True, kw_only=True)
class PipelineState:
    """What all the calls of one run share. A saved script's calls have a copy, with its own tools and limits."""

    # What the run was given.
    run_id: str
    toolbox: Toolbox
    hooks: Hooks
    tool_settings: ToolSettings
    principal: Mapping[str, Any] | None
    # None if all of the principal says who it is, and the run began with it.
    requester: Requester | None = None
    deps: Any
    is_dry_run: bool
    # Whether a script's call throws when its result reports a failure.
    throws_reported_errors: bool
    progress: ProgressCallback | None
    recorder: CallRecorder | None
    approvals: ApprovalBatcher | None
    # The context variables of whoever started this attempt. Each piece of the host's code gets a copy.
    variables: contextvars.Context
    trace: "RunTrace | None" = None
    # Where learned shapes are saved, and, once one is needed, whose they are.
    documents: SharedDocuments | None = None
    shape_owner: ShapeOwner | None = None
    # The plan that the run applies.
    plan: Plan | None = None
    # Gives the results that the journals of the run and its branch hold.
    load_results: ResultLoader | None = None
    # Set if the run has saved scripts.
    scripts: ScriptHost | None = None
    # In a saved script's copy: its caller's state, and the limits on cost of the scripts above, by their totals' keys.
    outer: "PipelineState | None" = None
    cost_limits: Mapping[str, Limits] | None = None
    # Set beneath a subagent. It gives up its slot while it waits for a person, and this waits until it has one.
    take_subagent_slot: Callable[[], Awaitable[None]] | None = None

    # How the pipeline tells the run that a limit ends it, and that a call waits for a decision.
    on_limit: Callable[[LimitExceeded], None]
    on_hold: Callable[[], None]

    # What the calls have used and done.
    budget: Budget
    policy: RunPolicy
    memory: RunMemory
    waits: Waits
    # Every call so far, at any depth and whatever its status, in the order in which they were made.
    records: list[CallRecord] = field(default_factory=list)
    notes: dict[Note, None] = field(default_factory=dict)
    # By the id of an outermost call, the names of the tools that were called beneath it.
    called_beneath: dict[str, set[str]] = field(default_factory=dict)
    # The long arguments of a dry run's writes so far.
    planned_bytes: int = 0
    # The preambles that the run's lookups have given.
    told: set[str] = field(default_factory=set)
    reusable: ReusableWrites = NO_REUSABLE_WRITES
    # The start of each secret argument's value so far.
    secrets: set[str] = field(default_factory=set)
    pacer: Pacer = field(default_factory=Pacer)
    loop: asyncio.AbstractEventLoop
    ready: ReadyCalls
    # Made when a call first needs one.
    turns: Turns | None = None
    origin_finder: "OriginFinder | None" = None
    tasks: set["asyncio.Task[None]"] = field(default_factory=set)
    # A limit that has been exceeded ends the run only once the tasks in `must_finish` have.
    exceeded: LimitExceeded | None = None
    must_finish: set["asyncio.Task[None]"] = field(default_factory=set)
    _slots: dict[str, FastSemaphore] = field(default_factory=dict)

    @property
    def identity(self) -> Identity:
        return self.requester.identity if self.requester else WHOLE_PRINCIPAL

    @property
    def exceeded_above(self) -> LimitExceeded | None:
        """The limit, if any, that is about to end a caller of this saved script."""
        return (self.outer.exceeded or self.outer.exceeded_above) if self.outer else None

    def setter_of(self, limit: str) -> "PipelineState":
        """Give the state, of this one and its callers', that made a limit as low as it is here."""
        is_inherited = self.outer and getattr(self.outer.budget.limits, limit) <= getattr(self.budget.limits, limit)
        return self.outer.setter_of(limit) if self.outer and is_inherited else self

    def held_to(self, limits: Limits) -> "PipelineState":
        """Give the state, of this one and its callers', whose limits these are. The run's own is the default."""
        return self.outer.held_to(limits) if self.outer and self.budget.limits is not limits else self

    def open_origin_finder(self) -> "OriginFinder":
        """Give the run's `OriginFinder`, which is from now on handed each result."""
        if not self.origin_finder:
            from toolweave_bridge.pipeline.origins import OriginFinder

            self.origin_finder = OriginFinder(self.load_results)
        return self.origin_finder

    def slots_under(self, limit: ConcurrencyLimit) -> FastSemaphore:
        """Give the slots that this run's calls share under a backend's limit."""
        if limit.name not in self._slots:
            self._slots[limit.name] = FastSemaphore(limit.calls)
        return self._slots[limit.name]

    def announce(
        self, record: CallRecord, done: float | None = None, total: float | None = None, message: str | None = None
    ) -> None:
        """Show the `progress` callback a copy of a call's record."""
        if self.progress:
            call = dataclasses.replace(record)
            progress = Progress(run_id=self.run_id, call=call, done=done, total=total, message=message)
            notify(self.progress, progress, self.variables, "progress")
