"""Leading a script through the steps of its journal, and holding its requests to the ones recorded there."""

from toolweave._journal.history import History, PastRequest
from toolweave._wording.cutting import cut
from toolweave_bridge.pipeline.invocation import Reply
from toolweave_bridge.pipeline.ledger import Json
from toolweave_bridge.values.encoding import encode
from toolweave_sandbox.host.messages import Answer, Request


class Diverged(Exception):
    """The script did not do as it did before."""


def as_answer(request_id: int, reply: Reply) -> Answer:
    ok = reply.error is None
    return Answer(request_id, ok, reply.json if ok else encode({"message": reply.error}))


class Playback:
    def __init__(self, history: History) -> None:
        self.history = history
        # The first step only starts the script.
        self._steps, self._matched = history.steps[:0:-1], 0

    @property
    def is_exhausted(self) -> bool:
        return not self._steps and self._matched == len(self.history.requests)

    def match(self, request: Request) -> PastRequest:
        past = self.history.requests.get(request.id) if request.id < self._expected else None
        if not past or past.name != request.name or past.json != request.json:
            raise self._divergence(past, f"asked for {_shown(request.name, request.json)}")
        self._matched += 1
        return past

    def next_step(self) -> tuple[list[Answer], int]:
        """Give the answers and the clock. The script waits, and the journal is not exhausted."""
        if self._matched < self._expected:
            raise self._divergence(self.history.requests.get(self._matched), "waited")
        step = self._steps.pop()
        replies = ((number, self.history.requests[number].delivered) for number in step.answers)
        return [as_answer(number, reply) for number, reply in replies if reply], step.clock

    def ended_early(self) -> Diverged:
        return self._divergence(self.history.requests.get(self._matched), "ended")

    @property
    def _expected(self) -> int:
        return self._steps[-1].requests if self._steps else len(self.history.requests)

    def _divergence(self, past: PastRequest | None, instead: str) -> Diverged:
        place = f"call {past.call.record.id}" if past and past.call else f"request {self._matched + 1}"
        recorded = _shown(past.name, past.json) if past else "no request"
        if past and past.call and past.call.secret:
            recorded, instead = past.name, "did otherwise"
        return Diverged(f"The replay diverged at {place}: the journal has {recorded}, but the script {instead}")


def _shown(name: str, json: Json) -> str:
    return f"{name[:256]}({cut(json[:4096].decode(errors='replace'), 300)})"
