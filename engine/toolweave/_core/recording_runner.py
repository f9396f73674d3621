"""Running a saved script against a recording. No tool executes, and nothing is stored."""

import heapq
from collections import defaultdict, deque

from msgspec import UNSET

from toolweave._core.engine_state import EngineState, Runtime
from toolweave._core.recordings import Exchange, Recording
from toolweave._core.registry import empty_toolbox
from toolweave._core.runner import Attempt
from toolweave._core.saved_scripts import SavedScript
from toolweave._core.script import ScriptRunner, as_answer, is_call, tool_named_by
from toolweave._core.spec import Job, RunSpec, ToolList
from toolweave._model_text.truncate import cut
from toolweave._results import RunEnd
from toolweave_bridge.catalog import Catalog, normalize_name
from toolweave_bridge.limits import overridden
from toolweave_bridge.records import Reply
from toolweave_bridge.tools.secrecy import masked
from toolweave_bridge.tools.tool import Tool, no_handler
from toolweave_bridge.values.encoding import NotJson, digest_of, encode
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_sandbox.host.messages import Request

# They have no answer to record, so a script may gain or lose them.
_SILENT_SERVICES = ("options", "sleep")
_QUOTED_CHARACTERS = 300


async def first_difference(engine: EngineState, script: SavedScript, recording: Recording) -> str | None:
    """Run a script on a recording's answers, and tell the first thing that it does otherwise than then."""
    spec = RunSpec(
        run_id="test",
        job=Job(code=script.code, inputs=encode(script.with_defaults(recording.inputs))),
        seed=bytes.fromhex(recording.seed),
        has_timers=recording.timers,
        mcp_errors=recording.mcp_errors,
        modules=engine.modules,
        toolbox=empty_toolbox(),
        limits=overridden(engine.limits, script.limits),
    )
    attempt = Attempt(
        spec=spec,
        tool_list=ToolList(encode(recording.all_tools), recording.names_like_mcp),
        store=encode({key: encode(value).decode() for key, value in recording.store.items()}),
    )
    runner = _RecordingRunner(engine.require_open(), attempt, script, recording)
    return runner.difference_at(await runner.execute())


class _RecordingRunner(ScriptRunner):
    """Holds a script's calls to the recorded ones, in their order, and answers them in the recorded steps."""

    def __init__(self, runtime: Runtime, attempt: Attempt, script: SavedScript, recording: Recording) -> None:
        super().__init__(runtime, attempt)
        self._script, self._recording = script, recording
        self.first_clock = self._clock = recording.steps[0].clock
        exchanges = list(enumerate(recording.exchanges))
        self._calls, self._made = [(number, one) for number, one in exchanges if one.tool is not None], 0
        self._asked: dict[tuple[str | None, str], deque[int]] = defaultdict(deque)
        for number, one in exchanges:
            self._asked[one.service, digest_of(one.arguments)].append(number)
        # When each exchange was answered: the step, and the place in it.
        self._answered_at = {
            number: (index, place)
            for index, step in enumerate(recording.steps)
            for place, number in enumerate(step.answers)
        }
        # Those of the open requests, each with the request's id and the exchange's number.
        self._due: list[tuple[tuple[int, int], int, int | None]] = []
        self._difference: str | None = None

    def requested(self, request: Request) -> None:
        if request.reservation:
            request.reservation.release()
        if self.ending.done():
            return
        try:
            arguments = decode_untrusted(request.json or b"null")
        except NotJson:
            arguments = request.json.decode(errors="replace")
        if is_call(request):
            number = self._match_call(tool_named_by(request), arguments, request.line)
        elif recorded := self._asked[request.name, digest_of(arguments)]:
            number = recorded.popleft()
        elif request.name in _SILENT_SERVICES:
            heapq.heappush(self._due, ((0, 0), request.id, None))
            return
        else:
            self._differ(f"It asks for {_spelt(request.name, arguments)}, which the run did not")
            return
        if number in self._answered_at:
            heapq.heappush(self._due, (self._answered_at[number], request.id, number))

    def _match_call(self, name: str, arguments: object, line: int) -> int | None:
        """Give the number of the exchange that a call repeats. If it differs, end the run."""
        self._made += 1
        start = f"Call {self._made}{f' (line {line})' if line else ''}"
        if self._made > len(self._calls):
            self._differ(f"{start} is one more than the run made: {_spelt(name, arguments)}")
            return None
        number, recorded = self._calls[self._made - 1]
        tool, arguments = recorded.tool or "", masked(arguments, recorded.secret)
        if normalize_name(name) != normalize_name(tool) or digest_of(arguments) != digest_of(recorded.arguments):
            self._differ(f"{start} differs.\n{_contrast(_call_of(recorded), _call_of(recorded, name, arguments))}")
        elif recorded.result is not UNSET and not self._may_call(tool):
            self._differ(f"{start} is of {tool}, which the script's `tools` do not have")
        return number

    def _may_call(self, tool: str) -> bool:
        return bool(Catalog([Tool(name=tool, handler=no_handler)], (self._script.header.tools,)).tools)

    def waiting(self) -> None:
        if self.ending.done() or not self.execution:
            return
        if not self._due:
            self._differ("It waits for a call that the run did not wait for")
            return
        step, answers = self._due[0][0][0], []
        while self._due and self._due[0][0][0] == step:
            _, request_id, number = heapq.heappop(self._due)
            recorded = Exchange() if number is None else self._recording.exchanges[number]
            result = None if recorded.result is UNSET else recorded.result
            answers.append(as_answer(request_id, Reply(encode(result), recorded.error)))
        self._clock = max(self._clock, self._recording.steps[step].clock)
        self.execution.deliver(answers, self._clock)

    def _differ(self, difference: str) -> None:
        self._difference = difference
        self.end(RunEnd())

    def difference_at(self, end: RunEnd) -> str | None:
        """Tell the first difference, now that the script has ended."""
        if self._difference:
            return self._difference
        if end.error:
            return f"It fails: {end.error.message}\n{end.error.stack or ''}".rstrip()
        if self._made < len(self._calls):
            return f"Call {self._made + 1} is missing: {cut(_call_of(self._calls[self._made][1]), _QUOTED_CHARACTERS)}"
        if digest_of(end.value) != digest_of(self._recording.value):
            return (
                f"Its value differs.\n{_contrast(encode(self._recording.value).decode(), encode(end.value).decode())}"
            )
        return None


def _call_of(recorded: Exchange, name: str | None = None, arguments: object = None) -> str:
    return f"{name or recorded.tool}({encode(arguments if name else recorded.arguments).decode()})"


def _spelt(name: str, arguments: object) -> str:
    return cut(f"{name}({encode(arguments).decode()})", _QUOTED_CHARACTERS)


def _contrast(then: str, now: str) -> str:
    """Give a line for each of two texts. Long ones are cut to around the place where they part."""
    same = next((at for at, pair in enumerate(zip(then, now, strict=False)) if pair[0] != pair[1]), len(then))
    start = 0 if (same := min(same, len(now))) < _QUOTED_CHARACTERS * 2 // 3 else same - _QUOTED_CHARACTERS // 2

    def part(text: str) -> str:
        end = start + _QUOTED_CHARACTERS
        return f"{'…' * bool(start)}{text[start:end]}{'…' * (len(text) > end)}"

    return f"recorded: {part(then)}\nnow:      {part(now)}"
