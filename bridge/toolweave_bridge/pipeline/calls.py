"""The life of a call around its stages: how it is queued, and how it ends.

Each call has a `CallState`, and those of one parent share a `GroupState`. Calls are made in `groups.py`. Nothing here
runs a tool or judges a call. That is in `stages.py`, which a group is given as `run_stages`.
"""

import asyncio
import contextvars
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, cast

import msgspec

from toolweave_bridge.catalog import UnknownTool
from toolweave_bridge.charges import Charge
from toolweave_bridge.decisions import Decision
from toolweave_bridge.hooks import Call
from toolweave_bridge.limits import LimitExceeded, Limits
from toolweave_bridge.pipeline.eager import EagerStarter
from toolweave_bridge.pipeline.interfaces import Received, UnfinishedCall
from toolweave_bridge.pipeline.semaphore import FastSemaphore
from toolweave_bridge.pipeline.state import PipelineState
from toolweave_bridge.policy.judging import Verdict
from toolweave_bridge.policy.policy import RuleSet
from toolweave_bridge.records import MAX_ERROR_CHARACTERS, CallRecord, CallStatus, Reply
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.context import Context, Note, ToolSettings, running_call
from toolweave_bridge.tools.secrecy import masked_text
from toolweave_bridge.tools.tool import ConcurrencyLimit, ToolBackend
from toolweave_bridge.values.encoding import Json, encode, to_valid_unicode
from toolweave_sandbox.host.memory import Reservation

_MAX_MESSAGE_CHARACTERS = 1 << 16

OnReply = Callable[[Reply], None]
# What a name stands for. None means that it may belong to a server that has not connected yet.
Found = ToolBackend | UnknownTool | None


class CallFailed(Exception):
    """Raised by a stage to end its call without a result."""

    def __init__(self, status: CallStatus, message: str) -> None:
        self.status, self.message = status, message


class CallHeld(Exception):
    """Raised by a stage when its call can go no further until someone decides."""


# A struct, since one is made for each call and its many defaults are then filled in by native code.
class CallState(msgspec.Struct, eq=False):
    """One call, from its request to its reply. To the tool's backend it is the `RunningCall`."""

    # Known as the call is made.
    pipeline: PipelineState
    group: "GroupState"
    record: CallRecord
    found: Found
    # The arguments as they were sent, and the host memory that is set aside for them.
    json: Json
    reservation: Reservation | None = None
    on_reply: OnReply | None = None
    # Set if an earlier attempt made this call.
    earlier: UnfinishedCall | None = None
    # The names of the arguments that hold a secret of a call above.
    passed_secrets: Collection[str] = ()

    # Filled in by the stages, in this order.
    arguments: Any = None
    # The arguments as the validator gave them, which the policy judges and the backend gets.
    validated: Any = None
    # The values of its own secret arguments, and of those of the calls above.
    secrets: Collection[str] = ()
    for_hooks: Call | None = None
    cost: Decimal | None = None
    # The engine's policy at the time of the verdict.
    judged_under: RuleSet | None = None
    verdict: Verdict | None = None
    # What it adds to the totals that the policy's rules cap.
    caps: Sequence[Charge] = ()
    # The id of the earlier call whose place this one takes.
    reused_from: str | None = None
    # Whether a dry run only plans it, and whether it is one that the run's plan has.
    is_planned: bool = False
    is_in_plan: bool = False
    approval: Decision | None = None
    # The limits under which it has a turn.
    turns: Sequence[ConcurrencyLimit] = ()
    # When the tool began to run, or 0 if it has not.
    started: float = 0.0
    result: Any = None
    # The message of a result that reports a failure.
    reported_error: str | None = None

    # An earlier attempt may have taken effect, so nothing short of a result makes the call certain.
    in_doubt: bool = False
    # The status that the call gets if it is cancelled now.
    if_interrupted: CallStatus = "cancelled"
    # Whether it has not ended. Its task may outlive its end, if a tool or hook ignores its cancellation.
    is_open: bool = True
    is_queued: bool = False
    is_executing: bool = False
    # Set while its stages run. Until they first wait, it may be a task that other calls have begun in too.
    task: "asyncio.Task[Any] | None" = None
    # The semaphore of which the call holds a slot, or at which it is queued for its first.
    _slots: FastSemaphore | None = None
    _variables: contextvars.Context | None = None
    # The calls that its tool makes.
    children: "GroupState | None" = None
    # The calls of its script that were left for a later attempt.
    waiting_beneath: Sequence[CallRecord] = ()

    @property
    def only_waits(self) -> bool:
        """Whether it waits for a person or in a queue, or has made calls that all do."""
        if self.is_queued or self.record.id in self.pipeline.waits or self in self.group.held:
            return True
        return bool(self.children and self.children.open and self.children.only_waits)

    def stop_if_ended(self) -> None:
        """Unwind the stages of a call that has ended, in case a hook swallowed the cancellation."""
        if not self.is_open:
            raise asyncio.CancelledError

    # Queueing. A call executes only while it holds a slot.

    def start(self) -> None:
        """Have the stages begun, or queue for a slot. Till then it has no task, so a long queue is cheap to end."""
        if self.group.depth and not self.group.serves_script:
            # A tool's own calls go on in that tool's context. A script's arrive in none.
            self._variables = contextvars.copy_context()
        # Waiting for a server takes no slot, so that it keeps no other call waiting.
        slots = self._slots = self._slots_to_wait_for() if self.found else None
        if not slots or slots.try_acquire():
            self.pipeline.ready.add(self._begin)
        else:
            self.is_queued = True
            slots.queue(self._take_offered_slot)

    async def wait_for_slot(self) -> None:
        slots, self.is_queued = self._slots_to_wait_for(), True
        with self.pipeline.waits.in_queue(self.record.id):
            await slots.acquire()
        self._slots, self.is_queued = slots, False
        if self.group.is_closed:
            raise asyncio.CancelledError

    def release_slot(self) -> None:
        slots, self._slots = self._slots, None
        if slots and not self.is_queued:
            slots.release()

    def _slots_to_wait_for(self) -> FastSemaphore:
        limit = self.found.slot_limit if isinstance(self.found, ToolBackend) else None
        return self.pipeline.slots_under(limit) if limit else self.group.slots

    def _take_offered_slot(self) -> bool:
        if self.group.is_closed or not self.is_open:
            return False
        self.is_queued = False
        self.pipeline.ready.add(self._begin)
        return True

    def _begin(self, starter: EagerStarter) -> None:
        if self.is_open:
            pipeline = self.pipeline
            variables = pipeline.variables.copy() if self._variables is None else self._variables
            if task := starter.start(self.group.run_stages(self), variables):
                self.task = task
                pipeline.tasks.add(task)
                pipeline.waits.note_change()

    # What the backend may use: the `RunningCall` protocol.

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def run_id(self) -> str:
        return self.pipeline.run_id

    @property
    def principal(self) -> Mapping[str, Any] | None:
        return self.pipeline.principal

    @property
    def deps(self) -> Any:
        return self.pipeline.deps

    @property
    def settings(self) -> ToolSettings:
        return self.pipeline.tool_settings

    @property
    def limits(self) -> Limits:
        return self.pipeline.budget.limits

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self.pipeline.loop

    @property
    def is_traced(self) -> bool:
        return self.pipeline.trace is not None

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> Any:
        if not self.children:
            self.children = self.group.beneath(self)
        return await self.children.call(name, arguments)

    async def mask(self, message: str) -> str:
        """Hide the call's secrets in a message, and cut it to a size that can be kept."""
        if self.secrets:
            message = await sliced(masked_text, message, self.secrets)
        return to_valid_unicode(message[:_MAX_MESSAGE_CHARACTERS])

    def add_note(self, note: Note) -> None:
        if note not in self.pipeline.notes and self.is_open:
            self.pipeline.notes[note] = None
            if self.pipeline.recorder:
                self.pipeline.recorder.noted(self.record, note)

    def report_progress(self, done: float, total: float | None, message: str | None) -> None:
        self.pipeline.announce(self.record, done, total, message)

    def waiting_for_person(self) -> AbstractContextManager[None]:
        return self.pipeline.waits.for_person(self.record.id)

    # Ending.

    def stop_executing(self) -> None:
        """Note that the tool has returned or been cut off. Its own calls are cancelled, and it can make no more."""
        self.is_executing = False
        if self.children:
            self.children.close()

    def succeed(self, json: bytes, error: str | None) -> None:
        """End the call with a result, and reply.

        `error` is the message of a result that reports a failure. Only a script gets such a result, and only if
        its run does not throw them. Otherwise the call fails.
        """
        if error and (self.pipeline.throws_reported_errors or not self.group.serves_script):
            self.fail("error", error)
            return
        status: CallStatus = "error" if error else "ok"
        if self.is_planned:
            status = "planned"
        elif self.reused_from is not None and not self.started:
            status = "reused"
        if not self._record_end(status, json, error):
            return
        reply = Reply(json)
        if status == "reused":
            self.pipeline.budget.uncount_call()
        try:
            self.pipeline.budget.count_transfer(len(json))
        except LimitExceeded as exceeded:
            self.pipeline.on_limit(exceeded)
            reply = Reply(error=str(exceeded))
        if self.on_reply:
            self.on_reply(reply)

    def fail(self, status: CallStatus, message: str) -> None:
        """End the call without a result, and reply."""
        if self._record_end("uncertain" if self.in_doubt else status, None, message) and self.on_reply:
            self.on_reply(Reply(error=message))

    def cancel(self, reason: str = "was cancelled") -> None:
        """End the call now. A tool that ignores its cancellation is left behind."""
        if not self.is_open:
            return
        if self.if_interrupted == "uncertain":
            reason += " after it started, so it may have taken effect"
        self.fail(self.if_interrupted, to_valid_unicode(f"{self.record.tool} {reason}"))
        if self.task:
            self.task.cancel()
        else:
            self.release()

    def hold(self) -> None:
        """Leave the call open until someone decides. The run pauses once all its open calls are held."""
        if self.is_open:
            self.group.held.add(self)
            self.pipeline.waits.note_change()
            self.pipeline.on_hold()

    def suspend(self) -> None:
        """Leave a held call as it is, for a later attempt."""
        del self.group.open[self]
        self.is_open = False
        if self.in_doubt:
            self.record.status = "uncertain"
            self.pipeline.announce(self.record)
        if self.pipeline.trace:
            self.pipeline.trace.end_call(self.record)

    def release(self) -> None:
        """Give back all that the call holds, as its stages end. If it is still open and not held, cancel it."""
        pipeline, task, self.task = self.pipeline, self.task, None
        if task:
            pipeline.tasks.discard(task)
            pipeline.must_finish.discard(task)
        if self._slots:
            self.release_slot()
        if self.is_open and self not in self.group.held:
            self.cancel()
        self.json = b""
        self.arguments = self.validated = self.for_hooks = self.result = None
        if self.reservation:
            self.reservation.release()

    def _record_end(self, status: CallStatus, json: bytes | None, error: str | None) -> bool:
        """Complete the call's record and tell the journal. Give False if the call had already ended."""
        pipeline, record = self.pipeline, self.record
        if not self.is_open:
            return False
        del self.group.open[self]
        self.is_open = False
        if self.is_executing:
            self.stop_executing()
        if self.waiting_beneath:
            self._cancel_waiting_beneath()
        record.status = status
        if self.started:
            record.duration_ms = int((time.perf_counter() - self.started) * 1e6) / 1000
        if error is not None:
            record.error = error[:MAX_ERROR_CHARACTERS]
        if pipeline.recorder:
            pipeline.recorder.ended(record, json, error, self.reused_from, self.cost)
        if pipeline.origin_finder and (self.started or status in ("ok", "reused")):
            pipeline.origin_finder.keep(Received(record.id, record.tool, json or encode(error)))
        if pipeline.trace:
            pipeline.trace.end_call(record)
        if pipeline.progress:
            pipeline.announce(record)
        if pipeline.waits.open_questions:
            pipeline.waits.note_change()
        return True

    def _cancel_waiting_beneath(self) -> None:
        for record in self.waiting_beneath:
            if record.status == "pending":
                record.status, record.error = "cancelled", f"{record.tool} was cancelled"
                if self.pipeline.recorder:
                    self.pipeline.recorder.ended(record, None, record.error, None, None)
                self.pipeline.announce(record)

    def __repr__(self) -> str:
        # The default would show secret arguments.
        return f"<call {self.record.id} of {self.record.tool}>"


def call_state_of(context: Context) -> CallState:
    """Give the state of the call that a context was made for. It is for Toolweave's own tools."""
    return cast(CallState, running_call(context))


@dataclass(slots=True, eq=False)
class GroupState(ABC):
    """What the calls of one parent share. `CallGroup` adds the ways to make and end them.

    Each group has `concurrent_calls` slots of its own, so a tool that waits for its calls never starves them.
    """

    pipeline: PipelineState
    # None if the parent is the host program.
    parent_id: str | None
    run_stages: Callable[[CallState], Coroutine[Any, Any, None]]
    # Whether its calls come from a VM, which checks their values, and takes a result that reports a failure.
    serves_script: bool = False
    # Whether its calls may be held, which takes a parent that can go on from there in a later attempt.
    can_hold: bool = False
    # How many of this group's calls have been given an id.
    count: int = 0
    is_closed: bool = False
    # Told as the group closes, before its calls are cancelled.
    on_close: Callable[[], None] | None = None

    # These are set where the parent is a tool.
    depth: int = 0
    read_only: bool = False
    # The id of the outermost call above, and whether someone decided that a call above runs again.
    root_id: str | None = None
    is_retried: bool = False
    # The tasks of the calls above, and the values of their secret arguments.
    callers: tuple["asyncio.Task[None] | None", ...] = ()
    secrets: Collection[str] = ()
    # By the name of a limit, the id of the nearest call above that has a turn under it.
    turn_holders: Mapping[str, str] | None = None

    # The calls that have not ended, in order, and those of them that wait for a decision.
    open: dict[CallState, None] = field(default_factory=dict)
    held: set[CallState] = field(default_factory=set)
    slots: FastSemaphore = field(init=False)
    # Held during a check that may let the event loop go on, so that a later call does not overtake.
    check_lock: FastSemaphore = field(init=False)

    def __post_init__(self) -> None:
        self.slots, self.check_lock = FastSemaphore(self.pipeline.budget.limits.concurrent_calls), FastSemaphore(1)

    @property
    def only_waits(self) -> bool:
        """Whether every open call waits for a person or in a queue."""
        return all(call.only_waits for call in self.open)

    @staticmethod
    @abstractmethod
    def beneath(parent: CallState) -> "GroupState": ...

    @abstractmethod
    async def call(self, name: str, arguments: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...
