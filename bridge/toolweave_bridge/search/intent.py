"""Whether a tool does the kind of thing that a query asks for. Words alone rank `delete_x` as high as `get_x`."""

import re

from toolweave_bridge.search.terms import Fields, words

# What is left of a tool's score for each way in which it does not suit.
_UNSUITED_SHARE = 0.5

_ASKS_TO_READ = re.compile(r"(what|which|who|when|where|list|show|get|read|view|see|find|look|fetch|describe)\b")
_ASKS_TO_DELETE = re.compile(r"\b(delet|remov|eras|forg[eo]t|discard|drop|clear|clean|purg|rid\b)")
_WRITES = re.compile(r"(add|create|write|insert|set|update|edit|rename|move|copy|record|replace|delete|remove)s?\b")
_DELETES = re.compile(r"\b(delete|remove)\b")
_DEPRECATED = re.compile(r"\bDEPRECATED\b|^\W*[Dd]eprecated\b")


class Intents:
    """Knows which of a catalog's tools write, delete or are deprecated, by their own words."""

    def __init__(self, documents: list[Fields]) -> None:
        names = [_plain(fields.name) for fields in documents]
        self._deleting = [number for number, name in enumerate(names) if _DELETES.search(name)]
        self._deprecated = [number for number, fields in enumerate(documents) if _DEPRECATED.search(fields.description)]
        self._writing = [
            number
            for number, (name, fields) in enumerate(zip(names, documents, strict=True))
            if _WRITES.match(name) or _WRITES.match(fields.summary.casefold())
        ]

    def demote(self, scores: list[float], query: str) -> None:
        """Lower the scores of tools that are deprecated, that delete unasked, or that write for a query that reads."""
        plain = _plain(query)
        asks_to_delete = _ASKS_TO_DELETE.search(plain)
        deleting = () if asks_to_delete else self._deleting
        writing = self._writing if _ASKS_TO_READ.match(plain) and not asks_to_delete else ()
        for number in (*self._deprecated, *deleting, *writing):
            scores[number] *= _UNSUITED_SHARE


def _plain(text: str) -> str:
    return " ".join(words(text)).casefold()
