"""What the pipeline needs of a journal: a place to record calls, and what earlier attempts and runs left behind."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

import msgspec

from toolweave_bridge.charges import Charge
from toolweave_bridge.decisions import Decision, Origin, Reason, Scalar
from toolweave_bridge.policy.policy import RuleSet
from toolweave_bridge.principals import Identity
from toolweave_bridge.records import CallRecord
from toolweave_bridge.tools.context import Note, RunningCall
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import Json

# How much of the latest results is searched for origins. A run holds up to three times this, once a call has waited.
SEARCHED_BYTES = 8 << 20


class ScriptRequest(msgspec.Struct, gc=False):
    """The request by which a script made a call."""

    number: int
    name: str
    line: int = 0


class Received(NamedTuple):
    """What a call gave: its result as JSON, or its error."""

    call_id: str
    tool: str
    data: bytes


# Gives the latest results that the branch received, oldest first, and says whether those are all.
ResultLoader = Callable[[], Awaitable[tuple[Sequence[Received], bool]]]


class Evidence(msgspec.Struct, omit_defaults=True):
    """What a person is shown beside a call's arguments. `PendingCall` describes each member."""

    rule_reason: str | None = None
    origins: dict[str, Origin] = {}
    unknown: list[Scalar] = []


class Hold(NamedTuple):
    """Why a call waits, and for whom."""

    reason: Reason
    reviewers: Sequence[str]
    # What tells a reviewer from the requester.
    identity: Identity
    # In milliseconds since 1970.
    expires: int | None = None
    evidence: Evidence | None = None
    reused_from: str | None = None


class CallRecorder(Protocol):
    """Is told of each thing that happens to a call. A run's journal is one."""

    def called(self, record: CallRecord, json: Json, request: ScriptRequest | None, secret: Collection[str]) -> None:
        """The call was made with these arguments, of which those named in `secret` must not be shown."""

    def bound(self, record: CallRecord) -> None:
        """The call's server has connected, and its name has found a tool."""

    def rewritten(self, record: CallRecord, json: Json) -> None:
        """A hook gave the call these arguments."""

    def held(self, record: CallRecord, hold: Hold) -> None:
        """The call waits for a decision."""

    def matched_plan(self, record: CallRecord, digest: str) -> None:
        """The call takes the place of a planned write, whose arguments have this digest."""

    def named(self, record: CallRecord, names: tuple[str, ...], approval_rule: str | None) -> None:
        """A policy knows the call by these names. `approval_rule` is a setting of its tool that has it ask."""

    def put_under(self, rules: RuleSet) -> None:
        """The engine has a new policy, which holds for the run too."""

    def learned(self, record: CallRecord, authority: str, fingerprints: Collection[str], failure: str | None) -> None:
        """The call made the values with these fingerprints known, or else its trust could not be evaluated."""

    def decided(self, call_id: str, decision: Decision) -> object:
        """Someone decided about the call."""

    def charged(self, record: CallRecord, charges: Sequence[Charge]) -> None:
        """The charges were added to their totals."""

    async def intend(self, record: CallRecord, *, idempotent: bool, is_hinted_read: bool) -> None:
        """The call is about to write. Return only once that intent is on disk."""

    def noted(self, record: CallRecord, note: Note) -> None:
        """The model is to be told this of the call's result."""

    def shown(self, tools: Sequence[str]) -> None:
        """A lookup gives shapes that were learned from these tools."""

    def ended(
        self, record: CallRecord, json: bytes | None, error: str | None, reused_from: str | None, cost: Decimal | None
    ) -> None:
        """The call ended. `reused_from` is the earlier call whose place it took, and `cost` its last estimate."""


class ScriptHost(Protocol):
    """Runs the scripts of the tools whose backend `runs_script`."""

    async def pin(self, backend: ToolBackend) -> None:
        """Fix the tool's script for the rest of the run, before anyone is asked about a call of it."""

    async def run(self, backend: ToolBackend, inputs: dict[str, Any], call: RunningCall) -> Any:
        """Run the tool's script, or go on with it, and give its value."""


@dataclass(slots=True, kw_only=True)
class UnfinishedCall:
    """A call that an earlier attempt made and did not see through."""

    record: CallRecord
    # It may have taken effect.
    in_doubt: bool
    idempotent: bool
    decision: Decision | None
    # How many calls its tool had made.
    children: int
    # What a person was shown, if one was asked. A decision holds for these alone.
    shown_arguments: bytes | None
    # The latest decision that lets it run.
    approval: Decision | None
    is_in_plan: bool
    expires: int | None
    # Whether it has been counted against the policy's caps.
    is_counted: bool
    # The names of the arguments that must not be shown.
    secret: Collection[str] = ()
    # Whether its script or subagent has begun, and that script's calls which wait, at any depth.
    is_under_way: bool = False
    waiting_beneath: Sequence[CallRecord] = ()


class RecordedJson(Protocol):
    """JSON that a journal holds. It is fetched only when it is needed."""

    def __len__(self) -> int: ...

    async def load(self) -> bytes: ...


class PastWrite(NamedTuple):
    """A write of an earlier attempt or run. With no `result`, it may or may not have happened."""

    call_id: str
    tool: str
    # Of its arguments.
    digest: str
    result: RecordedJson | None
    # If set, only calls beneath the one with this id may reuse it.
    beneath: str | None = None
    # Whether the result is the tool's own, and not one that a person supplied.
    ran: bool = False
    # A finished subagent is reused as a write is, since it would not do the same again.
    is_subagent: bool = False
    # The call of the finished subagent that made it. Reusing that uses this up.
    part_of: str | None = None


class ReusableWrites:
    """Past writes that must not repeat. Each is taken once, by the first call with the same tool and arguments."""

    def __init__(self, writes: Iterable[PastWrite] = ()) -> None:
        self._waiting: dict[tuple[str | None, str, str], OrderedDict[str, PastWrite]] = defaultdict(OrderedDict)
        self._parts: dict[str, list[PastWrite]] = defaultdict(list)
        # Of those not taken yet: all, and the real writes that the script's own calls could take.
        self.count = self.unreached = 0
        for write in writes:
            self._waiting[write.beneath, write.tool, write.digest][write.call_id] = write
            self._count(write, 1)
            if write.part_of:
                self._parts[write.part_of].append(write)

    def take(self, root_id: str, tool: str, digest: str) -> PastWrite | None:
        """Remove and give the write that a call repeats. `root_id` is the outermost call above it, or its own."""
        for beneath in (root_id, None):
            if matching := self._waiting.get((beneath, tool, digest)):
                write = next(iter(matching.values()))
                for one in (write, *self._parts.pop(write.call_id, ())):
                    if self._waiting[one.beneath, one.tool, one.digest].pop(one.call_id, None):
                        self._count(one, -1)
                return write
        return None

    def _count(self, write: PastWrite, change: int) -> None:
        self.count += change
        if not (write.beneath or write.is_subagent):
            self.unreached += change


NO_REUSABLE_WRITES = ReusableWrites()


class Plan:
    """The writes of a dry run, which one decision approves. Each covers one write with its tool and arguments."""

    def __init__(self, approval: Decision, writes: Iterable[tuple[str, str]]) -> None:
        self.approval, self._left = approval, Counter(writes)

    def take(self, tool: str, digest: str) -> bool:
        """Use up a planned write, and say whether one was left."""
        if not self._left[tool, digest]:
            return False
        self._left[tool, digest] -= 1
        return True
