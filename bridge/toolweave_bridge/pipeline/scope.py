"""The calls that one parent makes: a script, or a tool through its context."""

import asyncio
import contextvars
import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from toolweave_bridge.errors import ToolError
from toolweave_bridge.limits import LimitPassed
from toolweave_bridge.pipeline.budget import Budget
from toolweave_bridge.pipeline.guard import Guard
from toolweave_bridge.pipeline.hooks import Hooks
from toolweave_bridge.pipeline.invocation import Invocation, Reply
from toolweave_bridge.pipeline.ledger import Effects, Json, Ledger, Origin, Unfinished
from toolweave_bridge.pipeline.records import CallRecord, Progress, bounded_arguments
from toolweave_bridge.pipeline.turns import Turns
from toolweave_bridge.pipeline.waits import Waits
from toolweave_bridge.slicing import Pacer, give_way, sliced
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.secrecy import names_holding
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.encoding import NotJson, decode, encode, mend
from toolweave_bridge.values.memory import RunMemory
from toolweave_sandbox.host.allowance import Grant

if TYPE_CHECKING:
    from toolweave_bridge.telemetry.spans import RunTrace

# Tools that call each other in a circle would otherwise build ever longer ids, until `calls` ran out.
_MAX_DEPTH = 32
_CONCURRENT_MODEL_OPERATIONS = 4
_CLOSED_AT_ONCE = 250

_logger = logging.getLogger("toolweave")


@dataclass(slots=True, kw_only=True)
class Pipeline:
    """What all the calls of one run share."""

    run_id: str
    toolbox: Toolbox
    budget: Budget
    hooks: Hooks
    memory: RunMemory
    principal: Mapping[str, Any] | None
    deps: Any
    on_limit: Callable[[LimitPassed], None]
    on_hold: Callable[[], None]
    progress: Callable[[Progress], object] | None
    ledger: Ledger | None
    waits: Waits
    guard: Guard
    # The context variables of whoever started this attempt. Each piece of the host's code gets a copy.
    variables: contextvars.Context
    pacer: Pacer = field(default_factory=Pacer)
    trace: "RunTrace | None" = None
    # A limit that ends the run as soon as the writes under way have.
    passed: LimitPassed | None = None
    writing: set["asyncio.Task[None]"] = field(default_factory=set)
    # The start of each secret argument's value so far.
    secrets: set[str] = field(default_factory=set)
    effects: Effects = field(default_factory=Effects)
    records: list[CallRecord] = field(default_factory=list)
    tasks: set["asyncio.Task[None]"] = field(default_factory=set)
    _model_turns: Turns | None = None

    def model_turns(self) -> Turns:
        self._model_turns = self._model_turns or Turns(_CONCURRENT_MODEL_OPERATIONS)
        return self._model_turns

    def announce(
        self, record: CallRecord, done: float | None = None, total: float | None = None, message: str | None = None
    ) -> None:
        if self.progress:
            call = dataclasses.replace(record)
            progress = Progress(run_id=self.run_id, call=call, done=done, total=total, message=message)
            try:
                self.variables.copy().run(self.progress, progress)
            except Exception:
                _logger.exception("The progress callback raised")


class Scope:
    """Each parent has its own `concurrent_calls`, so a tool that waits for its calls never starves them."""

    def __init__(self, pipeline: Pipeline, parent_id: str | None) -> None:
        self.pipeline, self.parent_id = pipeline, parent_id
        self.turns = Turns(pipeline.budget.limits.concurrent_calls)
        # A long check lets the event loop go on, and a later call must not pass it meanwhile.
        self.checking = Turns(1)
        self.open: dict[Invocation, None] = {}
        self.held: set[Invocation] = set()
        self.count = self.depth = 0
        self.read_only = False
        # For a tool's calls: the outermost call above them, and whether someone decided that it runs again.
        self.root_id: str | None = None
        self.is_retried = False
        # The tasks of the calls above, and the values of their secret arguments.
        self.callers: tuple[asyncio.Task[None] | None, ...] = ()
        self.secrets: Collection[str] = ()
        self.is_closed = False

    @property
    def serves_script(self) -> bool:
        """Otherwise the caller is a tool or the host program, and no VM checks the values."""
        return self.parent_id is not None and not self.depth

    @property
    def is_stuck(self) -> bool:
        """Every open call waits for a decision."""
        return bool(self.held) and len(self.held) == len(self.open)

    @property
    def only_waits(self) -> bool:
        """Whether every open call waits for a person, or for its turn."""
        return all(invocation.only_waits for invocation in self.open)

    def start(
        self,
        name: str,
        json: Json,
        on_reply: Callable[[Reply], None],
        *,
        grant: Grant | None = None,
        call_id: str | None = None,
        origin: Origin | None = None,
        passed_secrets: Collection[str] = (),
    ) -> Invocation | None:
        """Begin a call. Give None, and never reply, if the run has ended or ends by this call.

        `passed_secrets` names the arguments that hold a secret of a call above.
        """
        if self.is_closed:
            return None
        try:
            self.pipeline.budget.charge_call(self.pipeline.effects.count)
            self.pipeline.budget.charge_transfer(bytes_out=len(json))
        except LimitPassed as passed:
            self.pipeline.on_limit(passed)
            return None
        invocation = self._admit(call_id or self._next_id(), name, json, grant, origin, passed_secrets)
        invocation.start(on_reply)
        return invocation

    def start_again(self, earlier: Unfinished, json: Json, on_reply: Callable[[Reply], None]) -> None:
        """Go on with a call that an earlier attempt made, and was charged for."""
        if not self.is_closed:
            record = earlier.record
            record.status, record.error = "pending", None
            Invocation(self, record, self.pipeline.toolbox.resolve(record.tool), json, None, earlier).start(on_reply)

    def list_as_cancelled(self, name: str, json: Json) -> None:
        """Record a call that was made as the run ended."""
        if len(self.pipeline.records) < self.pipeline.budget.limits.calls:
            self._admit(self._next_id(), name, json, None, None).cancel()

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """`Context.call`."""
        if self.depth > _MAX_DEPTH:
            raise ToolError(f"Tools call each other more than {_MAX_DEPTH} levels deep")
        try:
            json = encode(arguments)
        except NotJson as error:
            raise ToolError(f"Cannot send the arguments of {name}: {error}") from None
        replied: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        passed: Collection[str] = ()
        if self.secrets:
            async with self.checking:
                passed = await sliced(names_holding, decode(json), self.secrets)
        invocation = self.start(
            name, json, lambda reply: None if replied.done() else replied.set_result(reply), passed_secrets=passed
        )
        if not invocation:
            raise ToolError(f"{name} was not called, since its caller has ended")
        try:
            reply = await replied
        finally:
            invocation.cancel()
        if reply.error is not None:
            raise ToolError(reply.error)
        return decode(reply.json)

    def nested(self, parent: CallRecord, earlier: Unfinished | None) -> "Scope":
        scope = Scope(self.pipeline, parent.id)
        scope.read_only, scope.depth, scope.root_id = parent.read_only, self.depth + 1, self.root_id or parent.id
        scope.is_retried = self.is_retried or bool(earlier and earlier.in_doubt and earlier.decision)
        scope.count = earlier.children if earlier else 0
        return scope

    def suspend(self) -> None:
        while self.held:
            self.held.pop().suspend()

    def close(self) -> None:
        """Cancel what is still open. Every record is final when this returns."""
        self.is_closed = True
        self.held.clear()
        for invocation in list(self.open):
            invocation.cancel()

    def stop(self) -> None:
        """Cancel the calls under way, and start no more. A long queue is left to `close_in_slices`."""
        if len(self.open) <= _CLOSED_AT_ONCE:
            self.close()
            return
        self.is_closed = True
        self.held.clear()
        for invocation in [invocation for invocation in self.open if not invocation.is_queued]:
            invocation.cancel()

    async def close_in_slices(self) -> None:
        """As `close`, with turns for the event loop, in which the cancelled tasks unwind."""
        self.stop()
        for count, invocation in enumerate(list(self.open), 1):
            invocation.cancel()
            if not count % _CLOSED_AT_ONCE:
                await give_way()

    def _admit(
        self,
        call_id: str,
        name: str,
        json: Json,
        grant: Grant | None,
        origin: Origin | None,
        passed_secrets: Collection[str] = (),
    ) -> Invocation:
        tool = self.pipeline.toolbox.resolve(name)
        secret = tool._secret_names if isinstance(tool, Tool) else self.pipeline.toolbox.secret_names
        if passed_secrets:
            secret = secret.union(passed_secrets)
        record = CallRecord(
            id=call_id,
            parent_id=self.parent_id,
            tool=tool.name if isinstance(tool, Tool) else mend(name[:256]),
            read_only=isinstance(tool, Tool) and tool.read_only,
            arguments=bounded_arguments(json, secret),
        )
        self.pipeline.records.append(record)
        if self.pipeline.ledger:
            self.pipeline.ledger.called(record, json, origin, secret)
        return Invocation(self, record, tool, json, grant, passed_secrets=passed_secrets)

    def _next_id(self) -> str:
        self.count += 1
        return f"{self.parent_id}/{self.count}"
