"""The lines of a session, in version 3 of Pi's format."""

import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from toolweave_bridge.values.encoding import encode

VERSION = 3
STORE_TYPE = "codemode-store"
OWN_TYPES = "toolweave-"
RUN_TYPE, EXPIRY_TYPE, REUSE_TYPE = "toolweave-run", "toolweave-expired", "toolweave-reuse"
LOADED_TYPE, TAINT_TYPE, CHARGE_TYPE = "toolweave-tools", "toolweave-source", "toolweave-charge"
QUEUED_TYPE = "toolweave-queued"


class Header(msgspec.Struct):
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
        """Callers choose ids, and may choose one twice. Pi's are random."""
        return self.instance or self.id


class Entry(msgspec.Struct, rename="camel", gc=False):
    """Only what places an entry in the tree is kept decoded."""

    type: str
    id: str
    parent_id: str | None
    custom_type: Any = None
    # Not read from the line.
    line: Any = msgspec.field(default=b"", name="")

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(self.line)
        return fields

    def is_custom(self, custom_type: str) -> bool:
        return bool(self.custom_type == custom_type) and self.type == "custom"


_read_entry = msgspec.json.Decoder(Entry).decode


def read_entry(line: bytes) -> Entry:
    """Raise `ValueError` or `RecursionError` if it is not one."""
    line.decode()
    try:
        entry = _read_entry(line)
    except msgspec.DecodeError:
        # Pi writes half a surrogate pair as an escape, which only Python's own decoder takes.
        entry = msgspec.convert(json.loads(line), Entry)
    entry.line = line
    return entry


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def milliseconds(timestamp: Any) -> int | None:
    try:
        return round(datetime.fromisoformat(timestamp).timestamp() * 1000)
    except (TypeError, ValueError):
        return None


def new_id() -> str:
    # Twice the length of Pi's, so that writers need not look for a clash.
    return os.urandom(8).hex()


def entry_line(entry_id: str, parent_id: str | None, fields: Mapping[str, Any]) -> bytes:
    return encode({"type": fields["type"], "id": entry_id, "parentId": parent_id, "timestamp": now(), **fields})


def custom(custom_type: str, data: Any) -> dict[str, Any]:
    return {"type": "custom", "customType": custom_type, "data": data}
