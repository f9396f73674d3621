"""Parsing the values of options: JSON, NAME=VALUE pairs, limits and scripts."""

import asyncio
import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import click

from toolweave._arguments import identity_by
from toolweave._core.saved_scripts import SavedScript, ScriptFolder, is_script_name, read_folder
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.principals import Identity
from toolweave_bridge.tools.tool import backend_of
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_bridge.values.checked import without_repeats
from toolweave_bridge.values.encoding import NotJson, to_valid_unicode
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_mcp.config.places import PROJECT_FILE

POSITIVE = click.FloatRange(0, min_open=True)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
DAY_SECONDS = 86400
SCRIPTS_FOLDER = PROJECT_FILE.with_name("scripts")

scripts_option = partial(click.option, "--scripts", "folder", type=click.Path(file_okay=False, path_type=Path))


def read_json(text: str, subject: str) -> Any:
    try:
        return decode_untrusted(to_valid_unicode(text).encode())
    except NotJson as error:
        raise UsageError(f"{subject} is not JSON: {error}") from None


def split_pairs(pairs: Iterable[str], option: str, form: str) -> dict[str, str]:
    """Split the NAME=VALUE pairs of a repeated option. The name of a NAME:=VALUE keeps its colon."""
    found: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (equals and name.removesuffix(":")):
            raise UsageError(f"{option} takes {form}, not {pair!r}")
        if name.removesuffix(":") in (seen.removesuffix(":") for seen in found):
            raise UsageError(f"{option} {name.removesuffix(':')} is given twice")
        found[name] = value
    return found


def read_inputs(pairs: Iterable[str]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for name, value in split_pairs(pairs, "--input", "NAME=TEXT or NAME:=JSON").items():
        if name.endswith(":"):
            inputs[name[:-1]] = read_json(value, f"--input {name[:-1]}")
        else:
            inputs[name] = value
    return inputs


def read_identity(members: Iterable[str]) -> Identity:
    """Read --identity, which may be repeated, or name several members with commas between them."""
    return identity_by([name.strip() for given in members for name in given.split(",")] or None)


def read_limits(pairs: Iterable[str]) -> Limits:
    given = split_pairs(pairs, "--limit", "NAME=VALUE")
    return Limits(**{name.replace("-", "_"): _number_or_text(value) for name, value in given.items()})


def _number_or_text(text: str) -> float | str:
    """Convert a number with an exponent, which Pydantic refuses as text. Others stay text, which it reads exactly."""
    try:
        return float(text) if "e" in text.lower() else text
    except ValueError:
        return text


def read_script(file: str | None, code: str | None, max_characters: int) -> str:
    """Give the script's code, from a file, from standard input or from `-e`."""
    if code is not None and file is None:
        return code
    if file is None or code is not None:
        raise click.UsageError("Give one script: a FILE, - for standard input, or -e CODE.")
    try:
        with click.open_file(file, encoding="utf-8-sig") as stream:
            # One more than fits is enough for the engine to refuse it.
            return str(stream.read(max_characters + 1))
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"Cannot read {file}: it is not UTF-8 text. Save it as UTF-8") from None


def saved_script(name: str, found: ScriptFolder, folder: Path) -> SavedScript:
    """Pick a script from what was found in a folder, or raise `UsageError`."""
    if script := next((script for script in found.scripts if script.name == name), None):
        return script
    others = f"It has {', '.join(script.name for script in found.scripts)}" if found.scripts else "It has none"
    raise UsageError(found.problems.get(name) or f"{folder} has no saved script {name!r}. {others}")


def saved_script_for(file: str | None, code: str | None, folder: Path | None) -> SavedScript | None:
    """Give the saved script that a command's FILE names, if it is no file and there is a folder of those."""
    if file is None or code is not None or not is_script_name(file) or Path(file).is_file():
        return None
    if not (folder or SCRIPTS_FOLDER.is_dir()):
        return None
    folder = folder or SCRIPTS_FOLDER
    return saved_script(file, read_folder(folder), folder)


def check_inputs(saved: SavedScript, inputs: dict[str, Any]) -> None:
    """Refuse inputs that a saved script cannot take, before they use up a run's id."""
    try:
        asyncio.run(backend_of(saved.as_tool()).validator.validate(inputs, is_large=False))
    except InvalidArguments as error:
        raise UsageError(f"{saved.name} cannot take these inputs: {error}. --input NAME:=JSON gives JSON") from None


def read_tokens(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path} as JSON: {error}") from None
