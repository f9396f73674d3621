"""Load what `--tools` files define: tools, model providers, hooks and an encoder."""

import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

from toolweave._blocking import BlockingEngine
from toolweave._engine import Engine
from toolweave_bridge.errors import UsageError, describe
from toolweave_bridge.hooks import Hooks
from toolweave_bridge.limits import Limits
from toolweave_bridge.models.provider import Provider
from toolweave_bridge.policy.policy import Policy
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.results import Encoder

# A file that is also a program may have these for its own use, so they get a warning and are not applied.
_ADVICE_BY_CLASS: dict[type, str] = {
    Policy: "Put the rules in a TOML file, and pass --policy",
    Limits: "Pass --limit NAME=VALUE",
    Engine: "The command makes its own engine, from its options",
    BlockingEngine: "The command makes its own engine, from its options",
}
_ADVICE_BY_NAME = {
    "approver": "Calls are approved on the terminal, or with `toolweave resume`",
    "before_call": "Put it in a Hooks(before_call=...)",
    "after_call": "Put it in a Hooks(after_call=...)",
    "encoder": "Pass --encoder encoder",
}


@dataclass(slots=True)
class Definitions:
    """What the files give the engine, and the paths of their Python code."""

    tools: list[Tool] = field(default_factory=list)
    providers: list[Provider] = field(default_factory=list)
    hooks: list[Hooks] = field(default_factory=list)
    encoder: Encoder | None = None
    code: list[Path] = field(default_factory=list)

    def engine_options(self) -> dict[str, Any]:
        """Give the arguments of `Engine` that only these files set. All the hooks run, in the order of their files."""
        before = [hook for hooks in self.hooks for hook in hooks.before_call]
        after = [hook for hooks in self.hooks for hook in hooks.after_call]
        return {"tools": self.tools, "hooks": Hooks(before_call=before, after_call=after), "encoder": self.encoder}


def load_tools_files(paths: Sequence[Path], workspace: Path | None, encoder: str | None) -> Definitions:
    """Run the files, and give what their global variables hold, alone or in a list. Warn of what is not used.

    `encoder` is the name of a function in one of them.
    """
    found = Definitions()
    for path in paths:
        variables = dict(_run_file(path.resolve()))
        if workspace and path.resolve().is_relative_to(workspace.resolve()):
            # A script could write a module there, for a tool to import later.
            sys.path.remove(str(path.resolve().parent))
        _add_definitions(found, path, variables, encoder)
    if encoder is not None and not found.encoder:
        raise UsageError(f"--encoder names a function in a --tools file, and none of them has one called {encoder!r}")
    found.code = [code for path in paths for code in _code_paths(path)]
    return found


def _add_definitions(found: Definitions, path: Path, variables: Mapping[str, object], encoder_name: str | None) -> None:
    items = list({id(item): item for value in variables.values() for item in _items_of(value)}.values())
    tools = [item for item in items if isinstance(item, Tool)]
    providers = [item for item in items if isinstance(item, Provider)]
    hooks = [item for item in items if isinstance(item, Hooks)]
    encoder = named if encoder_name and callable(named := variables.get(encoder_name)) else None

    used = [*tools, *providers, *hooks, encoder]
    for name, value in variables.items():
        if advice := _advice_on(name, value, used):
            warnings.warn(f"`{name}` in {path.name} is not used. {advice}", stacklevel=1)
    if not any(used):
        raise UsageError(f"{path} has no tools. Decorate its functions with @tool, from toolweave")
    if encoder and found.encoder not in (None, encoder):
        raise UsageError(
            f"{path} has a function {encoder_name!r}, and so has an earlier --tools file. An engine takes only one"
        )
    found.tools += tools
    found.providers += providers
    # Two files may import the same hooks.
    found.hooks += [one for one in hooks if one not in found.hooks]
    found.encoder = encoder or found.encoder


def _advice_on(name: str, value: object, used: Sequence[object]) -> str | None:
    """Say what to do about a variable that looks meant for the engine and that it does not get. Else give None."""
    if name.startswith("__") or any(value is one for one in used):
        return None
    for kind, advice in _ADVICE_BY_CLASS.items():
        if any(isinstance(item, kind) for item in _items_of(value)):
            return advice
    if name in _ADVICE_BY_NAME and callable(value):
        hooks = (hook for one in used if isinstance(one, Hooks) for hook in (*one.before_call, *one.after_call))
        return None if any(value is hook for hook in hooks) else _ADVICE_BY_NAME[name]
    for item in _items_of(value):
        kind = item if isinstance(item, type) else type(item)
        if members := [member for member in _tool_members(kind) if getattr(kind, member) not in used]:
            objects = [_object_of(one) for one in used if isinstance(one, Tool)]
            if not any(one is kind or isinstance(one, kind) for one in objects):
                return f"List the methods to grant, as in tools = [{kind.__name__}().{members[0]}]"
    if any(isinstance(item, Tool | Provider | Hooks) and item not in used for item in _nested_in(value)):
        return "Put its items in one list"
    return None


def _items_of(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _nested_in(value: object) -> Iterator[object]:
    """Give what a dictionary or a set holds, and what the collections in a list do."""
    for item in _items_of(value):
        if isinstance(item, dict):
            for member in item.values():
                yield from _items_of(member)
        elif isinstance(item, list | tuple | set | frozenset):
            yield from item


def _tool_members(kind: type) -> list[str]:
    """Name the tools in a class's body and in those of its bases. No code of the class runs."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return [name for name, member in members.items() if issubclass(type(member), Tool)]


def _object_of(tool: Tool) -> object:
    """Give the object whose method a tool is, or None."""
    return getattr(tool.handler, "__self__", None)


def _code_paths(path: Path) -> list[Path]:
    """List what Python would execute at the next start: the file, the neighbours it imported, and their bytecode."""
    folder = path.resolve().parent
    files = (getattr(module, "__file__", None) for name, module in list(sys.modules.items()) if _is_in(name, folder))
    paths = [path, *(Path(file) for file in files if file)]
    # A package imports its own modules at any time.
    paths += [folder / name for name in list(sys.modules) if "." not in name and (folder / name).is_dir()]
    return [*paths, *{one.resolve().with_name("__pycache__") for one in paths}]


def _is_in(module_name: str, folder: Path) -> bool:
    top = module_name.partition(".")[0]
    return (folder / top).is_dir() or (folder / f"{top}.py").is_file()


def _run_file(path: Path) -> dict[str, object]:
    """Execute the file as a module, and give its globals."""
    # Its own name could displace a module, as a file called email.py would.
    name = f"toolweave_tools_{len(sys.modules)}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    # Last, so that a file which a script wrote beside it cannot stand in for an installed package.
    sys.path.append(str(path.parent))
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"Cannot load {path.name}{line}: {describe(error)}") from error
    return vars(module)
