"""Finding the servers in any client's document, and telling which client's it is."""

import re
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from toolweave_bridge.errors import UsageError
from toolweave_mcp.config.clients.base import Client, ConfigFile
from toolweave_mcp.config.clients.claude import ClaudeCode, ClaudeDesktop
from toolweave_mcp.config.clients.editors import Cursor, VsCode, VsCodeSettings, Zed
from toolweave_mcp.config.clients.gemini import Gemini
from toolweave_mcp.config.clients.opencode import OpenCode
from toolweave_mcp.config.clients.terminals import Codex, Pi
from toolweave_mcp.config.reading import Members, as_text, has_content, members, parse


@dataclass
class FoundServers:
    """The servers in one document."""

    # The client that the document belongs to.
    client: Client
    # By name, in our format, and not yet checked.
    entries: dict[str, Any] = field(default_factory=dict)
    # Why some of them must not be used.
    problems: dict[str, str] = field(default_factory=dict)


def document_in(content: bytes, path: Path) -> Members:
    """Parse a file that should name servers, and warn if it has no content."""
    if not has_content(as_text(content, path)):
        warnings.warn(f"{path} has no content, so it names no servers", stacklevel=1)
    return parse(content, path)


def servers_in(file: ConfigFile) -> FoundServers:
    """Give the servers in any client's document, each with the restrictions that its client puts on it."""
    clients = _clients_of(file)
    found = FoundServers(clients[0])
    for client in clients:
        if not isinstance(section := client.entries(), dict | None):
            raise UsageError(
                f"Cannot read {file.path or '`mcp`'}: its servers must be an object, with their names as keys"
            )
        if section and not found.entries:
            found.client = client
        for name, given in members(section).items():
            found.entries[name], problem = client.read(name, given) if isinstance(given, dict) else (given, None)
            if problem and found.entries[name].get("enabled") is not False:
                found.problems[name] = problem
    return found if found.entries else _outside_any_section(file) or found


def _clients_of(file: ConfigFile) -> list[Client]:
    """Give a reader for each section that servers may be in. Only `mcpServers` is several clients'."""
    document, location = file.document, file.location
    owner: type[Client] = Client
    if Gemini.owns(document, location):
        # Its `mcp` holds options.
        return [Gemini(file), VsCode(file), Codex(file), Zed(file)]
    if ClaudeCode.owns(document, location):
        owner = ClaudeCode
    elif Pi.owns(location):
        owner = Pi
    elif location.parent.name == ".cursor":
        owner = Cursor
    elif location.name == "claude_desktop_config.json":
        owner = ClaudeDesktop
    last = OpenCode if OpenCode.owns(document, location) else VsCodeSettings
    return [kind(file) for kind in (owner, VsCode, Codex, Zed, last)]


def _outside_any_section(file: ConfigFile) -> FoundServers | None:
    """Read a document that is itself a map of servers. Refuse one whose section's name is misspelt."""
    if file.document and all({"command", "url", "openapi"} & members(entry).keys() for entry in file.document.values()):
        return servers_in(replace(file, document={"mcpServers": file.document}))
    for key, value in file.document.items():
        if value and re.fullmatch(r"(?i)\W*(mcp|context)?[\W_]?servers?\W*", str(key)):
            raise UsageError(f"Cannot read {file.path or '`mcp`'}: {key!r} should be 'mcpServers'")
    return None
