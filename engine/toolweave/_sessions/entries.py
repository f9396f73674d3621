"""The lines of a session, in version 3 of Pi's format."""

import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from toolweave_bridge.values.encoding import encode

VERSION = 3

# The `customType` of each kind of custom entry. Only the engine may add those that begin with `OWN_TYPE_PREFIX`.
OWN_TYPE_PREFIX = "toolweave-"
STORE_TYPE = "codemode-store"
OUTSIDE_TYPE = "toolweave-store"
RUN_TYPE = "toolweave-run"
EXPIRY_TYPE = "toolweave-expired"
REUSE_TYPE = "toolweave-reuse"
LOADED_TYPE = "toolweave-tools"
TAINT_TYPE = "toolweave-source"
KNOWN_TYPE = "toolweave-known"
CHARGE_TYPE = "toolweave-charge"
QUEUED_TYPE = "toolweave-queued"
PRINCIPAL_TYPE = "toolweave-principal"
# The member of a user's message that has the user's own words, if its content is not all theirs.
USER_TEXT = "userText"


class Header(msgspec.Struct):
    """A session's first line."""

    type: str
    id: str
    version: int = 1
    timestamp: str = ""
    principal: dict[str, Any] | None = None
    instance: str | None = None
    # Runs that had not ended in the session that this was forked from.
    parent_runs: list[str] = msgspec.field(default_factory=list, name="parentRuns")

    @property
    def identity(self) -> str:
        """What tells this session from any other. Callers choose ids, and may choose one twice. Pi's are random."""
        return self.instance or self.id


class Entry(msgspec.Struct, rename="camel", gc=False):
    """One line of a session, after its header. Only what places an entry in the tree is kept decoded."""

    type: str
    id: str
    parent_id: str | None
    custom_type: Any = None
    # Not read from the line.
    line: Any = msgspec.field(default=b"", name="")

    def fields(self) -> dict[str, Any]:
        """Decode the whole line, anew each time."""
        fields: dict[str, Any] = json.loads(self.line)
        return fields

    def is_custom(self, custom_type: str) -> bool:
        return bool(self.custom_type == custom_type) and self.type == "custom"


_read_entry = msgspec.json.Decoder(Entry).decode


def read_entry(line: bytes) -> Entry:
    """Decode a line as an entry. Raise `ValueError` or `RecursionError` if it is not one."""
    line.decode()  # Raises unless the whole line is UTF-8.
    try:
        entry = _read_entry(line)
    except msgspec.DecodeError:
        # Pi writes half a surrogate pair as an escape, which only Python's own decoder takes.
        entry = msgspec.convert(json.loads(line), Entry)
    entry.line = line
    return entry


def now() -> str:
    """Give the time as an entry's `timestamp` has it."""
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def milliseconds(timestamp: Any) -> int | None:
    """Turn an entry's `timestamp` into milliseconds since 1970, or None if it is malformed."""
    try:
        return round(datetime.fromisoformat(timestamp).timestamp() * 1000)
    except (TypeError, ValueError):
        return None


def new_id() -> str:
    # Twice the length of Pi's, so that writers need not look for a clash.
    return os.urandom(8).hex()


def entry_line(entry_id: str, parent_id: str | None, fields: Mapping[str, Any]) -> bytes:
    """Encode an entry, adding its id, its parent and the time."""
    return encode({"type": fields["type"], "id": entry_id, "parentId": parent_id, "timestamp": now(), **fields})


def custom(custom_type: str, data: Any) -> dict[str, Any]:
    """Make the fields of a custom entry."""
    return {"type": "custom", "customType": custom_type, "data": data}
