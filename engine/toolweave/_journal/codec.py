"""How a journal's lines become bytes, and back.

The lines form a hash chain. A line is `{"hash":"H",REST`, where H is the SHA-256 of the previous line's H followed by
REST. An outcome's data is written and read in parts, since it may hold 64 MiB of value, more of output, and 100,000
calls.
"""

import asyncio
from binascii import hexlify
from collections.abc import Iterable, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec

from toolweave._journal.lines import NOTHING, VERSION, AnyLine, Line, OutcomeData
from toolweave._sessions.store import Placements, check_store_changes
from toolweave._storage.interface import Chunk
from toolweave._storage.pieces import PIECE_BYTES
from toolweave_bridge.errors import StorageError
from toolweave_bridge.records import CallRecord
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.values.encoding import Json
from toolweave_sandbox.host.messages import OutputItem

if TYPE_CHECKING:
    from hashlib import _Hash

_OPENING = b'{"hash":"'
REST_AT = len(_OPENING) + 64 + len(b'",')
DATA, LINE_END = b',"data":', b"}\n"
# As a number, which is found several times quicker than as bytes.
_LINE_BREAK = ord("\n")
# Shorter data is copied into its line. Longer data is a chunk of its own.
_COPIED_BYTES = 1 << 12
# How many calls or items of output are encoded or decoded in one go.
_BATCH = 200

_Item = TypeVar("_Item")

_encode = msgspec.json.Encoder().encode
_decode_line = msgspec.json.Decoder(AnyLine).decode
check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


class _Versioned(msgspec.Struct):
    version: int = VERSION


class EncodedLine(NamedTuple):
    """A line with data, ready to be written."""

    chunks: list[Chunk]
    hash: bytes
    # The hash as far as the data, which begins after the first chunk.
    hasher: "_Hash"


def encode_lines(digest: bytes, lines: Iterable[tuple[Line, Json | None]], chunks: list[Chunk]) -> bytes:
    """Add the bytes of lines, each with its data, to `chunks`. Give the last one's hash, from the one before them."""
    for line, data in lines:
        members = _encode(line)
        if data is None:
            rest = members[1:]
        else:
            one_line = data.replace(b"\n", b" ") if _LINE_BREAK in data else data
            if len(data) >= _COPIED_BYTES:
                head = members[1:-1] + DATA
                hasher = sha256(digest + head)
                hasher.update(one_line)
                digest = hash_after_data(hasher)
                chunks += b'%b%b",%b' % (_OPENING, digest, head), one_line, LINE_END
                continue
            rest = b"".join((members[1:-1], DATA, one_line, b"}"))
        digest = hexlify(sha256(digest + rest).digest())
        chunks.append(b"".join((_OPENING, digest, b'",', rest, b"\n")))
    return digest


async def encode_long_line(previous: bytes, line: Line, parts: Sequence[Chunk]) -> EncodedLine:
    """Encode a line whose data is in parts. The event loop has a turn after each piece."""
    head, size = _encode(line)[1:-1] + DATA, 0
    before_data, pieces = sha256(previous + head), list[Chunk]()
    hasher = before_data.copy()
    for part in parts:
        view = memoryview(part)
        # A part that is searched whole need not be copied piece by piece.
        may_have_break = isinstance(part, memoryview) or _LINE_BREAK in part
        for at in range(0, len(view), PIECE_BYTES):
            piece: Chunk = view[at : at + PIECE_BYTES]
            if may_have_break and _LINE_BREAK in (copy := bytes(piece)):
                piece = copy.replace(b"\n", b" ")
            hasher.update(piece)
            pieces.append(piece)
            size += len(piece)
            if size >= PIECE_BYTES:
                await asyncio.sleep(0)
                size = 0
    digest = hash_after_data(hasher)
    return EncodedLine([b'%b%b",%b' % (_OPENING, digest, head), *pieces, LINE_END], digest, before_data)


def hash_after_data(hasher: "_Hash") -> bytes:
    """Finish the hash of a line whose data has been hashed."""
    hasher.update(b"}")
    return hexlify(hasher.digest())


def as_data(json: Json) -> Json:
    """Give a worker's JSON as it is, or as a string if it is not one value, so it can add no member to its line."""
    try:
        check_syntax(json)
    except (msgspec.DecodeError, RecursionError):
        return _encode(json.decode(errors="replace"))
    return json


def check_version(members: bytes, location: str) -> None:
    """Raise `StorageError` if a journal's first line is from a later format."""
    if (version := msgspec.json.decode(members, type=_Versioned).version) > VERSION:
        raise StorageError(f"{location} has format version {version}, not {VERSION}. Upgrade Toolweave")


def decode_line(members: bytes, digest: bytes) -> AnyLine:
    """Read a line without its data. Raise `ValueError` unless it carries this hash."""
    if not members.startswith(b'%b%b",' % (_OPENING, digest)):
        raise ValueError("its hash does not match, so it was changed, or lines were moved or dropped")
    line: AnyLine = _decode_line(members)
    return line


class RawOutcomeData(msgspec.Struct, kw_only=True):
    """An `OutcomeData` whose long members are still JSON, and share the bytes that they were read from."""

    text: str
    calls: list[msgspec.Raw]
    output: list[msgspec.Raw]
    value: msgspec.Raw = NOTHING
    store_changes: dict[str, str | None] = msgspec.field(default_factory=dict, name="writes")
    stored_outside: Placements = msgspec.field(default_factory=dict, name="outside")
    tainted_by: list[str] = msgspec.field(default_factory=list, name="sources")
    known: dict[str, list[str]] = {}


class _RawItem(msgspec.Struct, gc=False):
    text: msgspec.Raw = msgspec.Raw(b"null")


_read_whole = msgspec.json.Decoder(OutcomeData).decode
read_raw_outcome_data = msgspec.json.Decoder(RawOutcomeData).decode


def check_outcome_data(json: bytes) -> None:
    """Raise `ValueError` unless this is the data of an outcome."""
    check_store_changes(_read_whole(json).store_changes)


async def encode_outcome_data(data: OutcomeData) -> list[bytes | memoryview]:
    """Give the data's JSON in parts. The value is not copied."""
    pacer = Pacer()
    parts: list[bytes | memoryview] = [b'{"text":%b,"calls":[' % _encode(data.text)]
    parts += *await _encoded_items(data.calls, pacer), b'],"output":['
    parts += *await _encoded_output(data.output, pacer), b"]"
    if data.value:
        parts += b',"value":', memoryview(data.value)
    for name, member in (
        (b"writes", data.store_changes),
        (b"outside", data.stored_outside),
        (b"sources", data.tainted_by),
        (b"known", data.known),
    ):
        if member:
            parts.append(b',"%b":%b' % (name, _encode(member)))
    return [*parts, b"}"]


async def decode_outcome_data(raw: RawOutcomeData) -> OutcomeData:
    """Decode the calls and the output, and let the event loop go on meanwhile."""
    check_store_changes(raw.store_changes)
    calls, output = await _decoded_items(raw.calls, CallRecord), await _decoded_items(raw.output, OutputItem)
    return OutcomeData(
        text=raw.text,
        calls=calls,
        output=output,
        value=raw.value,
        store_changes=raw.store_changes,
        stored_outside=raw.stored_outside,
        tainted_by=raw.tainted_by,
        known=raw.known,
    )


async def printed_texts(raw: RawOutcomeData) -> list[msgspec.Raw]:
    """Give each text that the script printed, as JSON."""
    null = _RawItem().text
    return [item.text for item in await _decoded_items(raw.output, _RawItem) if item.text != null]


async def _encoded_items(items: Sequence[object], pacer: Pacer) -> list[bytes | memoryview]:
    parts: list[bytes | memoryview] = []
    for at in range(0, len(items), _BATCH):
        if at and pacer.must_wait:
            await pacer.wait()
        parts += b",", memoryview(_encode(items[at : at + _BATCH]))[1:-1]
    return parts[1:]


async def _encoded_output(items: Sequence[OutputItem], pacer: Pacer) -> list[bytes | memoryview]:
    """Encode as `_encoded_items` does, but a file's base64 a piece at a time. It needs no escapes."""
    parts: list[bytes | memoryview] = []
    for is_file, run in groupby(items, lambda item: item.type == "file"):
        if not is_file:
            parts += b",", *await _encoded_items(list(run), pacer)
            continue
        for item in run:
            before, _, after = _encode(replace(item, data="")).partition(b'"data":"')
            parts += b",", before, b'"data":"'
            for at in range(0, len(data := item.data or ""), PIECE_BYTES):
                if pacer.must_wait:
                    await pacer.wait()
                parts.append(data[at : at + PIECE_BYTES].encode())
            parts.append(after)
    return parts[1:]


async def _decoded_items(items: list[msgspec.Raw], kind: type[_Item]) -> list[_Item]:
    read, pacer, found = msgspec.json.Decoder(kind).decode, Pacer(), list[_Item]()
    for at in range(0, len(items), _BATCH):
        if at and pacer.must_wait:
            await pacer.wait()
        found += map(read, items[at : at + _BATCH])
    return found
