"""All that an engine grants: its own tools, the workspace's, its servers' and its models."""

import asyncio
import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from toolweave._core.saved_scripts import SavedScript
from toolweave._storage.locations import StrPath
from toolweave_bridge.catalog import SUBAGENT, Catalog
from toolweave_bridge.discovery.tool_search import TOOL_SEARCH
from toolweave_bridge.errors import StartError, UsageError, describe
from toolweave_bridge.learning.memory import ShapeMemory
from toolweave_bridge.policy.policy import RuleSet
from toolweave_bridge.policy.review import warn_of_dropped_totals, warn_of_unmatched_patterns
from toolweave_bridge.search.ranking import Embedder
from toolweave_bridge.toolbox import Toolbox, Unavailable
from toolweave_bridge.tools.tool import Tool, backend_of
from toolweave_bridge.values.encoding import digest_of
from toolweave_mcp.config.places import private_paths
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.resources import ResourceTools
from toolweave_sandbox.host.launching import cache_folder
from toolweave_system.files import WORKSPACE_OBSTACLE

if TYPE_CHECKING:
    from toolweave._workspace.workspace import Workspace
    from toolweave_bridge.models.operations import ModelOperations
    from toolweave_bridge.models.provider import Provider

# Each holds that principal's lists of tools.
_REMEMBERED_PRINCIPALS = 256


class ToolRegistry:
    """Holds all of an engine's tools, and gives each principal's `Toolbox`."""

    def __init__(
        self,
        tools: Iterable[Tool],
        scripts: Iterable[SavedScript],
        server_pool: ServerPool,
        models: Iterable["Provider"],
        semantic: bool | StrPath,
        rules: RuleSet | None,
        workspace: "Workspace | None",
    ) -> None:
        self.server_pool, self._rules, self.workspace = server_pool, rules, workspace
        self._expects_more = False
        self._unmatched_patterns: set[tuple[str, str]] = set()
        server_pool.on_listed = self._review_policy
        self._own, self._semantic = Catalog(tools), semantic
        self.scripts = {script.name: script for script in scripts}
        for name in [name for name in self.scripts if self._own.has_exact_name(name)]:
            warnings.warn(f"The saved script {name} cannot be used: another tool has its name", stacklevel=3)
            del self.scripts[name]
        if self.scripts:
            self._own = Catalog((*self._own.all, *(script.as_tool() for script in self.scripts.values())))
        self.has_nested_scripts = bool(self.scripts) or _has_subagents(self._own)
        self._embedder: Embedder | None = None
        self._shapes = ShapeMemory()
        self._toolboxes: dict[str | None, Toolbox] = {}
        if taken := [name for name in self._own.identifiers.values() if name.startswith(server_pool.prefixes)]:
            raise UsageError(f"The name {taken[0]} belongs to an MCP server or an API")
        self._models = _operations_of(models, self._own)

    async def open(self) -> None:
        self.server_pool.open()
        self._toolboxes.clear()
        if self._semantic and not self._embedder:
            self._embedder = await asyncio.to_thread(_load_embedder, self._semantic)
            self._toolboxes.clear()
        self._review_policy()

    async def close(self) -> None:
        models = [self._models.transport.close()] if self._models else ()
        await asyncio.gather(self._shapes.close(), self.server_pool.close(), *models)

    def expect_more_tools(self) -> None:
        """Put off the warning about rules that match no tool, since an adapter will bring its own to `extended`."""
        self._expects_more = True

    def extended(self, tools: Iterable[Tool]) -> Self:
        """Give a registry that has more tools, and shares this one's servers and models."""
        if not (more := tuple(tools)):
            return self
        extended: Self = copy.copy(self)
        extended._own, extended._toolboxes, extended._expects_more = Catalog((*self._own.all, *more)), {}, False
        extended.has_nested_scripts |= _has_subagents(extended._own)
        extended._review_policy()
        return extended

    def with_scripts(self, scripts: Iterable[SavedScript]) -> Self:
        """Give a registry in which these saved scripts take the place of any tools of their names."""
        if not (changed := {script.name: script for script in scripts if self.scripts.get(script.name) != script}):
            return self
        others = (tool for tool in self._own.all if tool.name not in changed)
        registry: Self = copy.copy(self)
        registry._own = Catalog((*others, *(script.as_tool() for script in changed.values())))
        registry.scripts, registry._toolboxes, registry.has_nested_scripts = self.scripts | changed, {}, True
        return registry

    def take_rules(self, rules: RuleSet | None) -> None:
        """Keep a new policy's file from the workspace tools, and warn of its patterns that match no tool."""
        if self.workspace and rules and rules.path:
            self.workspace.protect(rules.path)
        if rules and self._rules:
            warn_of_dropped_totals(self._rules, rules)
        self._rules = rules
        self._review_policy()

    def _review_policy(self) -> None:
        if self._rules and not self._expects_more:
            warn_of_unmatched_patterns(self._rules, self.toolbox_of(None), self._unmatched_patterns)

    def toolbox_of(self, principal: Mapping[str, Any] | None) -> Toolbox:
        """Give the tools of a principal. They differ only where servers take each principal's own credentials."""
        key = digest_of(principal) if self.server_pool.is_personal and principal is not None else None
        if not (toolbox := self._toolboxes.pop(key, None)):
            servers = self.server_pool.servers_of(principal if key else None)
            toolbox = Toolbox(
                self._own, servers, ResourceTools(servers), self._embedder, self._models, [TOOL_SEARCH], self._shapes
            )
        self._toolboxes[key] = toolbox
        if len(self._toolboxes) > _REMEMBERED_PRINCIPALS:
            del self._toolboxes[next(iter(self._toolboxes))]
        return toolbox


def _has_subagents(catalog: Catalog) -> bool:
    return bool((tool := catalog.exact_match(SUBAGENT)) and backend_of(tool).delegates)


def empty_toolbox() -> Toolbox:
    """Give the toolbox of a run that is granted nothing, such as a replay."""
    return Toolbox(Catalog(()), built_ins=[TOOL_SEARCH])


async def missing_tools(toolbox: Toolbox, names: Iterable[str]) -> str:
    """Name those of these tools that a toolbox lacks, with why their servers cannot be used. Give "" if it has all."""
    found = {name: await toolbox.find(name) for name in sorted(names)}
    missing = {name: why for name, why in found.items() if not isinstance(why, Tool)}
    return ", ".join(missing) + "".join({f". {why}" for why in missing.values() if isinstance(why, Unavailable)})


def workspace_at(
    root: StrPath | None, shell: bool, protect: Iterable[StrPath], server_pool: ServerPool, rules: RuleSet | None
) -> "Workspace | None":
    """Give the workspace for a folder. Its tools cannot touch `protect`, nor the files that configure the engine."""
    if root is None:
        if shell:
            raise UsageError("`shell` needs a `workspace` to run in")
        return None
    if WORKSPACE_OBSTACLE:
        raise UsageError(f"The workspace tools cannot be used here: {WORKSPACE_OBSTACLE}. Use WSL, or an MCP server")
    if isinstance(protect, str | os.PathLike):
        raise UsageError("`protect` takes a list of paths")
    if shell:
        warnings.warn("The shell is granted: scripts can do all that this user can, anywhere", stacklevel=3)
    from toolweave._workspace.workspace import Workspace

    own = [cache_folder().parent, *server_pool.files, *private_paths(), *([rules.path] if rules and rules.path else [])]
    return Workspace(root, protect=[*protect, *own])


def _operations_of(providers: Iterable["Provider"], own: Catalog) -> "ModelOperations | None":
    if not isinstance(providers, Iterable) or isinstance(providers, str):
        raise UsageError("`models` takes a list of providers from toolweave.models")
    if not (providers := list(providers)):
        return None
    from toolweave_bridge.models.operations import ModelOperations

    operations = ModelOperations(providers)
    if taken := [name for name in operations.tools if own.has_exact_name(name)]:
        raise UsageError(f"The name {taken[0]} belongs to a model operation")
    return operations


def _load_embedder(model: bool | StrPath) -> Embedder:
    try:
        from toolweave_bridge.search.semantic import DEFAULT_MODEL, OnnxEmbedder
    except ImportError as error:
        raise UsageError("Semantic search needs an extra: pip install 'toolweave[semantic]'") from error
    name = DEFAULT_MODEL if model is True else str(model)
    try:
        return OnnxEmbedder(name)
    except Exception as error:
        raise StartError(f"Cannot load the embedding model {name}: {describe(error)}") from error
