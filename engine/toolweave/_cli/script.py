"""`toolweave script`: saving a run's script as a tool, listing those, and testing them."""

import asyncio
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from msgspec import UNSET

from toolweave._cli.address import Address, session_option
from toolweave._cli.drafting import call_of_saved_script, draft_script, draft_test, require_completed
from toolweave._cli.parameters import SCRIPTS_FOLDER, read_limits, read_script, saved_script, scripts_option
from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import ExitCode, json_option, one_line, say, warn
from toolweave._core.engine_state import EngineState
from toolweave._core.manager import RunManager
from toolweave._core.recorded import RecordedRuns
from toolweave._core.recordings import Exchange, Recording, parse_recording
from toolweave._core.registry import empty_toolbox
from toolweave._core.saved_scripts import SavedScript, check_script_name, read_folder
from toolweave._engine import engine_state
from toolweave._inspection import check_script
from toolweave_bridge.errors import ToolError, UsageError
from toolweave_bridge.models import MODELS_PREFIX
from toolweave_bridge.toolbox import Toolbox, Unavailable
from toolweave_bridge.tools.schema_validation import SchemaValidator
from toolweave_bridge.tools.secrecy import MASK
from toolweave_bridge.tools.tool import Tool, backend_of
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_bridge.values.encoding import encode
from toolweave_system.files import open_file
from toolweave_system.paths import command_line, portable_name

_MAX_TEST_CHARACTERS = 1 << 30

_folder_option = scripts_option(default=SCRIPTS_FOLDER, show_default=True, help="The folder of saved scripts.")


@click.group()
def script() -> None:
    """Save, list and test scripts that are tools."""


def _test_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.test.json"


@script.command()
@click.argument("name")
@click.argument("run_id", metavar="RUN")
@session_option(required=True)
@_folder_option
@click.option("--description", help="What it does, for a model to find it by.")
@click.option("--limit", "limits", metavar="NAME=VALUE", multiple=True, help="Give it a limit, such as cost=2.")
@click.option("--test", "with_test", is_flag=True, help="Keep the run's calls and results as its test.")
@click.option("--force", is_flag=True, help="Replace a script of this name.")
def save(
    name: str,
    run_id: str,
    address: Address,
    folder: Path,
    description: str | None,
    limits: tuple[str, ...],
    with_test: bool,
    force: bool,
) -> None:
    """Save the script of a run that completed, for you to review and commit.

    If RUN was a run of NAME itself, --test makes it that script's test, and the script stays as it is.
    """
    check_script_name(name)
    path, test_path = folder / f"{name}.js", _test_path(folder, name)

    async def work() -> tuple[dict[Path, str], list[str]]:
        session = await address.read()
        history = await RecordedRuns(session).history(run_id)
        require_completed(history)
        texts, remarks = {}, []
        if call := call_of_saved_script(history, name):
            if not with_test:
                raise UsageError(f"Run {run_id} only ran {name}, which is saved already. --test makes it the test")
            if description or limits:
                raise UsageError(
                    f"Run {run_id} only ran {name}, so only its test is saved. Edit its @tool line yourself"
                )
            code = (await history.saved_data(name)).text
        else:
            _check_is_free(folder, path, force)
            draft = await draft_script(name, history, description, read_limits(limits))
            texts[path] = code = draft.text
            remarks = [f"It can call {', '.join(draft.header.tools) or 'no tool'}.", *draft.remarks]
        if with_test:
            texts[test_path] = (await draft_test(session, history, code, call)).as_text()
        return texts, remarks

    texts, remarks = asyncio.run(work())
    for written, text in texts.items():
        _write(written, text, is_private=written == test_path)
    lines = [f"Saved {path}. Review it before you commit it.", *remarks] if path in texts else []
    if with_test:
        lines.append(f"Saved {test_path}. It holds real data: the run's inputs, calls and results.")
    elif test_path.exists():
        lines.append(f"{test_path} is still the test of an earlier script. --test replaces it.")
    if path in texts:
        option = [] if folder == SCRIPTS_FOLDER else ["--scripts", str(folder)]
        lines.append(f"With its tools' options, this runs it: {command_line(['toolweave', 'run', name, *option])}")
    say("\n".join(map(one_line, lines)))


def _check_is_free(folder: Path, path: Path, force: bool) -> None:
    """Refuse a name that some file system would take for a device, or for a script that differs only in case."""
    if portable_name(path.name) != path.name:
        raise UsageError(f"Windows reserves the name {path.stem}, so the script could not be used there")
    for other in read_folder(folder).paths[1:] if folder.is_dir() else ():
        if other.stem.lower() == path.stem.lower():
            if other.name != path.name:
                raise UsageError(f"{folder / other.name} has that name. Choose another")
            if not force:
                raise UsageError(f"{path} is there already. --force replaces it")


def _write(path: Path, text: str, *, is_private: bool) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8", newline="\n", opener=open_file if is_private else None) as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}") from None


@script.command("list")
@_folder_option
@json_option
def list_scripts(folder: Path, as_json: bool) -> None:
    """Show the saved scripts. Exit with 1 if one cannot be used."""
    found = read_folder(folder) if folder.exists() or folder != SCRIPTS_FOLDER else None
    scripts, problems = (found.scripts, list(found.problems.values())) if found else ([], [])
    rows: list[dict[str, Any]] = [
        {
            "name": one.name,
            "description": one.header.description,
            "inputs": one.header.inputs,
            "tools": one.header.tools,
            "read_only": one.header.read_only,
            "limits": one.header.limits,
            "has_test": _test_path(folder, one.name).is_file(),
        }
        for one in scripts
    ]
    if as_json:
        say(encode(rows).decode())
    elif rows:
        say("\n".join(map(_describe, rows)))
    elif not problems:
        warn(one_line(f"There are no saved scripts in {folder}. Save one with `toolweave script save`."))
    for problem in problems:
        warn(one_line(problem))
    sys.exit(ExitCode.FAILED if problems else ExitCode.COMPLETED)


def _describe(row: dict[str, Any]) -> str:
    members = row["inputs"].get("properties")
    details = {
        "inputs": ", ".join(members) if isinstance(members, dict) else "",
        "tools": ", ".join(row["tools"]) or "none",
        "limits": ", ".join(f"{name}={value}" for name, value in row["limits"].items()),
    }
    marks = ["read-only"] * row["read_only"] + ["tested" if row["has_test"] else "no test"]
    lines = [f"{row['name']} ({', '.join(marks)}): {row['description']}".removesuffix(": ")]
    return "\n".join(map(one_line, lines + [f"  {label}: {text}" for label, text in details.items() if text]))


@script.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@with_setup
def test(setup: Setup, names: tuple[str, ...]) -> None:
    """Run saved scripts against their recorded calls, with no tool executed. Exit with 1 if one fails.

    With the options that grant their tools, it also checks the recorded calls against those tools' schemas.
    """
    folder = setup.scripts or SCRIPTS_FOLDER
    found = read_folder(folder)
    scripts = [saved_script(name, found, folder) for name in names] or found.scripts
    tested = [one for one in scripts if names or _test_path(folder, one.name).exists()]
    if not (tested or found.problems):
        raise UsageError(f"No saved script in {folder} has a test. `toolweave script save --test` makes one")
    engine = replace(setup, scripts=folder).unattended_engine()

    async def work() -> list[bool]:
        async with engine:
            return [await _run_test(engine_state(engine), setup, one, _test_path(folder, one.name)) for one in tested]

    passed = asyncio.run(work())
    for one in scripts:
        if one not in tested:
            say(f"{one.name}: no test")
    sys.exit(ExitCode.COMPLETED if all(passed) and (names or not found.problems) else ExitCode.FAILED)


async def _run_test(engine: EngineState, setup: Setup, saved: SavedScript, path: Path) -> bool:
    """Run one script's test, print how it went, and say whether it passed."""
    unchecked: list[str] = []
    try:
        recording = parse_recording(read_script(str(path), None, _MAX_TEST_CHARACTERS))
    except (ValueError, RecursionError, UsageError) as error:
        fault: str | None = str(error) if isinstance(error, UsageError) else f"Cannot read {path}: {error}"
    else:
        toolbox = engine.registry.toolbox_of(setup.principal)
        bad = (await check_script(engine, saved.code, empty_toolbox())).error
        fault = f"It does not compile: {bad.message}\n{bad.stack or ''}".rstrip() if bad else None
        fault = fault or await RunManager(engine).test(saved, recording)
        fault = fault or await _first_misfit(saved, recording, toolbox, unchecked, has_tools=bool(setup.tool_files))
    if fault:
        lines = [f"{saved.name}: failed", *(f"  {line}" for line in fault.split("\n"))]
    else:
        count = sum(one.tool is not None for one in recording.exchanges)
        lines = [f"{saved.name}: passed, calls: {count:,}"]
        if unchecked:
            lines.append(f"  These tools are not granted, so their schemas were not checked: {', '.join(unchecked)}")
    say("\n".join(map(one_line, lines)))
    return not fault


async def _first_misfit(
    saved: SavedScript, recording: Recording, toolbox: Toolbox, unchecked: list[str], *, has_tools: bool
) -> str | None:
    """Tell of the first tool that is gone, or whose schema no longer fits. Add those not at hand to `unchecked`."""
    own = Exchange(arguments=recording.inputs, ran=True)
    if cause := await _misfit(saved.as_tool(), own):
        return f"Its `inputs` no longer fit: {cause}"
    for number, one in enumerate((one for one in recording.exchanges if one.tool is not None), 1):
        name = one.tool or ""
        if one.result is UNSET or name in unchecked:
            continue
        tool = await toolbox.find(name)
        if isinstance(tool, Tool):
            if cause := await _misfit(tool, one):
                return f"The schema of {name} no longer fits call {number}: {cause}"
        elif _is_gone(name, tool, toolbox, has_tools=has_tools):
            return f"Call {number} is of a tool that is gone. {tool}"
        else:
            unchecked.append(name)
    return None


def _is_gone(name: str, why: Exception, toolbox: Toolbox, *, has_tools: bool) -> bool:
    """Say whether a tool that was not found would have been, by the options that were given, if it were still there."""
    if any(name.startswith(source.prefix) for source in toolbox.all_sources):
        return not isinstance(why, Unavailable)
    return has_tools and "__" not in name and not name.startswith(MODELS_PREFIX)


async def _misfit(tool: Tool, recorded: Exchange) -> str | None:
    """Tell why a tool would refuse a recorded call's arguments, or could not have given its result."""
    backend = backend_of(tool)
    try:
        # A masked secret may not have the form of a real one.
        if isinstance(recorded.arguments, dict) and MASK.encode() not in encode(recorded.arguments):
            await backend.validator.validate(recorded.arguments, is_large=False)
    except (InvalidArguments, ToolError) as error:
        return str(error)
    result = recorded.result
    if result is UNSET or not (recorded.ran and tool.output_schema) or MASK.encode() in encode(result):
        return None
    try:
        if payload := backend.promised_by_schema(result):
            SchemaValidator(tool.output_schema, is_foreign=backend.has_foreign_schema).check(payload.value)
    except InvalidArguments as error:
        return f"its result: {error}"
    return None
