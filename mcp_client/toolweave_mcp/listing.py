"""From what a server lists to ordinary tools. A malformed one spoils only itself."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from toolweave_bridge.tools.tool import Tool, no_handler
from toolweave_mcp.backend import ListedTool, McpBackend, ToolServer
from toolweave_mcp.config.entries import ServerEntry, matches
from toolweave_mcp.naming import tool_names

_MAX_DESCRIPTION_CHARACTERS = 1 << 14


def make_tools(listed: Sequence[Mapping[str, Any]], entry: ServerEntry, server: ToolServer) -> dict[ListedTool, Tool]:
    """Make a `Tool` of each tool that a server lists."""
    namespace = server.namespace
    by_name = {tool["name"]: tool for tool in listed}
    tools = {}
    for own_name, name in tool_names(namespace.name, by_name).items():
        tool = by_name[own_name]
        hints = tool["annotations"] if isinstance(tool.get("annotations"), dict) else {}
        says_read_only = hints.get("readOnlyHint") is True
        is_set_read_only = matches(own_name, entry.read_only)
        description = tool.get("description") or tool.get("title")
        as_listed = ListedTool(own_name, writes=not (is_set_read_only or says_read_only))
        tools[as_listed] = Tool(
            name=name,
            description=description[:_MAX_DESCRIPTION_CHARACTERS] if isinstance(description, str) else "",
            input_schema=_as_object_schema(tool.get("inputSchema")),
            output_schema=tool["outputSchema"] if isinstance(tool.get("outputSchema"), dict) else None,
            handler=no_handler,
            read_only=is_set_read_only or (entry.trust_hints and says_read_only),
            idempotent=entry.trust_hints and hints.get("idempotentHint") is True,
            exposure=entry.exposure_of(own_name),
            namespace=namespace,
            cost=entry.cost_of(own_name),
            secret=entry.secret,
            _make_backend=partial(McpBackend, server, as_listed, name),
        )
    return tools


def _as_object_schema(schema: object) -> dict[str, Any]:
    return {"type": "object", "properties": {}, **(schema if isinstance(schema, dict) else {})}
