"""A journal, read back: what each request was, and where each call stands."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from toolweave._journal import records
from toolweave._journal.chain import Link, check_syntax, links
from toolweave._sessions.store import check_writes
from toolweave_bridge.errors import StorageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.pipeline.decisions import Decision, Reason
from toolweave_bridge.pipeline.invocation import Reply
from toolweave_bridge.pipeline.ledger import Effect
from toolweave_bridge.pipeline.records import MAX_ERROR_CHARACTERS, CallRecord, bounded_arguments
from toolweave_bridge.policy.charges import Totals, add
from toolweave_bridge.values.encoding import decode

_read_closing = msgspec.json.Decoder(records.Closing).decode


@dataclass(slots=True, eq=False)
class PastCall:
    record: CallRecord
    arguments: bytes
    parent: "PastCall | None"
    children: list["PastCall"] = field(default_factory=list)
    # Made as its script ended, so it never began.
    is_late: bool = False
    final_arguments: bytes | None = None
    reply: Reply | None = None
    # It may have taken effect, and there is no result to show for it.
    in_doubt: bool = False
    idempotent: bool = False
    intents: int = 0
    held: Reason | None = None
    decision: Decision | None = None
    decisions: list[records.Decided] = field(default_factory=list)
    expires: int | None = None
    is_counted: bool = False
    # When it ended, or until then when it was made.
    time: int = 0
    secret: Sequence[str] = ()

    def decide(self, line: records.Decided, value: Any) -> None:
        self.decision = Decision(line.action, by=line.by, reason=line.reason, value=value)
        self.decisions.append(line)


@dataclass(slots=True)
class PastRequest:
    name: str
    json: bytes
    call: PastCall | None = None
    answer: Reply | None = None
    delivered: Reply | None = None


class PastStep(NamedTuple):
    clock: int
    answers: list[int]
    # How many requests the script had made by then.
    requests: int


class Ended(NamedTuple):
    outcome: records.Outcome
    data: bytes
    hash: str
    size: int

    def closing(self) -> records.Closing:
        return _read_closing(self.data)


class History:
    def __init__(self, content: bytes, location: str) -> None:
        """`content` must hold a whole line."""
        self.location = location
        self.calls: dict[str, PastCall] = {}
        self.requests: dict[int, PastRequest] = {}
        self.steps: list[PastStep] = []
        self.outcomes: list[Ended] = []
        self.inherited: list[Effect] = []
        self.reused_run: str | None = None
        # By an earlier call's id, the call that took its place.
        self.taken: dict[str, PastCall] = {}
        self.spent_ms = 0.0
        self.totals: Totals = {}
        self.inherited_sources: list[str] = []
        self._offered: list[Effect] = []
        for number, link in enumerate(links(content, location), 1):
            try:
                if number == 1:
                    self._begin(link)
                else:
                    self._apply(link)
            except (ValueError, KeyError, RecursionError) as error:
                raise StorageError(f"{location} is damaged: line {number} does not fit: {error}") from None
            self.hash, self.size = link.hash, link.end

    @property
    def ended(self) -> Ended | None:
        """The outcome, if nothing has happened since."""
        return self.outcomes[-1] if self.outcomes and self.outcomes[-1].size == self.size else None

    @property
    def is_unfinished(self) -> bool:
        return not self.ended or self.ended.outcome.unfinished

    def _begin(self, link: Link) -> None:
        if not isinstance(link.line, records.Start):
            raise ValueError("a journal begins with `start`")
        self.start, self.setting = link.line, msgspec.json.decode(link.data or b"", type=records.Setting)
        self.seed = self.start.seed
        self._begin_attempt(self.start)

    def _begin_attempt(self, line: records.Start | records.Resume) -> None:
        self.guest, self.limits, self._clock = line.guest, Limits(**line.limits), line.time

    def _apply(self, link: Link) -> None:
        line, data = link.line, link.data
        if data is not None:
            # A result that is too deep failed only its call.
            with suppress(RecursionError):
                check_syntax(data)
        elif isinstance(line, records.Call | records.Rewrite | records.Request):
            raise ValueError("it has no data")
        if isinstance(line, records.Judged):
            record = self.calls[line.call].record
            record.verdict, record.rule = line.verdict, line.rule
        match line:
            case records.Call():
                self._add_call(line, data or b"")
            case records.Result():
                self._end_call(self.calls[line.call], line, data)
            case records.Step():
                self._add_step(line)
            case records.Intent():
                call = self.calls[line.call]
                call.idempotent, call.in_doubt, call.intents = line.idempotent, True, call.intents + 1
                call.record.status, call.record.ran = "uncertain", False
                call.reply = call.held = call.decision = call.expires = None
            case records.Hold():
                call = self.calls[line.call]
                call.held, call.reply, call.expires = line.reason, None, line.expires
                call.in_doubt = call.in_doubt or line.reason == "uncertain"
                call.record.status = "uncertain" if call.in_doubt else "pending"
                self._note_taken(line.source, call)
            case records.Decided():
                self.calls[line.call].decide(line, data and decode(data))
                # Waiting for a person does not count.
                self._clock = max(self._clock, line.time)
            case records.Charged():
                self.calls[line.call].is_counted = True
                add(self.totals, msgspec.json.decode(data or b"", type=Totals))
            case records.Bound():
                record = self.calls[line.call].record
                record.tool, record.read_only = line.tool, line.read_only
            case records.Rewrite():
                call = self.calls[line.call]
                call.final_arguments, call.record.arguments = data, bounded_arguments(data or b"", call.secret)
            case records.Request():
                self.requests[line.request] = PastRequest(line.name, data or b"")
            case records.Answer():
                self.requests[line.request].answer = Reply(data or b"null", line.error)
            case records.Inherited():
                self._offered.append(Effect(line.call, line.tool, line.digest, data, line.beneath))
            case records.Reuse():
                self.reused_run, self.seed, self.inherited_sources = line.run_id, line.seed, line.sources
                self.inherited = self._offered[len(self._offered) - line.count :]
            case records.Resume():
                self._begin_attempt(line)
                self.calls = {call_id: call for call_id, call in self.calls.items() if not call.is_late}
            case records.Outcome():
                check_writes(_read_closing(data or b"").writes)
                self.outcomes.append(Ended(line, data or b"", link.hash.decode(), link.end))
                self.spent_ms = line.usage.wall_ms
            case records.Start():
                raise ValueError("a journal has one `start`")

    def _add_call(self, line: records.Call, arguments: bytes) -> None:
        record = CallRecord(
            id=line.call,
            parent_id=line.parent,
            tool=line.tool,
            read_only=line.read_only,
            status="cancelled",
            arguments=bounded_arguments(arguments, line.secret),
        )
        call = self.calls[line.call] = PastCall(record, arguments, self.calls.get(line.parent or ""))
        call.secret, call.time = line.secret, self._clock
        if call.parent:
            call.parent.children.append(call)
        elif line.request is None:
            call.is_late = True
        else:
            self.requests[line.request] = PastRequest(line.name or "", arguments, call)

    def _end_call(self, call: PastCall, line: records.Result, data: bytes | None) -> None:
        record = call.record
        record.status, record.duration_ms, record.ran = line.status, line.ms, line.ran
        record.error = line.error and line.error[:MAX_ERROR_CHARACTERS]
        call.reply, call.held = Reply(error=line.error) if data is None else Reply(data), None
        call.time = line.time or call.time
        call.in_doubt = line.status == "uncertain" or (line.ran and data is None and not record.read_only)
        self._note_taken(line.source, call)

    def _add_step(self, line: records.Step) -> None:
        self.steps.append(PastStep(line.clock, line.answers, len(self.requests)))
        self.spent_ms += max(0, line.clock - self._clock)
        self._clock = line.clock
        for number in line.answers:
            request = self.requests[number]
            request.delivered = request.call.reply if request.call else request.answer
            if not request.delivered:
                raise ValueError(f"request {number} has no answer")

    def _note_taken(self, source: str | None, call: PastCall) -> None:
        if source:
            self.taken[source] = call
