"""Word the ways in which the VM ends without a value."""

from toolweave._runs.result import RunError
from toolweave_bridge.limits import LimitPassed, Limits
from toolweave_sandbox.host.messages import Outcome
from toolweave_sandbox.wire import State

_LIMITS = {
    State.OVER_MEMORY: "memory",
    State.OVER_REQUESTS: "calls",
    State.OVER_TRANSFER: "transfer",
    State.OVER_FUEL: "fuel",
}
_OTHERS = {
    State.OVER_OUTPUT: RunError(
        "budget", "The run passed the output limit of 16 Mi characters or 100,000 items. Print a summary instead."
    ),
    State.OVER_VALUE: RunError("budget", "The returned value passed the limit of 64 MiB. Return a summary instead."),
    State.OVER_STACK: RunError("script", "RangeError: Maximum call stack size exceeded"),
    State.THREW: RunError("script", "The script failed with a value that cannot be read"),
    State.TRAPPED: RunError("sandbox", "The VM stopped on an internal fault"),
    State.STOPPED: RunError("sandbox", "The worker process was told to stop"),
}


def error_of(outcome: Outcome, limits: Limits) -> RunError:
    if thrown := outcome.report.error:
        return RunError("script", thrown.message, thrown.stack or None)
    if outcome.state in _LIMITS:
        return RunError("budget", str(LimitPassed(limits, _LIMITS[outcome.state])))
    known = _OTHERS[outcome.state]
    return RunError(known.kind, known.message)
