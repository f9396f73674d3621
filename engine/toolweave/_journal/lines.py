"""The lines of a journal. docs/formats.md describes them. Those with `data` say what it holds.

A class's name in lower case is its line's `type`, unless it has a `tag`. A member with a `name` is spelt so in the
file.
"""

from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec

from toolweave._results import RunError, Usage
from toolweave._sessions.store import Placements
from toolweave._storage.blobs import BlobName
from toolweave_bridge.catalog import AllowedTools
from toolweave_bridge.decisions import Action, Decision, OperatorDecision, Reason, Scalar
from toolweave_bridge.records import CallRecord, CallStatus
from toolweave_sandbox.host.messages import OutputItem

VERSION = 1
# The level of the behaviour that scripts see. It rises with each release in which a script could tell the difference.
LEVEL = 2
NOTHING = msgspec.Raw()

Seed = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
# Milliseconds since 1970, before the year 9999.
Time = Annotated[int, msgspec.Meta(ge=0, lt=253_000_000_000_000)]


class Line(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True, kw_only=True, gc=False):
    """One line of a journal.

    No member has keys that a user chose, so the first `,"data":` of a line is where its data begins.
    """


class Start(Line):
    """The run begins. Data: a `StartData`."""

    version: int
    run_id: str
    session: str
    # The session's entry beneath which it begins, and how many entries the session has then.
    entry: str | None
    position: int
    time: Time
    seed: Seed
    # The fingerprint of the guest's build.
    guest: str
    limits: dict[str, Any]
    call_id: str | None = None
    reuse: str | None = None
    dry_run: bool = False
    # The hash of the policy that it begins under.
    policy: str | None = None


class Approval(msgspec.Struct, omit_defaults=True, kw_only=True):
    """Who approved a plan."""

    by: str | None = None
    reviewer: dict[str, Any] | None = None
    by_operator: bool = False

    def as_decision(self, reason: str | None = None) -> Decision:
        kind = OperatorDecision if self.by_operator else Decision
        return kind("approve", by=self.by, reason=reason, reviewer=self.reviewer)


class AppliedPlan(msgspec.Struct, omit_defaults=True, kw_only=True):
    """The dry run that a run applies."""

    run_id: str
    approval: Approval
    # The tool of each planned write, and the digest of its arguments.
    writes: list[tuple[str, str]]
    # The policy that it was planned under, if the run begins under another.
    policy: msgspec.Raw = NOTHING


class Command(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the command line gave a run its tools."""

    options: tuple[str, ...] = ()
    # The working folder, which its tools and servers may depend on.
    folder: str | None = None


class StartData(msgspec.Struct, omit_defaults=True, kw_only=True):
    """What a run was given: a script with its inputs, or a tool with its arguments."""

    code: str | None = msgspec.field(default=None, name="source")
    tool: str | None = None
    inputs: msgspec.Raw
    principal: dict[str, Any] | None = None
    allowed_tools: AllowedTools = msgspec.field(default=(), name="reach")
    timers: bool = False
    level: int = 1
    mcp_errors: Literal["resolve", "throw"] = "resolve"
    policy: msgspec.Raw = NOTHING
    store: msgspec.Raw = NOTHING
    # The `Placements` of the stored values that are outside the session's lines.
    outside: msgspec.Raw = NOTHING
    tools: msgspec.Raw = NOTHING
    # In place of a long list of either, the blob that holds it for every run of the session.
    outside_in: BlobName | None = None
    tools_in: BlobName | None = None
    modules: dict[str, BlobName] = {}
    names_like_mcp: list[str] = []
    # The members of the principal that say who it is.
    identity: tuple[str, ...] = ()
    plan: AppliedPlan | None = None
    policy_file: str | None = None
    command: Command | None = None
    # The names of all its tools' secret arguments, by which a reader masks those that no call has had yet.
    secret: list[str] = []
    has_deps: bool = False

    @property
    def host_inputs(self) -> bytes:
        """The inputs that the host gave. Those of a direct call are its arguments, which a model wrote."""
        return b"{}" if self.code is None else bytes(self.inputs)


class Resume(Line):
    """A later attempt begins. Data: the policy now in force, if it is another."""

    time: Time
    guest: str
    limits: dict[str, Any]
    policy: str | None = None
    policy_file: str | None = None
    # As JSON text, if it is another than the run began with.
    principal: str | None = None


class PolicyChange(Line, tag="policy"):
    """The engine has got a new policy, which holds for the run too. Data: that policy."""

    policy: str
    policy_file: str | None = None


class Inherited(Line):
    """A write of the run that is reused. Data: its result, unless it is uncertain."""

    call: str
    tool: str
    digest: str
    beneath: str | None = None
    ran: bool = False
    is_subagent: bool = False
    part_of: str | None = None


class Reuse(Line):
    """The run takes an earlier run's place. The `Inherited` lines before it count only once this is there."""

    run_id: str
    seed: Seed
    count: int
    tainted_by: list[str] = msgspec.field(default_factory=list, name="sources")


class Step(Line):
    """The script gets the answers to these requests, and its clock shows this time."""

    clock: Time
    answers: list[int]
    # Here and in other lines, the id of the call that runs the script. With None the script is the run's own.
    script: str | None = None


class Saved(Line):
    """The run calls a saved script for the first time. Data: a `SavedData`, which holds for the rest of the run."""

    tool: str


class SavedData(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A saved script's file, and the tools that it can list."""

    text: str = msgspec.field(name="source")
    tools: msgspec.Raw
    names_like_mcp: list[str] = []


class Call(Line):
    """A call is made. Data: its arguments."""

    call: str
    parent: str | None
    tool: str
    read_only: bool = False
    request: int | None = None
    name: str | None = None
    secret: list[str] = []
    # The line of the script that made it.
    line: int = 0


class Bound(Line):
    """A call's name has found its tool, now that its server has connected."""

    call: str
    tool: str
    read_only: bool = False


class Named(Line):
    """A policy knows a call by other names than its tool's own, or a setting of its tool has it ask."""

    call: str
    names: tuple[str, ...]
    approval_rule: str | None = None


class Rewrite(Line):
    """Hooks have changed a call's arguments. Data: the arguments as they left them."""

    call: str


class Judged(Line, kw_only=True):
    """A line about a call that the policy, if there is one, has judged."""

    call: str
    verdict: Literal["allow", "ask", "deny"] | None = None
    rule: str | None = None


class Hold(Judged, kw_only=True):
    """A call waits for a decision. Data: the `Evidence` for an approval."""

    reason: Reason
    reused_from: str | None = msgspec.field(default=None, name="source")
    expires: Time | None = None
    # The conditions that whoever decides must meet, and the members of a principal that say who it is.
    reviewers: tuple[str, ...] = ()
    identity: tuple[str, ...] = ()


class InPlan(Line, tag="planned"):
    """A call takes the place of a write of the plan that the run applies."""

    call: str
    digest: str


class Known(Line):
    """A call has made values known. Data: their fingerprints."""

    call: str
    authority: str
    # Why the authority could not be evaluated.
    failure: str | None = None


class Charged(Line, tag="charge"):
    """A call is charged. Data: what it added to the run's totals."""

    call: str
    # What it added to the caps of its session and its principal, each as the total's key and the amount.
    lasting: tuple[tuple[str, Decimal], ...] = ()


class Decided(Line, tag="decision"):
    """Someone has decided about a call. Data: the value, for `resolve`."""

    call: str
    action: Action
    time: Time
    by: str | None = None
    reason: str | None = None
    # As JSON text, since a user chose its keys.
    reviewer: str | None = None
    by_operator: bool = False
    known: tuple[Scalar, ...] = ()


class Intent(Judged, kw_only=True):
    """A write is about to happen."""

    idempotent: bool = False
    # Its server says that it only reads.
    hinted_read: bool = False


class Enter(Judged, kw_only=True):
    """A call's script begins, or goes on in a later attempt.

    Data, the first time: a saved script's inputs, or a `SubagentScript`.
    """

    seed: Seed
    # Which of a subagent's calls the script is. Another than the last begins a new script.
    model_call: str | None = None


class Delegate(Judged, kw_only=True):
    """A call's subagent begins, or goes on in a later attempt."""

    # The name under which its session is kept among the journals.
    session: str
    # Whether it has the workspace until it ends.
    writes_workspace: bool = False


class SubagentScript(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A script that a subagent wrote, and the tools that it can list, as `StartData` has them."""

    code: str = msgspec.field(name="source")
    tools: msgspec.Raw = NOTHING
    tools_in: BlobName | None = None
    names_like_mcp: list[str] = []


class Printed(Line):
    """A call's script has added to the run's output. Data: the items."""

    script: str
    count: int
    # How many items the run's own script had added by then.
    after: int
    # They go to the script of the subagent above it, and `after` counts that script's items.
    for_subagent: bool = False


class Leave(Line):
    """A call's script has ended. Data: a `Stored`, if it is a saved one that completed and stored something.

    For a subagent's script, it is written once the subagent's session has the result.
    """

    script: str
    fuel: int


class Stored(msgspec.Struct, omit_defaults=True):
    """What a saved script gave to `store`."""

    changes: dict[str, str | None] = msgspec.field(default_factory=dict, name="writes")
    outside: Placements = {}


class Noted(Line, tag="note"):
    """The model is to be told something of a call's result, if its script reads one of `members` or there are none."""

    call: str
    text: str
    members: tuple[str, ...] = ()


class Result(Judged, kw_only=True):
    """A call has ended. Data: its result, if there is one."""

    status: CallStatus
    ms: float
    time: Time | None = None
    ran: bool = False
    error: str | None = None
    reused_from: str | None = msgspec.field(default=None, name="source")
    # The estimate that a denied call was not charged. Another policy's `max_cost` is tested against it.
    refused_cost: Decimal | None = None


class Request(Line):
    """The script asks a service. Data: what it sent."""

    request: int
    name: str
    script: str | None = None


class Answer(Line):
    """A service has answered. Data: the answer, unless it failed."""

    request: int
    error: str | None = None
    script: str | None = None


class Shown(Line):
    """A lookup gives shapes that were learned from these tools, so the run has received from them."""

    tools: list[str]


class Outcome(Line):
    """An attempt has ended. Data: an `OutcomeData`."""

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
    """The long parts of an attempt's result."""

    text: str
    calls: list[CallRecord]
    output: list[OutputItem]
    value: msgspec.Raw = NOTHING
    store_changes: dict[str, str | None] = msgspec.field(default_factory=dict, name="writes")
    stored_outside: Placements = msgspec.field(default_factory=dict, name="outside")
    # The tools whose data those values may hold.
    tainted_by: list[str] = msgspec.field(default_factory=list, name="sources")
    # The fingerprints that the run has made known, by authority.
    known: dict[str, list[str]] = {}


AnyLine = (
    (Start | Resume | PolicyChange | Inherited | Reuse | Step | Request | Answer | Shown | Outcome)
    | (Call | Bound | Named | Rewrite | Hold | InPlan | Known | Charged | Decided | Intent | Noted | Result)
    | (Saved | Delegate | Enter | Printed | Leave)
)
