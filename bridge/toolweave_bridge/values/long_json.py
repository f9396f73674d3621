"""Reading long JSON a chunk at a time, so that the event loop goes on and a deadline can stop it."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import decode

_CHUNK_BYTES = 1 << 14
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ARRAY = ord("[")
# These mark where a piece begins and ends. No script can guess them.
_START_MARK, _END_MARK = os.urandom(16).hex(), os.urandom(16).hex()


class Chunk(NamedTuple):
    """A part of JSON text, split at its quotes."""

    end: int
    spans: list[bytes]
    begins_in_string: bool

    @property
    def outside_strings(self) -> bytes:
        """The chunk's text, with its strings left out."""
        first = 1 if self.begins_in_string else 0
        return b"".join(self.spans[first::2])

    def last_comma(self) -> int:
        """Give the place in the whole text of the chunk's last comma outside strings. It must have one."""
        start = self.end + 1
        for number, span in reversed(list(enumerate(self.spans))):
            start -= len(span) + 1
            if number % 2 == self.begins_in_string and b"," in span:
                break
        return start + span.rindex(b",")


def chunks_of(json: bytes | bytearray) -> Iterator[Chunk]:
    """Cut JSON text into chunks. Escaped quotes and backslashes are blanked, so that each quote is a string's."""
    start, in_string = 0, False
    while start < len(json):
        text = bytes(json[start : start + _CHUNK_BYTES]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if text.endswith(b"\\"):
            text += b"_"
        start += len(text)
        spans = text.split(b'"')
        yield Chunk(start, spans, in_string)
        if len(spans) % 2 == 0:
            # The chunk has an odd number of quotes.
            in_string = not in_string


def decode_in_pieces(json: bytes | bytearray) -> Any:
    """Give what `decode` would. Raise `ValueError` if the text is not JSON, or a repeated key hides where it was cut.

    The text is cut at commas. Each piece gets the brackets that it lacks, and its members are added to the containers
    that the piece before left open.
    """
    whole: list[Any] = []
    open_containers: list[Any] = [whole]
    start, brackets = 0, bytearray()
    # A piece begins with a comma. Each but the first has the one at which it was cut.
    lead = b","
    try:
        for chunk in chunks_of(json):
            before, comma, after = chunk.outside_strings.rpartition(b",")
            _follow_brackets(brackets, before)
            if comma:
                end = chunk.last_comma()
                _add_piece(open_containers, lead + json[start:end] + _closing_text(brackets))
                open_containers = _left_open(whole, len(brackets))
                start, lead = end, b""
            _follow_brackets(brackets, after)
            checkpoint()
        _add_piece(open_containers, lead + json[start:])
        [value] = whole
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("its pieces do not fit together") from error
    return value


def _follow_brackets(brackets: bytearray, text: bytes) -> None:
    """Bring the list of open brackets up to the end of some text that has no strings."""
    for bracket in text.translate(None, _ALL_BUT_BRACKETS).replace(b"{}", b"").replace(b"[]", b""):
        if bracket in b"[{":
            brackets.append(bracket)
        else:
            brackets.pop()


def _closing_text(brackets: bytearray) -> bytes:
    """Give text that puts the end mark in the innermost open container, and closes them all."""
    end_mark = f',"{_END_MARK}"' if brackets[-1] == _ARRAY else f',"{_END_MARK}":0'
    return end_mark.encode() + brackets[::-1].translate(bytes.maketrans(b"[{", b"]}"))


def _add_piece(open_containers: list[Any], text: bytes | bytearray) -> None:
    """Decode a piece of text, and add its members to the open containers."""
    # Each container is opened again with the next as its first member, and the last with a zero.
    opening = "".join("[" if isinstance(container, list) else f'{{"{_START_MARK}":' for container in open_containers)
    piece = decode(opening.encode() + b"0" + text + b"]")
    for container in open_containers:
        if isinstance(container, list):
            inner = piece.pop(0)
            container.extend(piece)
        else:
            inner = piece.pop(_START_MARK)
            container.update(piece)
        piece = inner


def _left_open(whole: list[Any], depth: int) -> list[Any]:
    """List the containers that lead to the end mark, and take the mark out."""
    containers: list[Any] = [whole]
    for _ in range(depth):
        outer = containers[-1]
        containers.append(outer[-1] if isinstance(outer, list) else next(reversed(outer.values()), None))
    innermost = containers[-1]
    last = innermost.pop() if isinstance(innermost, list) else innermost.popitem()[0]
    if last != _END_MARK:
        raise ValueError("a key is repeated")
    return containers
