"""The tests' acceptance cases and the tools that they call, which the benchmarks use too."""

import sys
from collections.abc import Awaitable, Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from toolweave import Tool

_FOLDER = Path(__file__).parent.parent / "tests" / "cases"
sys.path.append(str(_FOLDER))

SCRIPTS = _FOLDER / "scripts.toml"
TOOLS: list[Tool] = import_module("fixtures").TOOLS
# The same tools as bare functions, for the peers that run in Python. Peers validate no arguments.
FUNCTIONS: dict[str, Callable[..., Awaitable[Any]]] = {
    tool.name: tool.handler for tool in TOOLS if tool.name in {"echo", "rows", "slow"}
}
