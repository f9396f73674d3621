"""The bound on what scripts can make the host hold.

Bytes alone do not bound it: `[{},{},…]` takes 24 times its size as Python objects. So the memory that a script's JSON
will take is estimated before it is decoded, and every run of an engine draws on the same two pools.
"""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from toolweave_bridge.slicing import LONG_JSON_BYTES, sliced, yield_to_loop
from toolweave_bridge.values.encoding import NotJson, decode
from toolweave_bridge.values.long_json import chunks_of, decode_in_pieces
from toolweave_sandbox.host.memory import MemoryPool, Reservation, RunQuota

# The pools are separate, so that a call which holds queued bytes can always get to decode them.
_QUEUED_BYTES = 96 << 20
_DECODED_BYTES = 128 << 20

_UNMETERED_BYTES = 1 << 12
_CHUNKS_PER_TURN = 16
# Strings decode quickly, but a number such as 1e300 takes 15 µs. So JSON with more than this outside its strings is
# decoded in pieces, which takes longer in all.
_DECODED_AT_ONCE_BYTES = 1 << 15
# What CPython allocates for a small dict, for a list, and for a member with its place in the container.
_WEIGHTS = {b"{": 184, b"[": 88, b",": 48, b":": 48}


class TooLargeToDecode(NotJson):
    """Decoding would take more memory than the whole pool has."""


class HostMemory:
    """An engine's two pools: one for JSON that waits to be decoded, and one for decoded values."""

    def __init__(self) -> None:
        self.queued, self.decoded = MemoryPool(_QUEUED_BYTES), MemoryPool(_DECODED_BYTES)


class RunMemory:
    """One run's share of its engine's pools."""

    def __init__(self, host: HostMemory) -> None:
        self.queued, self._decoded = RunQuota(host.queued), RunQuota(host.decoded)

    async def decode(self, json: bytes | bytearray) -> tuple[Any, Reservation | None]:
        """Decode a script's JSON once there is room. Release the reservation when the value is dropped."""
        if len(json) <= _UNMETERED_BYTES:
            return decode_untrusted(json), None
        weight, outside_bytes = await _measure(json)
        # One character beyond Latin-1 widens its whole string.
        reservation = self._decoded.reserve(weight + len(json) * (1 if json.isascii() else 4))
        try:
            await reservation.ready
            is_slow = outside_bytes > _DECODED_AT_ONCE_BYTES
            value = await decode_in_slices(json) if is_slow else decode_untrusted(json)
            if len(json) > LONG_JSON_BYTES:
                await yield_to_loop()
            return value, reservation
        except BaseException:
            reservation.release()
            raise


def decode_untrusted(json: bytes | bytearray) -> Any:
    """Decode JSON, and raise `NotJson` whatever is wrong with it."""
    try:
        return decode(json)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise NotJson(str(error)) from None


async def decode_in_slices(json: bytes | bytearray) -> Any:
    """Decode as `decode_untrusted` does, but let the event loop go on, unless a key is repeated. It takes longer."""
    with suppress(msgspec.DecodeError, ValueError):
        return await sliced(decode_in_pieces, json)
    return decode_untrusted(json)


async def _measure(json: bytes | bytearray) -> tuple[int, int]:
    """Estimate the containers' memory and count the bytes outside strings, while the event loop goes on."""
    weight = outside_bytes = 0
    for number, chunk in enumerate(chunks_of(json), 1):
        outside = chunk.outside_strings
        outside_bytes += len(outside)
        weight += sum(outside.count(mark) * size for mark, size in _WEIGHTS.items())
        if weight > _DECODED_BYTES:
            raise TooLargeToDecode("it has too many objects, arrays and members for the host to hold; send it in parts")
        if number % _CHUNKS_PER_TURN == 0:
            await asyncio.sleep(0)
    return weight, outside_bytes
