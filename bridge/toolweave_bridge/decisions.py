"""Calls that wait for a person, and what the person says."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.checked import json_object

Action = Literal["approve", "retry", "deny", "resolve"]
Reason = Literal["approval", "uncertain"]
# A value that can be known.
Scalar = str | int | float

ACTIONS: dict[Reason, tuple[Action, ...]] = {"approval": ("approve", "deny"), "uncertain": ("retry", "deny", "resolve")}


@dataclass(frozen=True, slots=True)
class Decision:
    """What a person says of a held call.

    `approve` or `deny` a call. If it is uncertain, `retry`, `deny`, or `resolve` it with its `value`.
    `reviewer` is the principal who decides. An approval may list values that are `known` on the branch from now on.
    """

    action: Action
    _: KW_ONLY
    by: str | None = None
    reason: str | None = None
    value: Any = None
    reviewer: Mapping[str, Any] | None = field(default=None, hash=False)
    known: Sequence[Scalar] = ()

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise UsageError(f"A decision is one of {', '.join(get_args(Action))}, not {self.action!r}")
        if not (isinstance(self.by, str | None) and isinstance(self.reason, str | None)):
            raise UsageError("A decision's `by` and `reason` are text")
        if self.value is not None and self.action != "resolve":
            raise UsageError("Only a decision to resolve takes a `value`")
        if self.reviewer is not None:
            object.__setattr__(self, "reviewer", json_object(self.reviewer, "reviewer"))
        if not (isinstance(self.known, list | tuple) and all(type(one) in get_args(Scalar) for one in self.known)):
            raise UsageError("A decision's `known` is a list of texts and numbers")
        if self.known and self.action != "approve":
            raise UsageError("Only a decision to approve takes `known`")
        object.__setattr__(self, "known", tuple(json_object({"known": self.known}, "known")["known"]))


class OperatorDecision(Decision):
    """A decision on the operator's command line. It needs no `reviewer`, since the operator could change the policy."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Origin:
    """Where a value was seen before a call used it. This is evidence for a person, and decides nothing."""

    value: Scalar
    # The first calls on the branch whose results hold it: the tool of each, by its id.
    calls: dict[str, str]
    said_by_user: bool
    # Some results were not searched, since they have expired or are too many.
    is_partial: bool = False


@dataclass(slots=True, kw_only=True)
class PendingCall:
    """A call that a paused run waits on, with its whole arguments."""

    id: str
    tool: str
    arguments: Any
    reason: Reason
    rule: str | None = None
    expires_at: datetime | None = None
    # The `reason` of its rule.
    rule_reason: str | None = None
    # The conditions that whoever decides must meet.
    reviewers: list[str] = field(default_factory=list)
    # By the path of an argument, such as `to[0]`.
    origins: dict[str, Origin] = field(default_factory=dict)
    # The values for which `known` was false, and which a decision may make known.
    unknown: list[Scalar] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequest:
    """Calls that need approval, and were made together."""

    run_id: str
    principal: Mapping[str, Any] | None
    calls: list[PendingCall]
    # None for a direct call, and for a run with no session.
    script: str | None = None
    session_id: str | None = None


Decisions = Decision | Mapping[str, Decision] | None
Approver = Callable[[ApprovalRequest], Decisions | Awaitable[Decisions]]


def for_requester(calls: Iterable[PendingCall]) -> list[PendingCall]:
    """List the calls that a run's own user may be asked about. One in doubt needs more than yes or no."""
    return [call for call in calls if call.reason == "approval" and not call.reviewers]


def as_time(milliseconds: int | None) -> datetime | None:
    """Convert milliseconds since 1970 to a time in UTC."""
    return None if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)


def denial_message(tool: str, decision: Decision) -> str:
    """Word the error that a denied call gets."""
    by = f" by {decision.by}" if decision.by else ""
    return f"{tool} was denied{by}" + (f": {decision.reason}" if decision.reason else "")
