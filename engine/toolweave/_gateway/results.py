"""A run's result as an MCP client gets it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mcp import types

from toolweave._gateway.tool_list import COLLECT
from toolweave._model_text.truncate import CHARACTERS_PER_TOKEN
from toolweave._results import RunResult
from toolweave_bridge.limits import Limits
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.backend import McpBackend
from toolweave_mcp.results import blocks_of, text_of
from toolweave_mcp.secrets import MASK_NOTE

_FORWARDED_KEYS = ("content", "structuredContent", "isError")


def text_result(text: str, *, is_error: bool = False) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


async def tool_result(
    result: RunResult,
    toolbox: Toolbox,
    limits: Limits,
    unnamed_session: str | None,
    files: Sequence[types.ContentBlock],
) -> types.CallToolResult:
    """Convert a run's result for the client, and tell the model how to go on.

    `unnamed_session` is the name of a session that was made for this one call. `files` tell where the run's files are.
    """
    meta = {"toolweave/run_id": result.run_id, "toolweave/status": result.status}
    if await _is_from_server(result, toolbox) and (whole := _server_result(result, limits)):
        notes = [types.TextContent(text=MASK_NOTE)] if MASK_NOTE in result.text else []
        return whole.model_copy(update={"meta": meta, "content": [*whole.content, *notes]})
    text = result.text
    if result.status in ("running", "paused"):
        when = " once the user says that it is decided" if result.status == "paused" else ""
        text += f'\nGet its result with {COLLECT}({{"run_id": "{result.run_id}"}}){when}.'
    elif unnamed_session and result.run_id in text:
        text += f'\nFor that, pass "session": "{unnamed_session}".'
    content: list[Any] = [types.TextContent(text=text), *files]
    for item in result.output:
        if item.type == "image" and item.data and item.mime_type:
            content.append(types.ImageContent(data=item.data, mime_type=item.mime_type))
    return types.CallToolResult(content=content, is_error=result.status == "failed", _meta=meta)


async def _is_from_server(result: RunResult, toolbox: Toolbox) -> bool:
    """Tell whether the run's value is what an MCP server answered to a direct call."""
    if not result.calls:
        return False
    call = result.calls[0]
    if call.parent_id is not None or call.status != "ok":
        return False
    # The run may have been another gateway's, and this one may not have connected yet.
    await toolbox.find(call.tool)
    return isinstance(toolbox.backend_named(call.tool), McpBackend)


def _server_result(result: RunResult, limits: Limits) -> types.CallToolResult | None:
    """Give a server's own result, with its audio, resources and structure, unless its text needs cutting."""
    if not blocks_of(result.value):
        return None
    size = max(len(text_of(result.value)), len(encode(result.value.get("structuredContent"))))
    if size < limits.output_tokens * CHARACTERS_PER_TOKEN:
        with suppress(ValueError):
            return types.CallToolResult.model_validate(
                {key: result.value[key] for key in _FORWARDED_KEYS if key in result.value}
            )
    return None
