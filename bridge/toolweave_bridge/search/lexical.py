"""BM25F: a term counts for more in a tool's name than in its description, and for least in its parameters."""

import math
from collections import Counter
from collections.abc import Sequence

from toolweave_bridge.search.terms import Fields, query_terms, terms
from toolweave_bridge.slicing import checkpoint

# The weight of each field, in the order of `Fields`.
_FIELD_WEIGHTS = (2.0, 1.0, 1.0, 0.3, 0.2)
# BM25's k1 and b.
_SATURATION, _LENGTH_SHARE = 1.2, 0.75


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
        for term in query_terms(query):
            checkpoint()
            posting = self._postings.get(term, {})
            rarity = math.log(1 + (self._count - len(posting) + 0.5) / (len(posting) + 0.5))
            for number, frequency in posting.items():
                scores[number] += rarity * frequency / (_SATURATION + frequency)
        return scores
