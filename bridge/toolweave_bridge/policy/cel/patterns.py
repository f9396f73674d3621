"""`matches`, which takes RE2's syntax, and time that is linear in the text."""

from functools import lru_cache

from toolweave_bridge.policy.cel.errors import Undecided, Unevaluable
from toolweave_bridge.policy.cel.text import as_bytes
from toolweave_bridge.regex.matching import Regex
from toolweave_bridge.regex.syntax import parse
from toolweave_bridge.slicing import checkpoint

# A computed pattern may be a script's. At worst a match takes a step for each of its states and each byte of the text.
_MAX_COMPUTED_LENGTH = 2048
_MAX_COMPUTED_STEPS = 2**28
_MAX_COMPUTED_SIZE, _MAX_LITERAL_SIZE = 100_000, 1_000_000


def matches_literal(text: str, pattern: str) -> bool:
    """Search with a pattern that is a literal in the expression."""
    return _search(_compile_literal(pattern), text, None)


def matches_computed(text: str, pattern: str) -> bool:
    """Search with a pattern that is known only at run time, under tighter limits."""
    if len(pattern) > _MAX_COMPUTED_LENGTH:
        raise Unevaluable(f"a computed pattern has over {_MAX_COMPUTED_LENGTH} characters")
    return _search(_compile_computed(pattern), text, _MAX_COMPUTED_STEPS)


def _search(regex: Regex | None, text: str, max_steps: int | None) -> bool:
    size = len(as_bytes(text))
    if regex is None:
        raise Undecided("a pattern is malformed or too large")
    if max_steps and regex.size * size > max_steps:
        raise Unevaluable("a computed pattern is too large for its text")
    return regex.is_in(text, checkpoint)


@lru_cache(maxsize=256)
def _compile_literal(pattern: str) -> Regex | None:
    return _compile(pattern, _MAX_LITERAL_SIZE)


@lru_cache(maxsize=16)
def _compile_computed(pattern: str) -> Regex | None:
    return _compile(pattern, _MAX_COMPUTED_SIZE)


def _compile(pattern: str, max_size: int) -> Regex | None:
    """Give None if the pattern is malformed or too large."""
    # It raises for half of a surrogate pair.
    as_bytes(pattern)
    try:
        tree = parse(pattern)
    except ValueError:
        return None
    return Regex(tree) if tree.size <= max_size else None
