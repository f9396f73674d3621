"""What is kept of each call."""

from dataclasses import dataclass
from typing import Any, Literal

from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_bridge.values.nesting import check_depth

CallStatus = Literal["ok", "error", "invalid", "denied", "cancelled", "uncertain", "pending", "reused"]

# A run keeps a record of every call, so each must stay small.
_MAX_ARGUMENT_BYTES = 2048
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """A call was made (its status is `pending`), has ended, or has got so far by its server's account."""

    run_id: str
    call: CallRecord
    done: float | None = None
    total: float | None = None
    message: str | None = None


def bounded_arguments(json: bytes | bytearray) -> Any:
    if len(json) <= _MAX_ARGUMENT_BYTES:
        try:
            check_depth(json)
            return decode_untrusted(json)
        except NotJson:
            pass
    return json[:_MAX_ARGUMENT_BYTES].decode(errors="ignore") + "…"
