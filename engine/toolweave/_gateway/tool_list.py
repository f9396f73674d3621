"""The tools that the gateway lists."""

from typing import Any

from mcp import types

from toolweave._model_text import prompts
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.discovery.tool_search import TOOL_SEARCH
from toolweave_bridge.limits import Limits
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import backend_of

COLLECT = "collect"
MAX_SESSION_CHARACTERS = 200

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_SESSION_PARAMETER = {
    "type": "string",
    "maxLength": MAX_SESSION_CHARACTERS,
    "description": "A name of your choice. Use the same one throughout a conversation, to keep its store.",
}
_FIXED_TOOLS = [
    types.Tool(
        name=TOOL_SEARCH.name,
        description="Find tools by what they do, and get their declarations. Call them from a `codemode` script.",
        input_schema=dict(TOOL_SEARCH.input_schema),
        annotations=types.ToolAnnotations(read_only_hint=True),
    ),
    types.Tool(
        name=COLLECT,
        description="Get the result of a run that was still running, or paused for a person's decision.",
        input_schema={"type": "object", "properties": {"run_id": {"type": "string"}}, "required": ["run_id"]},
    ),
]


async def list_tools(
    toolbox: Toolbox, limits: Limits, settings: prompts.ScriptSettings, *, takes_session: bool
) -> list[types.Tool]:
    """List `codemode`, `tool_search`, `collect` and the toolbox's direct tools."""
    direct = await prompts.direct_definitions(toolbox, ())
    # Many clients show a model no server's instructions.
    script = prompts.script_definition(prompts.whole_description(toolbox, limits, settings))
    if takes_session:
        script["input_schema"]["properties"]["session"] = _SESSION_PARAMETER
    tools = [types.Tool(**script), *_FIXED_TOOLS]
    for definition in direct:
        if definition["name"] not in (TOOL_SEARCH.name, COLLECT):
            tool = toolbox.catalog.tools[definition["name"]]
            hints = types.ToolAnnotations(read_only_hint=tool.read_only)
            # The protocol keeps every keyword of a schema that names its dialect. A repaired one names none.
            written = backend_of(tool).input_schema
            is_kept = isinstance(written, dict) and written.get("$schema") == _DIALECT
            schema = _without_headers(written if is_kept else definition["input_schema"]) | {"type": "object"}
            tools.append(types.Tool(**definition | {"input_schema": schema}, annotations=hints))
    return tools


def _without_headers(schema: Any) -> Any:
    """Copy a schema without its `x-mcp-header` marks.

    Which arguments also travel as headers is between the gateway and the tool's own server.
    """
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key != "x-mcp-header"}
    if isinstance(properties := kept.get("properties"), dict):
        kept["properties"] = {name: _without_headers(inner) for name, inner in properties.items()}
    return kept


async def is_listed(toolbox: Toolbox, name: str) -> bool:
    """Tell whether the name is `codemode` or a direct tool, which a client may call to start a run."""
    return name == CODEMODE or getattr(await toolbox.find(name), "exposure", None) == "direct"
