"""Shortening JSON by its structure, so that keys and counts survive. What is left is still JSON."""

import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from toolweave_bridge.slicing import checkpoint

_ALL = sys.maxsize
_MAX_DEPTH = 50
_CHARACTERS_PER_ITEM = 60


class _Detail(NamedTuple):
    items: int
    top_keys: int = _ALL
    inner_keys: int = _ALL
    depth: int = _MAX_DEPTH


# Each gives more detail for a higher level. The first that fits at all is used, so keys go last.
_LADDERS: tuple[Callable[[int], _Detail], ...] = (
    lambda level: _Detail(level + 1),
    lambda level: _Detail(level + 1, inner_keys=30 + level),
    lambda level: _Detail(0, inner_keys=30, depth=min(level + 1, _MAX_DEPTH)),
    lambda level: _Detail(1, top_keys=level + 1, inner_keys=10, depth=3),
    lambda level: _Detail(0, top_keys=level, depth=1),
)


def shorten(value: Any, room: int) -> str | None:
    """Give None if not even its outline fits. The work is bounded by the room, whatever the value's size."""
    for ladder in _LADDERS:
        if best := _render(value, ladder(0), room):
            low, high = 0, 1
            while high <= room and (text := _render(value, ladder(high), room)):
                best, low, high = text, high, high * 4
            while high - low > 1 + low // 16:
                middle = (low + high) // 2
                text = _render(value, ladder(middle), room)
                best, low, high = (text, middle, high) if text else (best, low, middle)
            return best
    return None


def _render(value: Any, detail: _Detail, room: int) -> str | None:
    checkpoint()
    pieces = []
    for piece in _pieces(value, detail, 0):
        if (room := room - len(piece)) < 0:
            return None
        pieces.append(piece)
    return "".join(pieces)


def _pieces(value: Any, detail: _Detail, depth: int) -> Iterator[str]:
    if isinstance(value, list):
        count = detail.items if depth < detail.depth else 0
        # A short list of plain values takes less room than the note would.
        if len(value) <= 3 and not any(isinstance(item, list | dict) for item in value):
            count = len(value)
        yield "["
        for index, item in enumerate(islice(value, count)):
            if index:
                yield ","
            yield from _pieces(item, detail, depth + 1)
        yield f'{"," * bool(count)}"…{len(value):,} items in all"]' if len(value) > count else "]"
    elif isinstance(value, dict):
        count = 0 if depth >= detail.depth else detail.inner_keys if depth else detail.top_keys
        yield "{"
        for index, (key, member) in enumerate(islice(value.items(), count)):
            yield f"{',' * bool(index)}{_scalar(key, 200)}:"
            yield from _pieces(member, detail, depth + 1)
        yield f'{"," * bool(count)}"…":"{len(value):,} keys in all"}}' if len(value) > count else "}"
    else:
        yield _scalar(value, _CHARACTERS_PER_ITEM * (detail.items + 1))


def _scalar(value: Any, characters: int) -> str:
    if isinstance(value, str) and len(value) > characters + 30:
        value = f"{value[:characters]}…[{len(value):,} characters in all]"
    return msgspec.json.encode(value).decode()
