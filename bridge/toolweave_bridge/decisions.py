"""Calls that wait for a person, and what the person says."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from toolweave_bridge.errors import UsageError

Action = Literal["approve", "retry", "deny", "resolve"]
Reason = Literal["approval", "uncertain"]

ACTIONS: dict[Reason, tuple[Action, ...]] = {"approval": ("approve", "deny"), "uncertain": ("retry", "deny", "resolve")}


@dataclass(frozen=True, slots=True)
class Decision:
    """What a person says of a held call.

    `approve` or `deny` a call. If it is uncertain, `retry`, `deny`, or `resolve` it with its `value`.
    """

    action: Action
    _: KW_ONLY
    by: str | None = None
    reason: str | None = None
    value: Any = None

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise UsageError(f"A decision is one of {', '.join(get_args(Action))}, not {self.action!r}")
        if not (isinstance(self.by, str | None) and isinstance(self.reason, str | None)):
            raise UsageError("A decision's `by` and `reason` are text")
        if self.value is not None and self.action != "resolve":
            raise UsageError("Only a decision to resolve takes a `value`")


@dataclass(slots=True, kw_only=True)
class PendingCall:
    """A call that a paused run waits on, with its whole arguments."""

    id: str
    tool: str
    arguments: Any
    reason: Reason
    rule: str | None = None
    expires_at: datetime | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequest:
    """Calls that need approval, and were made together."""

    run_id: str
    principal: Mapping[str, Any] | None
    calls: list[PendingCall]


Decisions = Decision | Mapping[str, Decision] | None
Approver = Callable[[ApprovalRequest], Decisions | Awaitable[Decisions]]


def as_time(milliseconds: int | None) -> datetime | None:
    """Convert milliseconds since 1970 to a time in UTC."""
    return None if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)


def denial_message(tool: str, decision: Decision) -> str:
    """Word the error that a denied call gets."""
    by = f" by {decision.by}" if decision.by else ""
    return f"{tool} was denied{by}" + (f": {decision.reason}" if decision.reason else "")
