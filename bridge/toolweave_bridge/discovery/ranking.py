"""Ranking a catalog's tools for a query."""

import asyncio
import heapq
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from toolweave_bridge.catalog import Catalog, loosened
from toolweave_bridge.discovery.lexical import LexicalIndex
from toolweave_bridge.discovery.terms import Fields, fields_of
from toolweave_bridge.tools.tool import Tool

Scorer = Callable[[str], Sequence[float]]

_SEMANTIC_SHARE = 0.65


class Embedder(Protocol):
    def scorer(self, documents: Sequence[Fields]) -> Scorer: ...


class _Index:
    """Built at its first search, in the thread that makes it."""

    def __init__(self, tools: Mapping[str, Tool], embedder: Embedder | None) -> None:
        self._tools, self._embedder = tools, embedder
        self._scorers: list[tuple[float, Scorer]] = []
        self._loose_names: list[tuple[str, str]] = []
        self._building = threading.Lock()

    def rank(self, query: str, limit: int, among: Collection[str]) -> list[str]:
        with self._building:
            if not self._scorers:
                self._build()
        # A tool's own name always finds it first.
        totals = [2.0 * (loosened(query) in names) for names in self._loose_names]
        for share, scorer in self._scorers:
            scores = scorer(query)
            if (best := max(scores)) > 0:
                totals = [total + share * score / best for total, score in zip(totals, scores, strict=True)]
        scored = {name: total for name, total in zip(self._tools, totals, strict=True) if total > 0 and name in among}
        return heapq.nlargest(limit, scored, key=scored.__getitem__)

    def _build(self) -> None:
        documents = [fields_of(tool) for tool in self._tools.values()]
        self._loose_names = [(loosened(name), loosened(d.name)) for name, d in zip(self._tools, documents, strict=True)]
        semantic = [(_SEMANTIC_SHARE, self._embedder.scorer(documents))] if self._embedder else []
        self._scorers = [(1 - _SEMANTIC_SHARE, LexicalIndex(documents).scores), *semantic]


_indexes: WeakKeyDictionary[Catalog, _Index] = WeakKeyDictionary()


async def rank(
    catalog: Catalog, embedder: Embedder | None, query: str, limit: int, among: Collection[str] | None = None
) -> dict[str, Tool]:
    """Give the best first, by identifier."""
    if not (catalog.tools and loosened(query)):
        return {}
    if catalog not in _indexes:
        _indexes[catalog] = _Index(catalog.tools, embedder)
    names = await asyncio.to_thread(_indexes[catalog].rank, query, limit, catalog.tools if among is None else among)
    return {name: catalog.tools[name] for name in names}
