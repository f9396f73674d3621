"""An outcome's data, written and read in parts. It may hold 64 MiB of value, more of output, and 100,000 calls."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from toolweave._journal.records import NOTHING, Closing
from toolweave._sessions.store import check_writes
from toolweave_bridge.pipeline.records import CallRecord
from toolweave_bridge.slicing import Pacer
from toolweave_sandbox.host.messages import OutputItem

_BATCH = 200

_Item = TypeVar("_Item")

_encode = msgspec.json.Encoder().encode


class RawClosing(msgspec.Struct, kw_only=True):
    """A `Closing` whose long members are still JSON, and share the bytes that they were read from."""

    text: str
    calls: list[msgspec.Raw]
    output: list[msgspec.Raw]
    value: msgspec.Raw = NOTHING
    writes: dict[str, str | None] = {}
    sources: list[str] = []


class _RawItem(msgspec.Struct, gc=False):
    text: msgspec.Raw = msgspec.Raw(b"null")


_read_whole = msgspec.json.Decoder(Closing).decode
read_raw = msgspec.json.Decoder(RawClosing).decode


def check(json: bytes) -> None:
    """Raise `ValueError` unless this is a closing."""
    check_writes(_read_whole(json).writes)


async def encoded(closing: Closing) -> list[bytes | memoryview]:
    """Give its JSON in parts. The value is not copied."""
    pacer = Pacer()
    parts: list[bytes | memoryview] = [b'{"text":%b,"calls":[' % _encode(closing.text)]
    parts += *await _encoded_items(closing.calls, pacer), b'],"output":['
    parts += *await _encoded_items(closing.output, pacer), b"]"
    if closing.value:
        parts += b',"value":', memoryview(closing.value)
    for name, member in (b"writes", closing.writes), (b"sources", closing.sources):
        if member:
            parts.append(b',"%b":%b' % (name, _encode(member)))
    return [*parts, b"}"]


async def decoded(raw: RawClosing) -> Closing:
    check_writes(raw.writes)
    calls, output = await _decoded_items(raw.calls, CallRecord), await _decoded_items(raw.output, OutputItem)
    return Closing(text=raw.text, calls=calls, output=output, value=raw.value, writes=raw.writes, sources=raw.sources)


async def texts_of(raw: RawClosing) -> list[msgspec.Raw]:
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


async def _decoded_items(items: list[msgspec.Raw], kind: type[_Item]) -> list[_Item]:
    read, pacer, found = msgspec.json.Decoder(kind).decode, Pacer(), list[_Item]()
    for at in range(0, len(items), _BATCH):
        if at and pacer.must_wait:
            await pacer.wait()
        found += map(read, items[at : at + _BATCH])
    return found
