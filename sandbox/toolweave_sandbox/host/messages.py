"""What a script is given, what it asks, and how it ends."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from toolweave_sandbox.host.memory import Reservation
from toolweave_sandbox.wire import State


@dataclass(slots=True, kw_only=True)
class Program:
    """With the same steps, the same program does the same thing."""

    code: bytes
    seed: bytes
    fuel: int
    memory: int
    open_requests: int
    transfer: int
    # JSON for the prelude's slots, or nothing. The first seldom changes, so a worker loads it ahead while idle.
    data: tuple[bytes, ...]


class Request(msgspec.Struct):
    id: int
    name: str
    json: bytearray
    # A large request's share of the host's memory. Release it once `json` is dropped.
    reservation: Reservation | None = None


class Answer(msgspec.Struct, gc=False):
    id: int
    ok: bool
    json: bytes


@dataclass(slots=True)
class OutputItem:
    """Something that a script printed: `text` for text and console items, `data` and `mime_type` for an image."""

    type: Literal["text", "console", "image"]
    text: str | None = None
    data: str | None = None
    mime_type: str | None = None


class Thrown(msgspec.Struct):
    message: str
    stack: str = ""


class Report(msgspec.Struct):
    error: Thrown | None = None
    # JSON text by key, or None for a deletion.
    store_changes: dict[str, str | None] = msgspec.field(default_factory=dict, name="writes")
    unhandled: list[Thrown] = []
    notes: list[str] = []


@dataclass(slots=True)
class VmExit:
    state: State
    value: bytearray | None = None
    report: Report = field(default_factory=Report)
    # Made in the last step, so never started. Their JSON may be cut short.
    late_requests: list[Request] = field(default_factory=list)
