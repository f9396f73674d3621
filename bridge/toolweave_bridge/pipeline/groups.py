"""The calls of one parent: how each is made and recorded, and how they are all suspended or cancelled."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

from toolweave_bridge.errors import ToolError
from toolweave_bridge.limits import LimitExceeded
from toolweave_bridge.pipeline.calls import CallState, Found, GroupState, OnReply
from toolweave_bridge.pipeline.interfaces import ScriptRequest, UnfinishedCall
from toolweave_bridge.records import CallRecord, Reply, bounded_arguments
from toolweave_bridge.slicing import sliced, yield_to_loop
from toolweave_bridge.tools.secrecy import names_holding
from toolweave_bridge.tools.tool import Tool, ToolBackend, backend_of
from toolweave_bridge.values.encoding import Json, NotJson, decode, encode, to_valid_unicode
from toolweave_sandbox.host.memory import Reservation

# Tools that call each other in a circle would otherwise build ever longer ids, until `calls` ran out.
_MAX_DEPTH = 32
_CLOSED_AT_ONCE = 250


class CallGroup(GroupState):
    """Makes and ends the calls of one parent: a script, the host program, or a tool through its context."""

    __slots__ = ()

    @property
    def is_stuck(self) -> bool:
        """Whether there are open calls, and each waits for a decision."""
        return bool(self.held) and len(self.held) == len(self.open)

    def start(
        self,
        name: str,
        json: Json,
        on_reply: OnReply,
        *,
        reservation: Reservation | None = None,
        call_id: str | None = None,
        request: ScriptRequest | None = None,
        passed_secrets: Collection[str] = (),
    ) -> CallState | None:
        """Make a call: count it, resolve its name, record it, and start its stages.

        Give None, and never reply, if the run has ended or ends by this call.
        """
        if self.is_closed:
            return None
        try:
            self.pipeline.budget.count_call(len(json), self.pipeline.reusable.count)
        except LimitExceeded as exceeded:
            self.pipeline.on_limit(exceeded)
            return None
        found = self._resolve(name)
        record = self._record(call_id or self._next_id(), name, found, json, request, passed_secrets)
        call = CallState(self.pipeline, self, record, found, json, reservation, on_reply, passed_secrets=passed_secrets)
        self._add(call)
        call.start()
        return call

    def start_again(self, earlier: UnfinishedCall, json: Json, on_reply: OnReply) -> None:
        """Go on with a call that an earlier attempt made, counted and recorded."""
        if self.is_closed:
            return
        record = earlier.record
        record.status, record.error = "pending", None
        found = self._resolve(record.tool)
        call = CallState(self.pipeline, self, record, found, json, None, on_reply, earlier, in_doubt=earlier.in_doubt)
        call.passed_secrets, call.waiting_beneath = earlier.secret, earlier.waiting_beneath
        self._add(call)
        call.start()

    def record_as_cancelled(self, name: str, json: Json) -> None:
        """Record a call that was made as the run ended, and never starts."""
        if len(self.pipeline.records) < self.pipeline.budget.limits.calls:
            found = self._resolve(name)
            call = CallState(
                self.pipeline, self, self._record(self._next_id(), name, found, json, None, ()), found, json
            )
            self._add(call)
            call.cancel()

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """Make a call for a tool, and wait for its result. Raise `ToolError` if it fails."""
        if self.depth > _MAX_DEPTH:
            raise ToolError(f"Tools call each other more than {_MAX_DEPTH} levels deep")
        try:
            json = encode(arguments)
        except NotJson as error:
            raise ToolError(f"Cannot send the arguments of {name}: {error}") from None
        passed_secrets: Collection[str] = ()
        if self.secrets:
            async with self.check_lock:
                passed_secrets = await sliced(names_holding, decode(json), self.secrets)
        replied: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

        def on_reply(reply: Reply) -> None:
            if not replied.done():
                replied.set_result(reply)

        if not (call := self.start(name, json, on_reply, passed_secrets=passed_secrets)):
            raise ToolError(f"{name} was not called, since its caller has ended")
        try:
            reply = await replied
        finally:
            call.cancel()
        if reply.error is not None:
            raise ToolError(reply.error)
        return decode(reply.json)

    @staticmethod
    def beneath(parent: CallState) -> "CallGroup":
        """Make the group for the calls that a tool makes."""
        above, earlier = parent.group, parent.earlier
        return CallGroup(
            above.pipeline,
            parent.id,
            above.run_stages,
            count=earlier.children if earlier else 0,
            is_closed=not parent.is_executing,
            depth=above.depth + 1,
            read_only=parent.record.read_only,
            root_id=above.root_id or parent.id,
            is_retried=above.is_retried or bool(earlier and earlier.in_doubt and earlier.decision),
            callers=(*above.callers, parent.task),
            secrets=parent.secrets,
            turn_holders={**(above.turn_holders or {}), **{limit.name: parent.id for limit in parent.turns}},
        )

    def suspend(self) -> list[CallRecord]:
        """Leave the held calls for a later attempt. Give their records, and those of the calls that they wait for."""
        records: list[CallRecord] = []
        while self.held:
            (call := self.held.pop()).suspend()
            records += call.record, *call.waiting_beneath
        return records

    def close(self) -> None:
        """Cancel what is still open. Every record is final when this returns."""
        self.is_closed = True
        if on_close := self.on_close:
            self.on_close = None
            on_close()
        self.held.clear()
        for call in list(self.open):
            call.cancel()

    def stop(self) -> None:
        """Cancel the calls under way, and start no more. A long queue is left to `close_in_slices`."""
        if len(self.open) <= _CLOSED_AT_ONCE:
            self.close()
            return
        self.is_closed = True
        self.held.clear()
        for call in [call for call in self.open if not call.is_queued]:
            call.cancel()

    async def close_in_slices(self) -> None:
        """Do as `close`, and let the event loop go on meanwhile, so that the cancelled tasks unwind."""
        self.stop()
        for count, call in enumerate(list(self.open), 1):
            call.cancel()
            if not count % _CLOSED_AT_ONCE:
                await yield_to_loop()

    def _resolve(self, name: str) -> Found:
        found = self.pipeline.toolbox.resolve(name)
        return backend_of(found) if isinstance(found, Tool) else found

    def _record(
        self,
        call_id: str,
        name: str,
        found: Found,
        json: Json,
        request: ScriptRequest | None,
        passed_secrets: Collection[str],
    ) -> CallRecord:
        if isinstance(found, ToolBackend):
            name, read_only, secret = found.tool.name, found.tool.read_only, found.secret_names
        else:
            name, read_only, secret = to_valid_unicode(name[:256]), False, self.pipeline.toolbox.secret_names
        if passed_secrets:
            secret = secret.union(passed_secrets)
        arguments = bounded_arguments(json, secret)
        record = CallRecord(id=call_id, parent_id=self.parent_id, tool=name, read_only=read_only, arguments=arguments)
        self.pipeline.records.append(record)
        if self.pipeline.recorder:
            self.pipeline.recorder.called(record, json, request, secret)
        return record

    def _add(self, call: CallState) -> None:
        pipeline, call.secrets = self.pipeline, self.secrets
        if pipeline.progress:
            pipeline.announce(call.record)
        self.open[call] = None
        if pipeline.trace:
            pipeline.trace.begin_call(call.record, call.found)
        if pipeline.waits.open_questions:
            pipeline.waits.note_change()

    def _next_id(self) -> str:
        self.count += 1
        return f"{self.parent_id}/{self.count}"
