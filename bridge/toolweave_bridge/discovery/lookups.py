"""What a script may ask about its tools and models: `searchTools`, `describeTool` and the like."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from toolweave_bridge.catalog import MCP_PREFIX, loosened
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.errors import ToolError
from toolweave_bridge.search.ranking import rank
from toolweave_bridge.slicing import sliced
from toolweave_bridge.toolbox import Toolbox, Unavailable
from toolweave_bridge.tools.tool import Namespace, Tool

Text = Annotated[str, msgspec.Meta(max_length=1000)]
Limit = Annotated[int, msgspec.Meta(ge=1, le=1000)]


class LookupFailed(ToolError):
    """The script's promise rejects with this message."""


class SearchOptions(msgspec.Struct, forbid_unknown_fields=True):
    limit: Limit | None = None
    namespace: Text | None = None


@dataclass(slots=True)
class Group:
    namespace: Namespace
    instructions: str
    tools: dict[str, Tool]


async def find_group(toolbox: Toolbox, name: str) -> Group | None:
    """Find a namespace in any spelling, waiting for its server."""
    sources = {source.namespace.name: source for source in toolbox.sources}
    names, spellings = {*sources, *toolbox.catalog.namespaces}, {name, MCP_PREFIX + name}
    loose_spellings = set(map(loosened, spellings))
    fitting = names & spellings or {one for one in names if loosened(one) in loose_spellings}
    if name not in fitting and len(fitting) != 1:
        return None
    chosen = name if name in fitting else fitting.pop()
    if source := sources.get(chosen):
        await source.ready()
        if source.problem:
            raise LookupFailed(source.problem)
    tools = toolbox.catalog.namespaces.get(chosen, {})
    if source:
        return Group(source.namespace, source.instructions, tools)
    return next((Group(tool.namespace, "", tools) for tool in tools.values() if tool.namespace), None)


async def search(toolbox: Toolbox, query: str, limit: int, namespace: str | None = None) -> dict[str, Tool]:
    if namespace is None:
        await toolbox.wait_for_tools()
        return await rank(toolbox.catalog, toolbox.embedder, query, limit)
    group = await find_group(toolbox, namespace)
    return await rank(toolbox.catalog, toolbox.embedder, query, limit, group.tools) if group else {}


async def search_tools(toolbox: Toolbox, query: str, options: SearchOptions | None) -> list[dict[str, str]]:
    options = options or SearchOptions()
    found = await search(toolbox, query, options.limit or 8, options.namespace)
    return [{"name": name, "description": tool.description} for name, tool in found.items()]


async def describe_tool(toolbox: Toolbox, name: str) -> str | None:
    tool = await toolbox.find(name)
    if isinstance(tool, Unavailable):
        raise LookupFailed(str(tool))
    if not isinstance(tool, Tool):
        return None
    return await sliced(declare_tools, {toolbox.catalog.identifiers.get(tool.name, tool.name): tool})


async def describe_namespace(toolbox: Toolbox, name: str) -> dict[str, Any] | None:
    if not (group := await find_group(toolbox, name)):
        return None
    about = {"description": group.namespace.description, "instructions": group.instructions}
    return {"name": group.namespace.name, **{k: v for k, v in about.items() if v}, "tools": list(group.tools)}


async def list_models(toolbox: Toolbox, kind: str, available: bool) -> list[dict[str, Any]]:
    if kind not in ("classifier", "image", "chat"):
        raise LookupFailed('The type of a model is "classifier", "image" or "chat"')
    return toolbox.models_of(kind, available=available)
