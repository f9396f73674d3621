"""What passes through Temporal. Its histories keep these, so members may only be added."""

from dataclasses import dataclass
from typing import Any

TASK_QUEUE = "toolweave"
RUN_ACTIVITY, CANCEL_ACTIVITY = "toolweave.run", "toolweave.cancel"
FIRE_ACTIVITY = "toolweave.fire"


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """Names a run for the activity. With `code`, the activity starts it, and Temporal's history holds the script."""

    session: str
    run_id: str | None = None
    code: str | None = None
    inputs: dict[str, Any] | None = None
    return_value: bool = False


@dataclass(frozen=True, kw_only=True)
class RunState:
    """Where the activity left a run: `completed`, `failed` or `paused`."""

    session: str
    run_id: str
    status: str
    # Seconds until the first of its requests for approval expires.
    expires_in: float | None = None
    value: Any = None


@dataclass(frozen=True, kw_only=True)
class ScheduleRequest:
    """What a schedule gives the workflow of each firing."""

    session: str
    name: str
    # The name of the session's blob that has the script.
    blob: str
    # As it was typed, since Temporal keeps only what it means.
    cron: str
    # The queue of the runs. The firings have one of their own.
    task_queue: str
