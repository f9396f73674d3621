"""Whether a value stands whole in what a user wrote, and not inside a longer word, number, address, path or URL."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from toolweave_bridge.decisions import Scalar
from toolweave_bridge.policy.links import end_before_punctuation, with_lower_host
from toolweave_bridge.slicing import checkpoint

# Thai, Japanese, Chinese and Korean put no space after a word, so a change of script ends one.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af"
_WORD = re.compile(
    # Any other mark may be part of an address or a password.
    rf"""(?: [^\s,;|()\[\]{{}}<>"`{_UNSPACED}]++
           | (?<=\d) [,\xa0\u2009\u202f] (?=\d)         # 1,500
           | (?<=\w) [(\[] \w*+ [)\]] (?=\.?\w)         # report(1).pdf
         )++
       | [{_UNSPACED}]++""",
    re.VERBOSE,
)
# A path or URL goes on over commas, brackets and changes of script. Markdown's `](` parts two of them.
_STRETCH = re.compile(r'(?:[^\s<>"`\]]++|\](?!\())++')
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]{0,30}://")
_SPACED_NUMBER = re.compile(r"(?<![\w.,-])\d{1,3}(?: \d{3}(?!\d))++")
# As in `to:bob@example.com` and `amount=5`.
_FIELD_NAME = re.compile(r"[A-Za-z]++(?::(?=[\w.+-]++@[\w.-]++\Z)|[:=](?=[\d.]++\Z))")
_BEFORE_WORD, _AFTER_WORD = "'*#@$", ".:!?'*%$"
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")
_FOREIGN_MARK = re.compile(r"[^\w\s\x00-\x7f]")


class _Index(NamedTuple):
    # For each place between two characters, 1 if it is inside a word, path or number.
    is_inside: bytearray
    # The whole words, with their hosts in lower case.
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
            plain = _FOREIGN_MARK.sub(_as_ascii_mark, self.text)
            spans = [*_word_spans(plain), *_path_spans(plain), *(one.span() for one in _SPACED_NUMBER.finditer(plain))]
            is_inside, words, numbers = bytearray(len(plain) + 1), set(), set()
            for start, end in spans:
                checkpoint()
                is_inside[start + 1 : end] = b"\1" * (end - start - 1)
            for start, end in spans:
                checkpoint()
                if not (is_inside[start] or is_inside[end]):
                    words.add(with_lower_host(word := self.text[start:end]))
                    if _NUMBER.fullmatch(word):
                        numbers.add(Decimal(word))
            self._index = _Index(is_inside, words, numbers)
        return self._index


def _has_sentence_around_it(value: str) -> bool:
    """Say whether a value has taken marks from its sentence. A password may end in `!`, but an address does not."""
    if value != value.strip().strip(",;"):
        return True
    is_dotted_word = len(value.split(maxsplit=1)) == 1 and ("." in value.strip(".") or "://" in value)
    return is_dotted_word and not (value[0].isalnum() and value[-1].isalnum())


def _as_ascii_mark(found: re.Match[str]) -> str:
    """Give the ASCII mark that plays the same part as another script's punctuation, a currency sign or an emoji."""
    checkpoint()
    mark, category = found[0], unicodedata.category(found[0])
    if mark in "\u2018\u2019":
        return "'"
    if category == "Sc":
        return "$"
    parts_words = category in ("Po", "Ps", "Pe", "Pi", "Pf", "So") or mark in "\u2014\ufe0f"
    return '"' if parts_words and unicodedata.normalize("NFKC", mark) not in ".@/\xb7" else mark


def _word_spans(text: str) -> Iterator[tuple[int, int]]:
    for found in _WORD.finditer(text):
        checkpoint()
        start = found.end() - len(word := found[0].lstrip(_BEFORE_WORD))
        word = word.rstrip(_AFTER_WORD).removesuffix("'s")
        if word.startswith("_") and word.endswith("_") and "@" in word:
            # Markdown's emphasis.
            start, word = start + 1, word[1:-1]
        if name := _FIELD_NAME.match(word):
            yield start, start + name.end() - 1
            start, word = start + name.end(), word[name.end() :]
        if word:
            yield start, start + len(word)


def _path_spans(text: str) -> Iterator[tuple[int, int]]:
    for found in _STRETCH.finditer(text):
        checkpoint()
        if "/" in (stretch := found[0]) or "\\" in stretch or re.search(r"\?\w", stretch):
            colon = stretch.find("://")
            scheme = _SCHEME.search(stretch, max(colon - 31, 0), colon + 3) if colon >= 0 else None
            start = scheme.start() if scheme else len(stretch) - len(stretch.lstrip("([{|" + _BEFORE_WORD))
            if (end := end_before_punctuation(stretch, start, len(stretch))) > start:
                yield found.start() + start, found.start() + end
