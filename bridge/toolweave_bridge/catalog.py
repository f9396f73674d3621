"""The tools that a session reaches, and how a name finds one."""

import difflib
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache, partial

from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.encoding import encode

CODEMODE = "codemode"

# Lists of names and glob patterns. A tool must match something in each.
Reach = tuple[tuple[str, ...], ...]


class UnknownTool(Exception):
    """No one tool has that name."""


def _as_identifier(name: str) -> str:
    return re.sub(r"^(?=\d)|[^A-Za-z0-9_$]", "_", name)


def _loosened(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


class Catalog:
    """Unchanging. A name never binds to another tool because a session is narrowed or a tool is hidden."""

    def __init__(self, tools: Iterable[Tool], reach: Reach = ()) -> None:
        self._all, self.reach = tuple(tools), reach
        self._narrowed = lru_cache(maxsize=64)(partial(Catalog, self._all))
        by_name: dict[str, Tool] = {}
        for tool in self._all:
            if not isinstance(tool, Tool):
                raise UsageError(f"{tool!r} is not a Tool. Decorate a function with @tool")
            if tool.name == CODEMODE:
                raise UsageError(f"The name {CODEMODE!r} is taken by the tool that runs scripts")
            if by_name.setdefault(tool.name, tool) is not tool:
                raise UsageError(f"Two tools are named {tool.name!r}")
        self.identifiers = _assign_identifiers(by_name.keys())
        self._by_spelling = {self.identifiers[name]: tool for name, tool in by_name.items()} | by_name
        self.tools = {
            self.identifiers[name]: tool
            for name, tool in by_name.items()
            if tool.exposure != "hidden" and all(self._matches(name, patterns) for patterns in reach)
        }

    def narrowed(self, reach: Reach) -> "Catalog":
        return self._narrowed(reach) if reach else self

    def resolve(self, name: str) -> Tool:
        """Find a tool by name, by identifier, or by a spelling that fits it alone."""
        exact = self._by_spelling.get(name)
        found = [exact] if exact else self._by_loose_name.get(_loosened(name), [])
        reachable = [tool for tool in found if self.identifiers[tool.name] in self.tools]
        if len(found) == 1 and reachable:
            return found[0]
        if name == CODEMODE:
            raise UnknownTool("Scripts and tools cannot start scripts")
        near = [self.identifiers[tool.name] for tool in reachable] or self._nearest(name)
        advice = f"Did you mean {' or '.join(near)}?" if near else "ALL_TOOLS lists the tools."
        raise UnknownTool(f"There is no tool named {name[:100]!r}. {advice}")

    @cached_property
    def listing(self) -> bytes:
        """`ALL_TOOLS`, as JSON."""
        return encode([{"name": name, "description": tool.description} for name, tool in self.tools.items()])

    def _matches(self, name: str, patterns: tuple[str, ...]) -> bool:
        return any(name == p or fnmatchcase(name, p) or fnmatchcase(self.identifiers[name], p) for p in patterns)

    @cached_property
    def _by_loose_name(self) -> dict[str, list[Tool]]:
        index = defaultdict(list)
        for tool in dict.fromkeys(self._all):
            index[_loosened(tool.name)].append(tool)
        return dict(index)

    def _nearest(self, name: str) -> list[str]:
        wanted = _loosened(name[:100])
        spellings = {_loosened(identifier): identifier for identifier in self.tools}
        suffixed = [spelling for spelling in spellings if wanted and spelling.endswith(wanted)]
        return [spellings[spelling] for spelling in suffixed[:3] or difflib.get_close_matches(wanted, spellings)]


def _assign_identifiers(names: Iterable[str]) -> dict[str, str]:
    """Names that would share an identifier each get a suffix from their own hash, so order never matters."""
    claims = defaultdict(list)
    for name in names:
        claims[_as_identifier(name)].append(name)
    return {
        name: identifier
        if len(rivals) == 1 or name == identifier
        else f"{identifier}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        for identifier, rivals in claims.items()
        for name in rivals
    }
