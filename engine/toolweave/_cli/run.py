"""`toolweave run`."""

from dataclasses import replace
from functools import partial
from glob import has_magic
from pathlib import Path

import click

from toolweave._cli.address import Address, session_option
from toolweave._cli.advice import advice_on
from toolweave._cli.foreground import Display, result_json_option, run_in_foreground
from toolweave._cli.parameters import SCRIPTS_FOLDER, check_inputs, read_inputs, read_script, saved_script_for
from toolweave._cli.saving import output_option
from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import warn
from toolweave._core.registry import missing_tools
from toolweave._core.saved_scripts import calling_code
from toolweave._core.spec import MAX_CODE_BYTES, check_run_id
from toolweave._engine import engine_state
from toolweave._results import RunResult
from toolweave._sessions.session import access_of, session_state
from toolweave_bridge.errors import UsageError


@click.command()
@click.argument("file", metavar="[FILE|NAME]", required=False)
@click.option("-e", "code", metavar="CODE", help="The script itself, in place of FILE.")
@click.option("--input", "pairs", metavar="NAME=TEXT|NAME:=JSON", multiple=True, help="A member of `inputs`.")
@session_option(required=False)
@click.option(
    "--run-id", metavar="ID", help="Name the run. If the session has it, go on with that run, and start none."
)
@click.option("--at", metavar="ENTRY", help="Branch from this entry of the session.")
@click.option("--reuse", metavar="RUN", help="Take this run's finished writes, and do not repeat them.")
@click.option("--dry-run", is_flag=True, help="Execute reads, and only list the writes.")
@with_setup
@output_option
@click.option("--strict", is_flag=True, help="Also fail if any call did.")
@result_json_option
def run(
    setup: Setup,
    file: str | None,
    code: str | None,
    pairs: tuple[str, ...],
    address: Address | None,
    run_id: str | None,
    at: str | None,
    reuse: str | None,
    dry_run: bool,
    output: Path | None,
    strict: bool,
    as_json: bool,
) -> None:
    """Run a script from FILE, or from standard input if FILE is -, or the saved script NAME."""
    if not address and (at is not None or reuse is not None):
        raise click.UsageError("--at and --reuse need a --session.")
    if run_id is not None:
        check_run_id(run_id)
        if not address:
            raise click.UsageError("--run-id needs a --session, which is what remembers the run.")
    inputs = read_inputs(pairs)
    if saved := saved_script_for(file, code, setup.scripts):
        check_inputs(saved, inputs)
        script, setup = calling_code(saved.name), replace(setup, scripts=setup.scripts or SCRIPTS_FOLDER)
    else:
        script = read_script(file, code, MAX_CODE_BYTES)
    engine = setup.engine(can_pause=address is not None)
    if saved and saved.name not in engine_state(engine).registry.scripts:
        raise UsageError(f"Rename the saved script {saved.name}")

    async def work(display: Display) -> RunResult:
        session = None
        if address:
            may_create = at is None and reuse is None
            session = await address.for_run(at, setup.principal, create=may_create, identity=setup.identity)
        elif setup.principal is not None:
            session = await engine.session(principal=setup.principal)
        is_repeat = session is not None and run_id in session_state(session).tree.runs
        if saved and not is_repeat:
            # Now, or the run would use up its id, and perhaps stop midway.
            toolbox = engine_state(engine).toolbox_for(access_of(session) if session else None)
            if missing := await missing_tools(toolbox, (name for name in saved.header.tools if not has_magic(name))):
                raise UsageError(f"{saved.name} has tools that are not granted: {missing}")
            if error := (await engine.check(saved.code, tools=())).error:
                raise UsageError(f"{saved.name} does not compile: {error.message}\n{error.stack or ''}".rstrip())
        result = await engine.run(
            script, session=session, inputs=inputs, run_id=run_id, reuse=reuse, dry_run=dry_run, **display
        )
        if is_repeat:
            warn(f"The session already had run {run_id}, so it was not started again.")
        return result

    run_in_foreground(
        engine,
        work,
        as_json=as_json,
        strict=strict,
        output=output,
        advise=partial(advice_on, address, options=setup.options_to_go_on(output)) if address else None,
    )
