"""Load the tools of a Python file."""

import sys
import traceback
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

from toolweave_bridge.errors import UsageError, describe
from toolweave_bridge.models.provider import Provider
from toolweave_bridge.tools.tool import Tool


def load_tools_file(path: Path, workspace: Path | None) -> list[Tool | Provider]:
    """Run the file, and give each `Tool` and `Provider` that it names, alone or in a list."""
    members = _run_file(path.resolve()).values()
    if workspace and path.resolve().is_relative_to(workspace.resolve()):
        # A script could write a module there, for a tool to import later.
        sys.path.remove(str(path.resolve().parent))
    candidates: list[object] = []
    for member in members:
        candidates += member if isinstance(member, list | tuple) else [member]
    tools = list(dict.fromkeys(item for item in candidates if isinstance(item, Tool | Provider)))
    if not tools:
        raise UsageError(f"{path} has no tools. Decorate its functions with @tool, from toolweave")
    return tools


def code_paths(path: Path) -> list[Path]:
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
