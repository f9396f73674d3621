"""`toolweave session`: its subcommands, and then how sessions and recorded runs look in a terminal."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from toolweave._cli.address import Address
from toolweave._cli.call_tree import call_tree
from toolweave._cli.pending import pending
from toolweave._cli.terminal import ExitCode, json_option, one_line, reserve_stdout, say, warn
from toolweave._core import overview, stored_sessions
from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._core.stored_sessions import copy_session
from toolweave._journal.history import History
from toolweave._journal.lines import Decided
from toolweave._results import RunResult
from toolweave._sessions.outline import outline
from toolweave._sessions.session import session_state
from toolweave._sessions.summaries import Summary
from toolweave._sessions.tree import Tree
from toolweave._storage.disk import AsStorageError
from toolweave._storage.interface import is_run
from toolweave._storage.locations import sessions_in_database, storage_at
from toolweave_bridge.errors import StorageError
from toolweave_bridge.tools.secrecy import masked
from toolweave_bridge.values.encoding import decode, encode
from toolweave_system.files import open_file

_address = click.argument("address", metavar="SESSION", type=Address)
_PIPED_WIDTH = 1000
_SHOWN_INPUTS = 4000


@click.group()
def session() -> None:
    """Look into sessions, and copy, verify or delete them. A SESSION is a file, FOLDER#ID or postgresql://…#ID."""


@session.command("list")
@click.argument("place", metavar="[FOLDER|URL]", type=Address, default=".")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Only the newest N. For a database, that is 100.")
@json_option
def list_sessions(place: Address, top: int | None, as_json: bool) -> None:
    """List the sessions in a folder or database, newest first."""
    if not place.is_many:
        raise click.UsageError(f"{place.shown} is neither a folder nor a database.")
    found = asyncio.run(overview.list_sessions(place.typed, top or (100 if place.is_database else None)))
    summaries = [listed.summary for listed in found if listed.summary]
    if as_json:
        say(encode(summaries).decode())
    elif summaries:
        _print_summaries(summaries)
    else:
        warn(f"There are no sessions in {place.shown}")


@session.command()
@_address
@click.argument("run_id", metavar="[RUN]", required=False)
@json_option
def show(address: Address, run_id: str | None, as_json: bool) -> None:
    """Draw the session's branches, or show one run's source and calls."""

    async def work() -> None:
        stored = await address.read()
        if run_id is None:
            if as_json:
                say(encode([entry.fields() for entry in stored.tree.entries]).decode())
            else:
                say("\n".join(_branch_lines(stored.tree)))
                if unended := sorted(await RecordedRuns(stored).ids() - stored.tree.runs.keys()):
                    say(one_line(f"Running or crashed, with no entry yet: {', '.join(unended)}"))
            return
        history = await RecordedRuns(stored).history(run_id)
        result = await result_of(history)
        start_data = history.start_data
        if await RecordedRuns(stored).is_running(run_id):
            result.status, result.pending, result.text = "running", [], ""
        saved = {name: (await history.saved_data(name)).text for name in history.saved}
        where = stored.storage.journal_location
        subagents = {call_id: where(call.subagent) for call_id, call in history.calls.items() if call.subagent}
        if as_json:
            shown = {
                "source": start_data.code,
                "tool": start_data.tool,
                "inputs": _inputs_of(history),
                "policy": history.start.policy,
                "decisions": [_as_json(decided) for decided in _decisions_in(history)],
                "principal": start_data.principal,
                "result": result,
            }
            nested = {"saved_scripts": saved, "subagents": subagents}
            say(encode(shown | {name: found for name, found in nested.items() if found}).decode())
        else:
            _print_run(history, result, saved, subagents)

    asyncio.run(work())


session.add_command(pending)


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
    # Only its owner may read it, since it holds what the journals do.
    with AsStorageError("write", str(output)), open(output, "wb", opener=open_file) as file:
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
@json_option
def verify(address: Address, as_json: bool) -> None:
    """Check every journal against its hashes. SESSION may be a whole folder or database. Exit with 1 on a fault."""
    found: list[dict[str, Any]] = []

    async def work() -> tuple[int, int, int]:
        sessions, runs, faults = await address.each(with_damaged=True), 0, 0
        for one in sessions:
            findings = await _findings_in(one) if address.is_many else await stored_sessions.verify(await one.read())
            runs += sum(bool(finding.run_id) and is_run(finding.run_id) for finding in findings)
            faults += sum(not finding.ok for finding in findings)
            if as_json:
                found.extend(asdict(finding) | {"session": one.shown} for finding in findings)
            elif findings:
                where = f"{one.name} " if address.is_many else ""
                say("\n".join(_finding_line(where, finding) for finding in findings))
        return len(sessions), runs, faults

    sessions, runs, faults = asyncio.run(work())
    counted = f"Sessions: {sessions:,}. " if address.is_many else ""
    say(encode(found).decode() if as_json else f"{counted}Runs: {runs:,}. Faults: {faults:,}.")
    sys.exit(ExitCode.FAILED if faults else ExitCode.COMPLETED)


async def _findings_in(address: Address) -> list[stored_sessions.Finding]:
    """Verify one session among many. One that cannot be read is a fault, and one that has been deleted is none."""
    try:
        if stored := await address.read_if_there():
            return await stored_sessions.verify(stored)
        if not address.is_database and Path(address.typed).exists():
            raise StorageError(f"{address.typed} is empty, and yet has journals")
        return []
    except StorageError as error:
        if address.is_database:
            # This raises if the database itself is away. Each further session would wait for it again.
            await sessions_in_database(address.parts[0], "all", 1)
        return [stored_sessions.Finding("", False, str(error))]


def _finding_line(where: str, finding: stored_sessions.Finding) -> str:
    return one_line(f"{'ok   ' if finding.ok else 'FAULT'} {(where + finding.run_id).strip()}: {finding.detail}")


@session.command()
@_address
@click.option("--force", is_flag=True, help="Even if it has unfinished runs.")
def delete(address: Address, force: bool) -> None:
    """Remove a session and its journals for good."""

    async def work() -> None:
        stored = await address.read()
        if not force and (left := await RecordedRuns(stored).unfinished()):
            names = ", ".join(result.run_id for result in left)
            raise click.UsageError(f"These runs are unfinished: {names}. Resume or cancel them, or pass --force.")
        await stored.delete()

    asyncio.run(work())


@session.command("import")
@click.argument("source", metavar="FILE|FOLDER", type=Address)
@click.argument("target", metavar="URL[#ID]", type=Address)
def import_sessions(source: Address, target: Address) -> None:
    """Copy a session with its journals, or all of a folder's, into a database. The id defaults to the file's name."""
    if source.is_database or not target.is_database:
        raise click.UsageError("Give a file or folder first, and then the database's URL.")
    asyncio.run(_copy_each(source, target))


@session.command("export")
@click.argument("source", metavar="URL[#ID]", type=Address)
@click.argument("target", metavar="FILE|FOLDER", type=Address)
def export_sessions(source: Address, target: Address) -> None:
    """Copy a session with its journals, or all of them, out of a database."""
    if target.is_database or not source.is_database:
        raise click.UsageError("Give the database's URL first, and then a file or folder.")
    asyncio.run(_copy_each(source, target))


async def _copy_each(source: Address, target: Address) -> None:
    if source.is_many and not target.is_many:
        raise click.UsageError("Many sessions need a URL with no id, or a folder that exists.")
    for one in await source.each():
        stored = await one.read()
        place = target.with_id(one.name) if target.is_many else target
        storage = storage_at(*place.parts)
        await copy_session(stored, storage)
        say(one_line(storage.location))
        if left := await RecordedRuns(stored).unfinished_ids():
            warn(one_line(f"Warning: resume {', '.join(left)} in one copy only, or their writes happen twice"))


def _branch_lines(tree: Tree) -> Iterator[str]:
    assert tree.header
    owner = f" of {encode(tree.principals[-1]).decode()}" if tree.principals[-1] is not None else ""
    yield one_line(f"Session {tree.header.id}{owner}")
    for line in outline(tree):
        mark = " ← leaf" if line.is_leaf else ""
        yield line.lead + one_line(f"{line.entry_id[:64]} {line.label}") + mark


def _numbered(code: str) -> str:
    return "".join(f"{number:>4}  {line}\n" for number, line in enumerate(code.split("\n"), 1))


def _print_run(history: History, result: RunResult, saved: dict[str, str], subagents: dict[str, str]) -> None:
    """Print a recorded run: its code, its saved scripts, its calls, the decisions on them, and its result."""
    code = history.start_data.code
    usage = result.usage
    say(f"Run {result.run_id} {result.status}: {usage.wall_ms:,.1f} ms, {usage.fuel:,} fuel")
    if (principal := history.start_data.principal) is not None:
        say(one_line(f"Principal: {encode(principal).decode()}"))
    if code is not None and (inputs := _inputs_of(history)):
        shown = encode(inputs).decode()
        rest = (
            f"… and {len(shown) - _SHOWN_INPUTS:,} more characters, with --json" if len(shown) > _SHOWN_INPUTS else ""
        )
        say(one_line(f"Inputs: {shown[:_SHOWN_INPUTS]}{rest}"))
    say("")
    if code is not None:
        say(_numbered(code))
    for name, text in saved.items():
        say(f"The saved script {name}:\n{_numbered(text.rstrip())}")
    _print(call_tree(f"Calls: {len(result.calls):,}", result.calls, len(result.calls), with_ids=True))
    for call_id, location in subagents.items():
        say(one_line(f"The session of the subagent {call_id}: {location}"))
    if planned := [call for call in result.calls if call.status == "planned"]:
        say("\nThe plan:")
        for call in planned:
            cut = "" if isinstance(call.arguments, dict) else "  (too long to show, so applying does not approve it)"
            say(one_line(f"  {call.id}  {call.tool} {encode(call.arguments).decode()}{cut}"))
    for decided in _decisions_in(history):
        when = datetime.fromtimestamp(decided.time / 1000, UTC).isoformat(timespec="seconds")
        reason = f": {decided.reason}" if decided.reason else ""
        who = " as ".join(filter(None, [decided.by or "the host", decided.reviewer]))
        known = f". Known from then on: {encode(decided.known).decode()}" if decided.known else ""
        say(one_line(f"{decided.call}: {decided.action} by {who} at {when}{reason}{known}"))
    say(f"\n{result.text}".rstrip())


def _inputs_of(history: History) -> Any:
    secret_names = [name for call in history.calls.values() for name in call.secret]
    return masked(decode(bytes(history.start_data.inputs)), secret_names)


def _as_json(decided: Decided) -> Any:
    return decode(encode(decided)) | ({"reviewer": decode(decided.reviewer)} if decided.reviewer else {})


def _decisions_in(history: History) -> list[Decided]:
    return [decided for call in history.calls.values() for decided in call.decisions]


def _print_summaries(summaries: Sequence[Summary]) -> None:
    table = Table("Session", "Modified (UTC)", "Entries", "Runs", "Owner", "About", box=None, pad_edge=False)
    for one in summaries:
        owner = "" if one.principal is None else encode(one.principal).decode()
        cells = (one.file, one.modified[:16].replace("T", " "), f"{one.entries:,}", f"{one.runs:,}", owner)
        table.add_row(*(Text(one_line(cell), overflow="fold") for cell in (*cells, one.error or one.title)))
    _print(table)


def _print(renderable: RenderableType) -> None:
    """Print a table or tree to standard output, with no trailing spaces."""
    is_terminal = reserve_stdout().isatty()
    console = Console(force_terminal=is_terminal, width=None if is_terminal else _PIPED_WIDTH)
    with console.capture() as captured:
        console.print(renderable)
    reserve_stdout().write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()).encode())
    reserve_stdout().flush()
