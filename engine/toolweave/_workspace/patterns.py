"""A script's regular expressions and globs.

They are untrusted, so they run on RE2: it takes linear time, and matches without holding the GIL.
"""

import re
from typing import Any, Protocol

import re2  # type: ignore[import-untyped]

from toolweave_bridge.errors import ToolError

# Compiling holds the GIL, and a match's worst case is the program's size times the text's length.
_MAX_PATTERN_LENGTH = 8192
_MAX_PROGRAM_SIZE = 50_000
_MAX_MEMORY = 2 * 2**20

# One match cannot be interrupted. Its worst case is the program's size times the text's length, so that is capped.
_MAX_MATCH_WORK = 50_000_000
_MAX_LINE_LENGTH = 8 * 2**20
_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.|[^\]])*\]?|\\.", re.DOTALL)

# A class's bracket is optional here so that an unclosed one is scanned once, not once for each `[`.
_GLOB_TOKEN = re.compile(r"\\.|\*+/?|\[[!^]?\]?(?:\[:[a-z]+:\]|\\.|[^\]])*\]?|.", re.DOTALL)
_CLASS_TOKEN = re.compile(r"\[:[a-z]+:\]|\\.|.", re.DOTALL)
_ANY_FOLDERS = "(?:.*/)?"


class Match(Protocol):
    """The part of RE2's match object that is used here."""

    def start(self) -> int: ...


class Regex(Protocol):
    """The part of RE2's compiled expression that is used here."""

    @property
    def programsize(self) -> int: ...
    def search(self, text: bytes, pos: int = 0) -> Match | None: ...
    def fullmatch(self, text: bytes) -> Match | None: ...


def escape(text: str) -> str:
    return str(re2.escape(text))


def require_short(pattern: str) -> None:
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise ToolError(f"A pattern may have at most {_MAX_PATTERN_LENGTH} characters")


def compile_regex(expression: str, *, ignore_case: bool, within_lines: bool = False) -> Regex:
    """Compile an expression. Raise `ValueError`, with the cause, if RE2 does not take it."""
    options = _options()
    options.case_sensitive = not ignore_case
    options.never_nl = within_lines
    try:
        regex: Regex = re2.compile(expression.encode(), options)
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

    def add(self, expression: str) -> None:
        try:
            self._set.Add(expression)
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


class LinePattern:
    """A `grep` pattern. `longest_line` is how much text it may be given at once."""

    def __init__(self, pattern: str, *, literal: bool, ignore_case: bool) -> None:
        require_short(pattern)
        expression = escape(pattern) if literal else pattern
        if "\n" in pattern or r"\n" in _CLASS_OR_ESCAPE.findall(expression):
            raise ToolError("The pattern has a line break, but grep matches one line at a time")
        try:
            self._regex = compile_regex(f"(?m){expression}", ignore_case=ignore_case, within_lines=True)
        except ValueError as error:
            raise ToolError(
                f"Invalid pattern: {error}. The syntax is RE2's, which has no lookahead, lookbehind or backreferences. "
                "Pass literal: true to search for plain text"
            ) from error
        self.is_ascii = pattern.isascii()
        self.longest_line = min(_MAX_LINE_LENGTH, _MAX_MATCH_WORK // self._regex.programsize)

    def matching_lines(self, block: str) -> set[int]:
        """Give the positions of the matching lines in `block.split("\\n")`."""
        # RE2 takes bytes, and would encode a `str` again for every match.
        data = block.encode()
        lines = set()
        line = position = 0
        while found := self._regex.search(data, position):
            line += data.count(b"\n", position, found.start())
            lines.add(line)
            position = data.find(b"\n", found.start()) + 1
            line += 1
            if not position:
                break
        return lines


class Glob:
    """A script's glob pattern. With a `/` it is anchored where the search starts; otherwise it matches names.

    It is translated for RE2, since `fnmatch` and its kin run on a backtracking engine.
    """

    def __init__(self, pattern: str, *, ignore_case: bool = False) -> None:
        require_short(pattern)
        try:
            expression = translate_glob(re.sub(r"^(\./)+", "", pattern), braces=True)
            self._regex = compile_regex(expression, ignore_case=ignore_case)
        except ValueError as error:
            raise ToolError(f"Invalid glob {pattern[:200]!r}: {error}") from error

    def matches(self, path: str, *, is_folder: bool) -> bool:
        return self._regex.fullmatch(with_folder_slash(path, is_folder=is_folder).encode()) is not None


def with_folder_slash(path: str, *, is_folder: bool) -> str:
    """Spell a relative path as globs expect it and lists show it: a folder ends in a slash."""
    return f"{path}/" if is_folder else path


def translate_glob(pattern: str, *, braces: bool) -> str:
    """Give the regular expression for a pattern in the manner of .gitignore, or raise `ValueError`."""
    ending = "/" if pattern.endswith("/") else "/?"
    pattern = pattern.removesuffix("/")
    parts = [] if "/" in pattern else [_ANY_FOLDERS]
    pattern = pattern.removeprefix("/")
    depth = 0
    previous = "/"
    for found in _GLOB_TOKEN.finditer(pattern):
        token = found[0]
        if token[0] == "*":
            begins_name = previous.endswith("/") or (depth > 0 and previous in ("{", ","))
            following = pattern[found.end() : found.end() + 1]
            ends_pattern = not following or (depth > 0 and following in ",}")
            parts.append(_stars(token, begins_name=begins_name, ends_pattern=ends_pattern))
        elif token[0] == "[":
            parts.append(_character_class(token))
        elif token == "?":
            parts.append("[^/]")
        elif braces and token == "{":
            depth += 1
            parts.append("(?:")
        elif depth > 0 and token == ",":
            parts.append("|")
        elif depth > 0 and token == "}":
            depth -= 1
            parts.append(")")
        else:
            parts.append(escape(token[-1]))
        previous = token
    if depth:
        raise ValueError("a { is not closed")
    return f"(?s){''.join(parts)}{ending}"


def _stars(token: str, *, begins_name: bool, ends_pattern: bool) -> str:
    """Translate a run of stars, with the slash after it if there is one."""
    spans_folders = begins_name and token.startswith("**")
    if token.endswith("/"):
        return _ANY_FOLDERS if spans_folders else "[^/]*/"
    # A last name is never empty, or `src/*` would match the folder `src/` itself.
    if begins_name and ends_pattern:
        return f"{_ANY_FOLDERS}[^/]+" if spans_folders else "[^/]+"
    return "[^/]*"


def _character_class(token: str) -> str:
    """Translate a class such as `[a-z]` or `[!0-9]`."""
    negated = token[1:2] in ("!", "^")
    members = _CLASS_TOKEN.findall(token[2:] if negated else token[1:])
    if len(members) < 2 or members.pop() != "]":
        raise ValueError("a [ is not closed")
    body = "".join(member if member == "-" or len(member) > 2 else escape(member[-1]) for member in members)
    if not negated:
        return f"[{body}]"
    # A leading dash would form a range with the slash.
    return f"[^/\\{body}]" if body.startswith("-") else f"[^/{body}]"
