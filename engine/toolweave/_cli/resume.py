"""`toolweave resume`, `apply`, `replay` and `cancel`."""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path

import click

from toolweave._cli.address import Address, session_option
from toolweave._cli.advice import advice_on
from toolweave._cli.foreground import Display, result_json_option, run_in_foreground, show_result
from toolweave._cli.parameters import read_json, read_limits
from toolweave._cli.saving import output_option
from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import ExitCode, warn
from toolweave._core.manager import RunManager
from toolweave._core.recorded import RecordedRuns
from toolweave._engine import Engine, engine_state, keep_to_policy_file
from toolweave._journal.history import History
from toolweave._journal.recovery import pending_calls, waiting_calls
from toolweave._results import RunResult
from toolweave._sessions.session import access_of, session_state
from toolweave_bridge.decisions import OperatorDecision
from toolweave_bridge.errors import UsageError
from toolweave_system.files import user_name

_directory_option = click.option(
    "--directory",
    type=click.Path(exists=True, file_okay=False),
    # Before the other options look for their files.
    is_eager=True,
    expose_value=False,
    callback=lambda context, option, folder: os.chdir(folder) if folder else None,
    help="Work in this folder, as the run did.",
)


@click.command()
@click.argument("run_id", metavar="RUN")
@session_option(required=True)
@click.option("--approve", metavar="CALL", multiple=True, help="Let this call run. `all` stands for each that waits.")
@click.option("--retry", metavar="CALL", multiple=True, help="Run this uncertain call again.")
@click.option("--deny", metavar="CALL", multiple=True, help="Reject this call in the script.")
@click.option("--resolve", metavar="CALL=JSON", multiple=True, help="This uncertain call happened, with this result.")
@click.option("--known", is_flag=True, help="The values that approved calls waited over are known from now on.")
@click.option("--reason", metavar="TEXT", help="Why you decided so, for the journal.")
@with_setup
@_directory_option
@output_option
@click.option("--strict", is_flag=True, help="Also fail if any call did.")
@result_json_option
def resume(
    setup: Setup,
    run_id: str,
    address: Address,
    approve: tuple[str, ...],
    retry: tuple[str, ...],
    deny: tuple[str, ...],
    resolve: tuple[str, ...],
    known: bool,
    reason: str | None,
    output: Path | None,
    strict: bool,
    as_json: bool,
) -> None:
    """Go on with a run that paused, crashed or met a limit. Grant it the tools that it had."""
    if known and not approve:
        raise click.UsageError("--known needs --approve.")
    engine = _engine_to_go_on(setup)
    decide = partial(OperatorDecision, by=user_name(), reason=reason)

    async def work(display: Display) -> RunResult:
        session = await address.existing()
        history = await RecordedRuns(session_state(session)).history(run_id)
        keep_to_policy_file(engine, history)
        # `all` leaves out the calls that are named.
        unnamed = [
            call for call, why in waiting_calls(history).items() if why == "approval" and call not in approve + deny
        ]
        chosen = [(call, decide("retry")) for call in retry]
        for names, decision in ((approve, decide("approve")), (deny, decide("deny"))):
            for name in names:
                calls = unnamed if name == "all" else [name]
                chosen += [(call, decision) for call in calls]
        for pair in resolve:
            call, json = _split_resolution(pair, history)
            chosen.append((call, decide("resolve", value=read_json(json, f"--resolve {call}"))))
        decisions = dict(chosen)
        if any(decisions[call] != decision for call, decision in chosen):
            raise UsageError("A call is given more than one decision")
        for waiting in await pending_calls(history) if known else ():
            if waiting.id in decisions and decisions[waiting.id].action == "approve":
                decisions[waiting.id] = decide("approve", known=waiting.unknown)
        limits = read_limits(setup.limits)
        return await engine.resume(run_id, session=session, decisions=decisions, limits=limits, **display)

    advise = partial(advice_on, address, options=setup.options_to_go_on(output))
    run_in_foreground(engine, work, as_json=as_json, strict=strict, output=output, advise=advise)


@click.command()
@click.argument("run_id", metavar="DRY_RUN")
@session_option(required=True)
@with_setup
@_directory_option
@output_option
@click.option("--strict", is_flag=True, help="Also fail if any call did.")
@result_json_option
def apply(setup: Setup, run_id: str, address: Address, output: Path | None, strict: bool, as_json: bool) -> None:
    """Approve a dry run's writes, and run its script for real. Applying it again repeats nothing."""
    engine, limits = _engine_to_go_on(setup), read_limits(setup.limits)

    async def work(display: Display) -> RunResult:
        session = await address.existing()
        keep_to_policy_file(engine, await RecordedRuns(session_state(session)).history(run_id))
        approval = OperatorDecision("approve", by=user_name())
        return await RunManager(engine_state(engine)).apply(
            run_id, access_of(session), approval, limits=limits, **display
        )

    advise = partial(advice_on, address, options=setup.options_to_go_on(output))
    run_in_foreground(engine, work, as_json=as_json, strict=strict, output=output, advise=advise)


def _engine_to_go_on(setup: Setup) -> Engine:
    if setup.principal is not None:
        raise click.UsageError("A run that has begun takes its principal from its session, so leave out --principal.")
    return setup.engine(can_pause=True)


def _split_resolution(pair: str, history: History) -> tuple[str, str]:
    """Split CALL=JSON by the run's own call ids, since a model's id may itself hold an equals sign."""
    known = [call for call in history.calls if pair.startswith(f"{call}=")]
    if "=" not in pair:
        raise UsageError(f"--resolve takes CALL=JSON, not {pair!r}")
    call = max(known, key=len, default=pair.partition("=")[0])
    return call, pair[len(call) + 1 :]


@click.command()
@click.argument("run_id", metavar="RUN")
@session_option(required=True)
@output_option
@result_json_option
def replay(run_id: str, address: Address, output: Path | None, as_json: bool) -> None:
    """Run a script again from its journal, with no tool executed. It exits as the run did, or with 1 if it diverges."""
    engine = Engine()

    async def work(_: Display) -> RunResult:
        return await engine.replay(run_id, session=await address.existing())

    run_in_foreground(engine, work, as_json=as_json, strict=False, output=output)


@click.command()
@click.argument("run_id", metavar="RUN")
@session_option(required=True)
@output_option
@result_json_option
def cancel(run_id: str, address: Address, output: Path | None, as_json: bool) -> None:
    """End an unfinished run for good. Its finished writes stand."""

    async def work() -> RunResult:
        return await RecordedRuns(session_state(await address.existing())).cancel(run_id)

    result = asyncio.run(work())
    is_saved = show_result(result, as_json=as_json, output=output)
    if result.ok:
        warn(f"Run {run_id} had already completed.")
    if result.ok or not is_saved:
        sys.exit(ExitCode.FAILED)
