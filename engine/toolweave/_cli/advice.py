"""What the operator can do next with a run. Each command that is printed works as it stands."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from toolweave._cli.address import Address
from toolweave._cli.terminal import one_line
from toolweave._core.recorded import ONLY_DECIDED
from toolweave._evidence import evidence_lines
from toolweave._journal.history import History
from toolweave._results import RunResult, RunStatus
from toolweave_bridge.decisions import PendingCall
from toolweave_bridge.values.encoding import encode
from toolweave_system.paths import command_line, shell_word

# With more calls than this, a command says `all`.
_NAMED_CALLS = 50


def advice_on(address: Address, result: RunResult, options: Sequence[str], *, lists_calls: bool = True) -> str | None:
    """Say how to go on with a run, if there is a way. `options` give it its tools and policy."""

    def command(name: str, *more: str) -> str:
        return one_line(command_line(["toolweave", name, result.run_id, "--session", address.shown, *options, *more]))

    if result.text == ONLY_DECIDED:
        return "Continue the agent, or give this command again with --subagent-model."
    status = RunStatus.after(result.status, result.error)
    if status is RunStatus.OVER_LIMIT:
        return f"If --limit can raise what it met, go on with the same tools: {command('resume')} --limit NAME=VALUE"
    if not status.is_unfinished(result.calls):
        if result.ok and any(call.status == "planned" for call in result.calls):
            return f"`session show` gives the whole plan. This approves it, and runs it:\n  {command('apply')}"
        return f"The run's id is {result.run_id}" if result.error else None
    lines = list(_waiting_lines(result)) if lists_calls else []
    if address.is_database and address.shown != address.typed:
        lines.append("If the database's URL has a password, it is left out here. Set PGPASSWORD to it.")
    asked = [call.id for call in result.pending if call.reason == "approval" and not _has_expired(call)]
    doubted = [call.id for call in result.pending if call.reason == "uncertain"]
    if asked:
        # A filter may have left out some that wait.
        is_all = len(asked) > _NAMED_CALLS and len(result.pending) >= sum(c.status == "pending" for c in result.calls)
        approving = _each("--approve", ["all"] if is_all else asked)
        lines += ["This approves them. To reject one, give it --deny instead:", f"  {command('resume', *approving)}"]
    if doubted:
        lines.append("This runs the uncertain ones again. For one, give --deny or --resolve CALL=JSON instead:")
        lines.append(f"  {command('resume', *_each('--retry', doubted))}")
    if not (asked or doubted):
        lines += ["This goes on with it:", f"  {command('resume')}"]
    return "\n".join(lines)


def recorded_advice(address: Address, result: RunResult, history: History, *, lists_calls: bool = True) -> str:
    """Do as `advice_on` for a run that another process began, with the options that its journal has."""
    command, policy, notes = history.start_data.command, history.policy_file, []
    options = list(command.options) if command else []
    if not command:
        notes.append("A program began this run, so add options that give the same tools.")
    elif command.folder and command.folder != str(Path.cwd()) and Path(command.folder).is_dir():
        address, options = address.absolute(), ["--directory", command.folder, *options]
    if policy and Path(policy).is_file():
        options += ["--policy", policy]
    elif policy:
        notes.append(one_line(f"Its policy was in {policy}, which is not there. Add --policy with the present one."))
    return "\n".join([advice_on(address, result, options, lists_calls=lists_calls) or "", *notes])


def _has_expired(call: PendingCall) -> bool:
    return call.expires_at is not None and call.expires_at <= datetime.now(UTC)


def _each(option: str, calls: Sequence[str]) -> list[str]:
    return [word for call in calls for word in (option, call)]


def why_it_waits(call: PendingCall) -> str:
    reason = f"{call.reason} ({call.rule})" if call.rule else call.reason
    if call.expires_at:
        reason += f" {'expired at' if _has_expired(call) else 'until'} {call.expires_at:%F %R} UTC"
    return reason


def _waiting_lines(result: RunResult) -> Iterator[str]:
    yield f"Run {result.run_id} {'waits for decisions on:' if result.pending else 'was interrupted.'}"
    for call in result.pending:
        yield one_line(f"  {shell_word(call.id)}  {why_it_waits(call)}  {call.tool} {encode(call.arguments).decode()}")
        yield from (one_line(f"    {line}") for line in evidence_lines(call))
