"""`edit`: replace exact pieces of a file, and leave every other byte as it was."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from toolweave._workspace.access import Access, Refusal
from toolweave._workspace.text import MAX_TEXT_BYTES, decode, require_text, take_mark
from toolweave._workspace.writing import changing, replace


class Replacement(NamedTuple):
    label: str
    old: str
    new: str


class _Match(NamedTuple):
    """A range of the text as it reads with every CRLF as LF."""

    start: int
    end: int
    label: str
    new: str


def edit_file(access: Access, path: str, replacements: Sequence[Replacement]) -> str:
    with (
        access.locate(path, "edit", writing=True) as real,
        access.folder(real.parent) as folder,
        changing(folder, real.name),
    ):
        with access.file_in(folder, real.name) as file:
            previous = os.fstat(file.fileno())
            if previous.st_size > MAX_TEXT_BYTES:
                raise Refusal(f"it is larger than {MAX_TEXT_BYTES // 2**20} MiB")
            require_text(file)
            mark = take_mark(file)
            original = decode(file.read())
        edited = "".join(_splice(access, original, _match_all(access, original, replacements)))
        if edited == original:
            raise Refusal("the edits would change nothing")
        replace(access, folder, real.name, mark + edited.encode(), previous)
    return f"Edited {access.name_of(path)}"


def _match_all(access: Access, original: str, replacements: Sequence[Replacement]) -> list[_Match]:
    text = original.replace("\r\n", "\n")
    matches = []
    for replacement in replacements:
        access.stop_if_cancelled()
        matches.append(_match(text, replacement))
    matches.sort()
    for first, second in pairwise(matches):
        if second.start < first.end:
            raise Refusal(f"{first.label} and {second.label} overlap. Make them one edit")
    return matches


def _match(text: str, replacement: Replacement) -> _Match:
    label = replacement.label
    old, new = replacement.old.replace("\r\n", "\n"), replacement.new.replace("\r\n", "\n")
    if not old:
        raise Refusal(f"{label} is empty")
    if old.endswith("\r") and old not in text:
        # A line from `text.split("\n")` ends in half of its CRLF.
        old, new = old.removesuffix("\r") + "\n", new.removesuffix("\r") + "\n"
    start = text.find(old)
    if start < 0:
        raise Refusal(f"{label} is not in the file. It must match exactly, white space included")
    if (again := text.find(old, start + 1)) >= 0:
        first, second = (text.count("\n", 0, position) + 1 for position in (start, again))
        raise Refusal(f"{label} occurs more than once (lines {first} and {second}). Include more of the text around it")
    return _Match(start, start + len(old), label, new)


def _splice(access: Access, original: str, matches: list[_Match]) -> Iterator[str]:
    position = matched_until = 0
    for match in matches:
        access.stop_if_cancelled()
        start = _advance(original, position, match.start - matched_until)
        yield original[position:start]
        yield match.new.replace("\n", _line_ending_at(original, start))
        position, matched_until = _advance(original, start, match.end - match.start), match.end
    yield original[position:]


def _advance(text: str, position: int, count: int) -> int:
    """Move on by `count` characters, a CRLF being one."""
    while count:
        position, count = position + count, text.count("\r\n", position, position + count + 1)
    return position


def _line_ending_at(text: str, position: int) -> str:
    """Give the ending of the line at a position; a last line with none follows the line before."""
    newline = text.find("\n", position)
    if newline < 0:
        newline = text.rfind("\n")
    return "\r\n" if newline > 0 and text[newline - 1] == "\r" else "\n"
