"""What the operator can do next with a run. Each command that is printed works as it stands."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from toolweave._cli.address import Address
from toolweave._cli.terminal import one_line
from toolweave._evidence import evidence_lines
from toolweave._journal.lines import StartData
from toolweave._results import RunResult, RunStatus
from toolweave_bridge.decisions import PendingCall
from toolweave_bridge.values.encoding import encode

# With more calls than this, a command says `all`.
_NAMED_CALLS = 50


def advice_on(address: Address, result: RunResult, options: Sequence[str], folder: str | None = None) -> str | None:
    """Say how to go on with a run, if there is a way. `options` gave it its tools and policy, in `folder`."""

    def command(name: str, *more: str) -> str:
        session = address.absolute() if folder else address
        line = shlex.join(["toolweave", name, result.run_id, "--session", session.shown, *options, *more])
        return one_line(f"cd {shlex.quote(folder)} && {line}" if folder else line)

    status = RunStatus.after(result.status, result.error)
    if status is RunStatus.OVER_LIMIT:
        return f"If --limit can raise what it met, go on with the same tools: {command('resume')} --limit NAME=VALUE"
    if not status.is_unfinished(result.calls):
        if result.ok and any(call.status == "planned" for call in result.calls):
            return f"To approve this plan and run it: {command('apply')}"
        return f"The run's id is {result.run_id}" if result.error else None
    if not result.pending:
        return f"Run {result.run_id} was interrupted.\nTo go on: {command('resume')}"
    lines = [f"Run {result.run_id} waits for decisions on:"]
    for call in result.pending:
        lines += map(one_line, [_describe(call), *(f"    {line}" for line in evidence_lines(call))])
    asked = [call.id for call in result.pending if call.reason == "approval"]
    doubted = [call.id for call in result.pending if call.reason == "uncertain"]
    if asked:
        approving = _each("--approve", asked if len(asked) <= _NAMED_CALLS else ["all"])
        lines += ["This approves them. To reject one, give it --deny instead:", f"  {command('resume', *approving)}"]
    if doubted:
        lines.append("This runs the uncertain ones again. For one, give --deny or --resolve CALL=JSON instead:")
        lines.append(f"  {command('resume', *_each('--retry', doubted))}")
    return "\n".join(lines)


def recorded_advice(address: Address, result: RunResult, start: StartData) -> str:
    """Do as `advice_on` for a run that another process began, with the options that its journal has."""
    options = list(start.command.options) if start.command else []
    if start.policy_file and Path(start.policy_file).is_file():
        options += ["--policy", start.policy_file]
    folder = start.command.folder if start.command and start.command.folder != str(Path.cwd()) else None
    advice = advice_on(address, result, options, folder) or ""
    return advice if start.command else f"{advice}\nA program began this run, so add options that give the same tools."


def _each(option: str, calls: Sequence[str]) -> list[str]:
    return [word for call in calls for word in (option, call)]


def _describe(call: PendingCall) -> str:
    reason = f"{call.reason} ({call.rule})" if call.rule else call.reason
    if call.expires_at:
        reason += f" {'until' if call.expires_at > datetime.now(UTC) else 'expired at'} {call.expires_at:%F %R} UTC"
    return f"  {shlex.quote(call.id)}  {reason}  {call.tool} {encode(call.arguments).decode()}"
