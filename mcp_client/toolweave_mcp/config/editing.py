"""Changing the servers in one of our own files, and nothing else in it."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolweave_bridge.errors import UsageError
from toolweave_mcp.config import trust
from toolweave_mcp.config.places import PROJECT_FILE
from toolweave_mcp.config.reading import parse, read_bytes
from toolweave_system.files import PRIVATE_FOLDER, locked_folder, write_privately


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    """Give the file's servers by name, and save them after the block."""
    with _locked(path):
        before = read_bytes(path) if path.exists() else b""
        document = parse(before, path)
        if not isinstance(servers := document.setdefault("mcpServers", {}), dict):
            raise UsageError(f"Cannot change {path}: its `mcpServers` is not an object")
        yield servers
        content = json.dumps(document, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        if _has_comments(before):
            copy = path.with_name(f"{path.name}.{os.urandom(3).hex()}.bak")
            write_privately(copy, before, durable=True)
            warnings.warn(f"Comments are not kept, so the earlier file is now {copy}", stacklevel=1)
        write_privately(path.resolve(), content, durable=True)
        if path == PROJECT_FILE and (not before or trust.is_trusted(path, before)):
            trust.trust(path, content)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock a file's folder against other editors, and turn an `OSError` in the block into a `UsageError`."""
    try:
        path.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        with locked_folder(path.parent):
            yield
    except OSError as error:
        raise UsageError(f"Cannot change {path}: {error.strerror}") from None


def _has_comments(content: bytes) -> bool:
    try:
        json.loads(content.strip() or b"{}")
    except ValueError:
        return True
    return False
