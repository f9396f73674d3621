"""The states that a run can be in, and what it gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from toolweave._sessions.store import Placements
from toolweave_bridge.charges import COST, INPUT_TOKENS, OUTPUT_TOKENS, Totals
from toolweave_bridge.decisions import PendingCall
from toolweave_bridge.errors import UsageError
from toolweave_bridge.records import CallRecord
from toolweave_bridge.values.encoding import Json
from toolweave_sandbox.host.messages import OutputItem

ErrorKind = Literal["script", "timeout", "budget", "aborted", "sandbox"]


@dataclass(slots=True)
class RunError:
    """Why a run failed."""

    kind: ErrorKind
    message: str
    stack: str | None = None


class RunIsRunning(UsageError):
    """Someone else has the run's claim."""


class RunStatus(Enum):
    """Where a run stands. Whatever asks whether a run can go on asks this.

    Each attempt puts the run `IN_PROGRESS`, and its outcome leads to one of the other states.

    State           How it comes about                                   `resume` starts another attempt
    IN_PROGRESS     no outcome yet: it is running, or its host crashed   always
    PAUSED          every open call waits for a decision                 once there can be a decision
    OVER_LIMIT      error `budget` or `timeout`                          with a higher limit
    ABORTED         error `aborted`: the engine closed, storage failed   always
    SANDBOX_FAILED  error `sandbox`: its worker died                     always
    COMPLETED       it returned                                          never
    SCRIPT_FAILED   error `script`                                       never
    CANCELLED       `cancel`, or another run reused its writes           never

    The public `RunResult.status` is coarser: every state with an error is `failed`.
    """

    IN_PROGRESS = auto()
    PAUSED = auto()
    OVER_LIMIT = auto()
    ABORTED = auto()
    SANDBOX_FAILED = auto()
    COMPLETED = auto()
    SCRIPT_FAILED = auto()
    CANCELLED = auto()

    @classmethod
    def after(cls, status: str, error: RunError | None, *, for_good: bool = False) -> "RunStatus":
        """Give the state that an attempt's outcome leads to. `for_good` says that no attempt may follow."""
        state = _AFTER_ERROR[error.kind] if error else cls.PAUSED if status == "paused" else cls.COMPLETED
        return cls.CANCELLED if for_good and not state.is_final else state

    @property
    def is_final(self) -> bool:
        """Whether the run can never go on."""
        return self in (RunStatus.COMPLETED, RunStatus.SCRIPT_FAILED, RunStatus.CANCELLED)

    @property
    def is_interrupted(self) -> bool:
        """Whether the run has stopped short for no reason of its own, so that trying again is all it needs."""
        return self in (RunStatus.IN_PROGRESS, RunStatus.ABORTED, RunStatus.SANDBOX_FAILED)

    def is_unfinished(self, calls: Iterable[CallRecord]) -> bool:
        """Say whether someone must resume or cancel a run that these calls have left in this state."""
        return self is RunStatus.PAUSED or (self.is_interrupted and not all(call.read_only for call in calls))


_AFTER_ERROR: dict[ErrorKind, RunStatus] = {
    "script": RunStatus.SCRIPT_FAILED,
    "timeout": RunStatus.OVER_LIMIT,
    "budget": RunStatus.OVER_LIMIT,
    "aborted": RunStatus.ABORTED,
    "sandbox": RunStatus.SANDBOX_FAILED,
}


@dataclass(slots=True)
class RunEnd:
    """How an attempt ended. Its `RunResult` and its outcome in the journal are made from this."""

    error: RunError | None = None
    value: Any = None
    # The value as it was sent, or None if there is none.
    json: Json | None = None
    # What the model reads in place of the value.
    text: str | None = None
    # The messages of promises that were rejected with no handler, and the guest's remarks on the script.
    unhandled: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # What the script gave to `store`, and the tools whose data that may hold.
    store_changes: dict[str, str | None] = field(default_factory=dict)
    stored_outside: Placements = field(default_factory=dict)
    tainted_by: list[str] = field(default_factory=list)
    # The fingerprints that the run has made known, by authority.
    known: dict[str, list[str]] = field(default_factory=dict)
    is_paused: bool = False
    # The script itself ended, and not by a deadline or anything else that a replay could not repeat.
    by_script: bool = False

    @property
    def status(self) -> Literal["completed", "failed", "paused"]:
        return "paused" if self.is_paused else "failed" if self.error else "completed"


@dataclass(slots=True, kw_only=True)
class Usage:
    """What a run used. `bytes_in` counts results, and `bytes_out` arguments."""

    wall_ms: float = 0.0
    fuel: int = 0
    peak_memory: int = 0
    calls: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    cost: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0


def spending(totals: Totals) -> dict[str, Any]:
    """Give the members of `Usage` that come from a run's charges."""
    tokens = {name: int(totals.get(name, 0)) for name in (INPUT_TOKENS, OUTPUT_TOKENS)}
    return {"cost": float(totals.get(COST, 0)), **tokens}


class RunResult(BaseModel):
    """Where a run stands. `text` is all that the model should read."""

    run_id: str
    call_id: str | None = None
    status: Literal["completed", "failed", "paused", "running"]
    value: Any = None
    output: list[OutputItem]
    error: RunError | None = None
    calls: list[CallRecord]
    pending: list[PendingCall]
    usage: Usage
    text: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return self.status == "completed"


def still_running(run_id: str) -> RunResult:
    """Give the result for a run that someone else is running."""
    text = "The run is still going on. Do not start it again."
    return RunResult(run_id=run_id, status="running", output=[], calls=[], pending=[], usage=Usage(), text=text)
