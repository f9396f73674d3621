"""From a configuration file to its document."""

import json
import tomllib
from pathlib import Path
from typing import Any

from toolweave_bridge.errors import UsageError

_MAX_BYTES = 16 << 20


def read_bytes(path: Path) -> bytes:
    """Read a file of at most 16 MiB, or raise `UsageError`."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_BYTES:
        raise UsageError(f"Cannot read {path}: it is larger than 16 MiB")
    return content


def as_text(content: bytes, path: Path) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8") from None


def parse(content: bytes, path: Path) -> dict[str, Any]:
    """Parse a file's content as TOML, or as JSON with comments and trailing commas."""
    text = as_text(content, path)
    try:
        document = tomllib.loads(text) if path.suffix.lower() == ".toml" else _parse_json(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path}: {str(error).replace('<string>:', 'line ')}") from None
    if not isinstance(document, dict):
        raise UsageError(f'Cannot read {path}: it must hold an object, such as {{"mcpServers": {{...}}}}')
    return document


def _parse_json(text: str) -> Any:
    if not text.strip():
        return {}
    try:
        return json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError:
        # It is a thousand times slower, and some clients keep megabytes of history in the same file.
        import json5

        return json5.loads(text, object_pairs_hook=_without_conflicts)


def _without_conflicts(pairs: Any) -> dict[str, Any]:
    """Make an object of its pairs, and refuse a key that has two different values."""
    members = dict(pairs)
    if len(members) < len(pairs) and (conflicts := {name for name, value in pairs if members[name] != value}):
        raise ValueError(f"{min(conflicts)!r} is given twice, with different values")
    return members
