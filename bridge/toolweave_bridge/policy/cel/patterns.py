"""`matches`, on RE2, which takes linear time in the text."""

import time
from functools import lru_cache
from typing import Any

from toolweave_bridge.policy.cel.errors import Undecided, Unevaluable
from toolweave_bridge.policy.cel.text import as_bytes
from toolweave_bridge.slicing import checkpoint

# A computed pattern may be a script's. Compiling holds the interpreter's lock, and a match cannot be stopped: at worst
# it takes a step for each instruction of the program and each byte of the text.
_MAX_COMPUTED_LENGTH = 2048
_MAX_COMPUTED_MEMORY = 2**20
_MAX_COMPUTED_STEPS = 2**28
_MAX_LITERAL_MEMORY = 8 * 2**20
# A match of more steps could outlast a slice.
_LONG_MATCH_STEPS = 2**22
_LONGER_THAN_A_SLICE = 0.005


def matches_literal(text: str, pattern: str) -> bool:
    """Search with a pattern that is a literal in the expression."""
    return _search(_compile_literal(pattern), as_bytes(text))


def matches_computed(text: str, pattern: str) -> bool:
    """Search with a pattern that is known only at run time, under tighter limits."""
    if len(pattern) > _MAX_COMPUTED_LENGTH:
        raise Unevaluable(f"a computed pattern has over {_MAX_COMPUTED_LENGTH} characters")
    regex, data = _compile_computed(pattern), as_bytes(text)
    if regex is not None and regex.programsize * len(data) > _MAX_COMPUTED_STEPS:
        raise Unevaluable("a computed pattern is too large for its text")
    return _search(regex, data)


def _search(regex: Any, data: bytes) -> bool:
    if regex is None:
        raise Undecided("a pattern is malformed or too large")
    if regex.programsize * len(data) > _LONG_MATCH_STEPS:
        # Ending the slice moves the work off the event loop's thread. There RE2 runs without the interpreter's lock.
        time.sleep(_LONGER_THAN_A_SLICE)
        checkpoint()
    return regex.search(data) is not None


@lru_cache(maxsize=256)
def _compile_literal(pattern: str) -> Any:
    return _compile(pattern, _MAX_LITERAL_MEMORY)


@lru_cache(maxsize=16)
def _compile_computed(pattern: str) -> Any:
    return _compile(pattern, _MAX_COMPUTED_MEMORY)


def _compile(pattern: str, memory: int) -> Any:
    """Give None if RE2 refuses the pattern."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, memory
    try:
        return re2.compile(as_bytes(pattern), options)
    except re2.error:
        return None
    finally:
        # The module's own cache would keep the automata of over a hundred patterns.
        re2.purge()
