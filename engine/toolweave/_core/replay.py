"""Runs that begin by replaying their journal: the script runs again, and gets the recorded answers."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec

from toolweave._core.engine_state import Runtime
from toolweave._core.runner import LEAST_WAIT_SECONDS, Attempt
from toolweave._core.script import ScriptRunner, as_answer
from toolweave._core.services import read_options
from toolweave._journal import lines
from toolweave._journal.codec import as_data
from toolweave._journal.history import QUOTED_BYTES, History
from toolweave._journal.past import PastCall, PastReply, PastScript, reply_in
from toolweave._journal.reading import CheckedLine, Data
from toolweave._model_text.truncate import cut
from toolweave._results import RunEnd, RunError
from toolweave_bridge.errors import StorageError
from toolweave_bridge.records import bounded_arguments
from toolweave_bridge.values.encoding import Json, encode
from toolweave_sandbox.host.messages import Answer, Request, VmExit
from toolweave_sandbox.paths import guest_fingerprint
from toolweave_sandbox.wire import State

# A replay repeats the computing of its run, perhaps on a slower machine.
_TIME_FACTOR, _SPARE_SECONDS = 2, 1.0


class _Diverged(Exception):
    """The script did not do as it did before."""


class _Expected(NamedTuple):
    """A request that the journal has, and that the script has yet to make again."""

    name: str
    json: Data
    # The start of its JSON, for a message.
    beginning: bytes
    call: PastCall | None


class _Playback:
    """Gives a script's recorded steps in turn, and holds its requests to the recorded ones.

    For the run's own script it reads the journal again as that goes, and keeps one step in memory at a time.
    """

    def __init__(self, history: History, script: PastScript) -> None:
        self._history, self._script, self._reader = history, script, history.read_again()
        self._kept_lines = None if script.kept_lines is None else iter(script.kept_lines)
        self._has_begun = False
        # The first step only starts the script.
        self._steps_left, self._matched = max(0, script.step_count - 1), 0
        # The requests that the script makes before the next step.
        self._expected: dict[int, _Expected] = {}
        self._step: lines.Step | None = None
        # By request, for those that no step has answered yet.
        self._replies: dict[int, PastReply | None] = {}

    @property
    def is_exhausted(self) -> bool:
        return not self._steps_left and self._matched == self._script.request_count

    async def begin(self) -> None:
        """Read what the script asks for in its first step, unless that has been done."""
        if not self._has_begun:
            self._has_begun = True
            await self._read_to_next_step()
            await self._read_to_next_step()

    def match(self, request: Request) -> None:
        """Raise `_Diverged` unless the journal has this very request."""
        past = self._expected.pop(request.id, None)
        if not past or past.name != request.name or not past.json.equals(request.json):
            raise self._divergence(past, f"asked for {_describe_request(request.name, request.json)}")
        self._matched += 1

    async def next_step(self) -> tuple[list[Answer], int]:
        """Give the answers and the clock of the next step. The script must be waiting, and a step be left."""
        if self._expected:
            raise self._divergence(self._expected.get(self._matched), "waited")
        if not (step := self._step):
            raise StorageError(f"{self._history.location} was changed or removed while it was in use")
        replies = [(number, self._replies.pop(number, None)) for number in step.answers]
        answers = [as_answer(number, await reply.load()) for number, reply in replies if reply]
        await self._read_to_next_step()
        self._steps_left -= 1
        return answers, step.clock

    def ended_early(self) -> _Diverged:
        """Give the error for a script that ended before its journal does."""
        return self._divergence(self._expected.get(self._matched) or self._later_call(), "ended")

    def _later_call(self) -> _Expected | None:
        """Find the next request among the calls, for a script that ended some steps before it."""
        own = (call for call in self._history.calls.values() if call.made_by is self._script)
        call = next((call for call in own if call.request == self._matched), None)
        if not call:
            return None
        return _Expected(f"tools.{call.record.tool}", call.arguments, encode(call.record.arguments), call)

    async def _read_to_next_step(self) -> None:
        self._step = None
        self._reader.renew()
        while read := next(self._kept_lines, None) if self._kept_lines else await self._reader.next():
            if self._history.has_nested and self._history.script_of(read.line) is not self._script:
                continue
            match line := read.line:
                case lines.Step():
                    self._step = line
                    return
                case lines.Call(request=int(number)):
                    self._expect(number, line.name or "", read, self._history.calls.get(line.call))
                case lines.Request():
                    self._expect(line.request, line.name, read, None)
                case lines.Result():
                    if (call := self._history.calls.get(line.call)) and call.request in self._replies:
                        self._replies[call.request] = reply_in(line, read.data)
                case lines.Answer():
                    self._replies[line.request] = reply_in(line, read.data)

    def _expect(self, number: int, name: str, read: CheckedLine, call: PastCall | None) -> None:
        # A later attempt records again a request that had got no answer.
        if number not in self._replies and read.data is not None:
            self._replies[number] = None
            self._expected[number] = _Expected(name, read.data, read.beginning[:QUOTED_BYTES], call)

    def _divergence(self, past: _Expected | None, instead: str) -> _Diverged:
        place = f"call {past.call.record.id}" if past and past.call else f"request {self._matched + 1}"
        recorded = _describe_request(past.name, past.beginning) if past else "no request"
        if past and past.call and past.call.secret:
            recorded, instead = past.name, "did otherwise"
        return _Diverged(f"The replay diverged at {place}: the journal has {recorded}, but the script {instead}")


def _describe_request(name: str, json: Json) -> str:
    return f"{name[:256]}({cut(json[:QUOTED_BYTES].decode(errors='replace'), 300)})"


class ResumeRunner(ScriptRunner):
    """Replays its journal, and then goes on live. No tool executes until every recorded request was made again."""

    def __init__(self, runtime: Runtime, attempt: Attempt) -> None:
        super().__init__(runtime, attempt)
        history = attempt.history
        assert history
        script = attempt.past_script or history.script
        calls = history.calls[self.script_id].children if self.script_id else history.calls.values()
        self.first_clock = script.first_clock
        self.records_by_request = {c.request: c.record for c in calls if c.made_by is script and c.request is not None}
        self._history, self._playback, self._is_live = history, _Playback(history, script), False
        self._stepping: asyncio.Task[None] | None = None

    @property
    def is_replaying(self) -> bool:
        return not self._playback.is_exhausted

    async def drive(self) -> RunEnd:
        self.set_deadline(max(self.limits.timeout, LEAST_WAIT_SECONDS))
        return await super().drive()

    async def prepare(self) -> None:
        self._allow_time_for_replay()
        await self._playback.begin()

    def release(self) -> None:
        if self._stepping:
            self._stepping.cancel()
        super().release()

    def requested(self, request: Request) -> None:
        if not self.is_replaying:
            self._at_end_of_journal()
            super().requested(request)
            return
        if request.reservation:
            request.reservation.release()
        if self.ending.done():
            return
        try:
            self._playback.match(request)
        except _Diverged as divergence:
            self.fail("aborted", str(divergence))
            return
        if request.name == "options":
            self.limits = read_options(request.json).lower(self.limits)
            self._allow_time_for_replay()

    def waiting(self) -> None:
        if not self.is_replaying:
            self._at_end_of_journal()
            super().waiting()
        elif not self.ending.done():
            self._stepping = asyncio.Task(self._replay_step())

    def ended(self, vm_exit: VmExit) -> None:
        if self.is_replaying and vm_exit.state in (State.RETURNED, State.THREW):
            self.fail("aborted", str(self._playback.ended_early()))
        elif not self._is_live:
            self.began = self.loop.time() - self._history.spent_ms / 1000
        super().ended(vm_exit)

    async def _replay_step(self) -> None:
        try:
            answers, clock = await self._playback.next_step()
        except (_Diverged, StorageError) as error:
            self.fail("aborted", str(error))
        else:
            if self.execution and not self.ending.done():
                self.execution.deliver(answers, clock)

    def _allow_time_for_replay(self) -> None:
        self.set_deadline(_TIME_FACTOR * self.limits.timeout + _SPARE_SECONDS)

    def _at_end_of_journal(self) -> None:
        """Go live: answer or start again each request whose answer no earlier attempt delivered."""
        if self._is_live or self.ending.done():
            return
        self._is_live = True
        self.continue_from(self._history)
        while self.attempt.open_requests:
            request = self.attempt.open_requests.popleft()
            if request.reply:
                self.answer(request.number, request.reply)
            elif request.call:
                self.calls.start_again(request.call, request.json, partial(self.answer, request.number))
            else:
                self.serve(request.number, request.name, request.json)


class ReplayRunner(ResumeRunner):
    """Replays its journal and never goes live. It must end as the recorded run did."""

    def _at_end_of_journal(self) -> None:
        self.end(self._recorded_end())

    async def end_from_exit(self, vm_exit: VmExit) -> RunEnd:
        recorded = self._history.outcome
        if recorded and not recorded.line.by_script:
            return self._recorded_end()
        end = await super().end_from_exit(vm_exit)
        if difference := await self._difference_from_record(end):
            return RunEnd(RunError("aborted", f"The replay diverged after its last call: {difference}"))
        return end

    async def record_late_calls(self, requests: list[Request]) -> None:
        # A replay has no tools to look their names up in.
        recorded = (past for past in self._history.calls.values() if past.is_late)
        for past, request in zip(recorded, requests, strict=False):
            if self.pipeline.pacer.must_wait:
                await self.pipeline.pacer.wait()
            # The guest cuts their arguments short, so the journal may hold them as a string.
            if past.arguments.equals(as_data(request.json)):
                arguments = bounded_arguments(request.json, past.secret)
                self.pipeline.records.append(replace(past.record, arguments=arguments))

    def _recorded_end(self) -> RunEnd:
        """Give the end of a run that was stopped from outside its script, as the replay now is."""
        recorded = self._history.outcome
        if recorded and recorded.line.by_script:
            return RunEnd(RunError("aborted", "The replay diverged after its last call: the script went on"))
        error = recorded.line.error if recorded else None
        return RunEnd(error, is_paused=not error)

    async def _difference_from_record(self, end: RunEnd) -> str | None:
        recorded, execution = self._history.outcome, self.execution
        if not (recorded and execution):
            return None
        line, data = recorded.line, await self._history.outcome_data(recorded)
        # Another build of the guest uses other amounts of fuel and memory.
        is_same_guest = self._history.guest == guest_fingerprint()
        if not is_same_guest and line.error and line.error.kind == "budget":
            return None
        if end.status != line.status:
            return f"it {end.status}, and the run had {line.status}"
        output, fuel = execution.output, execution.fuel
        if self.saved:
            end, output, fuel = self.saved.with_stored(end, ()), self.saved.output_with(output), fuel + self.saved.fuel
        replayed = msgspec.Raw(end.json or b""), output, end.store_changes, end.stored_outside
        if replayed != (data.value, data.output, data.store_changes, data.stored_outside):
            return "its value, output or stored values differ"
        if len(self.pipeline.records) != len(self._history.calls):
            return "the calls that it made as it ended differ"
        if is_same_guest and fuel != line.usage.fuel:
            return f"it used {fuel:,} fuel, and the run had used {line.usage.fuel:,}"
        return None
