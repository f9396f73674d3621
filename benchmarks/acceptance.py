"""The tests' acceptance cases and the tools that they call, which the benchmarks use too, and an MCP server."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from toolweave import Tool

_FOLDER = Path(__file__).parent.parent / "tests" / "cases"
sys.path.append(str(_FOLDER))

SCRIPTS = _FOLDER / "scripts.toml"
TOOLS: list[Tool] = import_module("fixtures").TOOLS
# The same tools as bare functions, for the peers that run in Python. Peers validate no arguments.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    tool.name: tool.handler for tool in TOOLS if tool.name in {"echo", "add", "rows", "slow"}
}
BARE_SERVER = Path(__file__).with_name("bare_server.mjs")
SERVERS = {"mcpServers": {"bare": {"command": "node", "args": [str(BARE_SERVER)], "trustHints": True}}}
