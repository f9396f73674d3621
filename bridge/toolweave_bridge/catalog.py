"""A fixed set of tools, and how a name finds one of them."""

import difflib
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache, partial

from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.handler import Method
from toolweave_bridge.tools.tool import Tool, as_identifier, backend_of
from toolweave_bridge.values.encoding import encode

CODEMODE, SUBAGENT = "codemode", "subagent"
MCP_PREFIX, API_PREFIX, SKILL_PREFIX = "mcp__", "api__", "skill__"
_SHORTLIST = 16
_PUNCTUATION = re.compile(r"[\W_]+")
# As in guest/prelude/mcp.js.
_LIKE_MCP = re.compile(r"[\W_]*m[\W_]*c[\W_]*p", re.ASCII | re.IGNORECASE)

# Lists of names and glob patterns. A tool must match something in each.
AllowedTools = tuple[tuple[str, ...], ...]


class UnknownTool(Exception):
    """A name matches no tool, or more than one."""


class _Misspelt(UnknownTool):
    """An unknown name, whose message suggests similar ones.

    It looks for them only when the message is read, since a script may make many such calls in one step.
    """

    def __init__(self, name: str, suggest: Callable[[str], list[str]]) -> None:
        self._name, self._suggest = name, suggest

    def __str__(self) -> str:
        near = self._suggest(self._name)
        advice = f"Did you mean {' or '.join(near)}?" if near else '`await api("what you need")` finds tools.'
        return f"There is no tool named {self._name!r}. {advice}"


def normalize_name(name: str) -> str:
    """Give a name with no case or punctuation, so that `get_user` and `getUser` compare equal."""
    return _PUNCTUATION.sub("", name.casefold())


def as_pattern(pattern: str) -> str:
    """Convert a glob over a source's names to one over identifiers, so that it may spell names as the source does."""
    return as_identifier_pattern(pattern) if pattern.startswith((MCP_PREFIX, API_PREFIX)) else pattern


def as_identifier_pattern(pattern: str) -> str:
    """Give a glob with `_` for each character that is no wildcard, and that an identifier cannot have."""
    return re.sub(r"(\[[^]]*\])|[^A-Za-z0-9_*?]", lambda match: match[1] or "_", pattern)


def without_prefix(name: str) -> str:
    """Give the name of a tool or namespace without the `mcp__` or `api__` that tells its kind of source."""
    return name.removeprefix(API_PREFIX if name.startswith(API_PREFIX) else MCP_PREFIX)


class Catalog:
    """A fixed set of tools, which resolves names.

    `all` has every tool, and `tools` has those that are allowed and not hidden, by identifier. A name never binds to
    another tool because a session is narrowed or a tool is hidden.
    """

    def __init__(self, tools: Iterable[Tool], allowed_tools: AllowedTools = ()) -> None:
        self.all, self.allowed_tools = tuple(tools), allowed_tools
        # Suggestions are slow among hundreds of tools, and a script may repeat its mistake in a loop.
        self._suggest = lru_cache(maxsize=64)(self._similar_names)
        self._narrowed = lru_cache(maxsize=64)(partial(Catalog, self.all))
        by_name: dict[str, Tool] = {}
        for tool in self.all:
            if not isinstance(tool, Tool):
                raise UsageError(f"{tool!r} is not a Tool. Decorate a function with @tool")
            if isinstance(tool.handler, Method):
                raise UsageError(f"{tool.name} is a method, so take it from an instance of its class")
            if tool.name == CODEMODE:
                raise UsageError(f"The name {CODEMODE!r} is taken by the tool that runs scripts")
            if by_name.setdefault(tool.name, tool) is not tool:
                raise UsageError(f"Two tools are named {tool.name!r}")
        self.identifiers = _assign_identifiers(by_name.keys())
        # Read now, since among thousands of tools it would stall the first run that fails.
        self.secret_names = frozenset[str]().union(*(backend_of(tool).secret_names for tool in self.all))
        self._by_spelling = {self.identifiers[name]: tool for name, tool in by_name.items()} | by_name
        self.tools = {
            self.identifiers[name]: tool
            for name, tool in by_name.items()
            if tool.exposure != "hidden" and (not allowed_tools or self.allows(name))
        }

    def narrowed(self, allowed_tools: AllowedTools) -> "Catalog":
        """Give the catalog with only these tools allowed."""
        return self._narrowed(allowed_tools)

    def allows(self, name: str) -> bool:
        """Say whether the tool with this name is allowed, though it may be hidden."""
        return all(self._matches(name, patterns) for patterns in self.allowed_tools)

    def has_exact_name(self, name: str) -> bool:
        """Say whether this is the exact name or identifier of a tool, allowed or not."""
        return name in self._by_spelling

    def exact_match(self, name: str) -> Tool | None:
        """Give the tool with this exact name or identifier, allowed or not."""
        return self._by_spelling.get(name)

    def resolve(self, name: str, *, within: str = "") -> Tool:
        """Find a tool by name, by identifier, or by a spelling that fits it alone among names that begin `within`."""
        if exact := self._by_spelling.get(name):
            found = [exact]
        else:
            alike = self._names_by_normal_form.get(normalize_name(name), ())
            found = [self._by_spelling[other] for other in alike if other.startswith(within)]
        allowed = [tool for tool in found if self.identifiers[tool.name] in self.tools]
        if len(found) == 1 and allowed:
            return found[0]
        if name == CODEMODE:
            raise UnknownTool("Scripts and tools cannot start scripts")
        candidates = [self.identifiers[tool.name] for tool in allowed]
        raise _Misspelt(name[:100], (lambda _: candidates) if candidates else self._suggest)

    @cached_property
    def all_tools_json(self) -> bytes:
        """The JSON of a script's `ALL_TOOLS`: each tool's identifier and description."""
        return encode([{"name": name, "description": tool.description} for name, tool in self.tools.items()])

    @cached_property
    def names_like_mcp(self) -> list[str]:
        """List the spellings of the tools that are no server's, though they begin as a server's do."""
        alike = {spelling: tool for spelling, tool in self._by_spelling.items() if _LIKE_MCP.match(spelling)}
        return sorted(spelling for spelling, tool in alike.items() if backend_of(tool).kind != "mcp")

    @cached_property
    def namespaces(self) -> dict[str, dict[str, Tool]]:
        """The tools of each namespace, by identifier."""
        groups: dict[str, dict[str, Tool]] = defaultdict(dict)
        for identifier, tool in self.tools.items():
            if tool.namespace:
                groups[tool.namespace.name][identifier] = tool
        return dict(groups)

    def _matches(self, name: str, patterns: tuple[str, ...]) -> bool:
        identifier = self.identifiers[name]
        return any(name == p or fnmatchcase(name, p) or fnmatchcase(identifier, as_pattern(p)) for p in patterns)

    @cached_property
    def _names_by_normal_form(self) -> dict[str, tuple[str, ...]]:
        index = defaultdict(list)
        for tool in dict.fromkeys(self.all):
            for spelling in {normalize_name(tool.name), normalize_name(backend_of(tool).original_name)}:
                index[spelling].append(tool.name)
        # The garbage collector passes over a tuple of strings, and would visit each list.
        return {spelling: tuple(names) for spelling, names in index.items()}

    def _similar_names(self, name: str) -> list[str]:
        """Suggest up to three identifiers for an unknown name."""
        wanted, spellings = normalize_name(name), self._identifiers_by_normal_form
        if suffixed := [spelling for spelling in spellings if wanted and spelling.endswith(wanted)]:
            return [spellings[spelling] for spelling in suffixed[:3]]
        from rapidfuzz import fuzz, process

        # difflib chooses better, and is a hundred times slower. Its score is never above this one.
        likely = process.extract(wanted, spellings.keys(), scorer=fuzz.ratio, limit=_SHORTLIST, score_cutoff=59)
        return [spellings[spelling] for spelling in difflib.get_close_matches(wanted, [found[0] for found in likely])]

    @cached_property
    def _identifiers_by_normal_form(self) -> dict[str, str]:
        return {normalize_name(identifier): identifier for identifier in self.tools}


def _assign_identifiers(names: Iterable[str]) -> dict[str, str]:
    """Give each name a JavaScript identifier of its own.

    Names that would share one each get a suffix from their own hash, so order never matters.
    """
    names_by_identifier = defaultdict(list)
    for name in names:
        names_by_identifier[as_identifier(name)].append(name)
    identifiers = {}
    for identifier, sharing in names_by_identifier.items():
        for name in sharing:
            if len(sharing) == 1 or name == identifier:
                identifiers[name] = identifier
            else:
                identifiers[name] = f"{identifier}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    return identifiers
