"""`toolweave session`."""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path

import click

from toolweave._cli import session_views
from toolweave._cli.address import Address
from toolweave._cli.advice import advice_on
from toolweave._cli.session_moving import export_sessions, import_sessions
from toolweave._cli.terminal import Exit, one_line, say, warn
from toolweave._core import stored_sessions
from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._results import RunResult
from toolweave._sessions.session import session_state
from toolweave._sessions.summaries import summarise_database, summarise_folder
from toolweave._storage.disk import Reported
from toolweave_bridge.tools.secrecy import masked
from toolweave_bridge.values.encoding import decode, encode

_address = click.argument("address", metavar="SESSION", type=Address)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
def session() -> None:
    """Look into sessions, and copy, verify or delete them. A SESSION is a file, FOLDER#ID or postgresql://…#ID."""


session.add_command(import_sessions)
session.add_command(export_sessions)


@session.command("list")
@click.argument("place", metavar="[FOLDER|URL]", type=Address, default=".")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Only the newest N. For a database, that is 100.")
@_json_option
def list_sessions(place: Address, top: int | None, as_json: bool) -> None:
    """List the sessions in a folder or database, newest first."""
    if not place.is_many:
        raise click.UsageError(f"{place.shown} is neither a folder nor a database.")
    listing = summarise_database(place.typed, top or 100) if place.is_database else summarise_folder(Path(place.typed))
    summaries = asyncio.run(listing)[:top]
    if as_json:
        say(encode(summaries).decode())
    elif summaries:
        session_views.print_summaries(summaries)
    else:
        warn(f"There are no sessions in {place.shown}")


@session.command()
@_address
@click.argument("run_id", metavar="[RUN]", required=False)
@_json_option
def show(address: Address, run_id: str | None, as_json: bool) -> None:
    """Draw the session's branches, or show one run's source and calls."""

    async def work() -> None:
        state = await address.read()
        if run_id is None:
            if as_json:
                say(encode([entry.fields() for entry in state.tree.entries]).decode())
            else:
                say("\n".join(session_views.branch_lines(state.tree)))
                if unended := sorted(await RecordedRuns(state).ids() - state.tree.runs.keys()):
                    say(one_line(f"Running or crashed, with no entry yet: {', '.join(unended)}"))
            return
        history = await RecordedRuns(state).history(run_id)
        result, start_data = await result_of(history), history.start_data
        if await RecordedRuns(state).is_running(run_id):
            result.status, result.pending, result.text = "running", [], ""
        if as_json:
            given = {"source": start_data.code, "tool": start_data.tool, "inputs": decode(bytes(start_data.inputs))}
            given["inputs"] = masked(given["inputs"], [name for call in history.calls.values() for name in call.secret])
            judged = {"policy": history.start.policy, "decisions": session_views.decisions_in(history)}
            say(encode(given | judged | {"principal": start_data.principal, "result": result}).decode())
        else:
            session_views.print_run(history, result)

    asyncio.run(work())


@session.command()
@_address
@_json_option
def pending(address: Address, as_json: bool) -> None:
    """List the runs that paused or crashed, and the calls that wait. SESSION may be a whole folder or database."""

    async def work() -> list[tuple[Address, RunResult]]:
        sessions = await address.each(only_unfinished=True)
        return [(one, run) for one in sessions for run in await RecordedRuns(await one.read()).unfinished()]

    found = asyncio.run(work())
    if as_json:
        say(encode([result.model_dump(mode="json") | {"session": one.shown} for one, result in found]).decode())
    elif found:
        say("\n\n".join(advice_on(one, result) or "" for one, result in found))
    else:
        warn("No run is unfinished.")


@session.command()
@_address
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="The default is standard output.")
def report(address: Address, output: Path | None) -> None:
    """Write the session as one HTML page: its branches, and each run's source, calls and usage."""
    from toolweave._report.page import render

    async def work() -> str:
        return await render(await address.read())

    if output and output.suffix.lower() not in (".html", ".htm"):
        raise click.UsageError("--output must end in .html, so that it cannot replace a session.")
    page = asyncio.run(work())
    if not output:
        say(page)
        return
    # It holds what the journals do.
    with Reported("write", str(output)), open(output, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(page.encode())


@session.command()
@_address
@click.argument("target", metavar="NEW_SESSION", type=Address)
@click.option("--at", metavar="ENTRY", help="Copy the branch that ends here, and not the newest.")
def fork(address: Address, target: Address, at: str | None) -> None:
    """Copy one branch into a new session. Journals stay behind."""

    async def work() -> str:
        location, session_id = target.parts
        forked = await (await address.existing(at)).fork(location, id=session_id)
        return session_state(forked).storage.location

    say(one_line(asyncio.run(work())))


@session.command()
@_address
@_json_option
def verify(address: Address, as_json: bool) -> None:
    """Check every journal against its hash chain and the session. Exit with 1 on a fault."""

    async def work() -> list[stored_sessions.Finding]:
        return await stored_sessions.verify(await address.read())

    findings = asyncio.run(work())
    faults = sum(not finding.ok for finding in findings)
    if as_json:
        say(encode(findings).decode())
    else:
        lines = [one_line(f"{'ok   ' if one.ok else 'FAULT'} {one.run_id}: {one.detail}") for one in findings]
        say("\n".join([*lines, f"Runs: {len(findings):,}. Faults: {faults:,}."]))
    sys.exit(Exit.FAILED if faults else Exit.COMPLETED)


@session.command()
@_address
@click.option("--force", is_flag=True, help="Even if it has unfinished runs.")
def delete(address: Address, force: bool) -> None:
    """Remove a session and its journals for good."""

    async def work() -> None:
        state = await address.read()
        if not force and (left := await RecordedRuns(state).unfinished()):
            names = ", ".join(result.run_id for result in left)
            raise click.UsageError(f"These runs are unfinished: {names}. Resume or cancel them, or pass --force.")
        await state.delete()

    asyncio.run(work())
