"""The tools that a session reaches: the host's own, and those of its servers as they come and go."""

import asyncio
import copy
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from toolweave_bridge.catalog import AllowedTools, Catalog, UnknownTool, as_pattern, loosened
from toolweave_bridge.models import CLASSIFY, GENERATE_IMAGES
from toolweave_bridge.search.ranking import Embedder
from toolweave_bridge.sources import ToolSource
from toolweave_bridge.tools.tool import Tool, ToolBackend, as_identifier, backend_of

if TYPE_CHECKING:
    from toolweave_bridge.models.operations import ModelOperations


class Unavailable(UnknownTool):
    """The server that would have the tool is not connected."""


@dataclass(slots=True)
class _Stock:
    own: Catalog
    sources: Sequence[ToolSource]
    extras: Callable[[], Sequence[Tool]]
    catalog: Catalog
    built_from: list[Sequence[Tool]] = field(default_factory=list)

    def current(self) -> Catalog:
        if self.sources and (parts := [self.extras(), *(source.tools for source in self.sources)]) != self.built_from:
            given = (tool for part in parts for tool in part if not self.own.is_spelled(tool.name))
            self.catalog, self.built_from = Catalog([*self.own.all, *given]), parts
        return self.catalog


class Toolbox:
    def __init__(
        self,
        own: Catalog,
        sources: Sequence[ToolSource] = (),
        extras: Callable[[], Sequence[Tool]] = tuple,
        embedder: Embedder | None = None,
        models: "ModelOperations | None" = None,
        built_ins: Sequence[Tool] = (),
    ) -> None:
        """`extras` gives tools that belong to no one source. `built_ins` can be called, and are in no catalog."""
        self._built_ins = {tool.name: tool for tool in built_ins}
        self.allowed_tools: AllowedTools = ()
        self.embedder, self._models = embedder, models
        self._stock = _Stock(own, sources, extras, own)

    def narrowed(self, allowed_tools: AllowedTools) -> "Toolbox":
        if not allowed_tools:
            return self
        narrowed = copy.copy(self)
        narrowed.allowed_tools = tuple(dict.fromkeys((*self.allowed_tools, *allowed_tools)))
        return narrowed

    @property
    def catalog(self) -> Catalog:
        """What is there now."""
        catalog = self._stock.current()
        return catalog.narrowed(self.allowed_tools) if self.allowed_tools else catalog

    @property
    def all_sources(self) -> Sequence[ToolSource]:
        return self._stock.sources

    @property
    def sources(self) -> list[ToolSource]:
        """Those that may have a tool within reach."""
        return [source for source in self._stock.sources if self._may_allow(source)]

    @property
    def secret_names(self) -> frozenset[str]:
        """For a call that has found no tool, and may be meant for any."""
        return self._stock.own.secret_names.union(*(source.secret_names for source in self._stock.sources))

    @property
    def names_like_mcp(self) -> list[str]:
        return self._stock.own.names_like_mcp

    def is_own(self, tool: Tool) -> bool:
        """Whether the host gave this tool, and not a server."""
        return self._stock.own.spelled(tool.name) is tool

    def backend_named(self, name: str) -> ToolBackend | None:
        """Give the backend of the tool that a call's record names, or None if there is no such tool now."""
        tool = self._stock.current().spelled(name) or self._built_in(name)
        return backend_of(tool) if isinstance(tool, Tool) else None

    def every_name(self) -> set[str]:
        """List every name by which a policy may know a tool, including those of hidden tools."""
        operations = self._models.tools.values() if self._models else ()
        tools = (*self._stock.current().all, *self._built_ins.values(), *operations)
        return {name for tool in tools for name in backend_of(tool).names_for({})}

    def models_of(self, kind: str, *, available: bool) -> list[dict[str, Any]]:
        if self._models and self._operation(GENERATE_IMAGES if kind == "image" else CLASSIFY):
            return self._models.listed(kind, available=available)
        return []

    def _operation(self, name: str) -> Tool | None:
        is_allowed = all(any(fnmatchcase(name, pattern) for pattern in patterns) for patterns in self.allowed_tools)
        return self._models.tools[name] if self._models and is_allowed else None

    async def wait_for_tools(self, sources: Iterable[ToolSource] | None = None) -> None:
        for source in self.sources if sources is None else sources:
            await source.wait_for_tools()

    def resolve(self, name: str) -> Tool | UnknownTool | None:
        """Give None if the answer depends on a server that is not connected."""
        catalog = self.catalog
        if tool := catalog.tools.get(name):
            return tool
        if not catalog.is_spelled(name) and any(source.state != "connected" for source in self._claimants(name)):
            return None
        return self._resolve(catalog, name)

    async def find(self, name: str) -> Tool | UnknownTool:
        """Wait for the servers that the name could belong to, and for no other."""
        if found := self.resolve(name):
            return found
        claimants = self._claimants(name)
        await asyncio.gather(*(source.ready() for source in claimants))
        if problem := next((source.problem for source in claimants if source.problem), None):
            return Unavailable(problem)
        return self._resolve(self.catalog, name)

    def _resolve(self, catalog: Catalog, name: str) -> Tool | UnknownTool:
        if not catalog.is_spelled(name) and (built_in := self._built_in(name)):
            return built_in
        try:
            owner = None if catalog.is_spelled(name) else self._owner(name)
            return catalog.resolve(name, within=owner.prefix if owner else "")
        except UnknownTool as error:
            return error

    def _built_in(self, name: str) -> Tool | UnknownTool | None:
        if name in (CLASSIFY, GENERATE_IMAGES):
            return self._operation(name) or UnknownTool(f"The host has granted no models for {name}")
        return self._built_ins.get(name)

    def _owner(self, name: str) -> ToolSource | None:
        spelled = as_identifier(name)
        return next((source for source in self._stock.sources if spelled.startswith(source.prefix)), None)

    def _claimants(self, name: str) -> list[ToolSource]:
        owner, loose = self._owner(name), loosened(name)
        return [s for s in self.sources if (s is owner if owner else loose.startswith(loosened(s.prefix)))]

    def _may_allow(self, source: ToolSource) -> bool:
        fits = (any(may_match(pattern, source.prefix) for pattern in patterns) for patterns in self.allowed_tools)
        return source.exposures != {"hidden"} and all(fits)


def may_match(pattern: str, prefix: str) -> bool:
    """Whether the pattern could match a name that begins so."""
    start, *wild = re.split(r"[*?\[]", as_pattern(pattern))
    return start.startswith(prefix) or (bool(wild) and prefix.startswith(start))
