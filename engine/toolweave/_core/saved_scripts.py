"""Saved scripts: reading their files, and the tools that they become. `saved_runner.py` runs them."""

import json
import os
import re
import warnings
from collections.abc import Awaitable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec

from toolweave._core.spec import MAX_CODE_BYTES
from toolweave._run_files import is_among_saved_files
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.pipeline.calls import CallState
from toolweave_bridge.tools.context import RunningCall
from toolweave_bridge.tools.tool import ConcurrencyLimit, Tool, ToolBackend, no_handler
from toolweave_bridge.tools.validation import InvalidArguments, Validator
from toolweave_bridge.values.checked import without_repeats
from toolweave_bridge.values.encoding import NotJson, encode

SUFFIXES = (".js", ".ts")
HEADER_MARK = "// @tool:"

# With no dot, so that the command line can tell it from a file. Two underscores are for servers' tools.
_NAME = re.compile(r"(?!.*__)[A-Za-z][A-Za-z0-9_-]{0,63}")
# Only blank lines and comments may come before it. Its JSON may go on in the comments that follow.
_HEADER = re.compile(r"(?:(?:#!.*|[ \t]*(?://(?![ \t]*@tool:).*)?)\n)*+[ \t]*//[ \t]*@tool:(.*(?:\n[ \t]*//.*)*)")
_OWN_LIMITS = ("timeout", "fuel", "memory", "calls", "concurrent_calls", "transfer", "cost")
# Each takes a worker process. A saved script's own calls of others take its turn, one at a time.
_AT_ONCE = (ConcurrencyLimit("saved scripts", 4),)


class Header(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True, rename="camel"):
    """A saved script's `// @tool:` line."""

    description: str = ""
    inputs: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "object"})
    tools: tuple[str, ...] = ()
    read_only: bool = False
    limits: dict[str, float | int] = {}


class SavedScript(NamedTuple):
    """A saved script. Its `code` is its file's `text` with the header left blank, so that lines keep their numbers."""

    name: str
    text: str
    header: Header
    code: str
    limits: Limits

    def as_tool(self) -> Tool:
        return Tool(
            name=self.name,
            description=self.header.description,
            input_schema={"type": "object", **self.header.inputs},
            read_only=self.header.read_only,
            handler=no_handler,
            _make_backend=partial(SavedScriptBackend, script=self),
        )

    def with_defaults(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Add the `default` of each input that was left out."""
        members = self.header.inputs.get("properties")
        declared = members.items() if isinstance(members, dict) else ()
        defaults = {name: one["default"] for name, one in declared if isinstance(one, dict) and "default" in one}
        return inputs | {name: value for name, value in defaults.items() if name not in inputs}


class _WithDefaults(Validator):
    """Checks a script's inputs, and then adds their defaults, so that the policy judges what the script will get."""

    def __init__(self, validator: Validator, script: SavedScript) -> None:
        self._validator, self._script = validator, script

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> dict[str, Any]:
        filled = self._script.with_defaults(await self._validator.validate(arguments, is_large=is_large))
        try:
            return await self._validator.validate(filled, is_large=is_large) if filled != arguments else filled
        except InvalidArguments as error:
            raise InvalidArguments(f"a `default` in its @tool line does not fit: {error}") from None

    async def refuse_rounded(self, arguments: dict[str, Any], *, is_large: bool) -> None:
        await self._validator.refuse_rounded(arguments, is_large=is_large)


class SavedScriptBackend(ToolBackend):
    """Has the run that calls a saved script run it."""

    kind = "script"
    runs_script = True
    dry_run_result = None

    def __init__(self, tool: Tool, script: SavedScript) -> None:
        super().__init__(tool)
        self.script = script

    @cached_property
    def validator(self) -> Validator:
        return _WithDefaults(super().validator, self.script)

    def as_planned(self, arguments: dict[str, Any]) -> object:
        return planned_call(self.script.text, arguments)

    def turn_limits(self) -> tuple[ConcurrencyLimit, ...]:
        return _AT_ONCE

    def invoke(self, arguments: dict[str, Any], call: RunningCall, admitted: None) -> Awaitable[Any]:
        if not (host := cast(CallState, call).pipeline.scripts):
            raise UsageError(f"{self.tool.name} is a saved script, which is granted with `scripts` and not `tools`")
        return host.run(self, arguments, call)


class ScriptFolder(NamedTuple):
    """What a folder of saved scripts holds."""

    scripts: list[SavedScript]
    # The folder and its scripts' files, which may be links.
    paths: list[Path]
    # Why each of its other scripts cannot be used, by name.
    problems: dict[str, str]


def is_script_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name != CODEMODE


def check_script_name(name: str) -> None:
    if not is_script_name(name):
        raise UsageError(
            "A saved script's name is a letter and up to 63 more letters, digits, dashes or single underscores, "
            f"other than {CODEMODE}. {name!r} is none"
        )


def calling_code(name: str) -> str:
    """Give a script that calls a saved one with its own inputs. A repeated `--run-id` needs this text to stay."""
    # A script that returns nothing gives null, which would be printed.
    return f"return (await tools[{encode(name).decode()}](inputs)) ?? undefined;"


def planned_call(text: str, arguments: dict[str, Any]) -> object:
    """Give what a plan has of a saved script's call, so that its approval covers no edited script."""
    return [text, arguments]


def parse_script(name: str, text: str) -> SavedScript:
    """Read a saved script's text. Raise `ValueError` with what is wrong."""
    if not (found := _HEADER.match(text)):
        raise ValueError(f'it does not begin with a line such as {HEADER_MARK} {{"description": "…", "tools": ["…"]}}')
    uncommented = re.sub(r"\n[ \t]*//", "\n", found[1])
    start = len(uncommented) - len(uncommented.lstrip())
    try:
        given, end = json.JSONDecoder(object_pairs_hook=without_repeats).raw_decode(uncommented, start)
        if uncommented[end:].partition("\n")[0].strip():
            raise ValueError("something follows its JSON")
        header = msgspec.json.decode(encode(given), type=Header)
        limits = _limits_of(header)
    except (ValueError, RecursionError, NotJson, UsageError) as error:
        cause = (
            f"{error.msg}, at {uncommented[error.pos :][:30]!r}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise ValueError(f"its @tool line cannot be read: {cause}") from None
    if header.inputs.get("type", "object") != "object":
        raise ValueError('its `inputs` must be the JSON Schema of an object, such as {"properties": {…}}')
    count = text.count("\n", 0, found.start(1)) + uncommented.count("\n", 0, end) + 1
    return SavedScript(name, text, header, "\n" * count + "".join(text.split("\n", count)[count:]), limits)


def _limits_of(header: Header) -> Limits:
    if unknown := header.limits.keys() - set(_OWN_LIMITS):
        raise ValueError(f"it has no limit {min(unknown)!r}. It may have {', '.join(_OWN_LIMITS)}")
    return Limits(**header.limits)


def read_scripts(folder: object) -> ScriptFolder:
    """Read the folder of `Engine(scripts=)`, and warn of each script that cannot be used."""
    if folder is None:
        return ScriptFolder([], [], {})
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"`scripts` takes the path of a folder, not a {type(folder).__name__}")
    found = read_folder(Path(os.path.expanduser(folder)))  # noqa: PTH111 (pathlib's raises for an unknown user)
    for problem in found.problems.values():
        warnings.warn(problem, stacklevel=3)
    return found


def read_folder(folder: Path) -> ScriptFolder:
    """Read each saved script in a folder. One that cannot be read spoils no other."""
    if is_among_saved_files(folder):
        raise UsageError(f"A script made what is in {folder}, so it is not taken for saved scripts")
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix in SUFFIXES and not path.name.startswith("."))
    except OSError as error:
        raise UsageError(f"Cannot read the saved scripts in {folder}: {error.strerror}") from None
    scripts, problems = dict[str, SavedScript](), dict[str, str]()
    for path in paths:
        try:
            if path.stem in scripts or path.stem in problems:
                scripts.pop(path.stem, None)
                raise ValueError("another file has its name")
            check_script_name(path.stem)
            scripts[path.stem] = parse_script(path.stem, _read_text(path))
        except (ValueError, UsageError) as error:
            problems[path.stem] = f"The saved script {path} cannot be used: {error}"
    return ScriptFolder(list(scripts.values()), [path.absolute() for path in (folder, *paths)], problems)


def _read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise ValueError("it is not a file")
        if path.stat().st_size > MAX_CODE_BYTES:
            raise ValueError("it takes more than 1 MiB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8") from None
