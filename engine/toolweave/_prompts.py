"""What a model is told: the `codemode` tool, the direct tools, and a section for the system prompt."""

import copy
from collections.abc import Mapping
from typing import Any

from toolweave_bridge.catalog import CODEMODE, Catalog
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.limits import Limits

_DESCRIPTION = """\
Run a JavaScript script that calls tools, and get back only what it returns or prints. Use it to chain calls, \
run them in parallel, and reduce large results.

The script is the body of an async function, in a sandbox with no files, network, modules or timers.
- `await tools.name({...})` calls a tool, and throws if the call fails. Finished calls are not undone.
- `return value`, `text(value)`, `console.log(...)` and `image(block)` give output.
- `store(key, value)` and `load(key)` keep small JSON values between scripts.
- `ALL_TOOLS` lists every tool's `name` and `description`."""

_CODE_SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "JavaScript source."}},
    "required": ["code"],
    "additionalProperties": False,
}


def definitions(catalog: Catalog) -> list[dict[str, Any]]:
    declared = {name: tool for name, tool in catalog.tools.items() if tool.exposure == "codemode"}
    description = f"{_DESCRIPTION}\n\n```ts\n{declare_tools(declared)}\n```" if declared else _DESCRIPTION
    listed = [(CODEMODE, description, _CODE_SCHEMA)] + [
        (name, tool.description, dict(tool.input_schema) if isinstance(tool.input_schema, Mapping) else {})
        for name, tool in catalog.tools.items()
        if tool.exposure == "direct"
    ]
    return [
        {"name": name, "description": description, "input_schema": copy.deepcopy(schema)}
        for name, description, schema in listed
    ]


def instructions(catalog: Catalog, limits: Limits) -> str:
    lines = [
        "# Scripts",
        "When a task takes several tool calls, or a result may be large, write one `codemode` script. "
        "Start independent calls together with `Promise.all`, and return only what you need.",
        f"A script has {limits.timeout:g} s, {limits.calls:,} calls and {limits.output_tokens:,} tokens of output. "
        "`await remaining()` tells what is left, so a long job can `store` its cursor and stop in time.",
    ]
    if direct := [name for name, tool in catalog.tools.items() if tool.exposure == "direct"]:
        lines.append(f"Scripts can also call your other tools, with the same arguments: {', '.join(direct)}.")
    if deferred := sum(tool.exposure == "deferred" for tool in catalog.tools.values()):
        lines.append(f"Tools that are not declared ({deferred}) are listed in `ALL_TOOLS`.")
    return "\n".join(lines)
