"""From how the VM ended to how the run does."""

from toolweave._runs.result import ErrorKind, RunError
from toolweave._runs.text import Ending
from toolweave._sessions.store import check_writes
from toolweave_bridge.limits import LimitPassed, Limits
from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.memory import RunMemory, TooHeavy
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


async def ending_of(outcome: Outcome, limits: Limits, memory: RunMemory) -> Ending:
    ending = Ending(
        unhandled=[thrown.message for thrown in outcome.report.unhandled],
        notes=outcome.report.notes[:1],
        by_script=outcome.state not in (State.TRAPPED, State.STOPPED),
    )
    if outcome.state is not State.RETURNED:
        ending.error = _error_of(outcome, limits)
        return ending
    try:
        check_writes(outcome.report.writes)
        if outcome.value is not None:
            ending.value, grant = await memory.decode(outcome.value)
            ending.json = outcome.value
            if grant:
                grant.release()
    except NotJson as error:
        kind: ErrorKind = "budget" if isinstance(error, TooHeavy) else "script"
        return Ending(RunError(kind, f"The script's result cannot be kept: {error}"), by_script=True)
    ending.writes = outcome.report.writes
    return ending


def _error_of(outcome: Outcome, limits: Limits) -> RunError:
    if thrown := outcome.report.error:
        return RunError("script", thrown.message, thrown.stack or None)
    if outcome.state in _LIMITS:
        return RunError("budget", str(LimitPassed(limits, _LIMITS[outcome.state])))
    known = _OTHERS[outcome.state]
    return RunError(known.kind, known.message)
