"""A `grep` pattern, and how much text it may be given at once."""

import re

from toolweave._workspace.regex import compile_regex, escape, require_short
from toolweave_bridge.errors import ToolError

# One match cannot be interrupted. Its worst case is the program's size times the text's length, so that is capped.
_MAX_STEPS = 50_000_000
_MAX_LINE_LENGTH = 8 * 2**20
_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.|[^\]])*\]?|\\.", re.DOTALL)


class LinePattern:
    def __init__(self, pattern: str, *, literal: bool, ignore_case: bool) -> None:
        require_short(pattern)
        source = escape(pattern) if literal else pattern
        if "\n" in pattern or r"\n" in _CLASS_OR_ESCAPE.findall(source):
            raise ToolError("The pattern has a line break, but grep matches one line at a time")
        try:
            self._regex = compile_regex(f"(?m){source}", ignore_case=ignore_case, within_lines=True)
        except ValueError as error:
            raise ToolError(
                f"Invalid pattern: {error}. The syntax is RE2's, which has no lookahead, lookbehind or backreferences. "
                "Pass literal: true to search for plain text"
            ) from error
        self.is_ascii = pattern.isascii()
        self.longest_line = min(_MAX_LINE_LENGTH, _MAX_STEPS // self._regex.programsize)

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
