"""Where a journal leaves each call, request and script. `History` builds these as it reads the lines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from toolweave._journal import lines
from toolweave._journal.reading import CheckedLine, Data, InMemory
from toolweave_bridge.charges import Totals
from toolweave_bridge.decisions import Decision, OperatorDecision, Reason
from toolweave_bridge.records import CallRecord, Reply
from toolweave_bridge.tools.context import Note
from toolweave_bridge.values.encoding import decode

NO_DATA = InMemory(b"")


def was_answered(call: CallRecord | lines.Result) -> bool:
    """Say whether a call that has ended may have brought its tool's data."""
    return call.ran or call.status in ("ok", "reused", "error", "uncertain")


class PastReply(msgspec.Struct, gc=False):
    """A reply as the journal has it, whose JSON may not have been read yet."""

    data: Data | None
    error: str | None = None

    async def load(self) -> Reply:
        return Reply(await self.data.load() if self.data else b"null", self.error)


def reply_in(line: lines.Result | lines.Answer, data: Data | None) -> PastReply:
    """Give what the script got. A result that reports an error is still a result."""
    return PastReply(data) if isinstance(line, lines.Result) and data is not None else PastReply(data, line.error)


@dataclass(slots=True, eq=False)
class PastCall:
    """A call, and where the journal's lines so far leave it."""

    record: CallRecord
    arguments: Data
    parent: "PastCall | None"
    children: Sequence["PastCall"] = ()
    # Made as its script ended, so it never began.
    is_late: bool = False
    # The script that made it and the number of that request, unless a tool made it or it is late.
    made_by: "PastScript | None" = None
    request: int | None = None
    # The saved script that it runs, once that has begun, or its subagent's latest script.
    script: "PastScript | None" = None
    # The name of its subagent's session, once that has begun.
    subagent: str | None = None
    # The journal's size when that subagent last took the workspace, if it may write there.
    took_workspace: int = 0
    # What its scripts that have ended used.
    fuel: int = 0
    # Set if hooks changed the arguments.
    final_arguments: Data | None = None
    has_ended: bool = False
    result: Data | None = None
    # It may have taken effect, and there is no result to show for it.
    in_doubt: bool = False
    idempotent: bool = False
    is_hinted_read: bool = False
    intents: int = 0
    held: Reason | None = None
    # Its latest `Hold` line, and that line's evidence.
    hold: lines.Hold | None = None
    evidence: Data | None = None
    # The decision that has not been acted on, and the latest one that lets it run.
    decision: Decision | None = None
    approval: Decision | None = None
    # The digest of the planned write whose place it took.
    planned: str | None = None
    decisions: Sequence[lines.Decided] = ()
    # How many calls the run had made at the first of those.
    calls_when_decided: int = 0
    expires: int | None = None
    # What it has added to any total, once it has been counted against the policy's caps.
    amounts: Totals | None = None
    # When it ended, or until then when it was made.
    time: int = 0
    secret: Sequence[str] = ()
    # The line of the script that made it, or 0.
    line: int = 0

    @property
    def latest_arguments(self) -> Data:
        """The arguments as hooks left them, which are those that a reviewer decides on."""
        return self.final_arguments or self.arguments

    def add_child(self, child: "PastCall") -> None:
        # Few calls have children, and a list for each would slow the garbage collector in a long run.
        if not isinstance(self.children, list):
            self.children = []
        self.children.append(child)

    def decide(self, line: lines.Decided, value: Any) -> None:
        """Take in a decision. `value` is the result that a `resolve` supplies."""
        kind, reviewer = OperatorDecision if line.by_operator else Decision, line.reviewer and decode(line.reviewer)
        self.decision = kind(
            line.action, by=line.by, reason=line.reason, value=value, reviewer=reviewer or None, known=line.known
        )
        # Whoever has a call retried has seen its arguments too.
        if line.action in ("approve", "retry"):
            self.approval = self.decision
        self.decisions = [*self.decisions, line]


@dataclass(slots=True)
class PastRequest:
    """A request of the script, with its call if it is one, and its reply if it has one."""

    name: str
    json: Data
    call: PastCall | None = None
    reply: PastReply | None = None


@dataclass(slots=True, eq=False)
class PastScript:
    """How far a script has come: the run's own, or that of a call."""

    # The requests whose answer no step has delivered.
    open_requests: dict[int, PastRequest] = field(default_factory=dict)
    request_count: int = 0
    step_count: int = 0
    first_clock: int | None = None
    # What the saved scripts beneath it printed and stored, if it is the run's own or a subagent's.
    printed_beneath: list[tuple[lines.Printed, Data]] = field(default_factory=list)
    stored_beneath: list[Data] = field(default_factory=list)
    # What its model is to be told of the calls beneath it.
    notes: dict[Note, None] = field(default_factory=dict)

    # The rest is for a call's script. Its steps, requests and answers are kept until its call has a result, since
    # each of many scripts that go on would otherwise read the whole journal.
    kept_lines: list[CheckedLine] | None = None
    seed: str = ""
    inputs: Data = NO_DATA
    # The milliseconds that it has spent, and those that the run had at its latest step. While it is held, none count.
    spent_ms: float = 0.0
    run_ms: float = 0.0
    # How many saved scripts had stored something as it began.
    stored_before: int = 0
    # How many items of output it has given, and once it has ended, its fuel.
    printed: int = 0
    fuel: int = 0
    has_stored: bool = False
    # For a subagent's script: which of its model's calls it is, and whether its session has the result.
    model_call: str | None = None
    has_left: bool = False

    def add_request(self, number: int, request: PastRequest) -> None:
        # A later attempt records again a request that had got no answer.
        if number not in self.open_requests:
            self.request_count += 1
        self.open_requests[number] = request

    def add_step(self, line: lines.Step, run_ms: float) -> None:
        if self.step_count:
            self.spent_ms += run_ms - self.run_ms
        else:
            self.first_clock = line.clock
        self.run_ms = run_ms
        self.step_count += 1
        for number in line.answers:
            if not self.open_requests.pop(number).reply:
                raise ValueError(f"request {number} has no answer")
