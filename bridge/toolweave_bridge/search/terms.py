"""From a tool or a query to the terms that are compared."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

from toolweave_bridge.catalog import without_prefix
from toolweave_bridge.declarations.text import first_sentence
from toolweave_bridge.search.synonyms import synonyms
from toolweave_bridge.tools.tool import Tool

# How much is read of each field, and of a query.
_MAX_CHARACTERS = 4000
_SCHEMA_DEPTH = 4

# Japanese, Chinese and Korean characters.
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Such ranges take milliseconds to compile, so that waits for the first search.
_RUNS = rf"[{_UNSPACED}]+|[^\W\d_{_UNSPACED}]+|\d+"
_CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+", "a an and are as at be by for from in into is it its like of on or such that the their this to with"
    )
)
# These make a question of a query. A tool may still have one in its name, so they count a little.
_FILLERS = frozenset(
    re.findall(r"\w+", "about another can do does have how i me my out s some something there we what which you")
)
_FILLER_WEIGHT, _SYNONYM_WEIGHT = 0.2, 0.7
# A query with more terms than this brings its own alternatives, so its synonyms count for less.
_SHORT_QUERY_TERMS = 4


class Fields(NamedTuple):
    """The texts of a tool that a search looks at."""

    name: str
    description: str
    namespace: str
    namespace_description: str
    parameters: str
    # The description's first sentence, which says what the tool is for. The rest is mostly about its options.
    summary: str
    results: str


def fields_of(tool: Tool) -> Fields:
    namespace, about = (tool.namespace.name, tool.namespace.description) if tool.namespace else ("", "")
    name = tool.name.removeprefix(f"{namespace}__")
    parameters = " ".join(_parameter_texts(tool.input_schema, _SCHEMA_DEPTH))
    results = " ".join(_parameter_texts(tool.output_schema, 1))
    summary = first_sentence(str(tool.description))
    texts = name, tool.description, without_prefix(namespace), about, parameters, summary, results
    return Fields(*(str(text)[:_MAX_CHARACTERS] for text in texts))


def words(text: str) -> list[str]:
    """Split a text into words. Identifiers are split too: `getHTTPStatus` and `get_http_status` have three each."""
    runs = re.findall(_RUNS, unicodedata.normalize("NFKC", text[:_MAX_CHARACTERS]))
    return [word for run in runs for word in _CAMEL_CASE_BREAK.split(run)]


def terms(text: str) -> list[str]:
    """Give the terms under which a text is indexed."""
    found = [term for word in words(text) for term in _terms_of(word)]
    # `GitHub` also matches `github`.
    return found + [term for word in re.findall(r"\b[A-Z][a-z]+[A-Z][a-z]+\b", text) for term in _terms_of(word)]


def query_terms(query: str) -> list[dict[str, float]]:
    """Give the terms that may match each of a query's words, with their weights: its own, and those of its synonyms.

    Neighbours are also tried as one word, since names run them together: `hacker news` finds `hackernews`.
    """
    joined = (term for first, second in pairwise(words(query)) for term in _terms_of(first + second))
    own = dict.fromkeys([*terms(query), *joined])
    weight = _SYNONYM_WEIGHT * _SHORT_QUERY_TERMS / max(_SHORT_QUERY_TERMS, len(terms(query)))
    choices, taken = [], set(own)
    for term in own:
        # Each term stands for one word, or a tool would be paid twice for it.
        others = [other for other in _synonyms_by_term().get(term, ()) if other not in taken]
        taken.update(others)
        choices.append({term: _FILLER_WEIGHT if term in _FILLERS else 1.0} | dict.fromkeys(others, weight))
    return choices


@cache
def _synonyms_by_term() -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for sought, used in synonyms():
        table.setdefault(_terms_of(sought)[0], []).extend(_terms_of(used))
    return table


@lru_cache(maxsize=1 << 15)
def _terms_of(word: str) -> tuple[str, ...]:
    """Give a word's stem, nothing for a stop word, or pairs of characters for a language written without spaces."""
    if re.match(f"[{_UNSPACED}]", word):
        return tuple(word[at : at + 2] for at in range(max(len(word) - 1, 1)))
    if word.casefold() in _STOP_WORDS:
        return ()
    # Not `snowballstemmer.stemmer`, which is PyStemmer of any version where that is installed.
    from snowballstemmer.english_stemmer import EnglishStemmer

    # A new one each time, since threads may not share one.
    return (EnglishStemmer().stemWord(word.casefold()),)


def _parameter_texts(schema: object, depth: int) -> Iterator[str]:
    """Give the name, description and choices of each parameter, down to `depth` levels."""
    members = schema.get("properties") if isinstance(schema, Mapping) and depth else None
    if not isinstance(members, Mapping):
        return
    for name, member in members.items():
        yield str(name)
        if isinstance(member, Mapping):
            yield f"{member.get('description', '')} {member.get('enum') or ''}"
            yield from _parameter_texts(member, depth - 1)
