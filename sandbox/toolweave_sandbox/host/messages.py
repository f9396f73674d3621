"""What a script is given, what it asks, and how it ends."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from toolweave_sandbox.host.memory import Reservation
from toolweave_sandbox.wire import State


@dataclass(slots=True, kw_only=True)
class Program:
    """A script's code, with the limits and data that its VM starts with.

    With the same steps, the same program does the same thing.
    """

    code: bytes
    seed: bytes
    fuel: int
    memory: int
    open_requests: int
    transfer: int
    # JSON for each `Slot` of the prelude, or nothing. The first seldom changes, so a worker loads it ahead while idle.
    data: tuple[bytes, ...]
    # Whether it has blobs to fetch.
    may_fetch: bool = False


class Request(msgspec.Struct):
    """What a script asks of the host: a call or a service, by `name`. A script numbers its requests from 0."""

    id: int
    name: str
    json: bytearray
    # A large request's share of the host's memory. Release it once `json` is dropped.
    reservation: Reservation | None = None
    # The line of the script that made it, or 0 if none did.
    line: int = 0


class Answer(msgspec.Struct, gc=False):
    """The host's answer to the request `id`. It resolves the script's promise if `ok`, and otherwise rejects it."""

    id: int
    ok: bool
    json: bytes


@dataclass(slots=True)
class OutputItem:
    """Something that a script printed or handed over.

    Text and console items have `text`. An image has `mime_type` and base64 `data`, and a file has those and a `name`.
    """

    type: Literal["text", "console", "image", "file"]
    text: str | None = None
    data: str | None = None
    mime_type: str | None = None
    name: str | None = None


class Thrown(msgspec.Struct):
    """An error that a script threw, or with which a promise was rejected."""

    message: str
    stack: str = ""


class ExitReport(msgspec.Struct):
    """What the prelude tells of a script that returned or threw."""

    error: Thrown | None = None
    # JSON text by key, or None for a deletion.
    store_changes: dict[str, str | None] = msgspec.field(default_factory=dict, name="writes")
    # The key and the size in bytes of each large value that it stored.
    attached: list[tuple[str, int]] = []
    unhandled: list[Thrown] = []
    notes: list[str] = []


@dataclass(slots=True)
class VmExit:
    """How a script ended. `value` is the JSON that it returned."""

    state: State
    value: bytearray | None = None
    # The JSON of the large values that it stored, by key.
    attachments: dict[str, memoryview] = field(default_factory=dict)
    report: ExitReport = field(default_factory=ExitReport)
    # Made in the last step, so never started. Their JSON may be cut short.
    late_requests: list[Request] = field(default_factory=list)
