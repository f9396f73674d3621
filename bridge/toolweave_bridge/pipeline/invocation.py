"""One call, from its name to its result."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any

import msgspec

from toolweave_bridge.catalog import UnknownTool
from toolweave_bridge.errors import StorageError, describe
from toolweave_bridge.limits import LimitPassed
from toolweave_bridge.pipeline import stages
from toolweave_bridge.pipeline.clearance import Clearance
from toolweave_bridge.pipeline.decisions import denial
from toolweave_bridge.pipeline.hooks import Call
from toolweave_bridge.pipeline.ledger import Json, Unfinished, digest_of
from toolweave_bridge.pipeline.records import MAX_ERROR_CHARACTERS, CallRecord, CallStatus, bounded_arguments
from toolweave_bridge.pipeline.stages import Held, Refusal
from toolweave_bridge.pipeline.turns import Turns
from toolweave_bridge.policy.judging import has_rules_for, judge
from toolweave_bridge.slicing import sliced, sliced_once
from toolweave_bridge.toolbox import Unavailable
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.remote import failure_of
from toolweave_bridge.tools.rounding import LARGE_DOUBLE_MARK
from toolweave_bridge.tools.secrecy import masked_text, remember_starts, secret_values
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.tools.validation import is_large
from toolweave_bridge.values.encoding import MAX_DEPTH, NotJson, decode, encode, mend
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_bridge.values.nesting import check_depth
from toolweave_sandbox.host.allowance import Grant

if TYPE_CHECKING:
    from toolweave_bridge.pipeline.scope import Scope

_MAX_MESSAGE_CHARACTERS = 1 << 16
_SHORT_BYTES = 2 * MAX_DEPTH


# Structs, here and for the other values that each call makes, since a NamedTuple is built in Python.
class Reply(msgspec.Struct, gc=False):
    json: bytes = b"null"
    error: str | None = None


class _Cleared(msgspec.Struct):
    """A call with its final arguments, which the policy has not denied."""

    tool: Tool
    arguments: dict[str, Any]
    keywords: dict[str, Any]
    for_hooks: Call | None
    clearance: Clearance


class Invocation:
    def __init__(
        self,
        scope: "Scope",
        record: CallRecord,
        tool: Tool | UnknownTool | None,
        json: Json,
        grant: Grant | None,
        earlier: Unfinished | None = None,
        passed_secrets: Collection[str] = (),
    ) -> None:
        self.record, self.is_queued = record, False
        self._scope, self._pipeline, self._tool, self._json = scope, scope.pipeline, tool, json
        self._earlier = earlier
        self._grants = [grant] if grant else []
        self._task: asyncio.Task[None] | None = None
        # Set while the call holds one of their places.
        self._turns: Turns | None = None
        self._variables: contextvars.Context | None = None
        self._on_reply: Callable[[Reply], None] | None = None
        self._children: Scope | None = None
        self._started, self._is_planned = 0.0, False
        self._secrets, self._passed_secrets = scope.secrets, passed_secrets
        # The message of a server's or model's result that is an error.
        self._reported_error: str | None = None
        # The earlier call whose place this one takes.
        self._source: str | None = None
        # An earlier attempt may have taken effect, so nothing short of a result makes the call certain.
        self._in_doubt = bool(earlier and earlier.in_doubt)
        self._if_interrupted: CallStatus = "cancelled"
        self._pipeline.announce(record)
        scope.open[self] = None
        if self._pipeline.trace:
            # With no tool yet, the call is for a server that is still connecting.
            is_mcp = tool is None or (isinstance(tool, Tool) and tool._kind == "mcp")
            self._pipeline.trace.begin_call(record, is_mcp=is_mcp)
        self._pipeline.waits.note_change()

    @property
    def only_waits(self) -> bool:
        """Whether it waits for a person or for its turn, or has made calls that all do."""
        if self.is_queued or self.record.id in self._pipeline.waits or self in self._scope.held:
            return True
        return bool(self._children and self._children.open and self._children.only_waits)

    def start(self, on_reply: Callable[[Reply], None]) -> None:
        """Begin the call, or queue it. It gets a task only with its turn, so a long queue is cheap to end."""
        self._on_reply = on_reply
        # A tool's own calls go on in that tool's context. A script's arrive in none.
        self._variables = contextvars.copy_context() if self._scope.depth else None
        # Waiting for a server or a person takes no turn, so that it keeps no other call waiting.
        turns = self._turns_for(self._tool) if self._tool else None
        if not turns or turns.take_now():
            self._begin(turns)
        else:
            self.is_queued = True
            turns.queue(self._take_offered_turn)

    def _turns_for(self, tool: Tool | UnknownTool) -> Turns:
        return self._pipeline.model_turns() if isinstance(tool, Tool) and tool._estimate else self._scope.turns

    def _take_offered_turn(self) -> bool:
        if self._scope.is_closed or self not in self._scope.open:
            return False
        assert self._tool
        self.is_queued = False
        self._pipeline.waits.note_change()
        self._begin(self._turns_for(self._tool))
        return True

    def _begin(self, turns: Turns | None) -> None:
        variables = self._pipeline.variables.copy() if self._variables is None else self._variables
        self._turns, self._task = turns, asyncio.create_task(self._run(), context=variables)
        self._pipeline.tasks.add(self._task)

    def cancel(self, reason: str = "was cancelled") -> None:
        """Settle the call now. A tool that ignores its cancellation is left behind."""
        if self in self._scope.open:
            if self._if_interrupted == "uncertain":
                reason += " after it started, so it may have taken effect"
            self._fail(self._if_interrupted, mend(f"{self.record.tool} {reason}"))
            if self._task:
                # One that has not begun never reaches the end of `_run`.
                self._task.add_done_callback(lambda _: self._let_go())
                self._task.cancel()
            else:
                self._drop_arguments()

    def suspend(self) -> None:
        """Leave a held call as it is, for a later attempt."""
        del self._scope.open[self]
        if self._in_doubt:
            self.record.status = "uncertain"
            self._pipeline.announce(self.record)
        if self._pipeline.trace:
            self._pipeline.trace.end_call(self.record)

    async def _run(self) -> None:
        if self._pipeline.trace:
            self._pipeline.trace.enter_call(self.record)
        try:
            json = await self._pass_through()
            reported_error = self._reported_error and await self._for_others(self._reported_error)
        except Held:
            self._hold()
        except Refusal as refusal:
            self._fail(refusal.status, await self._for_others(refusal.message))
        except LimitPassed as passed:
            await self._end_run(passed)
        except Exception as error:
            self._fail("error", await self._for_others(describe(error)))
        else:
            self._succeed(json, reported_error)
        finally:
            self._let_go()

    async def _end_run(self, passed: LimitPassed) -> None:
        """Writes and model operations under way finish first, or they would be uncertain or paid for in vain.

        One above this call never would finish.
        """
        pipeline = self._pipeline
        pipeline.passed = pipeline.passed or passed
        pipeline.writing -= {self._task, *self._scope.callers}
        if pipeline.writing:
            await asyncio.wait(pipeline.writing)
        pipeline.on_limit(pipeline.passed)

    def _let_go(self) -> None:
        if not (task := self._task):
            return
        self._pipeline.tasks.discard(task)
        self._pipeline.writing.discard(task)
        self._task = None
        self._give_back_turn()
        if self in self._scope.open and self not in self._scope.held:
            self.cancel()
        self._drop_arguments()

    def _drop_arguments(self) -> None:
        self._json = b""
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

    async def _pass_through(self) -> bytes:
        tool = self._tool or await self._find_tool()
        if not self._turns:
            await self._wait_for_turn(tool)
        try:
            if self._pipeline.pacer.must_wait:
                await self._pipeline.pacer.wait()
            cleared = await self._clear(tool)
            if isinstance(cleared, bytes):
                return cleared
            if not cleared.clearance.needs_approval:
                return await (self._execute_and_review if cleared.for_hooks else self._execute)(cleared)
        finally:
            self._give_back_turn()
        await cleared.clearance.obtain_approval(cleared.arguments, self._secret_names(cleared.tool))
        await self._wait_for_turn(tool)
        try:
            return await self._execute_and_review(cleared)
        finally:
            self._give_back_turn()

    async def _wait_for_turn(self, tool: Tool | UnknownTool) -> None:
        turns, self.is_queued = self._turns_for(tool), True
        with self._pipeline.waits.for_turn(self.record.id):
            await turns.take()
        self._turns, self.is_queued = turns, False
        if self._scope.is_closed:
            raise asyncio.CancelledError

    def _give_back_turn(self) -> None:
        turns, self._turns = self._turns, None
        if turns:
            turns.give_back()

    async def _clear(self, tool: Tool | UnknownTool) -> _Cleared | bytes:
        """Give the result, if there is one with nothing executed."""
        pipeline = self._pipeline
        if self._in_doubt and (resolved := self._follow_decision()):
            await pipeline.guard.receive_from(tool._names_for({}) if isinstance(tool, Tool) else [self.record.tool])
            return resolved
        if isinstance(tool, UnknownTool):
            # Its message suggests similar names, and the first one has to index them all.
            raise Refusal("error" if isinstance(tool, Unavailable) else "invalid", await sliced_once(str, tool))
        if self._scope.read_only and not tool.read_only:
            raise Refusal("denied", f"{tool.name} may write, and nothing beneath a read-only tool may")
        # Too short to be deep or heavy.
        is_short = len(self._json) <= _SHORT_BYTES
        are_large, may_be_rounded = not is_short and is_large(self._json), LARGE_DOUBLE_MARK in self._json
        arguments = self._decode_at_once() if is_short else await self._decode_arguments()
        async with self._scope.checking:
            if tool._secret_names:
                await self._note_secrets(tool, arguments)
            keywords = await stages.validate(tool, arguments, is_large=are_large, may_be_rounded=may_be_rounded)
        # Taken before the hooks, which may add something that differs each time.
        digest = digest_of(arguments) if pipeline.effects.count and not (tool.read_only or self._in_doubt) else None
        call = self._for_hooks(tool, arguments) if pipeline.hooks.before_call or pipeline.hooks.after_call else None
        if (call or self._earlier) and (final := await self._final_arguments(tool, call)) is not None:
            arguments = decode(final)
            async with self._scope.checking:
                if tool._secret_names:
                    await self._note_secrets(tool, arguments)
                keywords = await stages.validate(tool, arguments, is_large=is_large(final))
        if pipeline.guard.watches:
            await pipeline.guard.branch.catch_up()
            self._stop_if_settled()
        if not (policies := pipeline.guard.policies):
            verdict = None
        elif self._scope.checking.has_place and not has_rules_for(policies, tool, keywords):
            verdict = judge(policies, tool, keywords, pipeline.principal, ())
        else:
            async with self._scope.checking:
                verdict = await pipeline.guard.judge(tool, keywords)
        clearance = Clearance(self._scope, self.record, tool, keywords, verdict, self._earlier)
        if digest and (reused := await self._reuse(tool, digest)):
            await clearance.count_as_reused()
            return reused
        if clearance.needs_approval or pipeline.guard.is_dry_run:
            clearance.check_caps()
        if pipeline.guard.is_dry_run and not tool.read_only:
            clearance.count_as_planned()
            self._is_planned = True
            return b'{"content":[]}' if tool._remote else b"null"
        return _Cleared(tool, arguments, keywords, call, clearance)

    async def _note_secrets(self, tool: Tool, arguments: Any) -> None:
        values = await sliced(secret_values, arguments, tool._secret_names)
        self._secrets = values.union(self._secrets)
        remember_starts(self._pipeline.secrets, values)

    def _secret_names(self, tool: Tool) -> frozenset[str]:
        return tool._secret_names.union(self._passed_secrets)

    def _follow_decision(self) -> bytes | None:
        """Give the result that someone supplied, or None if the call is to run again."""
        assert self._earlier
        decision = self._earlier.decision
        if not decision and not self._earlier.idempotent:
            raise Held
        if decision and decision.action == "deny":
            raise Refusal("denied", f"{denial(self.record.tool, decision)}. Its earlier attempt may have taken effect")
        return encode(decision.value) if decision and decision.action == "resolve" else None

    async def _reuse(self, tool: Tool, digest: str) -> bytes | None:
        self._stop_if_settled()
        effect = self._pipeline.effects.take(self._scope.root_id or self.record.id, tool.name, digest)
        if not effect:
            return None
        result = None
        if effect.result is not None:
            # A write whose result cannot be read any more needs a decision, like one that had none.
            with suppress(StorageError):
                result = await effect.result.load()
        # Only now, so that a call cancelled during the read leaves the write to the next attempt.
        self._source = effect.call_id
        may_run_again = effect.result is None and (self._scope.is_retried or self._pipeline.guard.is_dry_run)
        if result is None and not may_run_again:
            self._in_doubt = True
            if self._scope.depth:
                raise Refusal("denied", f"{tool.name} was not called: an earlier run's call may have taken effect")
            if self._pipeline.ledger:
                self._pipeline.ledger.held(self.record, "uncertain", self._source, None)
            raise Held
        return result

    def _decode_at_once(self) -> Any:
        try:
            return decode_untrusted(self._json)
        except NotJson as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: NotJson) -> Refusal:
        return Refusal("invalid", f"Invalid arguments for {self.record.tool}: {error}")

    async def _decode_arguments(self) -> Any:
        try:
            if not self._scope.serves_script:
                check_depth(self._json)
            # What a tool passes on is already in the host, and waiting for room beneath a holder could deadlock.
            if self._scope.depth:
                return decode_untrusted(self._json)
            with self._pipeline.waits.for_turn(self.record.id):
                arguments, grant = await self._pipeline.memory.decode(self._json)
        except NotJson as error:
            raise self._unreadable(error) from None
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

    async def _final_arguments(self, tool: Tool, call: Call | None) -> bytes | None:
        """Give None if they are as the caller sent them. Hooks may deny what a person was shown, but not change it."""
        shown = self._earlier.shown_arguments if self._earlier else None
        if not (call and self._pipeline.hooks.before_call):
            return shown
        given = encode(call.arguments)
        json = await stages.before_call(self._pipeline.hooks, call)
        if shown:
            call.arguments = decode(shown)
        elif json != given or self._earlier:
            self.record.arguments = bounded_arguments(json, self._secret_names(tool))
            if self._pipeline.ledger:
                self._pipeline.ledger.rewritten(self.record, json)
        return shown or json

    async def _execute_and_review(self, cleared: _Cleared) -> bytes:
        call, hooks = cleared.for_hooks, self._pipeline.hooks
        if not (call and hooks.after_call):
            return await self._execute(cleared)
        try:
            call.result = decode(await self._execute(cleared))
            call.error = self._reported_error
        except Refusal as refusal:
            if self._started:
                call.error = refusal.message
                await stages.after_call(hooks, call)
            raise
        await stages.after_call(hooks, call)
        if self._reported_error and call.tool._remote:
            self._reported_error = failure_of(call.result) or f"{call.tool.name} failed"
        return await stages.encode_result(call.tool, call.result, for_script=self._scope.serves_script)

    async def _execute(self, cleared: _Cleared) -> bytes:
        tool, keywords, guard = cleared.tool, cleared.keywords, self._pipeline.guard
        try:
            if tool._remote:
                async with AsyncExitStack() as admission:
                    with self._pipeline.waits.for_turn(self.record.id):
                        send = await admission.enter_async_context(tool._remote.admit())
                    result = await self._perform(
                        cleared, lambda: stages.send(tool, send, keywords, self._new_context())
                    )
                self._reported_error = failure_of(result)
            else:
                if tool._context_parameter:
                    keywords = {**keywords, tool._context_parameter: self._new_context()}
                result = await self._perform(cleared, lambda: stages.call_handler(tool, keywords))
                if tool._estimate:
                    await cleared.clearance.settle(result)
                    self._reported_error = result.get("errorMessage")
            self.record.ran = self in self._scope.open and not self._reported_error
        finally:
            # An error's message is data too.
            if guard.watches and self._started and self in self._scope.open:
                await guard.receive_from(tool._names_for(cleared.keywords))
        return await stages.encode_result(tool, result, for_script=self._scope.serves_script)

    async def _perform(self, cleared: _Cleared, act: Callable[[], Awaitable[Any]]) -> Any:
        tool, pipeline = cleared.tool, self._pipeline
        self._stop_if_settled()
        if pipeline.passed and not self._scope.depth:
            raise pipeline.passed
        pipeline.budget.charge_execution()
        if self._task and (tool._estimate or not tool.read_only):
            pipeline.writing.add(self._task)
        if cleared.clearance.has_charges:
            await cleared.clearance.charge()
        if pipeline.ledger and not tool.read_only:
            await pipeline.ledger.intend(self.record, idempotent=tool.idempotent)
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
        self._children.callers, self._children.secrets = (*self._scope.callers, self._task), self._secrets
        pipeline = self._pipeline
        return Context(
            call_id=self.record.id,
            principal=pipeline.principal,
            deps=pipeline.deps,
            _call=self._children.call,
            _pipeline=pipeline,
            _record=self.record,
            _mask=self._for_others,
        )

    def _hold(self) -> None:
        if self in self._scope.open:
            self._scope.held.add(self)
            self._pipeline.waits.note_change()
            self._pipeline.on_hold()

    def _succeed(self, json: bytes, error: str | None) -> None:
        # Only a script gets such an error as a result.
        if error and not self._scope.serves_script:
            self._fail("error", error)
            return
        is_reused = self._source is not None and not (self._started or self._is_planned)
        status: CallStatus = "planned" if self._is_planned else "reused" if is_reused else "error" if error else "ok"
        if not self._record_end(status, json, error):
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
        if self._record_end("uncertain" if self._in_doubt else status, None, message) and self._on_reply:
            self._on_reply(Reply(error=message))

    async def _for_others(self, message: str) -> str:
        """Mask the call's secrets in a message, and cut it to a size that can be kept."""
        if self._secrets:
            message = await sliced(masked_text, message, self._secrets)
        return mend(message[:_MAX_MESSAGE_CHARACTERS])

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
            record.duration_ms = int((time.perf_counter() - self._started) * 1e6) / 1000
        if error is not None:
            record.error = error[:MAX_ERROR_CHARACTERS]
        if self._pipeline.ledger:
            self._pipeline.ledger.ended(record, json, error, self._source)
        if self._pipeline.trace:
            self._pipeline.trace.end_call(record)
        self._pipeline.announce(record)
        self._pipeline.waits.note_change()
        return True
