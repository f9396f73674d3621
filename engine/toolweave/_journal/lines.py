"""The lines of a journal. docs/formats.md describes them. Those with `data` say what it holds.

A class's name in lower case is its line's `type`. A member with a `name` is spelt so in the file.
"""

from typing import Annotated, Any, Literal

import msgspec

from toolweave._results import RunError, Usage
from toolweave_bridge.catalog import AllowedTools
from toolweave_bridge.decisions import Action, Reason
from toolweave_bridge.records import CallRecord, CallStatus
from toolweave_sandbox.host.messages import OutputItem

VERSION = 1
NOTHING = msgspec.Raw()

Seed = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
# Milliseconds since 1970, before the year 9999.
Time = Annotated[int, msgspec.Meta(ge=0, lt=253_000_000_000_000)]


class Line(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True, kw_only=True, gc=False):
    """No member has keys that a user chose, so the first `,"data":` of a line is where its data begins."""


class Start(Line):
    """Data: a `StartData`."""

    version: int
    run_id: str
    session: str
    entry: str | None
    position: int
    time: Time
    seed: Seed
    guest: str
    limits: dict[str, Any]
    call_id: str | None = None
    reuse: str | None = None
    dry_run: bool = False
    # Its hash.
    policy: str | None = None


class StartData(msgspec.Struct, omit_defaults=True, kw_only=True):
    """What a run was given: a script with its inputs, or a tool with its arguments."""

    code: str | None = msgspec.field(default=None, name="source")
    tool: str | None = None
    inputs: msgspec.Raw
    principal: dict[str, Any] | None = None
    allowed_tools: AllowedTools = msgspec.field(default=(), name="reach")
    timers: bool = False
    policy: msgspec.Raw = NOTHING
    store: msgspec.Raw = NOTHING
    tools: msgspec.Raw = NOTHING
    # In place of a long list of tools, the journal that holds it for every run of the session.
    tools_in: str | None = None
    names_like_mcp: list[str] = []


class Resume(Line):
    """Data: the policy now in force, if it is another."""

    time: Time
    guest: str
    limits: dict[str, Any]
    policy: str | None = None


class Inherited(Line):
    """A write of the run that is reused. Data: its result, unless it is uncertain."""

    call: str
    tool: str
    digest: str
    beneath: str | None = None


class Reuse(Line):
    """Follows the inherited writes, which count only once it is there."""

    run_id: str
    seed: Seed
    count: int
    tainted_by: list[str] = msgspec.field(default_factory=list, name="sources")


class Step(Line):
    clock: Time
    answers: list[int]


class Call(Line):
    """Data: the arguments."""

    call: str
    parent: str | None
    tool: str
    read_only: bool = False
    request: int | None = None
    name: str | None = None
    secret: list[str] = []


class Bound(Line):
    """The tool that a call's name found, once its server had connected."""

    call: str
    tool: str
    read_only: bool = False


class Rewrite(Line):
    """Data: the arguments as hooks left them."""

    call: str


class Judged(Line, kw_only=True):
    """A line about a call that the policy, if there is one, has judged."""

    call: str
    verdict: Literal["allow", "ask", "deny"] | None = None
    rule: str | None = None


class Hold(Judged, kw_only=True):
    reason: Reason
    reused_from: str | None = msgspec.field(default=None, name="source")
    expires: Time | None = None


class Charged(Line, tag="charge"):
    """Data: what it added to the run's totals."""

    call: str


class Decided(Line, tag="decision"):
    """Data: the value, for `resolve`."""

    call: str
    action: Action
    time: Time
    by: str | None = None
    reason: str | None = None


class Intent(Judged, kw_only=True):
    idempotent: bool = False


class Result(Judged, kw_only=True):
    """Data: the result, if there is one."""

    status: CallStatus
    ms: float
    time: Time | None = None
    ran: bool = False
    error: str | None = None
    reused_from: str | None = msgspec.field(default=None, name="source")


class Request(Line):
    """A request of the script that is no tool call. Data: what it sent."""

    request: int
    name: str


class Answer(Line):
    """Data: the answer to such a request, unless it failed."""

    request: int
    error: str | None = None


class Outcome(Line):
    """Data: a `OutcomeData`."""

    status: Literal["completed", "failed", "paused"]
    # The run cannot go on, whatever is decided or raised.
    final: bool
    # The script itself ended, so a replay must end in the same way.
    by_script: bool
    usage: Usage
    error: RunError | None = None
    # It paused, or was cut off among its writes, so someone must resume or cancel it.
    unfinished: bool = False


class OutcomeData(msgspec.Struct, omit_defaults=True, kw_only=True):
    text: str
    calls: list[CallRecord]
    output: list[OutputItem]
    value: msgspec.Raw = NOTHING
    store_changes: dict[str, str | None] = msgspec.field(default_factory=dict, name="writes")
    # The tools whose data the writes may hold.
    tainted_by: list[str] = msgspec.field(default_factory=list, name="sources")


AnyLine = (Start | Resume | Inherited | Reuse | Step | Request | Answer | Outcome) | (
    Call | Bound | Rewrite | Hold | Charged | Decided | Intent | Result
)
