"""Functions on text: searching, cutting, joining and formatting. Positions count code points."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, AnyStr

from toolweave_bridge.policy.cel import times
from toolweave_bridge.policy.cel.errors import OutOfRange, WrongType
from toolweave_bridge.policy.cel.values import (
    ITEM_SIZE,
    NUMERIC,
    CelType,
    Duration,
    LazyList,
    List,
    Map,
    Timestamp,
    check_size,
    type_of,
    with_checkpoints,
)
from toolweave_bridge.slicing import checkpoint

# The characters that one native call handles between two checkpoints.
_CHUNK = 2**16
_SPACE = " \t\n\v\f\r\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_QUOTED = str.maketrans({plain: f"\\{mark}" for plain, mark in zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True)})
_BOOLS = dict.fromkeys(("1", "t", "true", "True", "TRUE"), True) | dict.fromkeys(
    ("0", "f", "false", "False", "FALSE"), False
)
_CLAUSE = re.compile(r"%(?:%|(?:\.0*([0-9]{1,4}))?([sdfebxXo]))")
_MAX_PRECISION = 1000


def as_bytes(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError:
        raise OutOfRange from None


def from_bytes(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError:
        raise OutOfRange from None


def parse_bool(text: str) -> bool:
    if text not in _BOOLS:
        raise OutOfRange
    return _BOOLS[text]


def concatenate(left: AnyStr, right: AnyStr) -> AnyStr:
    check_size(len(left) + len(right))
    return left + right


def char_at(text: str, index: int) -> str:
    _require_within(text, index)
    return text[index : index + 1]


def substring(text: str, start: int, end: int | None = None) -> str:
    end = len(text) if end is None else end
    if not 0 <= start <= end <= len(text):
        raise OutOfRange
    return text[start:end]


def index_of(text: str, wanted: str, start: int = 0) -> int:
    _require_within(text, start)
    return text.find(wanted, start)


def last_index_of(text: str, wanted: str, latest: int | None = None) -> int:
    if latest is not None:
        _require_within(text, latest)
        text = text[: latest + len(wanted)]
    # `rfind` can take quadratic time, and `find` cannot.
    found = text[::-1].find(wanted[::-1])
    return found if found < 0 else len(text) - found - len(wanted)


def lower_ascii(text: str) -> str:
    return "".join(as_bytes(chunk).lower().decode() for chunk in _chunks(text))


def upper_ascii(text: str) -> str:
    return "".join(as_bytes(chunk).upper().decode() for chunk in _chunks(text))


def trim(text: str) -> str:
    start, end = 0, len(text)
    while end - start > _CHUNK and not text[start : start + _CHUNK].lstrip(_SPACE):
        checkpoint()
        start += _CHUNK
    while end - start > _CHUNK and not text[end - _CHUNK : end].rstrip(_SPACE):
        checkpoint()
        end -= _CHUNK
    return text[start:end].strip(_SPACE)


def quote(text: str) -> str:
    return '"' + _join_bounded(chunk.translate(_QUOTED) for chunk in _chunks(text)) + '"'


def replace(text: str, old: str, new: str, limit: int = -1) -> str:
    """Replace the first `limit` occurrences, or with a negative limit all."""
    count = text.count(old) if limit < 0 else min(limit, text.count(old))
    if len(new) > len(old):
        check_size(len(text) + count * (len(new) - len(old)))
    if not old or count <= _CHUNK:
        return text.replace(old, new, count)
    pieces, position = [], 0
    while count:
        checkpoint()
        window = text[position : position + _CHUNK + 2 * len(old)]
        parts = window.split(old, count)
        count -= len(parts) - 1
        # An occurrence may begin in the window's last characters, so the next window takes them again.
        kept = max(0, len(parts[-1]) - len(old) + 1)
        position += len(window) - len(parts[-1]) + kept
        pieces.append(new.join([*parts[:-1], parts[-1][:kept]]))
    return "".join([*pieces, text[position:]])


def split(text: str, separator: str, limit: int = -1) -> list[str]:
    """Cut into at most `limit` parts, or with a negative limit at every separator."""
    if limit == 0:
        return []
    cuts = text.count(separator) if separator else max(0, len(text) - 1)
    cuts = cuts if limit < 0 else min(cuts, limit - 1)
    check_size(cuts * ITEM_SIZE)
    checkpoint()
    return text.split(separator, cuts) if separator else [*text[:cuts], text[cuts:]]


def join(items: List, separator: str = "") -> str:
    def pieces() -> Iterator[str]:
        for index, item in enumerate(items):
            if not isinstance(item, str):
                raise WrongType
            if index:
                yield separator
            yield item

    return _join_bounded(pieces())


def format_text(template: str, arguments: List) -> str:
    """Fill the clauses `%s`, `%d`, `%f`, `%e`, `%b`, `%o`, `%x` and `%X`."""

    def pieces() -> Iterator[str]:
        position, used = 0, 0
        while (start := template.find("%", position)) >= 0:
            yield template[position:start]
            if not (clause := _CLAUSE.match(template, start)):
                raise OutOfRange
            position = clause.end()
            precision, letter = int(clause[1] or 6), clause[2]
            if not letter:
                yield "%"
                continue
            if used == len(arguments) or precision > _MAX_PRECISION:
                raise OutOfRange
            value = arguments[used]
            used += 1
            if letter == "s":
                yield from _format_value(value)
            else:
                yield _format_digits(value, letter, precision)
        yield template[position:]

    return _join_bounded(pieces())


def _format_digits(value: Any, letter: str, precision: int) -> str:
    """Format a value for any clause but `%s`."""
    if letter in "xX" and isinstance(value, str | bytes):
        check_size(2 * len(value))
        digits = (as_bytes(value) if isinstance(value, str) else value).hex()
        return digits.upper() if letter == "X" else digits
    if letter == "b" and isinstance(value, bool):
        return str(int(value))
    if type_of(value) not in NUMERIC or (isinstance(value, float) and letter not in "dfe"):
        raise WrongType
    if letter in "fe":
        return _format_double(value, f".{precision}{letter}")
    return _format_double(value, "f") if isinstance(value, float) else format(value, letter)


def _format_double(value: float, style: str) -> str:
    if math.isinf(value):
        return "-Infinity" if value < 0 else "Infinity"
    return format(value, style)


def _format_value(value: Any) -> Iterator[str]:
    """Give the pieces of a value as `%s` writes it."""
    if isinstance(value, Map):
        # Sorting cannot pause.
        check_size(len(value) * ITEM_SIZE * 8)
        keys = {_format_scalar(key): key for key in with_checkpoints(value)}
        yield "{"
        for index, name in enumerate(sorted(keys)):
            yield f", {name}: " if index else f"{name}: "
            yield from _format_value(value[keys[name]])
        yield "}"
    elif isinstance(value, list | LazyList):
        yield "["
        for index, item in enumerate(value):
            if index:
                yield ", "
            yield from _format_value(item)
        yield "]"
    else:
        yield _format_scalar(value)


def _format_scalar(value: Any) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "true" if value else "false"
        case float():
            return _format_double(value, "g")
        case bytes():
            return from_bytes(value)
        case Timestamp():
            text = times.timestamp_as_text(value)
            return f"{text[:-1].rstrip('0')}Z" if "." in text else text
        case Duration():
            return times.duration_as_text(value)
        case CelType():
            return value.name
    return str(value)


def _join_bounded(pieces: Iterable[str]) -> str:
    """Join pieces, and stop as soon as the text is too large."""
    whole, size = io.StringIO(newline=""), 0
    for piece in with_checkpoints(pieces):
        size += len(piece)
        check_size(size)
        whole.write(piece)
    return whole.getvalue()


def _chunks(text: str) -> Iterator[str]:
    for start in range(0, len(text), _CHUNK):
        checkpoint()
        yield text[start : start + _CHUNK]


def _require_within(text: str, index: int) -> None:
    if not 0 <= index <= len(text):
        raise OutOfRange
