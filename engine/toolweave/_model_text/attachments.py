"""What a model reads in place of data that is not for it to read: a script's files, and long base64."""

import base64
import codecs
import re
from collections.abc import Sequence

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import base64_size
from toolweave_sandbox.host.messages import OutputItem

_NAMED_FILES, _PREVIEWED_FILES = 10, 3
_LINES, _LINE_CHARACTERS = 3, 120
# A multiple of four, so that it decodes by itself.
_DECODED_CHARACTERS = 2048
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")

MIN_BASE64 = 1024
_SHOWN_BASE64, _MATCHED_AT_ONCE = 24, 1 << 16
_DIGIT = "[A-Za-z0-9+/_-]"
# Mail wraps base64 at 76 columns and PEM at 64. In JSON the line breaks are escaped.
_WRAP = r"(?:\r?\n|(?:\\r)?\\n)(?=(?:[A-Za-z0-9+/]{76}|[A-Za-z0-9+/]{64})[\r\n\\])"
_START = re.compile(f"{_DIGIT}{{64}}")
_WITHIN = re.compile(rf"{_DIGIT}{{64}}|{_DIGIT}*+{_WRAP}")
_REST = re.compile(f"(?:{_DIGIT}++|{_WRAP})++")


def describe_files(files: Sequence[OutputItem]) -> list[str]:
    """Give the name and size of the first files, a few lines of the very first, and a count of the rest."""
    lines = []
    for number, file in enumerate(files[:_NAMED_FILES]):
        lines.append(f"[file: {file.name}, {_size_of(file):,} bytes]")
        if number < _PREVIEWED_FILES:
            lines += _first_lines(file)
    if rest := files[_NAMED_FILES:]:
        lines.append(f"[and {len(rest):,} more, of {sum(map(_size_of, rest)):,} bytes in all]")
    return lines


def _size_of(file: OutputItem) -> int:
    checkpoint()
    return base64_size(file.data or "")


def _first_lines(file: OutputItem) -> list[str]:
    """Give the first lines of a file, indented, or nothing if it is not UTF-8 text."""
    start = base64.b64decode((file.data or "")[:_DECODED_CHARACTERS])
    try:
        # The start may end within a character, which this decoder holds back.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start)
    except UnicodeDecodeError:
        return []
    if _CONTROL.search(text):
        return []
    lines = text.splitlines()
    shown = [f"{line[:_LINE_CHARACTERS]}…" if line[_LINE_CHARACTERS:] else line for line in lines[:_LINES]]
    if (lines[_LINES:] or len(start) < _size_of(file)) and not shown[-1].endswith("…"):
        shown.append("…")
    return [f"  {line}" for line in shown]


def without_base64(text: str) -> str:
    """Give the text with each long stretch of base64 cut to its start and its length, or the same text if it has none.

    A long stretch covers one of the few places that are tried, so ordinary text is hardly read.
    """
    parts: list[str] = []
    kept_from, searched_to, step = 0, 0, MIN_BASE64 // 4
    for place in range(0, len(text), step):
        checkpoint()
        while (
            searched_to <= place
            and _WITHIN.match(text, place)
            and (found := _START.search(text, max(searched_to, place - 2 * step), place + step))
        ):
            start, searched_to = found.start(), _end_of_base64(text, found.start())
            sample = text[start : min(start + MIN_BASE64, searched_to)].replace("\\n", "")
            # Hexadecimal, a number or a rule of dashes has at most one case, and a gene has only letters.
            if (
                searched_to - start >= MIN_BASE64
                and sample.lower() != sample != sample.upper()
                and not sample.isalpha()
            ):
                parts += text[kept_from : start + _SHOWN_BASE64], f"…[{searched_to - start:,} characters of base64]"
                kept_from = searched_to
    return "".join([*parts, text[kept_from:]]) if parts else text


def _end_of_base64(text: str, end: int) -> int:
    while more := _REST.match(text, end, end + _MATCHED_AT_ONCE):
        checkpoint()
        end = more.end()
    return end + text.startswith("=", end) + text.startswith("==", end)
