"""`api()`: compact TypeScript for namespaces, tools and searches."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from toolweave_bridge.catalog import Catalog, normalize_name
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.declarations.text import one_line
from toolweave_bridge.discovery.lookups import (
    LookupFailed,
    NamespaceContents,
    SearchOptions,
    Text,
    find_namespace,
    search,
)
from toolweave_bridge.discovery.overview import overview
from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import Tool

_WHOLE_NAMESPACE_CHARACTERS = 6000
_INSTRUCTIONS_CHARACTERS = 1500
# A name that fits more tools than this is searched for instead.
_MAX_SAME_NAME = 5
# How many matches a search gives by default, and how many of them are declared in full.
_HITS, _DECLARED_HITS = 6, 2

# For each catalog, the identifiers that each loose spelling may mean.
_spelling_indexes: WeakKeyDictionary[Catalog, dict[str, list[str]]] = WeakKeyDictionary()


class Query(SearchOptions):
    """An object given to `api()`: words to search for, a namespace, or both."""

    query: Text | None = None


async def api(toolbox: Toolbox, subjects: Sequence[str | Query]) -> str:
    """Answer a script's `api()`, with a paragraph for each subject. With no subject, list the namespaces."""
    parts = []
    for subject in subjects or [Query()]:
        await asyncio.sleep(0)
        try:
            if isinstance(subject, str):
                parts.append(await _by_text(toolbox, subject))
            else:
                parts.append(await _by_query(toolbox, subject))
        except LookupFailed as failure:
            parts.append(_comment(str(failure)))
    return "\n\n".join(parts)


async def _by_text(toolbox: Toolbox, text: str) -> str:
    """Answer a text, which is tried as a namespace, then as a tool's name, and then as words to search for."""
    if contents := await find_namespace(toolbox, text):
        return await sliced(_declare_namespace, contents) or _names_only(contents)
    await toolbox.find(text)
    if not (named := await _tools_named(toolbox.catalog, text)):
        await toolbox.wait_for_tools()
        named = await _tools_named(toolbox.catalog, text)
    if 0 < len(named) <= _MAX_SAME_NAME:
        return await sliced(declare_tools, named)
    return await _by_query(toolbox, Query(query=text))


async def _by_query(toolbox: Toolbox, asked: Query) -> str:
    """Answer a query with its whole namespace if that is small, and otherwise with the best matches."""
    if asked.namespace is not None:
        if not (contents := await find_namespace(toolbox, asked.namespace)):
            raise LookupFailed(f"There is no namespace {asked.namespace!r}. api() lists them.")
        if declared := await sliced(_declare_namespace, contents):
            return declared
        if not asked.query:
            return _names_only(contents)
    if not asked.query:
        await toolbox.wait_for_tools()
        return _table_of_contents(toolbox)
    hits = list((await search(toolbox, asked.query, asked.limit or _HITS, asked.namespace)).items())
    best = dict(hits[:_DECLARED_HITS])
    lines = [await sliced(declare_tools, best, ranked=True) if best else _comment(f"Nothing matches {asked.query!r}")]
    lines += [_comment(f"{name}: {_first_sentence(tool.description)}") for name, tool in hits[_DECLARED_HITS:]]
    missing = [source.namespace.name for source in toolbox.sources if not source.tools and source.state != "connected"]
    if missing and asked.namespace is None:
        lines.append(_comment(f"Not connected, so not searched: {', '.join(missing)}"))
    return "\n".join(lines)


def _table_of_contents(toolbox: Toolbox) -> str:
    """List the namespaces, and the tools that are in none."""
    lines = overview(toolbox)
    if ungrouped := [name for name, tool in toolbox.catalog.tools.items() if not tool.namespace]:
        lines.append(f"Tools: {', '.join(ungrouped)}")
    return "\n".join(map(_comment, lines)) or "// No tools"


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
        namespace.removeprefix("mcp") + short,
    }


def _declare_namespace(contents: NamespaceContents) -> str | None:
    """Declare all of a namespace's tools, or give None if that would be too long."""
    # No declaration is shorter than this, so a long list need not be rendered to be found too long.
    if sum(len(name) + 30 for name in contents.tools) > _WHOLE_NAMESPACE_CHARACTERS:
        return None
    declared = declare_tools(_with_short_descriptions(contents.tools))
    return "\n".join([*_instructions(contents), declared]) if len(declared) <= _WHOLE_NAMESPACE_CHARACTERS else None


def _names_only(contents: NamespaceContents) -> str:
    """List the names of a namespace's tools, for one that is too large to declare."""
    name = contents.namespace.name
    names = ", ".join(identifier.removeprefix(f"{name}__") for identifier in contents.tools)
    hint = f'Ask for some by name, or api({{namespace: "{name}", query: "..."}}).'
    return "\n".join(
        [_comment(f"{name} has {len(contents.tools)} tools: {names}"), _comment(hint), *_instructions(contents)]
    )


def _instructions(contents: NamespaceContents) -> list[str]:
    """Give a server's instructions as comments, or say where to get them if they are long."""
    if len(contents.instructions) > _INSTRUCTIONS_CHARACTERS:
        return [_comment(f'describeNamespace("{contents.namespace.name}") gives the server\'s instructions.')]
    return [_comment(line) for line in contents.instructions.splitlines() if line.strip()]


def _with_short_descriptions(tools: Mapping[str, Tool]) -> dict[str, Tool]:
    return {name: replace(tool, description=_first_sentence(tool.description)) for name, tool in tools.items()}


def _first_sentence(description: str) -> str:
    whole = description.strip()
    first = re.split(r"(?<=[.!?])\s|(?<=。)|\n", whole[:200], maxsplit=1)[0]
    return first if first == whole else f"{first}…"


def _comment(text: str) -> str:
    return f"// {one_line(text)}"
