"""Finding the links in a text, and the host name in a link or address.

Programs differ in what they link. Where they do, this finds more links and longer ones, since a link that is missed or
cut short could pass for a known one.
"""

import html
import re
import string
import unicodedata
from collections.abc import Iterator
from functools import cache

from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.slicing import checkpoint

# A pattern is searched for in one go, with no turn for the event loop.
_MAX_TEXT, _MAX_WORD = 1 << 22, 1 << 16

# These end a link in running text.
_WORD = re.compile(r"[^ \t\r\n<]+")
_MAY_HOLD_LINK = re.compile(r"[.:/\\]")
# These end it in HTML, JSON and Markdown, and so does any other kind of space.
_CUT = re.compile(r'"(?![\w%])|[>\s]|\]\(')
# Markup says itself where a link ends, and may have spaces and brackets in it.
_MARKED_UP = re.compile(
    r"""\][(:] [ \t\r\n]*+ (?: < ({start} (?:[^<>\\]++|\\.)*+)
                             | ({start} (?:[^ \t\r\n()\\]++|\\.|\([^ \t\r\n()]*+\))*+ (?:\([^ \t\r\n]*+)?) )
      | < ([a-z][a-z0-9+.-]{{1,31}}+: [^ \t\r\n<>]++) >
      | (?:href|src) \s*+=\s*+ (?: "({start} [^"]*+) | '({start} [^']*+) )
    """.format(start=r"(?=\s*+(?:[a-z][a-z0-9+.-]{0,30}+:|[/\\]{2}))"),
    re.IGNORECASE | re.VERBOSE,
)
_LABEL = r"[^\x00-,./:-@\[-^`{-\xbf\u2010-\u205e\u3001-\u3011\uff01-\uff0f\uff1a-\uff1f]"
# A link that runs to the end of its word begins in one of these ways.
_OPENING = (
    r"[a-z][a-z0-9+]{0,30}://|(?<![a-z])(?:https?|ftp|mailto|tel|sms|javascript):|(?<![a-z])data:(?=\w{1,20}/)"
    r"|(?<![\w/\\])(?://|\\\\)(?=[\w%\[])|(?<![a-z0-9.@-])www\."
)
_URL = re.compile(_OPENING, re.IGNORECASE)
_DOTTED_NAME = re.compile(rf"(?<!{_LABEL}){_LABEL}++(?:\.{_LABEL}++)++")
_ADDRESS = re.compile(rf"(?<![\w.+-])[\w.+-]++@{_LABEL}++(?:\.{_LABEL}++)++(?!(?::\d++)?[/?#]\S)")
_PORT = re.compile(r"(?::\d{1,5})?")
_IPV4 = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}")
_LEADING_LETTERS = re.compile(r"[a-z]*+(?![0-9])")
_TRAILING = frozenset(".,;:!?'\"*_~`|>’”»…。、，；：！？）」』】")  # noqa: RUF001
_OPENERS = {")": "(", "]": "[", "}": "{"}
# What Markdown or HTML would turn into a part of a link.
_ESCAPE = re.compile(r"&#x?[0-9a-f]{1,32};?|&(?:colon|period|sol|bsol|commat);|\\(?=[.:/])", re.IGNORECASE)
_MAY_BE_INVISIBLE = re.compile(r"[^\w\x00-\x7f]")
_HOST_IN_WORD = re.compile(
    r"(?:(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*+://)?(?P<user>[^\s/?#@\\]*+@)?)(?P<host>[^\s:/?#@\\]++)(?:[:/?#]\S*+)?"
)
_LOWER_ASCII = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
# Reserved for private networks and for documents, so they are not in the registry.
_SPECIAL_DOMAINS = ("example", "internal", "invalid", "local", "localhost", "onion", "test")


def links(text: str) -> list[str]:
    """List each URL or host name that a chat or mail program would make a link of, once. An address is neither."""
    if len(text) > _MAX_TEXT:
        raise Unevaluable(f"`links` takes at most {_MAX_TEXT:,} characters")
    forms = dict.fromkeys([text, _as_rendered(text)])
    return list(dict.fromkeys(form[start:end] for form in forms for start, end in sorted(_link_spans(form))))


def _link_spans(text: str) -> Iterator[tuple[int, int]]:
    """Give where each link starts and ends. One in markup may be given twice, with different ends."""
    for marked_up in _MARKED_UP.finditer(text):
        checkpoint()
        yield marked_up.span(marked_up.lastindex or 0)
    for word in _WORD.finditer(text):
        checkpoint()
        if _MAY_HOLD_LINK.search(word[0]):
            yield from ((word.start() + start, word.start() + end) for start, end in _spans_in_word(word[0]))


def with_lower_host(value: str) -> str:
    """Give a URL, address or host name with its host in lower case, and any other text as it is.

    Only ASCII letters change, since others have look-alikes that share their lower case.
    """
    if value.islower() or ("." not in value and ":" not in value) or not (parts := _HOST_IN_WORD.fullmatch(value)):
        return value
    host = parts["host"]
    if not (parts["scheme"] or ("." in host and (parts["user"] or _is_host(host)))):
        return value
    return value[: parts.start("host")] + host.translate(_LOWER_ASCII) + value[parts.end("host") :]


def _spans_in_word(word: str) -> Iterator[tuple[int, int]]:
    """Find the links in each piece of a word: the host names, up to the first URL, which takes the rest."""
    if len(word) > _MAX_WORD:
        yield 0, len(word)
        return
    start, last_at_sign = 0, word.rfind("@")
    while start < len(word):
        checkpoint()
        cut = _CUT.search(word, start)
        end, following = cut.span() if cut else (len(word), len(word))
        url = _URL.search(word, start, end)
        for first, last, has_path in _hosts_in(word, start, end):
            if url and last > url.start():
                break
            yield first, end_before_punctuation(word, first, end if has_path else last)
            if has_path:
                url = None
                break
        if url:
            # What stands before an @ is only a user's name, however much it looks like a whole link.
            if last_at_sign >= end:
                end = following = len(word)
            if (last := end_before_punctuation(word, url.start(), end)) > url.end():
                yield url.start(), last
        start = following


def _hosts_in(word: str, start: int, end: int) -> Iterator[tuple[int, int, bool]]:
    """Give where each host name starts, where its port ends, and whether a path follows. Addresses are passed over."""
    addresses = _ADDRESS.finditer(word, start, end)
    address = next(addresses, None)
    for name in _DOTTED_NAME.finditer(word, start, end):
        checkpoint()
        while address and address.end() < name.end():
            address = next(addresses, None)
        if _is_host(name[0]) and not (address and address.start() <= name.start()):
            last = _end_of(_PORT, word, name.end())
            yield name.end() - len(name[0].lstrip("_-")), last, word.startswith(("/", "?", "#"), last, end)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _is_host(name: str) -> bool:
    """Say whether a dotted name is an IP address, or ends in a top-level domain."""
    _, *labels = name.lower().split(".")
    last, domains = labels[-1], _top_level_domains()
    return (
        last in domains
        or last[: _end_of(_LEADING_LETTERS, last, 0)] in domains
        or last.startswith("xn--")
        # The next sentence may follow with no space.
        or not {"com", "net", "org"}.isdisjoint(labels)
        or bool(_IPV4.fullmatch(name))
    )


def end_before_punctuation(word: str, start: int, end: int) -> int:
    """Give where a link ends, less the punctuation of its sentence and the brackets that it did not open."""
    unopened = {
        shut: word.count(shut, start, end) - word.count(opener, start, end) for shut, opener in _OPENERS.items()
    }
    while end > start and ((last := word[end - 1]) in _TRAILING or unopened.get(last, 0) > 0):
        checkpoint()
        if last in unopened:
            unopened[last] -= 1
        end -= 1
    return end


def _as_rendered(text: str) -> str:
    """Give a text without the escapes and invisible characters that could hide a link."""

    def unescaped(escape: re.Match[str]) -> str:
        checkpoint()
        return "" if escape[0] == "\\" else html.unescape(escape[0])

    def if_visible(character: re.Match[str]) -> str:
        checkpoint()
        return "" if unicodedata.category(character[0]) == "Cf" else character[0]

    return _MAY_BE_INVISIBLE.sub(if_visible, _ESCAPE.sub(unescaped, text))


@cache
def _top_level_domains() -> frozenset[str]:
    from linkify_it.tlds import TLDS

    return frozenset((*TLDS, *_SPECIAL_DOMAINS))
