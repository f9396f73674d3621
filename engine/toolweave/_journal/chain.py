"""The hash chain. A line is `{"hash":"H",REST`, where H is the SHA-256 of the previous line's H followed by REST."""

import asyncio
from binascii import hexlify
from collections.abc import Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from toolweave._journal.records import VERSION, AnyLine, Line
from toolweave._storage.interface import Chunk
from toolweave._storage.pieces import PIECE_BYTES
from toolweave_bridge.errors import StorageError
from toolweave_bridge.pipeline.ledger import Json

if TYPE_CHECKING:
    from hashlib import _Hash

_OPENING = b'{"hash":"'
REST_AT = len(_OPENING) + 64 + len(b'",')
DATA, CLOSING = b',"data":', b"}\n"
_COPIED_BYTES = 1 << 12

_write_line = msgspec.json.Encoder().encode
_read_line = msgspec.json.Decoder(AnyLine).decode
check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


class _Versioned(msgspec.Struct):
    version: int = VERSION


class Sealed(NamedTuple):
    """A line with data, ready to be written."""

    chunks: list[Chunk]
    hash: bytes
    # The hash as far as the data, which begins after the first chunk.
    hasher: "_Hash"


def seal(previous: bytes, line: Line, data: Json | None, chunks: list[Chunk]) -> bytes:
    """Add a line's bytes to `chunks`, and give its hash."""
    members = _write_line(line)
    if data and b"\n" in data:
        data = data.replace(b"\n", b" ")
    if data is None or len(data) < _COPIED_BYTES:
        rest = members[1:] if data is None else b"".join((members[1:-1], DATA, data, b"}"))
        digest = hexlify(sha256(previous + rest).digest())
        chunks.append(b'{"hash":"%b",%b\n' % (digest, rest))
        return digest
    head = members[1:-1] + DATA
    hasher = sha256(previous + head)
    hasher.update(data)
    digest = hash_after_data(hasher)
    chunks += b'%b%b",%b' % (_OPENING, digest, head), data, CLOSING
    return digest


async def seal_long(previous: bytes, line: Line, parts: Sequence[Chunk]) -> Sealed:
    """Seal a line whose data is in parts. The event loop has a turn after each piece."""
    head, size = _write_line(line)[1:-1] + DATA, 0
    before_data, pieces = sha256(previous + head), list[Chunk]()
    hasher = before_data.copy()
    for part in parts:
        view = memoryview(part)
        for at in range(0, len(view), PIECE_BYTES):
            piece: Chunk = view[at : at + PIECE_BYTES]
            if b"\n" in (copy := bytes(piece)):
                piece = copy.replace(b"\n", b" ")
            hasher.update(piece)
            pieces.append(piece)
            if (size := size + len(piece)) >= PIECE_BYTES:
                size = await asyncio.sleep(0, 0)
    digest = hash_after_data(hasher)
    return Sealed([b'%b%b",%b' % (_OPENING, digest, head), *pieces, CLOSING], digest, before_data)


def hash_after_data(hasher: "_Hash") -> bytes:
    hasher.update(b"}")
    return hexlify(hasher.digest())


def as_data(json: Json) -> Json:
    """What a worker sent stays one JSON value, so that it cannot add members to its line."""
    try:
        check_syntax(json)
    except (msgspec.DecodeError, RecursionError):
        return _write_line(json.decode(errors="replace"))
    return json


def check_version(members: bytes, location: str) -> None:
    if (version := msgspec.json.decode(members, type=_Versioned).version) > VERSION:
        raise StorageError(f"{location} has format version {version}, not {VERSION}. Upgrade Toolweave")


def unseal(members: bytes, digest: bytes) -> AnyLine:
    """Read a line without its data. Raise `ValueError` unless it carries this hash."""
    if not members.startswith(b'%b%b",' % (_OPENING, digest)):
        raise ValueError("its hash does not match, so it was changed, or lines were moved or dropped")
    line: AnyLine = _read_line(members)
    return line
