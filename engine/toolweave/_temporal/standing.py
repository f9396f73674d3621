"""Whether a run is at rest, or a worker has more to do."""

from toolweave._journal.history import History
from toolweave._results import RunStatus

# A script that kills its worker each time must not be tried for ever.
_MAX_SANDBOX_FAULTS = 3


def is_at_rest(history: History) -> bool:
    """It waits for a decision, or has ended by its own doing or for good."""
    if history.status is RunStatus.SANDBOX_FAILED:
        return sum(one.status is RunStatus.SANDBOX_FAILED for one in history.outcomes) >= _MAX_SANDBOX_FAULTS
    return not history.status.is_interrupted
