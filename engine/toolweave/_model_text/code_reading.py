"""What hints need to know of a script's text. Only the guest parses a script, so these are quick guesses."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from toolweave_bridge.slicing import checkpoint

_FRAME = re.compile(r"codemode\.js:(\d{1,7}):(\d{1,7})")
_BEFORE, _AFTER = 100, 60

# These bound the work, whatever the script's size.
_READ_CHARACTERS, _READ_CALLS = 1 << 14, 100
# Each alternative takes an unclosed literal too, so that no text is scanned twice.
_LITERAL = re.compile(
    r"""//.*|/\*(?s:.*?)(?:\*/|\Z)|"(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?|`(?:\\(?s:.)|[^`\\])*+`?"""
)
_TEMPLATE_PART = re.compile(r"(\$\{[^{}]*+\})|[^`\n]")
_PUNCTUATION = re.compile(r"[][(){},]")


class CodeLocation(NamedTuple):
    """A place in a script, with the number of its line."""

    number: int
    # The line, on either side of the fault.
    before: str
    after: str

    @property
    def excerpt(self) -> str:
        before = self.before.lstrip()
        before = f"…{before[-_BEFORE:]}" if len(before) > _BEFORE else before
        after = f"{self.after[:_AFTER]}…" if len(self.after) > _AFTER else self.after
        start = f"{self.number} | {before}"
        return f"{start}{after}".replace("\t", " ").rstrip() + f"\n{' ' * len(start)}^"


def location_in(stack: str | None, code: str) -> CodeLocation | None:
    """Give the location of a stack's innermost frame. QuickJS counts columns in bytes."""
    if not (frame := _FRAME.search(stack or "")):
        return None
    number, column = max(int(frame[1]), 1), max(int(frame[2]) - 1, 0)
    lines = code.removeprefix("\ufeff").rstrip().split("\n", number)
    if number > len(lines):
        return CodeLocation(len(lines), lines[-1], "") if code else None
    line = lines[number - 1].rstrip().encode()
    if not line:
        return None
    return CodeLocation(number, line[:column].decode(errors="ignore"), line[column:].decode(errors="ignore"))


def whole_name(name: str) -> str:
    """Give a pattern that matches this name, and no part of a longer one."""
    return rf"(?<![\w$]){re.escape(name)}(?![\w$])"


class WrittenCall(NamedTuple):
    """A call as a script spells it."""

    # Such as `tools.add`.
    callee: str
    arguments: Sequence[str]
    start: int
    end: int


class Script:
    """The start of a script's text."""

    def __init__(self, code: str) -> None:
        self.text, self.is_whole = code[:_READ_CHARACTERS], len(code) <= _READ_CHARACTERS

    @cached_property
    def bare(self) -> str:
        """The text with spaces in place of comments and of what strings hold. Everything else keeps its place."""
        # A fence around the script would read as a template string.
        return _LITERAL.sub(_blanked, self.text.replace("```", "   "))

    def has(self, pattern: str) -> bool:
        """Say whether the pattern occurs outside strings and comments."""
        checkpoint()
        return bool(re.search(pattern, self.bare))

    def may_read(self, member: str) -> bool:
        """Say whether the script may read a member of this name from some object."""
        name = re.escape(member)
        in_pattern = rf"[{{,]\s*+{name}\b[^{{}};]{{0,200}}(?:\{{[^{{}}]{{0,200}}\}}\s*+)?\}}"
        return (
            not self.is_whole
            or self.has(rf"(?<!\.\.)\.{name}\b|{in_pattern}(?:[^=;\n({{]{{0,80}}=(?!=)|\s+of\b|\)\s*+\{{)")
            or bool(re.search(rf"[\w)\]]\[[\"']{name}[\"']\]", self.text))
        )

    def calls(self, callee: str) -> Iterator[WrittenCall]:
        """Give the first calls whose callee matches the pattern."""
        for found in islice(re.finditer(rf"(?<![\w$.])({callee})\s*+\(", self.bare), _READ_CALLS):
            checkpoint()
            depth, start, arguments = 0, found.end(), []
            for mark in _PUNCTUATION.finditer(self.bare, start):
                depth += (mark[0] in "([{") - (mark[0] in ")]}")
                if depth < 0 or (depth == 0 and mark[0] == ","):
                    arguments.append(self.text[start : mark.start()].strip())
                    start = mark.end()
                if depth < 0:
                    written = self.text[found.start(1) : found.end(1)]
                    yield WrittenCall(written, list(filter(None, arguments)), found.start(), start)
                    break

    def nearest(self, calls: Sequence[WrittenCall], location: CodeLocation | None) -> WrittenCall | None:
        """Give the call that begins nearest to the location's line."""
        number = location.number if location else 1
        return min(calls, key=lambda call: abs(self.text.count("\n", 0, call.start) + 1 - number), default=None)


def _blanked(literal: re.Match[str]) -> str:
    text = literal[0]
    if text[0] == "`":
        return _TEMPLATE_PART.sub(lambda part: part[1] or " ", text)
    if text[0] == "/":
        return re.sub(".", " ", text)
    return text[0] + " " * (len(text) - 2) + text[0] * (len(text) > 1)
