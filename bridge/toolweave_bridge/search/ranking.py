"""Ranking a catalog's tools for a query: by their words, and by their meaning if there is an `Embedder`."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from heapq import nlargest
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from toolweave_bridge.catalog import API_PREFIX, Catalog, normalize_name
from toolweave_bridge.search.intent import Intents
from toolweave_bridge.search.terms import Fields, fields_of, query_terms, terms
from toolweave_bridge.slicing import checkpoint, sliced_once
from toolweave_bridge.tools.tool import Tool

# The weight of each field, in the order of `Fields`.
_FIELD_WEIGHTS = (2.0, 1.0, 1.0, 0.3, 0.2, 0.4, 0.2)
# BM25's k1 and b.
_SATURATION, _LENGTH_SHARE = 1.2, 0.75

Scorer = Callable[[str], Sequence[float]]

_SEMANTIC_SHARE = 0.65
# What is left of an operation's score if the query has no word of its summary.
_UNCOVERED_SHARE = 0.5


class Match(NamedTuple):
    """A tool that a search found. Its score compares only with others of the same search."""

    identifier: str
    tool: Tool
    score: float


class LexicalIndex:
    """Scores tools by the terms that they share with a query, with BM25F.

    A term counts for more in a tool's name than in its description, and for least in its parameters.
    """

    def __init__(self, documents: Sequence[Fields]) -> None:
        self._count = len(documents)
        # The garbage collector passes over a plain dict of numbers, and would visit each `defaultdict`.
        self._postings: dict[str, dict[int, float]] = {}
        for weight, texts in zip(_FIELD_WEIGHTS, zip(*documents, strict=True), strict=False):
            counted = {text: Counter(terms(text)) for text in set(texts)}
            average = sum(counted[text].total() for text in texts) / len(texts) or 1
            for number, text in enumerate(texts):
                share = weight / (1 - _LENGTH_SHARE + _LENGTH_SHARE * counted[text].total() / average)
                for term, count in counted[text].items():
                    posting = self._postings.setdefault(term, {})
                    posting[number] = posting.get(number, 0.0) + share * count

    def scores(self, query: str) -> list[float]:
        """Give a score for each document, in their order."""
        scores = [0.0] * self._count
        for choices in query_terms(query):
            checkpoint()
            for number, score in self._best_of(choices).items():
                scores[number] += score
        return scores

    def _best_of(self, choices: Mapping[str, float]) -> dict[int, float]:
        """Score the documents for one word. Each counts only its best match among the word's terms."""
        best: dict[int, float] = {}
        for term, weight in choices.items():
            posting = self._postings.get(term, {})
            rarity = math.log(1 + (self._count - len(posting) + 0.5) / (len(posting) + 0.5))
            for number, frequency in posting.items():
                best[number] = max(best.get(number, 0.0), weight * rarity * frequency / (_SATURATION + frequency))
        return best


class _Summaries:
    """Favours the operations of an API whose summaries say little more than the query.

    Hundreds of them share their few words, and only what else they say tells "Get an issue" from "Get an issue event".
    """

    def __init__(self, identifiers: Iterable[str], documents: Sequence[Fields]) -> None:
        self._terms = {
            number: found
            for number, (identifier, fields) in enumerate(zip(identifiers, documents, strict=True))
            if identifier.startswith(API_PREFIX) and (found := frozenset(terms(fields.summary)))
        }

    def weigh(self, scores: list[float], query: str) -> None:
        if not self._terms:
            return
        sought = {term: weight for choices in query_terms(query) for term, weight in choices.items()}
        for number, found in self._terms.items():
            checkpoint()
            covered = sum(sought.get(term, 0.0) for term in found) / len(found)
            scores[number] *= _UNCOVERED_SHARE + covered


class Embedder(Protocol):
    """A model that compares texts by their meaning."""

    def scorer(self, documents: Sequence[Fields]) -> Scorer:
        """Index the documents, and give a function from a query to a score for each."""


class _Index:
    """Ranks the tools of one catalog. Among thousands it takes seconds to build."""

    def __init__(self, tools: Mapping[str, Tool], embedder: Embedder | None) -> None:
        documents = [fields_of(tool) for tool in tools.values()]
        self._tools, self._intents = tools, Intents(documents)
        self._summaries = _Summaries(tools, documents)
        self._normal_names = [_normal_names(name, fields) for name, fields in zip(tools, documents, strict=True)]
        self._scorers: list[tuple[float, Scorer]] = [(1 - _SEMANTIC_SHARE, LexicalIndex(documents).scores)]
        if embedder:
            self._scorers.append((_SEMANTIC_SHARE, embedder.scorer(documents)))

    def rank(self, query: str, limit: int, among: Collection[str]) -> list[Match]:
        totals = [0.0] * len(self._tools)
        for share, scorer in self._scorers:
            scores = scorer(query)
            checkpoint()
            if (best := max(scores)) > 0:
                totals = [total + share * score / best for total, score in zip(totals, scores, strict=True)]
        self._intents.demote(totals, query)
        self._summaries.weigh(totals, query)
        # A tool's own name always finds it first.
        name_sought = normalize_name(query)
        totals = [total + 2 * (name_sought in names) for total, names in zip(totals, self._normal_names, strict=True)]
        scored = {name: total for name, total in zip(self._tools, totals, strict=True) if total > 0 and name in among}
        return [
            Match(name, self._tools[name], scored[name]) for name in nlargest(limit, scored, key=scored.__getitem__)
        ]


def _normal_names(identifier: str, fields: Fields) -> tuple[str, ...]:
    """Give a tool's names: with its namespace, without it, and without a second one, as in `mcp__git__git_log`."""
    own = normalize_name(fields.name)
    return normalize_name(identifier), own, own.removeprefix(normalize_name(fields.namespace))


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
) -> list[Match]:
    """Give the tools that best match a query, best first. `among` narrows the choice."""
    if not (catalog.tools and normalize_name(query)):
        return []
    index = await _index_of(catalog, embedder)
    return await sliced_once(index.rank, query, limit, catalog.tools if among is None else among)
