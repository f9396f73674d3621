"""Fitting a run's output into the tokens that a model is given.

The items of output share the room. Text is cut to its start and its end. JSON is shortened by its structure, so that
keys and counts survive, and what is left is still JSON. Output far past the room gets only a preview, since a model
can do no more with a large part of it than with a small one.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any, NamedTuple

import msgspec

from toolweave._model_text.attachments import MIN_BASE64, without_base64
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.memory import decode_untrusted

CHARACTERS_PER_TOKEN = 4
# With less room than this for each item, it is better to show only the first and the last.
_MIN_SHARE = 200
# Output of more than so many times the room is far past it.
_FAR = 1.5
# The items that do not fit share a preview, if there are no more than so many.
_PREVIEW_CHARACTERS, _PREVIEWED_ITEMS = 2000, 20
_COUNTED_AT_ONCE = 1 << 20
# Printed JSON is decoded outside the host's memory pools, at up to 24 times its size.
_MAX_DECODED_CHARACTERS = 4 << 20
# Of all the items together. It bounds the time and the memory that decoding takes.
_MAX_DECODED_MEMBERS = 500_000

_ON_BASE64 = (
    "Long base64 is not shown. To hand it to the user, write `file(name, Uint8Array.fromBase64(base64))`, "
    "or `file(block)` for an MCP resource. `image(block)` shows you an image."
)

_ALL = sys.maxsize
_MAX_DEPTH = 50
_CHARACTERS_PER_ITEM = 60
# As shares of the room: the length that shortened JSON aims at, and the length at which the search stops.
_AIM, _FULL_ENOUGH = 0.97, 0.94


class Item(msgspec.Struct, gc=False):
    """One thing that a script printed or returned. It is in no cycle, so the garbage collector need not visit it."""

    text: str
    # The list or object that it spells, if that is at hand.
    structure: Any = None
    is_returned: bool = False


def fit(heading: str, items: Sequence[Item], notes: str, tokens: int, run_id: str | None) -> str:
    """Join a heading, the output and the notes into at most so many tokens.

    Notes are cut last, since an error matters more than the output before it. `run_id` names a run whose output
    `readOutput` can give.
    """
    room = tokens * CHARACTERS_PER_TOKEN - len(heading) - 2
    readable = [_readable(item) if len(item.text) >= MIN_BASE64 else item for item in items]
    length = _joined_length([item.text for item in readable])
    notes = cut(without_base64(notes) if len(notes) >= MIN_BASE64 else notes, max(room - length, room * 3 // 4))
    is_far, advice = length > _FAR * room, []
    if length > room - len(notes):
        advice = _on_long_output(readable, length, run_id, is_far=is_far)
    elif any(map(operator.is_not, items, readable)):
        advice = [_ON_BASE64, *_on_reading(run_id)]
    # Advice takes at most half of what the notes leave.
    while 2 * _joined_length(advice) > max(room - len(notes), 0):
        advice.pop()
    notes = "\n".join(filter(None, [notes, " ".join(advice)]))
    text = "\n".join(part for part in (heading, _body(readable, room - len(notes), is_far=is_far), notes) if part)
    return text[: tokens * CHARACTERS_PER_TOKEN]


def _readable(item: Item) -> Item:
    text = without_base64(item.text)
    return item if text is item.text else Item(text, is_returned=item.is_returned)


def _on_long_output(items: Sequence[Item], length: int, run_id: str | None, *, is_far: bool) -> list[str]:
    """Give sentences on output that does not fit, the most important first."""
    size = f"{length:,} characters"
    if len(items) == 1 and (breaks := _count_breaks(items[0].text)):
        size += f" in {breaks + 1:,} lines"
    keeping = " `store(key, value)` keeps data for later scripts." if run_id else ""
    return [
        f"This is only a preview of {size}." if is_far else f"Output of {size} was cut.",
        *_on_reading(run_id),
        f"Return only what you need. `file(name, data)` hands the user all of it.{keeping}",
    ]


def _on_reading(run_id: str | None) -> list[str]:
    return [f'In a script, `await readOutput("{run_id}")` gives the whole {{value, output}}.'] if run_id else []


def _count_breaks(text: str) -> int:
    """Count the line breaks of a text, but for one at its end."""
    count = 0
    for start in range(0, len(text), _COUNTED_AT_ONCE):
        checkpoint()
        count += text.count("\n", start, start + _COUNTED_AT_ONCE)
    return count - text.endswith("\n")


def _body(items: Sequence[Item], room: int, *, is_far: bool) -> str:
    texts = [item.text for item in items]
    if _joined_length(texts) <= room:
        return "\n".join(texts)
    share = _fair_share([len(text) + 1 for text in texts], room + 1) - 1
    long = max(sum(len(text) > share for text in texts), 1)
    if len(items) == 1 or (share >= _MIN_SHARE and not (is_far and long > _PREVIEWED_ITEMS)):
        each = min(share, max(_PREVIEW_CHARACTERS // long, _MIN_SHARE)) if is_far else share
        members = _MAX_DECODED_MEMBERS // long
        return "\n".join(_truncated(item, each, members) if len(item.text) > share else item.text for item in items)
    # The returned value comes last, and often sums up what was printed.
    most = _PREVIEW_CHARACTERS if is_far else room
    is_kept = items[-1].is_returned and len(texts[-1]) <= room // 2
    last = texts[-1] if is_kept else _truncated(items[-1], min(most, room) // 2, _MAX_DECODED_MEMBERS)
    return f"{_cut_lines(texts[:-1], min(most, room - len(last) - 1))}\n{last}"


def _fair_share(sizes: list[int], room: int) -> int:
    """Give the most that each item may take, where the small ones leave what they do not need to the others."""
    for index, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - index)):
            return share
        room -= size
    return max(sizes, default=0)


def _truncated(item: Item, room: int, most_members: int) -> str:
    checkpoint()
    text, structure = item.text, item.structure
    if len(text) <= room:
        return text
    before = after = ""
    if not isinstance(structure, list | dict):
        before, structure, after = _as_labelled_json(text, room, most_members)
    short = structure and _shorten(structure, room - len(before + after))
    return before + short + after if short else cut(text, room)


def _as_labelled_json(text: str, room: int, most_members: int) -> tuple[str, Any, str]:
    """Split text such as `console.log("rows:", rows, "done")` prints into its label, its JSON and the rest."""
    # Each item's share of the room is also its share of what may be decoded.
    if len(text) <= min(_MAX_DECODED_CHARACTERS, 4096 * room):
        margin = min(room // 4, 200)
        end = max(text.rfind("]", -margin), text.rfind("}", -margin)) + 1
        start = text.find("[" if text[end - 1] == "]" else "{", 0, margin)
        if end and start >= 0 and all(count <= most_members for count in accumulate(map(text.count, ",[{"))):
            with suppress(NotJson):
                return text[:start], decode_untrusted(text[start:end].encode()), text[end:]
    return "", None, ""


def cut(text: str, room: int) -> str:
    """Cut text to so many characters, keeping its start and its end."""
    return _cut_lines([text], room)


def _cut_lines(lines: Sequence[str], room: int) -> str:
    """Join lines and cut them. Only those that show are joined, since output may be hundreds of times the room."""
    length = _joined_length(lines)
    if length <= room:
        return "\n".join(lines)
    of_lines = f" in {len(lines):,} items" if len(lines) > 1 else ""
    marker = f"…[{length:,} characters{of_lines}, cut]…"
    kept = room - len(marker)
    if kept <= 0:
        return _start(lines, max(room, 0))
    return _start(lines, kept - kept // 3) + marker + _end(lines, kept // 3)


def _joined_length(lines: Sequence[str]) -> int:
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


class _NoRoom(Exception):
    """The text has become longer than the room."""


class _Detail(NamedTuple):
    """How much of a value is shown: the items of each list, the keys of the objects, and the depth."""

    items: int
    top_keys: int = _ALL
    inner_keys: int = _ALL
    depth: int = _MAX_DEPTH


# Each gives more detail for a higher level. The first that fits at all is used, so keys go last.
_DETAIL_SCALES: tuple[Callable[[int], _Detail], ...] = (
    lambda level: _Detail(level + 1),
    lambda level: _Detail(level + 1, inner_keys=30 + level),
    lambda level: _Detail(0, inner_keys=30, depth=min(level + 1, _MAX_DEPTH)),
    lambda level: _Detail(1, top_keys=level + 1, inner_keys=10, depth=3),
    lambda level: _Detail(0, top_keys=level, depth=1),
)


def _shorten(value: Any, room: int) -> str | None:
    """Spell a value as JSON in as much detail as fits, or give None if not even its outline does.

    The work is bounded by the room, whatever the value's size.
    """
    for scale in _DETAIL_SCALES:
        if best := _render(value, scale(0), room):
            low, high = 0, 1
            while high <= room and (text := _render(value, scale(high), room)):
                best, low, high = text, high, high * 4
            # Length is often in proportion to the level, and then this first guess is the last.
            middle = int((low + 1) * _AIM * room / len(best))
            while high - low > 1 + low // 16 and len(best) < _FULL_ENOUGH * room:
                middle = middle if low < middle < high else (low + high) // 2
                text = _render(value, scale(middle), room)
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
