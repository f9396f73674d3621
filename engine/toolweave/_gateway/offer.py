"""The tools that the gateway lists, and a run's result as a client gets it."""

from contextlib import suppress
from typing import Any

from mcp import types

from toolweave._model_text import prompts
from toolweave._model_text.truncate import CHARACTERS_PER_TOKEN
from toolweave._results import RunResult
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.discovery.tool_search import TOOL_SEARCH
from toolweave_bridge.limits import Limits
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.backend import McpBackend
from toolweave_mcp.results import blocks_of, text_of

COLLECT = "collect"
MAX_SESSION_CHARACTERS = 200
_PASSED = ("content", "structuredContent", "isError")

_SESSION = {
    "type": "string",
    "maxLength": MAX_SESSION_CHARACTERS,
    "description": "A name of your choice. Use the same one throughout a conversation, to keep its store.",
}
_FIXED = [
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


async def list_tools(toolbox: Toolbox, limits: Limits, *, has_timers: bool, takes_session: bool) -> list[types.Tool]:
    script, *direct = await prompts.definitions(toolbox, (), has_timers)
    # Many clients show a model no server's instructions.
    script["description"] += "\n\n" + await prompts.instructions(toolbox, limits)
    if takes_session:
        script["input_schema"]["properties"]["session"] = _SESSION
    tools = [types.Tool(**script), *_FIXED]
    for one in direct:
        if one["name"] not in (TOOL_SEARCH.name, COLLECT):
            hints = types.ToolAnnotations(read_only_hint=toolbox.catalog.tools[one["name"]].read_only)
            schema = _without_headers(one["input_schema"]) | {"type": "object"}
            tools.append(types.Tool(**one | {"input_schema": schema}, annotations=hints))
    return tools


def _without_headers(schema: Any) -> Any:
    """Which arguments also travel as headers is between the gateway and the tool's own server."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key != "x-mcp-header"}
    if isinstance(properties := kept.get("properties"), dict):
        kept["properties"] = {name: _without_headers(inner) for name, inner in properties.items()}
    return kept


async def is_listed(toolbox: Toolbox, name: str) -> bool:
    return name == CODEMODE or getattr(await toolbox.find(name), "exposure", None) == "direct"


def plain(text: str, *, is_error: bool = False) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


async def answer(
    result: RunResult, toolbox: Toolbox, limits: Limits, unnamed_session: str | None
) -> types.CallToolResult:
    """`unnamed_session` is the name of a session that was made for this one call."""
    meta = {"toolweave/run_id": result.run_id, "toolweave/status": result.status}
    if await _is_from_server(result, toolbox) and (whole := _as_it_came(result, limits)):
        return whole.model_copy(update={"meta": meta})
    text = result.text
    if result.status in ("running", "paused"):
        when = " once the user says that it is decided" * (result.status == "paused")
        text += f'\nGet its result with {COLLECT}({{"run_id": "{result.run_id}"}}){when}.'
    elif unnamed_session and result.run_id in text:
        text += f'\nFor that, pass "session": "{unnamed_session}".'
    content: list[Any] = [types.TextContent(text=text)]
    content += (types.ImageContent(data=i.data, mime_type=i.mime_type) for i in result.output if i.data and i.mime_type)
    return types.CallToolResult(content=content, is_error=result.status == "failed", _meta=meta)


async def _is_from_server(result: RunResult, toolbox: Toolbox) -> bool:
    """Whether the run's value is what an MCP server answered to a direct call."""
    if not (result.calls and (call := result.calls[0]).parent_id is None and call.status == "ok"):
        return False
    # The run may have been another gateway's, and this one may not have connected yet.
    await toolbox.find(call.tool)
    return isinstance(toolbox.backend_named(call.tool), McpBackend)


def _as_it_came(result: RunResult, limits: Limits) -> types.CallToolResult | None:
    """A server's `CallToolResult` keeps its audio, resources and structure, if its text needs no cutting."""
    if not blocks_of(result.value):
        return None
    size = max(len(text_of(result.value)), len(encode(result.value.get("structuredContent"))))
    if size < limits.output_tokens * CHARACTERS_PER_TOKEN:
        with suppress(ValueError):
            return types.CallToolResult.model_validate(
                {key: result.value[key] for key in _PASSED if key in result.value}
            )
    return None
