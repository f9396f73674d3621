"""The hash chain. A line is `{"hash":"H",REST`, where H is the SHA-256 of the previous line's H followed by REST."""

from binascii import hexlify
from collections.abc import Iterator
from hashlib import sha256
from typing import NamedTuple

import msgspec

from toolweave._journal.records import VERSION, AnyLine, Line
from toolweave_bridge.errors import StorageError
from toolweave_bridge.pipeline.ledger import Json

_OPENING = b'{"hash":"'
_HASH_END = len(_OPENING) + 64
_REST = _HASH_END + len(b'",')
_DATA = b',"data":'
_COPIED_BYTES = 1 << 12

_write_line = msgspec.json.Encoder().encode
_read_line = msgspec.json.Decoder(AnyLine).decode
check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


class _Versioned(msgspec.Struct):
    version: int = VERSION


class Link(NamedTuple):
    line: AnyLine
    data: bytes | None
    hash: bytes
    end: int


def seal(previous: bytes, line: Line, data: Json | None, chunks: list[Json]) -> bytes:
    """Add a line's bytes to `chunks`, and give its hash."""
    members = _write_line(line)
    if data and b"\n" in data:
        data = data.replace(b"\n", b" ")
    if data is None or len(data) < _COPIED_BYTES:
        rest = members[1:] if data is None else b"".join((members[1:-1], _DATA, data, b"}"))
        digest = hexlify(sha256(previous + rest).digest())
        chunks.append(b'{"hash":"%b",%b\n' % (digest, rest))
        return digest
    head = members[1:-1] + _DATA
    hasher = sha256(previous + head)
    hasher.update(data)
    hasher.update(b"}")
    digest = hexlify(hasher.digest())
    chunks += b'%b%b",%b' % (_OPENING, digest, head), data, b"}\n"
    return digest


def as_data(json: Json) -> Json:
    """What a worker sent stays one JSON value, so that it cannot add members to its line."""
    try:
        check_syntax(json)
    except (msgspec.DecodeError, RecursionError):
        return _write_line(json.decode(errors="replace"))
    return json


def links(content: bytes, location: str) -> Iterator[Link]:
    """Check and give each whole line."""
    previous, start, number, view = b"", 0, 0, memoryview(content)
    while (end := content.find(b"\n", start)) >= 0:
        number += 1
        try:
            data_at = content.find(_DATA, start, end)
            members = content[start:end] if data_at < 0 else content[start:data_at] + b"}"
            if not start and (version := msgspec.json.decode(members, type=_Versioned).version) > VERSION:
                raise StorageError(f"{location} has format version {version}, not {VERSION}. Upgrade Toolweave")
            hasher = sha256(previous)
            hasher.update(view[start + _REST : end])
            previous = hasher.hexdigest().encode()
            if not content.startswith(b'%b%b",' % (_OPENING, previous), start):
                raise ValueError("its hash does not match, so it was changed, or lines were moved or dropped")
            line = _read_line(members)
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{location} is damaged: line {number}: {error}") from None
        start = end + 1
        yield Link(line, None if data_at < 0 else content[data_at + len(_DATA) : end - 1], previous, start)
