"""The tools that a run may use: the host's own, and those of its servers as they come and go."""

import asyncio
import copy
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

from toolweave_bridge.catalog import AllowedTools, Catalog, UnknownTool, as_pattern, normalize_name
from toolweave_bridge.learning.memory import ShapeMemory
from toolweave_bridge.models import CLASSIFY, GENERATE_IMAGES
from toolweave_bridge.search.ranking import Embedder
from toolweave_bridge.sources import ToolSource
from toolweave_bridge.tools.tool import Tool, ToolBackend, as_identifier, backend_of

if TYPE_CHECKING:
    from toolweave_bridge.models.operations import ModelOperations

_TOOLS_OF = attrgetter("tools")


class Unavailable(UnknownTool):
    """The server that would have the tool is not connected."""


@dataclass(slots=True)
class _MergedCatalog:
    """The host's own tools and its sources' in one catalog. A toolbox shares it with its narrowed copies."""

    own: Catalog
    sources: Sequence[ToolSource]
    extras: Callable[[], Sequence[Tool]]
    catalog: Catalog
    built_from: list[Sequence[Tool]] = field(default_factory=list)
    # By name, the same catalog without that one of the host's tools.
    without: dict[str, "_MergedCatalog"] = field(default_factory=dict)

    def current(self) -> Catalog:
        """Give the catalog, and first rebuild it if a source's tools have changed."""
        if not self.sources:
            return self.catalog
        tool_lists = [self.extras(), *map(_TOOLS_OF, self.sources)]
        if tool_lists != self.built_from:
            added = (tool for tools in tool_lists for tool in tools if not self.own.has_exact_name(tool.name))
            self.catalog = Catalog([*self.own.all, *added])
            self.built_from = tool_lists
        return self.catalog


class Toolbox:
    """The tools that a run may use now: a catalog that follows its sources, with built-in tools and models."""

    def __init__(
        self,
        own: Catalog,
        sources: Sequence[ToolSource] = (),
        extras: Callable[[], Sequence[Tool]] = tuple,
        embedder: Embedder | None = None,
        models: "ModelOperations | None" = None,
        built_ins: Sequence[Tool] = (),
        shapes: ShapeMemory | None = None,
    ) -> None:
        """`extras` gives tools that belong to no one source. `built_ins` can be called, and are in no catalog."""
        self._built_ins = {tool.name: tool for tool in built_ins}
        self.allowed_tools: AllowedTools = ()
        self.embedder, self._models = embedder, models
        self.shapes = shapes or ShapeMemory()
        self._merged = _MergedCatalog(own, sources, extras, own)

    def narrowed(self, allowed_tools: AllowedTools) -> "Toolbox":
        """Give a toolbox that allows only those of this one's tools that also match `allowed_tools`."""
        if not allowed_tools:
            return self
        narrowed = copy.copy(self)
        narrowed.allowed_tools = tuple(dict.fromkeys((*self.allowed_tools, *allowed_tools)))
        return narrowed

    def without(self, name: str) -> Self:
        """Give a toolbox that lacks one of the host's own tools, and has no built-in ones."""
        merged = self._merged
        if name not in merged.without:
            own = Catalog(tool for tool in merged.own.all if tool.name != name)
            merged.without[name] = _MergedCatalog(own, merged.sources, merged.extras, own)
        toolbox: Self = copy.copy(self)
        toolbox._merged, toolbox._built_ins = merged.without[name], {}
        return toolbox

    @property
    def catalog(self) -> Catalog:
        """The catalog of the allowed tools, as it is now."""
        catalog = self._merged.current()
        return catalog.narrowed(self.allowed_tools) if self.allowed_tools else catalog

    @property
    def all_sources(self) -> Sequence[ToolSource]:
        """Every source, whether or not its tools are allowed."""
        return self._merged.sources

    @property
    def sources(self) -> list[ToolSource]:
        """The sources that may have an allowed tool."""
        return [source for source in self._merged.sources if self._may_allow(source)]

    @property
    def secret_names(self) -> frozenset[str]:
        """The names of every tool's secret arguments, for a call that has found no tool and may be meant for any."""
        return self._merged.own.secret_names.union(*(source.secret_names for source in self._merged.sources))

    @property
    def names_like_mcp(self) -> list[str]:
        return self._merged.own.names_like_mcp

    def is_own(self, tool: Tool) -> bool:
        """Whether the host gave this tool, and not a server."""
        return self._merged.own.exact_match(tool.name) is tool

    def backend_named(self, name: str) -> ToolBackend | None:
        """Give the backend of the tool that a call's record names, or None if there is no such tool now."""
        tool = self._merged.current().exact_match(name) or self._built_in(name)
        return backend_of(tool) if isinstance(tool, Tool) else None

    def every_name(self) -> set[str]:
        """List every name by which a policy may know a tool, including those of hidden tools."""
        operations = self._models.tools.values() if self._models else ()
        tools = (*self._merged.current().all, *self._built_ins.values(), *operations)
        return {name for tool in tools for name in backend_of(tool).names_for({})}

    def models_of(self, kind: str, *, available: bool) -> list[dict[str, Any]]:
        """Describe the models of a kind, if the operation that uses them is allowed."""
        if self._models and self._operation(GENERATE_IMAGES if kind == "image" else CLASSIFY):
            return self._models.describe_models(kind, available=available)
        return []

    def _operation(self, name: str) -> Tool | None:
        """Give the tool of a model operation, if there are models and it is allowed."""
        is_allowed = all(any(fnmatchcase(name, pattern) for pattern in patterns) for patterns in self.allowed_tools)
        return self._models.tools[name] if self._models and is_allowed else None

    async def wait_for_tools(self, sources: Iterable[ToolSource] | None = None) -> None:
        """Wait briefly for these sources to list their tools. The default is all that may have an allowed tool."""
        for source in self.sources if sources is None else sources:
            await source.wait_for_tools()

    def resolve(self, name: str) -> Tool | UnknownTool | None:
        """Resolve a name without waiting. Give None if the answer depends on a server that is not connected."""
        catalog = self.catalog
        if tool := catalog.tools.get(name):
            return tool
        if not catalog.has_exact_name(name) and any(
            source.state != "connected" for source in self._possible_owners(name)
        ):
            return None
        return self._resolve(catalog, name)

    async def find(self, name: str) -> Tool | UnknownTool:
        """Resolve a name, after waiting for the servers that it could belong to, and for no other."""
        if found := self.resolve(name):
            return found
        owners = self._possible_owners(name)
        await asyncio.gather(*(source.ready() for source in owners))
        if problem := next((source.problem for source in owners if source.problem), None):
            return Unavailable(problem)
        return self._resolve(self.catalog, name)

    def _resolve(self, catalog: Catalog, name: str) -> Tool | UnknownTool:
        if not catalog.has_exact_name(name) and (built_in := self._built_in(name)):
            return built_in
        try:
            owner = None if catalog.has_exact_name(name) else self._owner(name)
            return catalog.resolve(name, within=owner.prefix if owner else "")
        except UnknownTool as error:
            return error

    def _built_in(self, name: str) -> Tool | UnknownTool | None:
        if name in (CLASSIFY, GENERATE_IMAGES):
            return self._operation(name) or UnknownTool(f"The host has granted no models for {name}")
        return self._built_ins.get(name)

    def _owner(self, name: str) -> ToolSource | None:
        """Give the source whose prefix the name begins with."""
        identifier = as_identifier(name)
        return next((source for source in self._merged.sources if identifier.startswith(source.prefix)), None)

    def _possible_owners(self, name: str) -> list[ToolSource]:
        """List the sources that may have this tool: the one with its prefix, or else those with a similar prefix."""
        owner, loose = self._owner(name), normalize_name(name)
        if owner:
            return [source for source in self.sources if source is owner]
        return [source for source in self.sources if loose.startswith(normalize_name(source.prefix))]

    def _may_allow(self, source: ToolSource) -> bool:
        """Say whether any tool of a source could be allowed and not hidden."""
        fits = (any(may_match(pattern, source.prefix) for pattern in patterns) for patterns in self.allowed_tools)
        return source.exposures != {"hidden"} and all(fits)


def may_match(pattern: str, prefix: str) -> bool:
    """Say whether a glob pattern could match some name with this prefix."""
    start, *after_wildcards = re.split(r"[*?\[]", as_pattern(pattern))
    return start.startswith(prefix) or (bool(after_wildcards) and prefix.startswith(start))
