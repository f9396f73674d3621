"""One call, from its name to its result."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from toolweave_bridge.catalog import UnknownTool
from toolweave_bridge.errors import describe
from toolweave_bridge.limits import LimitPassed
from toolweave_bridge.pipeline import stages
from toolweave_bridge.pipeline.decisions import Reason, denial
from toolweave_bridge.pipeline.hooks import Call
from toolweave_bridge.pipeline.ledger import Json, Unfinished, digest_of
from toolweave_bridge.pipeline.records import MAX_ERROR_CHARACTERS, CallRecord, CallStatus, bounded_arguments
from toolweave_bridge.pipeline.stages import Refusal
from toolweave_bridge.toolbox import Unavailable
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.remote import failure_of
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.encoding import NotJson, decode, encode, mend
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_bridge.values.nesting import check_depth
from toolweave_sandbox.host.allowance import Grant

if TYPE_CHECKING:
    from toolweave_bridge.pipeline.scope import Scope

_MAX_MESSAGE_CHARACTERS = 1 << 16


class Reply(NamedTuple):
    json: bytes = b"null"
    error: str | None = None


class _Held(Exception):
    """The call can go no further until someone decides."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Invocation:
    def __init__(
        self,
        scope: "Scope",
        record: CallRecord,
        tool: Tool | UnknownTool | None,
        json: Json,
        grant: Grant | None,
        earlier: Unfinished | None = None,
    ) -> None:
        self.record = record
        self._scope, self._pipeline, self._tool, self._json = scope, scope.pipeline, tool, json
        self._earlier = earlier
        self._grants = [grant] if grant else []
        self._task: asyncio.Task[None] | None = None
        self._on_reply: Callable[[Reply], None] | None = None
        self._children: Scope | None = None
        self._started = 0.0
        # The message of an MCP result that is an error.
        self._reported_error: str | None = None
        # The earlier call whose place this one takes.
        self._source: str | None = None
        # An earlier attempt may have taken effect, so nothing short of a result makes the call certain.
        self._in_doubt = bool(earlier and earlier.in_doubt)
        self._if_interrupted: CallStatus = "cancelled"
        self._pipeline.announce(record)
        scope.open[self] = None

    def start(self, on_reply: Callable[[Reply], None]) -> None:
        self._on_reply = on_reply
        self._task = asyncio.create_task(self._run())
        self._pipeline.tasks.add(self._task)
        self._task.add_done_callback(self._let_go)

    def cancel(self, reason: str = "was cancelled") -> None:
        """Settle the call now. A tool that ignores its cancellation is left behind."""
        if self in self._scope.open:
            if self._if_interrupted == "uncertain":
                reason += " after it started, so it may have taken effect"
            self._fail(self._if_interrupted, f"{self.record.tool} {reason}")
            if self._task:
                self._task.cancel()

    def suspend(self) -> None:
        """Leave a held call as it is, for a later attempt."""
        del self._scope.open[self]
        if self._in_doubt:
            self.record.status = "uncertain"
            self._pipeline.announce(self.record)

    async def _run(self) -> None:
        try:
            # Outside its turn, so that calls to a slow server keep no others waiting.
            tool = self._tool or await self._find_tool()
            async with self._scope.turns:
                json = await self._pass_through(tool)
        except _Held as held:
            self._hold(held.reason)
        except Refusal as refusal:
            self._fail(refusal.status, refusal.message)
        except LimitPassed as passed:
            self._pipeline.on_limit(passed)
        except Exception as error:
            self._fail("error", describe(error))
        else:
            self._succeed(json)

    def _let_go(self, task: "asyncio.Task[None]") -> None:
        self._pipeline.tasks.discard(task)
        self._task, self._json = None, b""
        if self not in self._scope.held:
            self.cancel()
        for grant in self._grants:
            grant.release()

    async def _find_tool(self) -> Tool | UnknownTool:
        tool = await self._pipeline.toolbox.find(self.record.tool)
        self._stop_if_settled()
        if isinstance(tool, Tool):
            self.record.tool, self.record.read_only = tool.name, tool.read_only
            if self._pipeline.ledger:
                self._pipeline.ledger.bound(self.record)
        return tool

    async def _pass_through(self, tool: Tool | UnknownTool) -> bytes:
        if self._in_doubt and (resolved := self._follow_decision()):
            return resolved
        pipeline = self._pipeline
        if isinstance(tool, UnknownTool):
            raise Refusal("error" if isinstance(tool, Unavailable) else "invalid", str(tool))
        if self._scope.read_only and not tool.read_only:
            raise Refusal("denied", f"{tool.name} may write, and nothing beneath a read-only tool may")
        arguments = await self._decode_arguments()
        keywords = stages.validate(tool, arguments)
        # Taken before the hooks, which may add something that differs each time.
        digest = digest_of(arguments) if pipeline.effects.count and not (tool.read_only or self._in_doubt) else None
        call = None
        if pipeline.hooks.before_call or pipeline.hooks.after_call:
            call = self._for_hooks(tool, arguments)
            if pipeline.hooks.before_call:
                keywords = stages.validate(tool, await self._before_call(call))
        if digest and (reused := self._reuse(tool, digest)):
            return reused
        if call and pipeline.hooks.after_call:
            return await self._execute_and_review(call, keywords)
        return await self._execute(tool, keywords)

    def _follow_decision(self) -> bytes | None:
        """Give the result that someone supplied, or None if the call is to run again."""
        assert self._earlier
        decision = self._earlier.decision
        if not decision and not self._earlier.idempotent:
            raise _Held("uncertain")
        if decision and decision.action == "deny":
            raise Refusal("denied", f"{denial(self.record.tool, decision)}. Its earlier attempt may have taken effect")
        return encode(decision.value) if decision and decision.action == "resolve" else None

    def _reuse(self, tool: Tool, digest: str) -> bytes | None:
        self._stop_if_settled()
        effect = self._pipeline.effects.take(self._scope.root_id or self.record.id, tool.name, digest)
        if not effect:
            return None
        self._source = effect.call_id
        if effect.result is None and not self._scope.is_retried:
            self._in_doubt = True
            if not self._scope.depth:
                raise _Held("uncertain")
            raise Refusal("denied", f"{tool.name} was not called: an earlier run's call may have taken effect")
        return effect.result

    async def _decode_arguments(self) -> Any:
        try:
            if not self._scope.serves_script:
                check_depth(self._json)
            # What a tool passes on is already in the host, and waiting for room beneath a holder could deadlock.
            if self._scope.depth:
                return decode_untrusted(self._json)
            arguments, grant = await self._pipeline.memory.decode(self._json)
        except NotJson as error:
            raise Refusal("invalid", f"Invalid arguments for {self.record.tool}: {error}") from None
        self._json = b""
        while self._grants:
            self._grants.pop().release()
        self._grants += [grant] if grant else []
        return arguments

    def _for_hooks(self, tool: Tool, arguments: dict[str, Any]) -> Call:
        return Call(
            id=self.record.id,
            parent_id=self.record.parent_id,
            tool=tool,
            arguments=arguments,
            principal=self._pipeline.principal,
            deps=self._pipeline.deps,
        )

    async def _before_call(self, call: Call) -> Any:
        given = encode(call.arguments)
        json = await stages.before_call(self._pipeline.hooks, call)
        if json != given:
            self.record.arguments = bounded_arguments(json)
            if self._pipeline.ledger:
                self._pipeline.ledger.rewritten(self.record, json)
        return decode(json)

    async def _execute_and_review(self, call: Call, keywords: dict[str, Any]) -> bytes:
        try:
            call.result = decode(await self._execute(call.tool, keywords))
            call.error = self._reported_error
        except Refusal as refusal:
            call.error = refusal.message
            await stages.after_call(self._pipeline.hooks, call)
            raise
        await stages.after_call(self._pipeline.hooks, call)
        if self._reported_error:
            self._reported_error = failure_of(call.result) or f"{call.tool.name} failed"
        return stages.encode_result(call.tool, call.result, for_script=self._scope.serves_script)

    async def _execute(self, tool: Tool, keywords: dict[str, Any]) -> bytes:
        if tool._remote:
            async with tool._remote.admit() as send:
                result = await self._perform(tool, lambda: stages.send(tool, send, keywords, self._new_context()))
            self._reported_error = failure_of(result)
        else:
            if tool._context_parameter:
                keywords = {**keywords, tool._context_parameter: self._new_context()}
            result = await self._perform(tool, lambda: stages.call_handler(tool, keywords))
        self.record.ran = self in self._scope.open and not self._reported_error
        return stages.encode_result(tool, result, for_script=self._scope.serves_script)

    async def _perform(self, tool: Tool, act: Callable[[], Awaitable[Any]]) -> Any:
        self._stop_if_settled()
        self._pipeline.budget.charge_execution()
        if self._pipeline.ledger and not tool.read_only:
            await self._pipeline.ledger.intend(self.record, idempotent=tool.idempotent)
            self._stop_if_settled()
        self._started = time.perf_counter()
        self._in_doubt, self._if_interrupted = False, "cancelled" if tool.read_only else "uncertain"
        timer = asyncio.get_running_loop().call_later(tool.timeout, self._time_out, tool) if tool.timeout else None
        try:
            return await act()
        finally:
            if timer:
                timer.cancel()
            if self._children:
                self._children.close()

    def _stop_if_settled(self) -> None:
        if self not in self._scope.open:
            raise asyncio.CancelledError  # A hook swallowed the cancellation.

    def _time_out(self, tool: Tool) -> None:
        self._if_interrupted = "error" if tool.read_only else "uncertain"
        self.cancel(f"timed out at {tool.timeout:g} s")

    def _new_context(self) -> Context:
        self._children = self._scope.nested(self.record, self._earlier)
        pipeline = self._pipeline
        return Context(
            call_id=self.record.id,
            principal=pipeline.principal,
            deps=pipeline.deps,
            _call=self._children.call,
            _pipeline=pipeline,
            _record=self.record,
        )

    def _hold(self, reason: Reason) -> None:
        if self in self._scope.open:
            self._scope.held.add(self)
            if self._pipeline.ledger:
                self._pipeline.ledger.held(self.record, reason, self._source)
            self._pipeline.on_hold()

    def _succeed(self, json: bytes) -> None:
        error = self._reported_error and mend(self._reported_error[:_MAX_MESSAGE_CHARACTERS])
        # Only a script gets such an error as a result.
        if error and not self._scope.serves_script:
            self._fail("error", error)
            return
        is_reused = self._source is not None and not self._started
        if not self._record_end("error" if error else "reused" if is_reused else "ok", json, error):
            return
        reply = Reply(json)
        self._pipeline.budget.calls -= is_reused
        try:
            self._pipeline.budget.charge_transfer(bytes_in=len(json))
        except LimitPassed as passed:
            self._pipeline.on_limit(passed)
            reply = Reply(error=str(passed))
        if self._on_reply:
            self._on_reply(reply)

    def _fail(self, status: CallStatus, message: str) -> None:
        message = mend(message[:_MAX_MESSAGE_CHARACTERS])
        if self._record_end("uncertain" if self._in_doubt else status, None, message) and self._on_reply:
            self._on_reply(Reply(error=message))

    def _record_end(self, status: CallStatus, json: bytes | None, error: str | None) -> bool:
        """Give False if the call had already ended."""
        record = self.record
        if self not in self._scope.open:
            return False
        del self._scope.open[self]
        if self._children:
            self._children.close()
        record.status = status
        if self._started:
            record.duration_ms = round((time.perf_counter() - self._started) * 1000, 3)
        if error is not None:
            record.error = error[:MAX_ERROR_CHARACTERS]
        if self._pipeline.ledger:
            self._pipeline.ledger.ended(record, json, error, self._source)
        self._pipeline.announce(record)
        return True
