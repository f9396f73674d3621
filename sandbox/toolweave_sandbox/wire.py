"""The frames that pass between host, worker and guest. guest/c/mailbox.c holds the same numbers."""

import struct
from collections.abc import Iterator
from enum import IntEnum

HEADER = struct.Struct("<BII")  # kind, id, length of the payload
SETTINGS = struct.Struct("<32sIIQ")  # seed, memory, open requests, transfer
CLOCK = struct.Struct("<d")  # milliseconds since 1970
ALLOTMENT = struct.Struct("<QQ")  # fuel and memory: allowed in BEGIN, used in SUMMARY
LINE = struct.Struct("<I")  # at the start of a REQUEST: the script's line that made it, or 0

# One argument, result or returned value. The host holds each whole.
MAX_VALUE_BYTES = 64 << 20
# What is kept of a request that is made in a script's last step, and so never starts.
LATE_REQUEST_BYTES = LINE.size + 4096
MAX_BLOB_NAME_BYTES = 64


class Event:
    """The kinds of frame that the guest reads. A batch of these is the payload of PRELOAD or STEP."""

    SETTINGS, DATA, CLOCK, SCRIPT, ANSWER, REJECTION = range(1, 7)


class Command:
    """The kinds of frame that the host sends to a worker."""

    PRELOAD = 16  # Load these events into a fresh VM, and into each later one.
    BEGIN = 17  # Set the next script's limits on fuel and memory. The id is 1 if it may FETCH.
    STEP = 18  # Run the VM on these events.
    ABANDON = 19  # Drop the script, which is waiting.
    BLOB = 27  # What a FETCH asked for.


class Notice:
    """The kinds of frame that a worker sends to the host. After any FETCH, a step gives a SUMMARY first and DONE last.

    Only DONE follows the VALUE. The host keeps the value's memory reserved, so a later frame that had to wait for room
    could wait for good.
    """

    SUMMARY = 20  # The script's `State`, and the fuel and memory that it has used.
    OUTPUT = 21  # What it printed, a line of JSON for each item.
    REQUEST = 22  # One request that it made.
    UNREADABLE = 23  # The VM could not take the answer to this request.
    REPORT = 24  # Its error and its changes to the store, once it has returned or thrown.
    VALUE = 25  # What it returned, in as many bytes as the id says, and then the REPORT's attachments.
    DONE = 26  # The step is over.
    FETCH = 28  # The script needs the blob of this name, and stands still until it has come.


class State(IntEnum):
    """Where a script stands after a step. It travels as the id of the SUMMARY."""

    WAITING = 0
    RETURNED = 1
    THREW = 2
    OVER_MEMORY = 3
    OVER_REQUESTS = 4
    OVER_TRANSFER = 5
    OVER_OUTPUT = 6
    # The worker decides the rest.
    OVER_VALUE = 7
    OVER_FUEL = 8
    OVER_STACK = 9
    TRAPPED = 10
    STOPPED = 11


class ProtocolError(Exception):
    """The other side sent what the protocol does not allow."""


def frame(kind: int, identifier: int = 0, payload: bytes | memoryview = b"") -> bytes:
    return HEADER.pack(kind, identifier, len(payload)) + payload


def split_frames(batch: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Give the kind, id and payload of each frame in a whole batch."""
    at = 0
    while at < len(batch):
        kind, identifier, length = HEADER.unpack_from(batch, at)
        at += HEADER.size + length
        yield kind, identifier, batch[at - length : at]


class FrameReader:
    """Collects frames from a stream. A header is seen first, so that a payload can be refused or made to wait."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> None:
        self._buffer += data

    def is_empty(self) -> bool:
        return not self._buffer

    def header(self) -> tuple[int, int, int] | None:
        return HEADER.unpack_from(self._buffer) if len(self._buffer) >= HEADER.size else None

    def take(self, length: int) -> bytearray | None:
        """Remove the first frame and give its payload, or None if it has not all arrived."""
        buffer, end = self._buffer, HEADER.size + length
        if len(buffer) < end:
            return None
        if length < len(buffer) - end:
            payload = buffer[HEADER.size : end]
            del buffer[:end]
            return payload
        # Copy whichever part is smaller, so that a large payload is never held twice.
        self._buffer = buffer[end:]
        del buffer[end:], buffer[: HEADER.size]
        return buffer
