"""Sharing the room in a result's text between its output and its notes."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import msgspec

from toolweave._wording.cutting import cut, cut_lines, length_of
from toolweave._wording.shortening import shorten
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.memory import decode_untrusted

CHARACTERS_PER_TOKEN = 4
# With less room than this for each item, it is better to show only the first and the last.
_MIN_SHARE = 200
# Printed JSON is decoded outside the host's allowance, at up to 24 times its size.
_MAX_DECODED_CHARACTERS = 4 << 20
# Of all the items together. It bounds the time and the memory that decoding takes.
_MAX_DECODED_MEMBERS = 500_000


class Item(msgspec.Struct, gc=False):
    """One thing that a script printed or returned. It is in no cycle, so the garbage collector need not visit it."""

    text: str
    # The list or object that it spells, if that is at hand.
    structure: Any = None


def fit(heading: str, items: Sequence[Item], notes: str, tokens: int, run_id: str | None) -> str:
    """Notes are cut last, since an error matters more than the output before it. `run_id` names a run that is kept."""
    room = tokens * CHARACTERS_PER_TOKEN - len(heading) - 2
    length = length_of([item.text for item in items])
    notes = cut(notes, max(room - length, room * 3 // 4))
    if length > room - len(notes) and run_id:
        pointer = f'Output was cut. In a script, `await readOutput("{run_id}")` gives all of its {{value, output}}.'
        if 2 * len(pointer) < room - len(notes):
            notes = f"{notes}\n{pointer}".lstrip()
    text = "\n".join(part for part in (heading, _body(items, room - len(notes)), notes) if part)
    return text[: tokens * CHARACTERS_PER_TOKEN]


def _body(items: Sequence[Item], room: int) -> str:
    texts = [item.text for item in items]
    if length_of(texts) <= room:
        return "\n".join(texts)
    share = _fair_share([len(text) + 1 for text in texts], room + 1) - 1
    if share >= _MIN_SHARE or len(items) == 1:
        members = _MAX_DECODED_MEMBERS // max(sum(len(text) > share for text in texts), 1)
        return "\n".join(_within(item, share, members) for item in items)
    # The last is the returned value, if there is one.
    last = _within(items[-1], room // 2, _MAX_DECODED_MEMBERS)
    return f"{cut_lines(texts[:-1], room - len(last) - 1)}\n{last}"


def _fair_share(sizes: list[int], room: int) -> int:
    """The most that each may take, where the small ones leave what they do not need to the others."""
    for index, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - index)):
            return share
        room -= size
    return max(sizes, default=0)


def _within(item: Item, room: int, most_members: int) -> str:
    checkpoint()
    text, structure = item.text, item.structure
    if len(text) <= room:
        return text
    before = after = ""
    if not isinstance(structure, list | dict):
        before, structure, after = _as_labelled_json(text, room, most_members)
    short = structure and shorten(structure, room - len(before + after))
    return before + short + after if short else cut(text, room)


def _as_labelled_json(text: str, room: int, most_members: int) -> tuple[str, Any, str]:
    """As from `console.log("rows:", rows, "done")`."""
    # Each item's share of the room is also its share of what may be decoded.
    if len(text) <= min(_MAX_DECODED_CHARACTERS, 4096 * room):
        margin = min(room // 4, 200)
        end = max(text.rfind("]", -margin), text.rfind("}", -margin)) + 1
        start = text.find("[" if text[end - 1] == "]" else "{", 0, margin)
        if end and start >= 0 and all(count <= most_members for count in accumulate(map(text.count, ",[{"))):
            with suppress(NotJson):
                return text[:start], decode_untrusted(text[start:end].encode()), text[end:]
    return "", None, ""
