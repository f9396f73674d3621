"""From what a server lists to ordinary tools. A malformed one spoils only itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from toolweave_bridge.tools.remote import Remote
from toolweave_bridge.tools.tool import Namespace, Tool
from toolweave_mcp.config.entries import Entry, matches
from toolweave_mcp.naming import plain_name, tool_names

_MAX_DESCRIPTION_CHARACTERS = 1 << 14


def make_tools(
    listed: Sequence[Mapping[str, Any]], entry: Entry, namespace: Namespace, remote: Callable[[str, bool], Remote]
) -> dict[str, Tool]:
    """Give them by the server's own names. `remote` takes such a name, and whether the tool is believed to write."""
    by_name = {tool["name"]: tool for tool in listed}
    tools = {}
    for own_name, name in tool_names(namespace.name, by_name).items():
        tool = by_name[own_name]
        hints = tool["annotations"] if isinstance(tool.get("annotations"), dict) else {}
        says_read_only, is_listed = hints.get("readOnlyHint") is True, matches(own_name, entry.read_only)
        description = tool.get("description") or tool.get("title")
        tools[own_name] = Tool(
            name=name,
            description=description[:_MAX_DESCRIPTION_CHARACTERS] if isinstance(description, str) else "",
            input_schema=_as_object_schema(tool.get("inputSchema")),
            output_schema=tool["outputSchema"] if isinstance(tool.get("outputSchema"), dict) else None,
            handler=_only_through_an_engine,
            read_only=is_listed or (entry.trust_hints and says_read_only),
            idempotent=entry.trust_hints and hints.get("idempotentHint") is True,
            exposure=entry.exposure_of(own_name),
            namespace=namespace,
            cost=entry.cost_of(own_name),
            secret=entry.secret,
            _aliases=_names_without_suffix(namespace.name, own_name, name),
            _remote=remote(own_name, not (is_listed or says_read_only)),
        )
    return tools


def _names_without_suffix(namespace: str, own_name: str, name: str) -> Callable[[object], list[str]] | None:
    """A rule must still find such a tool, and a loose spelling must not pass it over for another."""
    plain = plain_name(namespace, own_name)
    return None if plain == name else lambda _: [plain, f"{namespace}__{own_name}"]


def _as_object_schema(schema: object) -> dict[str, Any]:
    return {"type": "object", "properties": {}, **(schema if isinstance(schema, dict) else {})}


def _only_through_an_engine(**arguments: object) -> None:
    raise TypeError("An MCP tool is called with `engine.call`")
