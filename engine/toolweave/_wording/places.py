"""The place in a script where it failed."""

import re
from typing import NamedTuple

_FRAME = re.compile(r"codemode\.js:(\d{1,7}):(\d{1,7})")
_BEFORE, _AFTER = 100, 60


class Place(NamedTuple):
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


def place_of(stack: str | None, source: str) -> Place | None:
    """The innermost frame's. QuickJS counts columns in bytes."""
    if not (frame := _FRAME.search(stack or "")):
        return None
    number, column = max(int(frame[1]), 1), max(int(frame[2]) - 1, 0)
    lines = source.removeprefix("\ufeff").rstrip().split("\n", number)
    if number > len(lines):
        return Place(len(lines), lines[-1], "") if source else None
    line = lines[number - 1].rstrip().encode()
    return Place(number, line[:column].decode(errors="ignore"), line[column:].decode(errors="ignore")) if line else None
