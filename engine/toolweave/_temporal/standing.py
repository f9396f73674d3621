"""Whether a run is at rest, or a worker has more to do."""

from toolweave._journal.history import History

# A script that kills its worker each time must not be tried for ever.
_MAX_SANDBOX_FAULTS = 3


def is_at_rest(history: History) -> bool:
    """It waits for a decision, or has ended by its own doing or for good."""
    if not history.ended:
        return False
    outcome = history.ended.outcome
    if outcome.final or not outcome.error:
        return True
    if outcome.error.kind == "sandbox":
        errors = [ended.outcome.error for ended in history.outcomes]
        return sum(bool(error and error.kind == "sandbox") for error in errors) >= _MAX_SANDBOX_FAULTS
    return outcome.error.kind != "aborted"
