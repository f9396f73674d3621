"""Whether a value stands whole in what a user wrote, and not inside a longer word, number, address or URL."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from toolweave_bridge.decisions import Scalar
from toolweave_bridge.policy.links import link_spans, with_lower_host
from toolweave_bridge.slicing import checkpoint

# Any other mark may be part of an address, a path or a password.
_SEPARATORS = r"\s,;()\[\]{}<>\"`“”„«»—\u3001\u3002\u3008-\u3011\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f"
# Chinese and Japanese have no spaces, so a change of script ends a word.
_UNSPACED = r"\u3040-\u30ff\u4e00-\u9fff"
_WORD = re.compile(rf"(?:[^{_SEPARATORS}{_UNSPACED}]++|(?<=\d)[,\xa0\u2009\u202f](?=\d))++|[{_UNSPACED}]++")
_BEFORE_WORD, _AFTER_WORD = "'‘*#@$€£¥", ".:!?'’*%…€"  # noqa: RUF001
_POSSESSIVES = ("'s", "’s")  # noqa: RUF001
_SPACED_NUMBER = re.compile(r"(?<![\w.,-])\d{1,3}(?: \d{3})++(?!\d)")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")


class _Index(NamedTuple):
    # For each place between two characters, 1 if it is inside a word or link.
    is_inside: bytearray
    # The whole words and links, with their hosts in lower case.
    words: set[str]
    numbers: set[Decimal]


class Words:
    """One text of a user. It is indexed when a value might be in it."""

    def __init__(self, text: str) -> None:
        self.text, self._lower = text, text.lower()
        self._index: _Index | None = None

    def hold(self, value: Scalar) -> bool:
        """Say whether a value stands whole here. A number does however many zeros follow its point."""
        if not isinstance(value, str):
            return Decimal(str(value)) in self._indexed().numbers
        if not ((value in self.text or value.lower() in self._lower) and re.search(r"[^\W_]", value)):
            return False
        is_inside, words, _ = self._indexed()
        if with_lower_host(value) in words:
            return True
        if _has_sentence_around_it(value):
            return False
        start = -1
        while (start := self.text.find(value, start + 1)) >= 0:
            checkpoint()
            if not (is_inside[start] or is_inside[start + len(value)]):
                return True
        return False

    def _indexed(self) -> _Index:
        if not self._index:
            text, spans = self.text, list(_spans_in(self.text))
            is_inside, words, numbers = bytearray(len(text) + 1), set(), set()
            for start, end in spans:
                checkpoint()
                is_inside[start + 1 : end] = b"\1" * (end - start - 1)
            for start, end in spans:
                checkpoint()
                if not (is_inside[start] or is_inside[end]):
                    words.add(with_lower_host(word := text[start:end]))
                    if _NUMBER.fullmatch(word):
                        numbers.add(Decimal(word))
            self._index = _Index(is_inside, words, numbers)
        return self._index


def _has_sentence_around_it(value: str) -> bool:
    """Say whether a value has taken marks from its sentence. A password may end in `!`, but an address does not."""
    if value != value.strip().strip(",;"):
        return True
    return len(value.split(maxsplit=1)) == 1 and ("." in value.strip(".") or "://" in value)


def _spans_in(text: str) -> Iterator[tuple[int, int]]:
    """Give where each word, link and number starts and ends. They may overlap."""
    yield from link_spans(text)
    yield from (number.span() for number in _SPACED_NUMBER.finditer(text))
    for found in _WORD.finditer(text):
        checkpoint()
        start = found.end() - len(word := found[0].lstrip(_BEFORE_WORD))
        word = word.rstrip(_AFTER_WORD)
        if size := len(word) - (2 if word.endswith(_POSSESSIVES) else 0):
            yield start, start + size
