"""Shortening JSON by its structure, so that keys and counts survive. What is left is still JSON."""

import sys
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from toolweave_bridge.slicing import checkpoint

_ALL = sys.maxsize
_MAX_DEPTH = 50
_CHARACTERS_PER_ITEM = 60
# Shares of the room.
_AIM, _FULL_ENOUGH = 0.97, 0.94


class _NoRoom(Exception):
    pass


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
            # Length is often in proportion to the level, and then this first guess is the last.
            middle = int((low + 1) * _AIM * room / len(best))
            while high - low > 1 + low // 16 and len(best) < _FULL_ENOUGH * room:
                middle = middle if low < middle < high else (low + high) // 2
                text = _render(value, ladder(middle), room)
                best, low, high = (text, middle, high) if text else (best, low, middle)
            return best
    return None


def _render(value: Any, detail: _Detail, room: int) -> str | None:
    try:
        return _spell(value, detail, 0, room)
    except _NoRoom:
        return None


def _spell(value: Any, detail: _Detail, depth: int, room: int) -> str:
    """Spell a value as JSON in so much detail. Stop as soon as it is longer than the room."""
    checkpoint()
    if isinstance(value, list):
        text = _spell_list(value, detail, depth, room)
    elif isinstance(value, dict):
        text = _spell_object(value, detail, depth, room)
    else:
        text = _scalar(value, _CHARACTERS_PER_ITEM * (detail.items + 1))
    if len(text) > room:
        raise _NoRoom
    return text


def _spell_list(value: list[Any], detail: _Detail, depth: int, room: int) -> str:
    count = detail.items if depth < detail.depth else 0
    # A short list of plain values takes less room than the note would.
    if count < len(value) <= 3 and not any(isinstance(item, list | dict) for item in value):
        count = len(value)
    parts = []
    for item in islice(value, count):
        parts.append(part := _spell(item, detail, depth + 1, room))
        room -= len(part) + 1
    if len(value) > count:
        parts.append(f'"…{len(value):,} items in all"')
    return f"[{','.join(parts)}]"


def _spell_object(value: dict[str, Any], detail: _Detail, depth: int, room: int) -> str:
    count = 0 if depth >= detail.depth else detail.inner_keys if depth else detail.top_keys
    parts = []
    for key, member in islice(value.items(), count):
        parts.append(part := f"{_scalar(key, 200)}:{_spell(member, detail, depth + 1, room)}")
        room -= len(part) + 1
    if len(value) > count:
        parts.append(f'"…":"{len(value):,} keys in all"')
    return f"{{{','.join(parts)}}}"


def _scalar(value: Any, characters: int) -> str:
    if isinstance(value, str) and len(value) > characters + 30:
        value = f"{value[:characters]}…[{len(value):,} characters in all]"
    return msgspec.json.encode(value).decode()
