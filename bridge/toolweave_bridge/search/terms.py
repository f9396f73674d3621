"""From a tool or a query to the terms that are compared."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from toolweave_bridge.catalog import MCP_PREFIX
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


class Fields(NamedTuple):
    """The texts of a tool that a search looks at."""

    name: str
    description: str
    namespace: str
    namespace_description: str
    parameters: str


def fields_of(tool: Tool) -> Fields:
    namespace, about = (tool.namespace.name, tool.namespace.description) if tool.namespace else ("", "")
    name = tool.name.removeprefix(f"{namespace}__")
    parameters = " ".join(_parameter_texts(tool.input_schema, _SCHEMA_DEPTH))
    texts = name, tool.description, namespace.removeprefix(MCP_PREFIX), about, parameters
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


def query_terms(query: str) -> list[str]:
    """Give a query's terms, each once.

    Neighbours are also tried as one word, since names run them together: `hacker news` finds `hackernews`.
    """
    joined = (term for first, second in pairwise(words(query)) for term in _terms_of(first + second))
    return list(dict.fromkeys([*terms(query), *joined]))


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
