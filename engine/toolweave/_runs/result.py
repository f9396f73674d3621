"""What a run gives back."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from toolweave_bridge.pipeline.decisions import PendingCall
from toolweave_bridge.pipeline.records import CallRecord
from toolweave_bridge.policy.charges import COST, INPUT_TOKENS, OUTPUT_TOKENS, Totals
from toolweave_sandbox.host.messages import OutputItem

ErrorKind = Literal["script", "timeout", "budget", "aborted", "sandbox"]


@dataclass(slots=True)
class RunError:
    """Why a run failed."""

    kind: ErrorKind
    message: str
    stack: str | None = None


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
    """The members of `Usage` that come from a run's charges."""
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
