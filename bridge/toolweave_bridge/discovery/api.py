"""`api()`: compact TypeScript for namespaces, tools and searches."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from toolweave_bridge.catalog import Catalog, loosened
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.declarations.text import one_line
from toolweave_bridge.discovery.lookups import Group, LookupFailed, SearchOptions, Text, find_group, search
from toolweave_bridge.discovery.overview import overview
from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import Tool

_WHOLE_NAMESPACE_CHARACTERS = 6000
_INSTRUCTIONS_CHARACTERS = 1500
_NAMESAKES, _HITS, _DECLARED_HITS = 5, 6, 2

# For each catalog, the identifiers that each loose spelling may mean.
_spelling_indexes: WeakKeyDictionary[Catalog, dict[str, list[str]]] = WeakKeyDictionary()


class Query(SearchOptions):
    query: Text | None = None


async def api(toolbox: Toolbox, subjects: Sequence[str | Query]) -> str:
    parts = []
    for subject in subjects or [Query()]:
        await asyncio.sleep(0)
        try:
            parts.append(
                await (_by_text(toolbox, subject) if isinstance(subject, str) else _by_query(toolbox, subject))
            )
        except LookupFailed as failure:
            parts.append(_remark(str(failure)))
    return "\n\n".join(parts)


async def _by_text(toolbox: Toolbox, text: str) -> str:
    if group := await find_group(toolbox, text):
        return await sliced(_whole, group) or _names_only(group)
    await toolbox.find(text)
    if not (named := await _named(toolbox.catalog, text)):
        await toolbox.wait_for_tools()
        named = await _named(toolbox.catalog, text)
    if 0 < len(named) <= _NAMESAKES:
        return await sliced(declare_tools, named)
    return await _by_query(toolbox, Query(query=text))


async def _by_query(toolbox: Toolbox, asked: Query) -> str:
    if asked.namespace is not None:
        if not (group := await find_group(toolbox, asked.namespace)):
            raise LookupFailed(f"There is no namespace {asked.namespace!r}. api() lists them.")
        if shown := await sliced(_whole, group) or (not asked.query and _names_only(group)):
            return shown
    if not asked.query:
        await toolbox.wait_for_tools()
        loose = [name for name, tool in toolbox.catalog.tools.items() if not tool.namespace]
        return (
            "\n".join(map(_remark, overview(toolbox) + [f"Tools: {', '.join(loose)}"] * bool(loose))) or "// No tools"
        )
    hits = list((await search(toolbox, asked.query, asked.limit or _HITS, asked.namespace)).items())
    best = dict(hits[:_DECLARED_HITS])
    lines = [await sliced(declare_tools, best, ranked=True) if best else _remark(f"Nothing matches {asked.query!r}")]
    lines += [_remark(f"{name}: {_first_sentence(tool.description)}") for name, tool in hits[_DECLARED_HITS:]]
    missing = [source.namespace.name for source in toolbox.sources if not source.tools and source.state != "connected"]
    if missing and asked.namespace is None:
        lines.append(_remark(f"Not connected, so not searched: {', '.join(missing)}"))
    return "\n".join(lines)


async def _named(catalog: Catalog, text: str) -> dict[str, Tool]:
    if catalog not in _spelling_indexes:
        _spelling_indexes[catalog] = await sliced(_index_spellings, catalog)
    return {name: catalog.tools[name] for name in _spelling_indexes[catalog].get(loosened(text), ())}


def _index_spellings(catalog: Catalog) -> dict[str, list[str]]:
    index = defaultdict(list)
    for identifier, tool in catalog.tools.items():
        checkpoint()
        for spelling in _spellings(identifier, tool):
            index[spelling].append(identifier)
    return index


def _spellings(identifier: str, tool: Tool) -> set[str]:
    namespace = loosened(tool.namespace.name) if tool.namespace else ""
    short = loosened(identifier).removeprefix(namespace)
    return {loosened(identifier), loosened(tool.name), short, namespace + short, namespace.removeprefix("mcp") + short}


def _whole(group: Group) -> str | None:
    # No declaration is shorter than this, so a long list need not be rendered to be found too long.
    if sum(len(name) + 30 for name in group.tools) > _WHOLE_NAMESPACE_CHARACTERS:
        return None
    declared = declare_tools(_briefly(group.tools))
    return "\n".join([*_guidance(group), declared]) if len(declared) <= _WHOLE_NAMESPACE_CHARACTERS else None


def _names_only(group: Group) -> str:
    name = group.namespace.name
    names = ", ".join(identifier.removeprefix(f"{name}__") for identifier in group.tools)
    hint = f'Ask for some by name, or api({{namespace: "{name}", query: "..."}}).'
    return "\n".join([_remark(f"{name} has {len(group.tools)} tools: {names}"), _remark(hint), *_guidance(group)])


def _guidance(group: Group) -> list[str]:
    if len(group.instructions) > _INSTRUCTIONS_CHARACTERS:
        return [_remark(f'describeNamespace("{group.namespace.name}") gives the server\'s instructions.')]
    return [_remark(line) for line in group.instructions.splitlines() if line.strip()]


def _briefly(tools: Mapping[str, Tool]) -> dict[str, Tool]:
    return {name: replace(tool, description=_first_sentence(tool.description)) for name, tool in tools.items()}


def _first_sentence(description: str) -> str:
    whole = description.strip()
    first = re.split(r"(?<=[.!?])\s|(?<=。)|\n", whole[:200], maxsplit=1)[0]
    return first if first == whole else f"{first}…"


def _remark(text: str) -> str:
    return f"// {one_line(text)}"
