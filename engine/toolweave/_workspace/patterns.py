"""A script's regular expressions and globs. They are untrusted, so a match takes linear time and can be stopped."""

import re
from collections.abc import Callable

from toolweave_bridge.errors import ToolError
from toolweave_bridge.regex.matching import Regex
from toolweave_bridge.regex.syntax import Node, parse

# A match's worst case is the pattern's size times the text's length.
_MAX_PATTERN_LENGTH = 8192
_MAX_SIZE = 50_000
_MAX_MATCH_WORK = 50_000_000
_MAX_LINE_LENGTH, _BLOCK_LENGTH = 8 * 2**20, 2**16
_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.|[^\]])*\]?|\\.", re.DOTALL)

# A class's bracket is optional here so that an unclosed one is scanned once, not once for each `[`.
_GLOB_TOKEN = re.compile(r"\\.|\*+/?|\[[!^]?\]?(?:\[:[a-z]+:\]|\\.|[^\]])*\]?|.", re.DOTALL)
_CLASS_TOKEN = re.compile(r"\[:[a-z]+:\]|\\.|.", re.DOTALL)
_ANY_FOLDERS = "(?:.*/)?"


def _escape(text: str) -> str:
    return re.sub(r"[!-/:-@[-`{-~]", r"\\\g<0>", text)


def _require_short(pattern: str) -> None:
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise ToolError(f"A pattern may have at most {_MAX_PATTERN_LENGTH} characters")


def _compiled(pattern: Node) -> Regex:
    if pattern.size > _MAX_SIZE:
        raise ValueError("pattern too large")
    return Regex(pattern)


class LinePattern:
    """A `grep` pattern. It is quickest on about `block_length` characters, and takes no line over `longest_line`."""

    def __init__(self, pattern: str, *, literal: bool, ignore_case: bool) -> None:
        _require_short(pattern)
        expression = _escape(pattern) if literal else pattern
        if "\n" in pattern or r"\n" in _CLASS_OR_ESCAPE.findall(expression):
            raise ToolError("The pattern has a line break, but grep matches one line at a time")
        try:
            self._regex = _compiled(parse(expression, ignore_case=ignore_case, by_lines=True))
        except ValueError as error:
            raise ToolError(
                f"Invalid pattern: {str(error)[:200]}. "
                "The syntax is RE2's, which has no lookahead, lookbehind or backreferences. "
                "Pass literal: true to search for plain text"
            ) from error
        self.is_ascii = pattern.isascii()
        self.longest_line = min(_MAX_LINE_LENGTH, _MAX_MATCH_WORK // self._regex.size)
        self.block_length = min(_BLOCK_LENGTH, self._regex.quick_length // 2 or _BLOCK_LENGTH, self.longest_line)

    def matching_lines(self, block: str, pause: Callable[[], None]) -> set[int]:
        """Give the positions of the matching lines in `block.split("\\n")`."""
        regex = self._regex
        # Most blocks have no match. One that seems to may have it across a line break.
        if len(block) <= regex.quick_length and not regex.is_in(block, pause):
            return set()
        return {number for number, line in enumerate(block.split("\n")) if regex.is_in(line, pause)}


class Glob:
    """A script's glob pattern. With a `/` it is anchored where the search starts; otherwise it matches names.

    It is translated to a regular expression of ours, since `fnmatch` and its kin run on a backtracking engine.
    """

    def __init__(self, pattern: str, pause: Callable[[], None], *, ignore_case: bool = False) -> None:
        _require_short(pattern)
        self._pause = pause
        try:
            expression = translate_glob(re.sub(r"^(\./)+", "", pattern), braces=True)
            self._regex = _compiled(parse(expression, ignore_case=ignore_case))
        except ValueError as error:
            raise ToolError(f"Invalid glob {pattern[:200]!r}: {error}") from error

    def matches(self, path: str, *, is_folder: bool) -> bool:
        return self._regex.is_in(with_folder_slash(path, is_folder=is_folder), self._pause)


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
            parts.append(_escape(token[-1]))
        previous = token
    if depth:
        raise ValueError("a { is not closed")
    return f"(?s)^{''.join(parts)}{ending}$"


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
    body = "".join(member if member == "-" or len(member) > 2 else _escape(member[-1]) for member in members)
    if not negated:
        return f"[{body}]"
    # A leading dash would form a range with the slash.
    return f"[^/\\{body}]" if body.startswith("-") else f"[^/{body}]"
