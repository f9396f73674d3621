"""`api()`: compact TypeScript for namespaces, tools and searches."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from toolweave_bridge.catalog import API_PREFIX, Catalog, normalize_name
from toolweave_bridge.declarations.render import Entry, declare, entry_of
from toolweave_bridge.discovery.answer import Answer, Asker, fitting_entries, unasked_entries
from toolweave_bridge.discovery.lookups import (
    LookupFailed,
    NamespaceContents,
    SearchOptions,
    Text,
    find_namespace,
    search,
)
from toolweave_bridge.discovery.overview import overview
from toolweave_bridge.search.ranking import Match, rank
from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import Tool

_WHOLE_NAMESPACE_CHARACTERS = 6000
_INSTRUCTIONS_CHARACTERS = 1500
_MOST_BEGINNINGS = 60
# A name that fits more tools than this is searched for instead.
_MAX_SAME_NAME = 5
# How many matches a search gives by default, and how many of them may be declared. The rest get a line each.
_HITS, _DECLARED_HITS = 6, 3
# After the best match, another is declared if it has this share of its score, and both fit in so many characters.
_CLOSE_SHARE, _DECLARED_CHARACTERS = 0.7, 2500
# Several words that are written as one identifier.
_IDENTIFIER = re.compile(r"\S*(?:[^\W_][_.\-/]+\w|[a-z][A-Z])\S*")
_LIST = re.compile(r"[\w.-]++(?: [\w.-]++){0,2}(?:, [\w.-]++(?: [\w.-]++){0,2}){1,7}")

# For each catalog, the identifiers that each loose spelling may mean.
_spelling_indexes: WeakKeyDictionary[Catalog, dict[str, list[str]]] = WeakKeyDictionary()


class Query(SearchOptions):
    """An object given to `api()`: words to search for, a namespace, or both."""

    query: Text | None = None


async def api(asker: Asker, subjects: Sequence[str | Query]) -> str:
    """Answer a script's `api()`. With no subject, list the namespaces."""
    lookup = _Lookup(asker.toolbox)
    for subject in [part for given in subjects for part in _parts_of(given)] or [Query()]:
        await asyncio.sleep(0)
        try:
            await (lookup.add_text(subject) if isinstance(subject, str) else lookup.add_query(subject))
        except LookupFailed as failure:
            lookup.answer.remarks.append(str(failure))
    await lookup.leave_namespace()
    return await lookup.answer.text(asker)


def _parts_of(subject: str | Query) -> Sequence[str | Query]:
    """Take a short list such as "status, add, commit" as that many subjects."""
    return subject.split(", ") if isinstance(subject, str) and _LIST.fullmatch(subject) else [subject]


class _Lookup:
    """Takes the subjects of one `api()` in turn. A namespace is the scope of the texts that follow it."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.answer, self._toolbox = Answer(), toolbox
        self._scope: NamespaceContents | None = None
        # Whether something has been sought in the scope. If not, all of it is wanted.
        self._is_narrowed = False

    async def add_text(self, text: str) -> None:
        """Try a text as a namespace, then as a tool's name, and then as words to search for."""
        try:
            contents = await find_namespace(self._toolbox, text)
        except LookupFailed:
            await self.leave_namespace()
            raise
        if contents:
            await self.leave_namespace()
            self._scope = contents
        elif not await self._add_named(text) and not await self._search_scope(text):
            await self._search(text, None, None)

    async def add_query(self, asked: Query) -> None:
        await self.leave_namespace()
        contents = None
        if asked.namespace is not None and not (contents := await find_namespace(self._toolbox, asked.namespace)):
            raise LookupFailed(f"There is no namespace {asked.namespace!r}. api() lists them.")
        if not (asked.query or contents):
            await self._toolbox.wait_for_tools()
            self.answer.remarks += _table_of_contents(self._toolbox)
        elif not (asked.query and await self._search(asked.query, asked.limit, contents)) and contents:
            await self._add_namespace(contents)

    async def leave_namespace(self) -> None:
        """End the scope, and give all of it if nothing was found in it."""
        if self._scope and not self._is_narrowed:
            await self._add_namespace(self._scope)
        self._scope, self._is_narrowed = None, False

    async def _add_named(self, text: str) -> bool:
        """Declare the tools that a text names. Outside the scope, only what is written as an identifier names one."""
        toolbox, scope = self._toolbox, self._scope
        named = await _tools_named(toolbox.catalog, text) if scope else {}
        if scope and (named := {name: tool for name, tool in named.items() if name in scope.tools}):
            self._is_narrowed = True
            self.answer.preambles += _instructions(scope)
        elif not scope or _IDENTIFIER.fullmatch(text):
            await toolbox.find(text)
            if not (named := await _tools_named(toolbox.catalog, text)):
                await toolbox.wait_for_tools()
                named = await _tools_named(toolbox.catalog, text)
        if not 0 < len(named) <= _MAX_SAME_NAME:
            return False
        # Words that happen to spell a name are no request for every detail.
        entries_of = unasked_entries if " " in text.strip() else _whole_entries
        self.answer.add(await sliced(entries_of, [(name, named[name]) for name in sorted(named)]))
        return True

    async def _search_scope(self, query: str) -> bool:
        is_found = bool(self._scope) and await self._search(query, None, self._scope)
        self._is_narrowed |= is_found
        return is_found

    async def _search(self, query: str, limit: int | None, within: NamespaceContents | None) -> bool:
        """Add the best matches, and say whether there are any."""
        toolbox, answer = self._toolbox, self.answer
        matches = await search(toolbox, query, limit or _HITS, within.namespace.name if within else None)
        answer.add(await sliced(_best_entries, matches), are_ranked=True)
        answer.mentioned |= {match.identifier: match.tool for match in matches}
        if not matches:
            answer.remarks.append(f"Nothing{f' in {within.namespace.name}' if within else ''} matches {query!r}")
        if within:
            answer.preambles += _instructions(within)
            for best in await rank(toolbox.catalog, toolbox.embedder, query, 1) if matches else ():
                if matches[0].score < _CLOSE_SHARE * best.score:
                    answer.mentioned[best.identifier] = best.tool
        elif missing := [one.namespace.name for one in toolbox.sources if not one.tools and one.state != "connected"]:
            answer.remarks.append(f"Not connected, so not searched: {', '.join(missing)}")
        return bool(matches)

    async def _add_namespace(self, contents: NamespaceContents) -> None:
        """Declare all of a namespace's tools, or list their names if that would be too long."""
        self.answer.preambles += _instructions(contents)
        if entries := await sliced(_all_entries, contents):
            self.answer.add(entries)
            return
        name = contents.namespace.name
        own_names = [identifier.removeprefix(f"{name}__") for identifier in contents.tools]
        names = ", ".join(own_names)
        if name.startswith(API_PREFIX) and len(names) > _WHOLE_NAMESPACE_CHARACTERS:
            names = _beginnings(own_names)
        self.answer.remarks.append(f"{name} has {len(contents.tools)} tools: {names}".removesuffix(": "))
        if names:
            self.answer.remarks.append(f'api("{name}", "a name, or words to search for", ...) declares some.')


def _beginnings(names: Sequence[str]) -> str:
    """Count names by their first words. An API may have a thousand, which would fill a script's output."""
    counts = Counter(re.split(r"(?<=[^_])_|(?<=[a-z])(?=[A-Z])", name, maxsplit=1)[0] for name in names)
    listed = [f"{word}… ({count})" for word, count in counts.most_common(_MOST_BEGINNINGS)]
    return ", ".join(listed) + (", and others" if len(counts) > _MOST_BEGINNINGS else "")


def _whole_entries(tools: Iterable[tuple[str, Tool]]) -> dict[str, Entry]:
    return {identifier: entry_of(tool) for identifier, tool in tools}


def _best_entries(matches: Sequence[Match]) -> dict[str, Entry]:
    """Choose which matches to declare."""
    close = (match for match in matches[:_DECLARED_HITS] if match.score >= _CLOSE_SHARE * matches[0].score)
    return fitting_entries(((match.identifier, match.tool) for match in close), _DECLARED_CHARACTERS)


def _all_entries(contents: NamespaceContents) -> dict[str, Entry] | None:
    """Give a brief entry for each of a namespace's tools, or None if they would be too long."""
    # No declaration is shorter than this, so a long list need not be rendered to be found too long.
    if sum(len(name) + 30 for name in contents.tools) > _WHOLE_NAMESPACE_CHARACTERS:
        return None
    entries = unasked_entries(sorted(contents.tools.items()), is_brief=True)
    return entries if len(declare(entries)) <= _WHOLE_NAMESPACE_CHARACTERS else None


def _table_of_contents(toolbox: Toolbox) -> list[str]:
    """List the namespaces, and the tools that are in none."""
    lines = overview(toolbox)
    if ungrouped := [name for name, tool in toolbox.catalog.tools.items() if not tool.namespace]:
        lines.append(f"Tools: {', '.join(ungrouped)}")
    return lines or ["No tools"]


async def _tools_named(catalog: Catalog, text: str) -> dict[str, Tool]:
    """Give the tools that a text may name, with or without their namespace."""
    if catalog not in _spelling_indexes:
        _spelling_indexes[catalog] = await sliced(_index_spellings, catalog)
    return {name: catalog.tools[name] for name in _spelling_indexes[catalog].get(normalize_name(text), ())}


def _index_spellings(catalog: Catalog) -> dict[str, list[str]]:
    index = defaultdict(list)
    for identifier, tool in catalog.tools.items():
        checkpoint()
        for spelling in _spellings(identifier, tool):
            index[spelling].append(identifier)
    return index


def _spellings(identifier: str, tool: Tool) -> set[str]:
    namespace = normalize_name(tool.namespace.name) if tool.namespace else ""
    short = normalize_name(identifier).removeprefix(namespace)
    return {
        normalize_name(identifier),
        normalize_name(tool.name),
        short,
        namespace + short,
        namespace.removeprefix("api" if identifier.startswith(API_PREFIX) else "mcp") + short,
    }


def _instructions(contents: NamespaceContents) -> list[str]:
    """Give the lines of a server's instructions, or say where to get them if they are long."""
    if len(contents.instructions) > _INSTRUCTIONS_CHARACTERS:
        return [f'describeNamespace("{contents.namespace.name}") gives the server\'s instructions.']
    return [line for line in contents.instructions.splitlines() if line.strip()]
