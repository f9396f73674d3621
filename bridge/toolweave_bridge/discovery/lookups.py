"""What a script may ask about its tools and models: `searchTools`, `describeTool` and the like."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from toolweave_bridge.catalog import API_PREFIX, MCP_PREFIX, normalize_name
from toolweave_bridge.declarations.render import entry_of
from toolweave_bridge.discovery.answer import Answer, Asker
from toolweave_bridge.errors import ToolError
from toolweave_bridge.search.ranking import Match, rank
from toolweave_bridge.slicing import sliced
from toolweave_bridge.toolbox import Toolbox, Unavailable
from toolweave_bridge.tools.tool import Namespace, Tool

Text = Annotated[str, msgspec.Meta(max_length=1000)]
Limit = Annotated[int, msgspec.Meta(ge=1, le=1000)]


class LookupFailed(ToolError):
    """A lookup failed. The script's promise rejects with this message."""


class SearchOptions(msgspec.Struct, forbid_unknown_fields=True):
    """The options of a script's `searchTools()`."""

    limit: Limit | None = None
    namespace: Text | None = None


@dataclass(slots=True)
class NamespaceContents:
    """A namespace, with its server's instructions and its tools by identifier."""

    namespace: Namespace
    instructions: str
    tools: dict[str, Tool]


async def find_namespace(toolbox: Toolbox, name: str) -> NamespaceContents | None:
    """Find a namespace in any spelling, waiting for its server."""
    sources = {source.namespace.name: source for source in toolbox.sources}
    names = {*sources, *toolbox.catalog.namespaces}
    spellings = {name, MCP_PREFIX + name, API_PREFIX + name}
    normal_forms = set(map(normalize_name, spellings))
    fitting = names & spellings or {one for one in names if normalize_name(one) in normal_forms}
    if name not in fitting and len(fitting) != 1:
        return None
    chosen = name if name in fitting else fitting.pop()
    if source := sources.get(chosen):
        await source.ready()
        if source.problem:
            raise LookupFailed(source.problem)
    tools = toolbox.catalog.namespaces.get(chosen, {})
    if source:
        return NamespaceContents(source.namespace, source.instructions, tools)
    return next((NamespaceContents(tool.namespace, "", tools) for tool in tools.values() if tool.namespace), None)


async def search(toolbox: Toolbox, query: str, limit: int, namespace: str | None = None) -> list[Match]:
    """Give the tools that best match a query, best first."""
    if namespace is None:
        await toolbox.wait_for_tools()
        return await rank(toolbox.catalog, toolbox.embedder, query, limit)
    contents = await find_namespace(toolbox, namespace)
    return await rank(toolbox.catalog, toolbox.embedder, query, limit, contents.tools) if contents else []


async def search_tools(asker: Asker, query: str, options: SearchOptions | None) -> list[dict[str, str]]:
    """Answer a script's `searchTools()` with the best matches: their names, descriptions and observed results."""
    options = options or SearchOptions()
    found = {name: tool for name, tool, _ in await search(asker.toolbox, query, options.limit or 8, options.namespace)}
    described = {name: {"name": name, "description": tool.description} for name, tool in found.items()}
    for name, observed in (await asker.show_shapes(found, list(found)[1:])).items():
        described[name]["observed"] = observed
    return list(described.values())


async def describe_tool(asker: Asker, name: str) -> str | None:
    """Answer a script's `describeTool()` with a declaration that stands alone, or None if there is no such tool."""
    tool = await asker.toolbox.find(name)
    if isinstance(tool, Unavailable):
        raise LookupFailed(str(tool))
    if not isinstance(tool, Tool):
        return None
    identifier = asker.toolbox.catalog.identifiers.get(tool.name, tool.name)
    answer = Answer(declared={identifier: await sliced(entry_of, tool)}, asked={identifier})
    return await answer.text(replace(asker, told=set()))


async def describe_namespace(asker: Asker, name: str) -> dict[str, Any] | None:
    """Answer a script's `describeNamespace()`, or give None if there is no such namespace."""
    if not (contents := await find_namespace(asker.toolbox, name)):
        return None
    described: dict[str, Any] = {"name": contents.namespace.name}
    if contents.namespace.description:
        described["description"] = contents.namespace.description
    if contents.instructions:
        described["instructions"] = contents.instructions
    described["tools"] = list(contents.tools)
    return described


async def list_models(asker: Asker, kind: str, available: bool) -> list[dict[str, Any]]:
    """List the models of a kind for a script: all of them, or only those that are `available` now."""
    if kind not in ("classifier", "image", "chat"):
        raise LookupFailed('The type of a model is "classifier", "image" or "chat"')
    return asker.toolbox.models_of(kind, available=available)
