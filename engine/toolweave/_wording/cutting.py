"""Cutting text to its start and its end."""

from collections.abc import Iterable, Iterator, Sequence


def cut(text: str, room: int) -> str:
    """Keep the start and the end."""
    return cut_lines([text], room)


def cut_lines(lines: Sequence[str], room: int) -> str:
    """Join only the lines that show, since output may be hundreds of times the room."""
    length = length_of(lines)
    if length <= room:
        return "\n".join(lines)
    of_lines = f" in {len(lines):,} items" if len(lines) > 1 else ""
    marker = f"…[{length:,} characters{of_lines}, cut]…"
    kept = room - len(marker)
    if kept <= 0:
        return _start(lines, max(room, 0))
    return _start(lines, kept - kept // 3) + marker + _end(lines, kept // 3)


def length_of(lines: Sequence[str]) -> int:
    return sum(map(len, lines)) + max(len(lines) - 1, 0)


def _start(lines: Sequence[str], count: int) -> str:
    return "\n".join(line[:count] for line in _enough(lines, count))[:count]


def _end(lines: Sequence[str], count: int) -> str:
    last = [line[-count:] for line in _enough(reversed(lines), count)]
    return "\n".join(reversed(last))[-count:] if count else ""


def _enough(lines: Iterable[str], count: int) -> Iterator[str]:
    """Give lines until, joined, they hold `count` characters."""
    for line in lines:
        yield line
        count -= len(line) + 1
        if count < 0:
            return
