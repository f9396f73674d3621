"""The calls that one parent makes: a script, or a tool through its context."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from toolweave_bridge.catalog import Catalog
from toolweave_bridge.errors import ToolError
from toolweave_bridge.limits import LimitPassed
from toolweave_bridge.pipeline.budget import Budget
from toolweave_bridge.pipeline.hooks import Hooks
from toolweave_bridge.pipeline.invocation import Invocation, Reply
from toolweave_bridge.pipeline.records import CallRecord, Progress
from toolweave_bridge.values.encoding import NotJson, decode, encode
from toolweave_bridge.values.memory import RunMemory
from toolweave_sandbox.host.allowance import Grant

# Tools that call each other in a circle would otherwise build ever longer ids, until `calls` ran out.
_MAX_DEPTH = 32

_logger = logging.getLogger("toolweave")


@dataclass(slots=True, kw_only=True)
class Pipeline:
    """What all the calls of one run share."""

    run_id: str
    catalog: Catalog
    budget: Budget
    hooks: Hooks
    memory: RunMemory
    principal: Mapping[str, Any] | None
    deps: Any
    on_limit: Callable[[LimitPassed], None]
    progress: Callable[[Progress], object] | None
    records: list[CallRecord] = field(default_factory=list)
    tasks: set["asyncio.Task[None]"] = field(default_factory=set)

    def announce(self, record: CallRecord) -> None:
        if self.progress:
            try:
                self.progress(Progress(run_id=self.run_id, call=dataclasses.replace(record)))
            except Exception:
                _logger.exception("The progress callback raised")


class Scope:
    """Each parent has its own `concurrent_calls`, so a tool that waits for its calls never starves them."""

    def __init__(self, pipeline: Pipeline, parent_id: str | None, *, read_only: bool = False, depth: int = 0) -> None:
        self.pipeline, self.parent_id, self.read_only, self.depth = pipeline, parent_id, read_only, depth
        self.turns = asyncio.Semaphore(pipeline.budget.limits.concurrent_calls)
        self.open: dict[Invocation, None] = {}
        self._count = 0
        self._closed = False

    @property
    def serves_script(self) -> bool:
        """Otherwise the caller is a tool or the host program, and no VM checks the values."""
        return self.parent_id is not None and not self.depth

    def start(
        self,
        name: str,
        json: bytes | bytearray,
        on_reply: Callable[[Reply], None],
        *,
        grant: Grant | None = None,
        call_id: str | None = None,
    ) -> Invocation | None:
        """Begin a call. Give None, and never reply, if the run has ended or ends by this call."""
        if self._closed:
            return None
        try:
            self.pipeline.budget.charge_call()
            self.pipeline.budget.charge_transfer(bytes_out=len(json))
        except LimitPassed as passed:
            self.pipeline.on_limit(passed)
            return None
        invocation = Invocation(self, call_id or self._next_id(), name, json, grant)
        invocation.start(on_reply)
        return invocation

    def list_as_cancelled(self, name: str, json: bytes | bytearray) -> None:
        """Record a call that was made as the run ended."""
        if len(self.pipeline.records) < self.pipeline.budget.limits.calls:
            Invocation(self, self._next_id(), name, json, None).cancel()

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """`Context.call`."""
        if self.depth > _MAX_DEPTH:
            raise ToolError(f"Tools call each other more than {_MAX_DEPTH} levels deep")
        try:
            json = encode(arguments)
        except NotJson as error:
            raise ToolError(f"Cannot send the arguments of {name}: {error}") from None
        replied: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        invocation = self.start(name, json, lambda reply: None if replied.done() else replied.set_result(reply))
        if not invocation:
            raise ToolError(f"{name} was not called, since its caller has ended")
        try:
            reply = await replied
        finally:
            invocation.cancel()
        if reply.error is not None:
            raise ToolError(reply.error)
        return decode(reply.json)

    def nested(self, parent_id: str, *, read_only: bool) -> "Scope":
        return Scope(self.pipeline, parent_id, read_only=read_only, depth=self.depth + 1)

    def close(self) -> None:
        """Cancel what is still open. Every record is final when this returns."""
        self._closed = True
        for invocation in list(self.open):
            invocation.cancel()

    def _next_id(self) -> str:
        self._count += 1
        return f"{self.parent_id}/{self._count}"
