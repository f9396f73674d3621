"""Glob patterns, translated for RE2, since `fnmatch` and its kin run on a backtracking engine."""

import re

from toolweave._workspace.regex import compile_regex, escape, require_short
from toolweave_bridge.errors import ToolError

# A class's bracket is optional here so that an unclosed one is scanned once, not once for each `[`.
_TOKEN = re.compile(r"\\.|\*+/?|\[[!^]?\]?(?:\[:[a-z]+:\]|\\.|[^\]])*\]?|.", re.DOTALL)
_CLASS_TOKEN = re.compile(r"\[:[a-z]+:\]|\\.|.", re.DOTALL)
_ANY_FOLDERS = "(?:.*/)?"


class Glob:
    """A script's pattern. With a `/` it is anchored where the search starts; otherwise it matches names."""

    def __init__(self, pattern: str, *, ignore_case: bool = False) -> None:
        require_short(pattern)
        try:
            source = translate(re.sub(r"^(\./)+", "", pattern), braces=True)
            self._regex = compile_regex(source, ignore_case=ignore_case)
        except ValueError as error:
            raise ToolError(f"Invalid glob {pattern[:200]!r}: {error}") from error

    def matches(self, path: str, *, is_folder: bool) -> bool:
        return self._regex.fullmatch(subject(path, is_folder=is_folder).encode()) is not None


def subject(path: str, *, is_folder: bool) -> str:
    """Spell a relative path as translated patterns expect it."""
    return f"{path}/" if is_folder else path


def translate(pattern: str, *, braces: bool) -> str:
    """Give the regular expression for a pattern in the manner of .gitignore, or raise `ValueError`."""
    ending = "/" if pattern.endswith("/") else "/?"
    pattern = pattern.removesuffix("/")
    parts = [] if "/" in pattern else [_ANY_FOLDERS]
    pattern = pattern.removeprefix("/")
    depth, previous = 0, "/"
    for found in _TOKEN.finditer(pattern):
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
        elif braces and (token == "{" or (depth > 0 and token in ",}")):
            depth += {"{": 1, ",": 0, "}": -1}[token]
            parts.append({"{": "(?:", ",": "|", "}": ")"}[token])
        else:
            parts.append(escape(token[-1]))
        previous = token
    if depth:
        raise ValueError("a { is not closed")
    return f"(?s){''.join(parts)}{ending}"


def _stars(token: str, *, begins_name: bool, ends_pattern: bool) -> str:
    spans_folders = begins_name and token.startswith("**")
    if token.endswith("/"):
        return _ANY_FOLDERS if spans_folders else "[^/]*/"
    # A last name is never empty, or `src/*` would match the folder `src/` itself.
    if begins_name and ends_pattern:
        return f"{_ANY_FOLDERS}[^/]+" if spans_folders else "[^/]+"
    return "[^/]*"


def _character_class(token: str) -> str:
    negated = token[1:2] in ("!", "^")
    members = _CLASS_TOKEN.findall(token[2:] if negated else token[1:])
    if len(members) < 2 or members.pop() != "]":
        raise ValueError("a [ is not closed")
    body = "".join(member if member == "-" or len(member) > 2 else escape(member[-1]) for member in members)
    if not negated:
        return f"[{body}]"
    # A leading dash would form a range with the slash.
    return f"[^/\\{body}]" if body.startswith("-") else f"[^/{body}]"
