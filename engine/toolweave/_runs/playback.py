"""Leading a script through the steps of its journal, and holding its requests to the ones recorded there."""

from typing import NamedTuple

from toolweave._journal import records
from toolweave._journal.history import History, PastCall, PastReply, reply_in
from toolweave._journal.reading import Data, Link
from toolweave._wording.cutting import cut
from toolweave_bridge.errors import StorageError
from toolweave_bridge.pipeline.invocation import Reply
from toolweave_bridge.pipeline.ledger import Json
from toolweave_bridge.values.encoding import encode
from toolweave_sandbox.host.messages import Answer, Request

_SHOWN_BYTES = 1500


class Diverged(Exception):
    """The script did not do as it did before."""


class _Expected(NamedTuple):
    name: str
    json: Data
    beginning: bytes
    call: PastCall | None


def as_answer(request_id: int, reply: Reply) -> Answer:
    ok = reply.error is None
    return Answer(request_id, ok, reply.json if ok else encode({"message": reply.error}))


class Playback:
    """It reads the journal again as the script goes, and holds one step of it at a time."""

    def __init__(self, history: History) -> None:
        self._history, self._reader = history, history.read_again()
        # The first step only starts the script.
        self._steps_left, self._matched = max(0, history.step_count - 1), 0
        # The requests that the script makes before the next step.
        self._expected: dict[int, _Expected] = {}
        self._step: records.Step | None = None
        # By request, for those that no step has answered yet.
        self._replies: dict[int, PastReply | None] = {}

    @property
    def is_exhausted(self) -> bool:
        return not self._steps_left and self._matched == self._history.request_count

    async def begin(self) -> None:
        """Read what the script asks for in its first step, unless that has been done."""
        if not self._reader.count:
            await self._read_to_next_step()
            await self._read_to_next_step()

    def match(self, request: Request) -> None:
        past = self._expected.pop(request.id, None)
        if not past or past.name != request.name or not past.json.equals(request.json):
            raise self._divergence(past, f"asked for {_shown(request.name, request.json)}")
        self._matched += 1

    async def next_step(self) -> tuple[list[Answer], int]:
        """Give the answers and the clock. The script waits, and the journal is not exhausted."""
        if self._expected:
            raise self._divergence(self._expected.get(self._matched), "waited")
        if not (step := self._step):
            raise StorageError(f"{self._history.location} was changed or removed while it was in use")
        replies = [(number, self._replies.pop(number, None)) for number in step.answers]
        answers = [as_answer(number, await reply.load()) for number, reply in replies if reply]
        await self._read_to_next_step()
        self._steps_left -= 1
        return answers, step.clock

    def ended_early(self) -> Diverged:
        return self._divergence(self._expected.get(self._matched) or self._later_call(), "ended")

    def _later_call(self) -> _Expected | None:
        """Find the next request among the calls, for a script that ended some steps before it."""
        call = next((call for call in self._history.calls.values() if call.request == self._matched), None)
        if not call:
            return None
        return _Expected(f"tools.{call.record.tool}", call.arguments, encode(call.record.arguments), call)

    async def _read_to_next_step(self) -> None:
        self._step = None
        self._reader.renew()
        while link := await self._reader.next():
            match line := link.line:
                case records.Step():
                    self._step = line
                    return
                case records.Call(request=int(number)):
                    self._expect(number, line.name or "", link, self._history.calls.get(line.call))
                case records.Request():
                    self._expect(line.request, line.name, link, None)
                case records.Result():
                    if (call := self._history.calls.get(line.call)) and call.request in self._replies:
                        self._replies[call.request] = reply_in(line, link.data)
                case records.Answer():
                    self._replies[line.request] = reply_in(line, link.data)

    def _expect(self, number: int, name: str, link: Link, call: PastCall | None) -> None:
        # A later attempt records again a request that had got no answer.
        if number not in self._replies and link.data is not None:
            self._replies[number] = None
            self._expected[number] = _Expected(name, link.data, link.beginning[:_SHOWN_BYTES], call)

    def _divergence(self, past: _Expected | None, instead: str) -> Diverged:
        place = f"call {past.call.record.id}" if past and past.call else f"request {self._matched + 1}"
        recorded = _shown(past.name, past.beginning) if past else "no request"
        if past and past.call and past.call.secret:
            recorded, instead = past.name, "did otherwise"
        return Diverged(f"The replay diverged at {place}: the journal has {recorded}, but the script {instead}")


def _shown(name: str, json: Json) -> str:
    return f"{name[:256]}({cut(json[:_SHOWN_BYTES].decode(errors='replace'), 300)})"
