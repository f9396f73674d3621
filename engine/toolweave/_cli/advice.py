"""What the operator can do next with a run that did not complete."""

import shlex
from datetime import UTC, datetime

from toolweave._cli.address import Address
from toolweave._cli.terminal import one_line
from toolweave._results import RunResult, RunStatus
from toolweave_bridge.decisions import PendingCall
from toolweave_bridge.values.encoding import encode


def advice_on(address: Address, result: RunResult, setup_options: str = "") -> str | None:
    """Say how to go on with a run, if there is a way.

    `setup_options` are the options that gave the run its tools and policy, where they are known.
    """
    command = f"toolweave resume {result.run_id} --session {address.for_shell} {setup_options}".rstrip()
    status = RunStatus.after(result.status, result.error)
    if status.is_unfinished(result.calls):
        lines = [one_line(_describe(call)) for call in result.pending]
        options = {"approval": " [--approve CALL|all]", "uncertain": " [--retry CALL] [--resolve CALL=JSON]"}
        reasons = sorted({call.reason for call in result.pending})
        decisions = "".join(options[reason] for reason in reasons)
        if reasons:
            decisions += " [--deny CALL]"
        heading = f"Run {result.run_id} waits for decisions on:" if lines else f"Run {result.run_id} was interrupted."
        return "\n".join([heading, *lines, f"Go on, with the same tools: {command}{decisions}"])
    if status is RunStatus.OVER_LIMIT:
        return f"If --limit can raise what it met, go on with the same tools: {command} --limit NAME=VALUE"
    return f"The run's id is {result.run_id}" if result.error else None


def _describe(call: PendingCall) -> str:
    reason = f"{call.reason} ({call.rule})" if call.rule else call.reason
    if call.expires_at:
        reason += f" {'until' if call.expires_at > datetime.now(UTC) else 'expired at'} {call.expires_at:%F %R} UTC"
    return f"  {shlex.quote(call.id)}  {reason}  {call.tool} {encode(call.arguments).decode()}"
