"""Untrusted regular expressions, on RE2: it takes linear time, and matches without holding the GIL."""

from typing import Any, Protocol

import re2  # type: ignore[import-untyped]

from toolweave_bridge.errors import ToolError

# Compiling holds the GIL, and a match's worst case is the program's size times the text's length.
_MAX_PATTERN_LENGTH = 8192
_MAX_PROGRAM_SIZE = 50_000
_MAX_MEMORY = 2 * 2**20


class Match(Protocol):
    def start(self) -> int: ...


class Regex(Protocol):
    @property
    def programsize(self) -> int: ...
    def search(self, text: bytes, pos: int = 0) -> Match | None: ...
    def fullmatch(self, text: bytes) -> Match | None: ...


def escape(text: str) -> str:
    return str(re2.escape(text))


def require_short(pattern: str) -> None:
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise ToolError(f"A pattern may have at most {_MAX_PATTERN_LENGTH} characters")


def compile_regex(source: str, *, ignore_case: bool, within_lines: bool = False) -> Regex:
    """Raise `ValueError`, with the cause, if RE2 does not take the expression."""
    options = _options()
    options.case_sensitive = not ignore_case
    options.never_nl = within_lines
    try:
        regex: Regex = re2.compile(source.encode(), options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace").replace("(?m)", "", 1)[:200]) from error
    # The module's cache would keep the automata of over a hundred scripts' patterns.
    re2.purge()
    if regex.programsize > _MAX_PROGRAM_SIZE:
        raise ValueError("pattern too large")
    return regex


class RegexSet:
    """Many expressions, matched against a whole text in one pass."""

    def __init__(self) -> None:
        self._set = re2.Set.FullMatchSet(_options())

    def add(self, source: str) -> None:
        try:
            self._set.Add(source)
        except re2.error as error:
            raise ValueError("not a regular expression") from error

    def compile(self) -> None:
        try:
            self._set.Compile()
        except re2.error as error:
            raise ValueError("too many patterns") from error

    def matching(self, text: str) -> list[int]:
        """Give the matching expressions' positions, in any order."""
        return self._set.Match(text) or []


def _options() -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = _MAX_MEMORY
    return options
