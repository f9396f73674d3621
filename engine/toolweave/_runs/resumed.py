"""Runs that begin by replaying their journal."""

import asyncio
from dataclasses import replace
from functools import partial

import msgspec

from toolweave._journal.chain import as_data
from toolweave._journal.history import History
from toolweave._runs.options import read_options
from toolweave._runs.order import Order, Services
from toolweave._runs.playback import Diverged, Playback
from toolweave._runs.result import RunError
from toolweave._runs.run import LEAST_WAIT_SECONDS
from toolweave._runs.script import ScriptRun
from toolweave._runs.text import Ending
from toolweave_bridge.errors import StorageError
from toolweave_bridge.pipeline.records import bounded_arguments
from toolweave_sandbox.host.messages import Outcome, Request
from toolweave_sandbox.paths import guest_fingerprint
from toolweave_sandbox.wire import State

# A replay repeats the computing of its run, perhaps on a slower machine.
_TIME_FACTOR, _SPARE_SECONDS = 2, 1.0


class ResumedRun(ScriptRun):
    """No tool executes until the script has made every recorded request again."""

    def __init__(self, services: Services, order: Order, history: History) -> None:
        super().__init__(services, order)
        self._history, self._playback, self._is_live = history, Playback(history), False
        self._first_clock = history.first_clock
        self._records = {call.request: call.record for call in history.calls.values() if call.request is not None}
        self._stepping: asyncio.Task[None] | None = None

    @property
    def is_caught_up(self) -> bool:
        return self._playback.is_exhausted

    async def _drive(self) -> Ending:
        self._set_deadline(max(self._limits.timeout, LEAST_WAIT_SECONDS))
        return await super()._drive()

    async def _prepare(self) -> None:
        self._allow_for_replay()
        await self._playback.begin()

    def _release(self) -> None:
        if self._stepping:
            self._stepping.cancel()
        super()._release()

    def requested(self, request: Request) -> None:
        if self._playback.is_exhausted:
            self._go_live()
            super().requested(request)
            return
        if request.grant:
            request.grant.release()
        try:
            if self._ended.done():
                return
            self._playback.match(request)
            if request.name == "options":
                self._limits = read_options(request.json).lower(self._limits)
                self._allow_for_replay()
        except Diverged as divergence:
            self.fail("aborted", str(divergence))

    def waiting(self) -> None:
        if self._playback.is_exhausted:
            self._go_live()
            super().waiting()
        elif not self._ended.done():
            self._stepping = asyncio.create_task(self._take_step())

    async def _take_step(self) -> None:
        try:
            answers, clock = await self._playback.next_step()
        except (Diverged, StorageError) as error:
            self.fail("aborted", str(error))
        else:
            if self._execution and not self._ended.done():
                self._execution.deliver(answers, clock)

    def ended(self, outcome: Outcome) -> None:
        if not self._playback.is_exhausted and outcome.state in (State.RETURNED, State.THREW):
            self.fail("aborted", str(self._playback.ended_early()))
        elif not self._is_live:
            self._began = self._loop.time() - self._history.spent_ms / 1000
        super().ended(outcome)

    def _allow_for_replay(self) -> None:
        self._set_deadline(_TIME_FACTOR * self._limits.timeout + _SPARE_SECONDS)

    def _go_live(self) -> None:
        if self._is_live or self._ended.done():
            return
        self._is_live = True
        self._take_over(self._history)
        requests, self.order.open_requests = self.order.open_requests, ()
        for request in requests:
            if request.reply:
                self._answer(request.number, request.reply)
            elif request.call:
                self._scope.start_again(request.call, request.json, partial(self._answer, request.number))
            else:
                self._serve(request.number, request.name, request.json)


class Replay(ResumedRun):
    """It stops where the journal does, and must end as the run did."""

    def _go_live(self) -> None:
        self.end(self._recorded_ending())

    async def _conclude(self, outcome: Outcome) -> Ending:
        recorded = self._history.ended
        if recorded and not recorded.outcome.by_script:
            return self._recorded_ending()
        ending = await super()._conclude(outcome)
        if difference := await self._difference(ending):
            return Ending(RunError("aborted", f"The replay diverged after its last call: {difference}"))
        return ending

    async def _list_late(self, calls: list[Request]) -> None:
        # A replay has no tools to look their names up in.
        recorded = (past for past in self._history.calls.values() if past.is_late)
        for past, call in zip(recorded, calls, strict=False):
            if self._pipeline.pacer.must_wait:
                await self._pipeline.pacer.wait()
            # The guest cuts their arguments short, so the journal may hold them as a string.
            if past.arguments.equals(as_data(call.json)):
                self._pipeline.records.append(replace(past.record, arguments=bounded_arguments(call.json, past.secret)))

    def _recorded_ending(self) -> Ending:
        recorded = self._history.ended
        if recorded and recorded.outcome.by_script:
            return Ending(RunError("aborted", "The replay diverged after its last call: the script went on"))
        error = recorded.outcome.error if recorded else None
        return Ending(error, is_paused=not error)

    async def _difference(self, ending: Ending) -> str | None:
        recorded, execution = self._history.ended, self._execution
        if not (recorded and execution):
            return None
        outcome, closing = recorded.outcome, await self._history.closing(recorded)
        is_same_guest = self._history.guest == guest_fingerprint()
        if not is_same_guest and outcome.error and outcome.error.kind == "budget":
            return None
        if ending.status != outcome.status:
            return f"it {ending.status}, and the run had {outcome.status}"
        if (closing.value, closing.output, closing.writes) != (
            msgspec.Raw(ending.json or b""),
            execution.output,
            ending.writes,
        ):
            return "its value, output or stored values differ"
        if len(self._pipeline.records) != len(self._history.calls):
            return "the calls that it made as it ended differ"
        if is_same_guest and execution.fuel != outcome.usage.fuel:
            return f"it used {execution.fuel:,} fuel, and the run had used {outcome.usage.fuel:,}"
        return None
