"""`toolweave run`."""

from functools import partial
from pathlib import Path

import click

from toolweave._cli.address import Address, session_option
from toolweave._cli.advice import advice_on
from toolweave._cli.foreground import Display, run_in_foreground
from toolweave._cli.parameters import read_inputs, read_script
from toolweave._cli.saving import output_option
from toolweave._cli.setup import Setup, with_setup
from toolweave._core.spec import MAX_CODE_BYTES
from toolweave._results import RunResult


@click.command()
@click.argument("file", required=False)
@click.option("-e", "code", metavar="CODE", help="The script itself, in place of FILE.")
@click.option("--input", "pairs", metavar="NAME=TEXT|NAME:=JSON", multiple=True, help="A member of `inputs`.")
@session_option(required=False)
@click.option("--at", metavar="ENTRY", help="Branch from this entry of the session.")
@click.option("--reuse", metavar="RUN", help="Take this run's finished writes, and do not repeat them.")
@click.option("--dry-run", is_flag=True, help="Execute reads, and only list the writes.")
@with_setup
@output_option
@click.option("--strict", is_flag=True, help="Also fail if any call did.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
def run(
    setup: Setup,
    file: str | None,
    code: str | None,
    pairs: tuple[str, ...],
    address: Address | None,
    at: str | None,
    reuse: str | None,
    dry_run: bool,
    output: Path | None,
    strict: bool,
    as_json: bool,
) -> None:
    """Run a script from FILE, or from standard input if FILE is -."""
    if not address and (at is not None or reuse is not None):
        raise click.UsageError("--at and --reuse need a --session.")
    script = read_script(file, code, MAX_CODE_BYTES)
    inputs = read_inputs(pairs)
    engine = setup.engine(can_pause=address is not None)

    async def work(display: Display) -> RunResult:
        session = None
        if address:
            may_create = at is None and reuse is None
            session = await address.for_run(at, setup.principal, create=may_create, identity=setup.identity)
        elif setup.principal is not None:
            session = await engine.session(principal=setup.principal)
        return await engine.run(script, session=session, inputs=inputs, reuse=reuse, dry_run=dry_run, **display)

    run_in_foreground(
        engine,
        work,
        as_json=as_json,
        strict=strict,
        output=output,
        advise=partial(advice_on, address, options=setup.options_to_go_on(output)) if address else None,
    )
