"""Ranking a catalog's tools for a query: by their words, and by their meaning if there is an `Embedder`."""

import asyncio
import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol
from weakref import WeakKeyDictionary

from toolweave_bridge.catalog import Catalog, loosened
from toolweave_bridge.search.lexical import LexicalIndex
from toolweave_bridge.search.terms import Fields, fields_of
from toolweave_bridge.slicing import checkpoint, sliced_once
from toolweave_bridge.tools.tool import Tool

Scorer = Callable[[str], Sequence[float]]

_SEMANTIC_SHARE = 0.65


class Embedder(Protocol):
    """A model that compares texts by their meaning."""

    def scorer(self, documents: Sequence[Fields]) -> Scorer:
        """Index the documents, and give a function from a query to a score for each."""


class _Index:
    """Ranks the tools of one catalog. Among thousands it takes seconds to build."""

    def __init__(self, tools: Mapping[str, Tool], embedder: Embedder | None) -> None:
        documents = [fields_of(tool) for tool in tools.values()]
        self._tools = tools
        self._loose_names = [(loosened(name), loosened(d.name)) for name, d in zip(tools, documents, strict=True)]
        self._scorers: list[tuple[float, Scorer]] = [(1 - _SEMANTIC_SHARE, LexicalIndex(documents).scores)]
        if embedder:
            self._scorers.append((_SEMANTIC_SHARE, embedder.scorer(documents)))

    def rank(self, query: str, limit: int, among: Collection[str]) -> list[str]:
        # A tool's own name always finds it first.
        name_sought = loosened(query)
        totals = [2.0 if name_sought in names else 0.0 for names in self._loose_names]
        for share, scorer in self._scorers:
            scores = scorer(query)
            checkpoint()
            if (best := max(scores)) > 0:
                totals = [total + share * score / best for total, score in zip(totals, scores, strict=True)]
        scored = {name: total for name, total in zip(self._tools, totals, strict=True) if total > 0 and name in among}
        return heapq.nlargest(limit, scored, key=scored.__getitem__)


_indexes: WeakKeyDictionary[Catalog, Future[_Index]] = WeakKeyDictionary()


async def _index_of(catalog: Catalog, embedder: Embedder | None) -> _Index:
    """Give the catalog's index. One thread builds it for all, and goes on when the run that asked has ended."""
    building = _indexes.get(catalog)
    if not building or (building.done() and building.exception()):
        builder = ThreadPoolExecutor(1, "toolweave-index")
        building = _indexes[catalog] = builder.submit(_Index, catalog.tools, embedder)
        builder.shutdown(wait=False)
    return building.result() if building.done() else await asyncio.shield(asyncio.wrap_future(building))


async def rank(
    catalog: Catalog, embedder: Embedder | None, query: str, limit: int, among: Collection[str] | None = None
) -> dict[str, Tool]:
    """Give the tools that best match a query, by identifier and best first. `among` narrows the choice."""
    if not (catalog.tools and loosened(query)):
        return {}
    index = await _index_of(catalog, embedder)
    names = await sliced_once(index.rank, query, limit, catalog.tools if among is None else among)
    return {name: catalog.tools[name] for name in names}
