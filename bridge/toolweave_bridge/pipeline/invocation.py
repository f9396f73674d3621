"""One call, from its name to its result."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio.to_thread

from toolweave_bridge.catalog import UnknownTool
from toolweave_bridge.errors import ToolError, describe
from toolweave_bridge.limits import LimitPassed
from toolweave_bridge.pipeline.hooks import Call, run_hooks
from toolweave_bridge.pipeline.records import MAX_ERROR_CHARACTERS, CallRecord, CallStatus, bounded_arguments
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_bridge.values.encoding import NotJson, decode, encode, mend
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_bridge.values.nesting import check_depth
from toolweave_sandbox.host.allowance import Grant
from toolweave_sandbox.wire import MAX_VALUE_BYTES

if TYPE_CHECKING:
    from toolweave_bridge.pipeline.scope import Scope

_MAX_MESSAGE_CHARACTERS = 1 << 16


class Reply(NamedTuple):
    json: bytes = b"null"
    error: str | None = None


class _Refusal(Exception):
    def __init__(self, status: CallStatus, message: str) -> None:
        self.status, self.message = status, message


class Invocation:
    def __init__(self, scope: "Scope", call_id: str, name: str, json: bytes | bytearray, grant: Grant | None) -> None:
        self._scope, self._pipeline, self._json = scope, scope.pipeline, json
        self._grants = [grant] if grant else []
        self._task: asyncio.Task[None] | None = None
        self._on_reply: Callable[[Reply], None] | None = None
        self._children: Scope | None = None
        self._started = 0.0
        # What the call is if it is cut off now.
        self._if_interrupted: CallStatus = "cancelled"
        self._tool: Tool | UnknownTool
        try:
            self._tool = tool = self._pipeline.catalog.resolve(name)
            name, read_only = tool.name, tool.read_only
        except UnknownTool as error:
            self._tool, name, read_only = error, mend(name[:256]), False
        self.record = CallRecord(
            id=call_id, parent_id=scope.parent_id, tool=name, read_only=read_only, arguments=bounded_arguments(json)
        )
        self._pipeline.records.append(self.record)
        self._pipeline.announce(self.record)
        scope.open[self] = None

    def start(self, on_reply: Callable[[Reply], None]) -> None:
        self._on_reply = on_reply
        self._task = asyncio.create_task(self._run())
        self._pipeline.tasks.add(self._task)
        self._task.add_done_callback(self._let_go)

    def cancel(self, reason: str = "was cancelled") -> None:
        """Settle the call now. A tool that ignores its cancellation is left behind."""
        if self.record.status == "pending":
            if self._if_interrupted == "uncertain":
                reason += " after it started, so it may have taken effect"
            self._settle(self._if_interrupted, Reply(error=f"{self.record.tool} {reason}"))
            if self._task:
                self._task.cancel()

    async def _run(self) -> None:
        try:
            async with self._scope.turns:
                json = await self._pass_through()
            self._pipeline.budget.charge_transfer(bytes_in=len(json))
            self._settle("ok", Reply(json))
        except _Refusal as refusal:
            self._settle(refusal.status, Reply(error=mend(refusal.message[:_MAX_MESSAGE_CHARACTERS])))
        except LimitPassed as passed:
            # The tool has finished. Record that before the run's end cancels all that is open, and reply after it.
            recorded = self._record_end("ok", None)
            self._pipeline.on_limit(passed)
            if recorded and self._on_reply:
                self._on_reply(Reply(error=str(passed)))
        except Exception as error:
            self._settle("error", Reply(error=mend(describe(error)[:_MAX_MESSAGE_CHARACTERS])))

    def _let_go(self, task: "asyncio.Task[None]") -> None:
        self._pipeline.tasks.discard(task)
        self._task, self._json = None, b""
        self.cancel()
        for grant in self._grants:
            grant.release()

    async def _pass_through(self) -> bytes:
        tool, pipeline = self._tool, self._pipeline
        if isinstance(tool, UnknownTool):
            raise _Refusal("invalid", str(tool))
        if self._scope.read_only and not tool.read_only:
            raise _Refusal("denied", f"{tool.name} may write, and nothing beneath a read-only tool may")
        arguments = await self._decode_arguments()
        keywords = self._validate(tool, arguments)
        if not (pipeline.hooks.before_call or pipeline.hooks.after_call):
            return await self._execute(tool, keywords)

        call = Call(
            id=self.record.id,
            parent_id=self.record.parent_id,
            tool=tool,
            arguments=arguments,
            principal=pipeline.principal,
            deps=pipeline.deps,
        )
        if pipeline.hooks.before_call:
            keywords = self._validate(tool, await self._before_call(call))
        try:
            json = await self._execute(tool, keywords)
        except _Refusal as refusal:
            call.error = refusal.message
            await self._after_call(call)
            raise
        if not pipeline.hooks.after_call:
            return json
        call.result = decode(json)
        await self._after_call(call)
        return self._encode_result(call.result)

    async def _decode_arguments(self) -> Any:
        try:
            if not self._scope.serves_script:
                check_depth(self._json)
            # What a tool passes on is already in the host, and waiting for room beneath a holder could deadlock.
            if self._scope.depth:
                return decode_untrusted(self._json)
            arguments, grant = await self._pipeline.memory.decode(self._json)
        except NotJson as error:
            raise _Refusal("invalid", f"Invalid arguments for {self.record.tool}: {error}") from None
        self._json = b""
        while self._grants:
            self._grants.pop().release()
        self._grants += [grant] if grant else []
        return arguments

    def _validate(self, tool: Tool, arguments: Any) -> dict[str, Any]:
        try:
            if not isinstance(arguments, dict):
                raise InvalidArguments("pass one object of named arguments, such as { name: value }")
            return tool._validate(arguments)
        except InvalidArguments as error:
            raise _Refusal("invalid", f"Invalid arguments for {tool.name}: {error}") from None

    async def _before_call(self, call: Call) -> Any:
        try:
            await run_hooks(self._pipeline.hooks.before_call, call)
            json = encode(call.arguments)
        except Exception as error:
            raise _Refusal("denied", f"{call.tool.name} was denied: {describe(error)}") from None
        self.record.arguments = bounded_arguments(json)
        return decode(json)

    async def _after_call(self, call: Call) -> None:
        try:
            await run_hooks(self._pipeline.hooks.after_call, call)
        except Exception as error:
            raise _Refusal("denied", f"{call.tool.name} ran, but its result was withheld: {describe(error)}") from None

    async def _execute(self, tool: Tool, keywords: dict[str, Any]) -> bytes:
        if self.record.status != "pending":
            raise asyncio.CancelledError  # A hook swallowed the cancellation.
        if tool._context_parameter:
            keywords = {**keywords, tool._context_parameter: self._new_context(tool)}
        self._started = time.perf_counter()
        self._if_interrupted = "cancelled" if tool.read_only else "uncertain"
        timer = asyncio.get_running_loop().call_later(tool.timeout, self._time_out, tool) if tool.timeout else None
        try:
            result = await (tool.handler(**keywords) if tool._is_async else _call_in_thread(tool, keywords))
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            raise _Refusal("error", describe(error)) from None
        finally:
            if timer:
                timer.cancel()
            if self._children:
                self._children.close()
        self.record.ran = self.record.status == "pending"
        return self._encode_result(result)

    def _time_out(self, tool: Tool) -> None:
        self._if_interrupted = "error" if tool.read_only else "uncertain"
        self.cancel(f"timed out at {tool.timeout:g} s")

    def _new_context(self, tool: Tool) -> Context:
        self._children = self._scope.nested(self.record.id, read_only=tool.read_only)
        pipeline = self._pipeline
        return Context(
            call_id=self.record.id, principal=pipeline.principal, deps=pipeline.deps, _call=self._children.call
        )

    def _encode_result(self, result: Any) -> bytes:
        try:
            json = encode(result)
            if len(json) > MAX_VALUE_BYTES:
                raise ToolError(f"it takes {len(json):,} bytes, and one result may take 64 MiB")
            if not self._scope.serves_script:
                check_depth(json)
        except Exception as error:
            cause = str(error) if isinstance(error, NotJson) else describe(error)
            raise _Refusal("error", f"{self.record.tool} ran, but its result cannot be sent: {cause}") from None
        return json

    def _settle(self, status: CallStatus, reply: Reply) -> None:
        if self._record_end(status, reply.error) and self._on_reply:
            self._on_reply(reply)

    def _record_end(self, status: CallStatus, error: str | None) -> bool:
        """Give False if the call had already ended."""
        record = self.record
        if record.status != "pending":
            return False
        if self._children:
            self._children.close()
        record.status = status
        if self._started:
            record.duration_ms = round((time.perf_counter() - self._started) * 1000, 3)
        if error is not None:
            record.error = error[:MAX_ERROR_CHARACTERS]
        del self._scope.open[self]
        self._pipeline.announce(record)
        return True


async def _call_in_thread(tool: Tool, keywords: dict[str, Any]) -> Any:
    # `concurrent_calls` bounds these threads. A shared limiter would let one run's slow tools stall all others.
    limiter = anyio.CapacityLimiter(math.inf)
    thread = asyncio.create_task(
        anyio.to_thread.run_sync(_outcome_of, tool, keywords, abandon_on_cancel=True, limiter=limiter)
    )
    try:
        result, error = await asyncio.shield(thread)
    except asyncio.CancelledError:
        # The call has settled, but its thread cannot be stopped, so it keeps its turn.
        await asyncio.wait([thread])
        raise
    if error:
        raise error
    return await result if inspect.isawaitable(result) else result


def _outcome_of(tool: Tool, keywords: dict[str, Any]) -> tuple[Any, BaseException | None]:
    """A task that ended with SystemExit would stop the event loop."""
    try:
        return tool.handler(**keywords), None
    except BaseException as error:
        return None, error
