"""A tool's result as JSON. Unlike other values, it may hold iterators, and objects for the host's `encoder`."""

import io
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from typing import Any

import msgspec

from toolweave_bridge.slicing import Pacer
from toolweave_bridge.values.encoding import (
    NotJson,
    UnknownType,
    check_length,
    decode,
    encode,
    encode_in_slices,
    simplify,
)
from toolweave_sandbox.wire import MAX_VALUE_BYTES

Encoder = Callable[[Any], Any]


class Encoded(msgspec.Struct):
    """A result that was encoded where its tool ran: its JSON, or why it has none."""

    outcome: bytes | Exception


class ConversionFailed(Exception):
    """The host's `encoder`, or an iterator inside a result, raised the exception that is this one's cause."""


class _Converter(msgspec.Struct):
    """Converts the values of one result. Encoding takes several passes, and the host's code must run only once."""

    _encoder: Encoder | None
    # By id. Each holds its value too, so that the id stays taken.
    _converted: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if not (known := self._converted.get(id(value))):
            try:
                return simplify(value)
            except UnknownType as unknown:
                known = self._converted[id(value)] = value, self._convert(value, unknown)
        if isinstance(known[1], Exception):
            raise known[1]
        return known[1]

    def _convert(self, value: Any, unknown: UnknownType) -> Any:
        """Give a simpler value, or the exception that tells why there is none."""
        try:
            if not is_stream(value):
                converted = self._encoder(value) if self._encoder else value
                return unknown if converted is value else converted
            outcome = encode_stream(value, self._encoder, lambda: True).outcome
        except Exception as error:
            raise ConversionFailed(f"converting a {type(value).__name__} failed") from error
        if isinstance(outcome, ConversionFailed):
            raise outcome
        return decode(outcome) if isinstance(outcome, bytes) else outcome


def is_stream(value: object) -> bool:
    """Say whether a value gives items that stand for a list. A file is an iterator too, but is no list of lines."""
    return hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)


async def encode_result(result: Any, encoder: Encoder | None) -> bytes:
    """Give a result as JSON. Raise `NotJson` or `ConversionFailed` if it cannot be sent."""
    if not isinstance(result, Encoded):
        return await encode_in_slices(result, _Converter(encoder))
    if isinstance(result.outcome, Exception):
        raise result.outcome
    return result.outcome


def encode_at_once(result: Any, encoder: Encoder | None) -> Encoded:
    """Encode a result in one go, which suits a thread."""
    try:
        check_length(json := encode(result, _Converter(encoder)))
    except Exception as error:
        return Encoded(error)
    return Encoded(json)


class _Array:
    """The JSON of a stream's items so far. Each is encoded as it comes, so an endless stream stops at the limit."""

    def __init__(self, encoder: Encoder | None) -> None:
        self._encoder, self._json, self._count = encoder, bytearray(b"["), 0
        self._fault: Exception | None = None

    def add(self, item: Any) -> bool:
        """Add an item, and say whether more may follow."""
        try:
            self._json += b"," * bool(self._count) + encode(item, _Converter(self._encoder))
        except Exception as error:
            self._fault = NotJson(f"item {self._count}: {error}") if isinstance(error, NotJson) else error
        self._count += 1
        if len(self._json) >= MAX_VALUE_BYTES:
            self._fault = NotJson(f"its first {self._count:,} items pass the 64 MiB that one result may take")
        return not self._fault

    def encoded(self) -> Encoded:
        return Encoded(self._fault or bytes(self._json + b"]"))


def encode_stream(stream: Iterator[Any], encoder: Encoder | None, is_wanted: Callable[[], bool]) -> Encoded:
    """Read an iterator to its end, or until it is no longer wanted. What it raises is raised here."""
    array = _Array(encoder)
    try:
        for item in stream:
            if not (array.add(item) and is_wanted()):
                break
    finally:
        _close(stream)
    return array.encoded()


async def encode_stream_on_loop(stream: Iterator[Any] | AsyncIterator[Any], encoder: Encoder | None) -> Encoded:
    """Do as `encode_stream` for an async tool, and let the event loop go on meanwhile."""
    array, pacer = _Array(encoder), Pacer()
    items = stream if isinstance(stream, AsyncIterator) else _as_async(stream)
    try:
        async for item in items:
            if not array.add(item):
                break
            if pacer.must_wait:
                await pacer.wait()
    finally:
        if isinstance(items, AsyncGenerator):
            await items.aclose()
    return array.encoded()


async def _as_async(stream: Iterator[Any]) -> AsyncIterator[Any]:
    try:
        for item in stream:
            yield item
    finally:
        _close(stream)


def _close(stream: Iterator[Any]) -> None:
    """End a generator now, so that its clean-up runs where its tool did."""
    if isinstance(stream, Generator):
        stream.close()
