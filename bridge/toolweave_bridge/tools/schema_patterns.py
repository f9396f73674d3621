"""Match a text against another program's pattern, without knowing in which language that program reads it.

JavaScript and Python agree on most patterns and most texts. Where they may not, and where matching could take long,
the text passes.
"""

import re
from functools import lru_cache
from typing import NamedTuple

import jsonschema_rs

# A match cannot be interrupted, so these bound its time. One that looks around or back is not linear in the text.
_LONGEST_PATTERN, _LONGEST_TEXT, _LONGEST_BACKTRACKED_TEXT = 2000, 4000, 256
_OPTIONS = jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000, size_limit=1 << 18, dfa_size_limit=1 << 18)

_ESCAPE = r"\\(?:[pPu]\{[\w=]*\}|.)"
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]?|\(\?P=\w+\)|\(\?P<|\{{(?:\d+,?\d*|,\d+)\}}|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_RESPELLED = {r"\Z": "$", r"\z": "$", r"\A": "^", "(?P<": "(?<", "[^]": r"[\s\S]", "{": r"\{", "}": r"\}", "]": r"\]"}
_SHORTHANDS = (r"\d", r"\D", r"\w", r"\W", r"\s", r"\S")
# A class that is empty, nested or an intersection in one language is a list of characters in another.
_UNCLEAR_CLASS = re.compile(r"^\[\]$|\[:|&&")
_BACKTRACKS = re.compile(r"\(\?<?[=!>(]|\\[1-9kbBKG]|[*+?}]\+")
# Whether `\w` takes "é" depends on the language, and so does whether `.` takes a carriage return.
_READS_UNICODE = re.compile(r"\\[dDwWsSbB]|\(\?[a-z]*i")
_UNCLEAR_FOR_SHORTHANDS = re.compile(r"[^\x00-\x1b -~]")
_UNCLEAR_FOR_ALL = re.compile("[\r\u2028\u2029\U00010000-\U0010ffff]")


class _Pattern(NamedTuple):
    """A pattern as the validator spells it, and what its result depends on."""

    text: str
    compiled: jsonschema_rs.Validator
    backtracks: bool
    reads_unicode: bool


def may_match(pattern: str, text: str) -> bool:
    """Say whether a text matches a pattern, or might where the pattern came from."""
    known = _read(pattern) if len(pattern) <= _LONGEST_PATTERN else None
    if not known or len(text) > (_LONGEST_BACKTRACKED_TEXT if known.backtracks else _LONGEST_TEXT):
        return True
    if _UNCLEAR_FOR_ALL.search(text) or (known.reads_unicode and _UNCLEAR_FOR_SHORTHANDS.search(text)):
        return True
    # In Python, `$` also matches before a last line break.
    return any(not _is_refused(known.compiled, one) for one in {text, text.removesuffix("\n")})


def exact_spelling(pattern: str) -> str | None:
    """Spell a pattern for the validator, if every language reads it alike and it matches in linear time."""
    known = _read(pattern) if len(pattern) <= _LONGEST_PATTERN else None
    return known.text if known and not (known.backtracks or known.reads_unicode) else None


def _is_refused(compiled: jsonschema_rs.Validator, text: str) -> bool:
    """Say whether matching failed, and did not just give up."""
    faults = compiled.iter_errors(text)
    return any(isinstance(fault.kind, jsonschema_rs.ValidationErrorKind.Pattern) for fault in faults)


@lru_cache(maxsize=512)
def _read(pattern: str) -> _Pattern | None:
    try:
        text = "".join(map(_respelled, _TOKEN.findall(pattern)))
        compiled = jsonschema_rs.Draft202012Validator({"pattern": text}, pattern_options=_OPTIONS)
    except ValueError:
        return None
    return _Pattern(text, compiled, bool(_BACKTRACKS.search(text)), bool(_READS_UNICODE.search(text)))


def _respelled(token: str) -> str:
    """Spell one piece of a pattern as the validator takes it. Raise `ValueError` if its meaning is unclear."""
    if token in _RESPELLED:
        return _RESPELLED[token]
    if token.startswith("(?P="):
        return rf"\k<{token[4:-1]}>"
    if token.startswith("{,"):
        return "{0" + token[1:]
    if token.startswith("["):
        return _respelled_class(token)
    # Escaped, these are the edges of a word to the validator alone.
    return token[1] if token in (r"\<", r"\>") else token


def _respelled_class(token: str) -> str:
    if _UNCLEAR_CLASS.search(token) or not token.endswith("]"):
        raise ValueError("the class has several readings")
    pieces = _CLASS_TOKEN.findall(token)
    for at, piece in enumerate(pieces):
        # No range begins or ends at `\w`, so JavaScript reads the hyphen in `[\w-.]` as itself.
        if piece == "-" and (pieces[at - 1] in _SHORTHANDS or pieces[at + 1] in _SHORTHANDS):
            pieces[at] = r"\-"
        elif piece in (r"\<", r"\>"):
            pieces[at] = piece[1]
    return "".join(pieces)
