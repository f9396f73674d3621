"""What a call leaves behind: its record, its reply, and reports of its progress."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from toolweave_bridge.tools.secrecy import has_patterns, masked
from toolweave_bridge.values.encoding import TOO_SHORT_TO_BE_DEEP, NotJson, check_depth, decode, encode
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_sandbox.host.messages import OutputItem

CallStatus = Literal["ok", "error", "invalid", "denied", "cancelled", "uncertain", "pending", "planned", "reused"]

# A run keeps a record of every call, so each must stay small.
_MAX_ARGUMENT_BYTES = 2048
_MAX_MASKED_BYTES = 1 << 16
MAX_ERROR_CHARACTERS = 2048


@dataclass(slots=True, kw_only=True)
class CallRecord:
    """One call of a run. Long `arguments` are cut to a string."""

    id: str
    parent_id: str | None
    tool: str
    read_only: bool = False
    status: CallStatus = "pending"
    # The tool returned, even if its result then failed to reach the caller.
    ran: bool = False
    duration_ms: float = 0.0
    error: str | None = None
    arguments: Any = None
    # What the policy said, if there is one. `rule` is None where its default decided.
    verdict: Literal["allow", "ask", "deny"] | None = None
    rule: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """A report that a call was made (its status is `pending`), has ended, or has made progress at its server."""

    run_id: str
    call: CallRecord
    done: float | None = None
    total: float | None = None
    message: str | None = None


ProgressCallback = Callable[[Progress], object]
OutputCallback = Callable[[OutputItem], object]


# A struct, as are the other values that each call makes, since a NamedTuple is built in Python.
class Reply(msgspec.Struct, gc=False):
    """What a caller gets back: a result as JSON, or else the message of an error."""

    json: bytes = b"null"
    error: str | None = None


def bounded_arguments(json: bytes | bytearray, secret: Collection[str] = ()) -> Any:
    """Give a call's arguments as its record keeps them: with secrets masked, and cut to a string if they are long."""
    if secret:
        json = _without_secrets(json, secret)
        if not json:
            return "…"
    if len(json) <= _MAX_ARGUMENT_BYTES:
        try:
            if len(json) > TOO_SHORT_TO_BE_DEEP:
                check_depth(json)
            return decode(json)
        except ValueError:
            pass
    return json[:_MAX_ARGUMENT_BYTES].decode(errors="ignore") + "…"


def _without_secrets(json: bytes | bytearray, secret: Collection[str]) -> bytes | bytearray:
    """Give the arguments with their secrets masked, or empty bytes if they cannot be decoded to find them."""
    # A name stands before its value, so only the part that is kept need be searched.
    kept = json[:_MAX_ARGUMENT_BYTES]
    if not (b"\\u" in kept or has_patterns(secret) or any(encode(name)[:-1] in kept for name in secret)):
        return json
    try:
        check_depth(json[:_MAX_MASKED_BYTES])
        return encode(masked(decode_untrusted(json[:_MAX_MASKED_BYTES]), secret))
    except NotJson:
        return b""
