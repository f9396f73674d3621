"""From what a host names to the servers that it gets. A bad entry spoils only itself."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from toolweave_bridge.catalog import API_PREFIX, MCP_PREFIX
from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.checked import json_object
from toolweave_mcp.config import trust
from toolweave_mcp.config.clients.base import ConfigFile
from toolweave_mcp.config.dialects import document_in, servers_in
from toolweave_mcp.config.entries import ApiEntry, ObjectEntry, ServerEntry, check_entry, is_url, names_api
from toolweave_mcp.config.objects import ServerObject, is_server_object, without_objects
from toolweave_mcp.config.places import PROJECT_FILE, global_file
from toolweave_mcp.config.reading import read_bytes
from toolweave_mcp.config.restrictions import united
from toolweave_mcp.config.variables import Expander
from toolweave_mcp.naming import namespace_of
from toolweave_mcp.secrets import Secrets

_One = str | os.PathLike[str] | Mapping[str, Any] | ServerObject | bool
McpConfig = _One | Sequence[_One] | None
Scope = Literal["global", "project", "file", "program"]

_OVERRIDABLE = ("enabled", "exposure", "toolExposure", "excludeTools", "ask")


@dataclass(slots=True)
class ConfiguredServer:
    """A server as the configuration names it. With no `entry`, it is switched off or has a `problem`."""

    name: str
    scope: Scope
    path: Path | None
    # Its entry in our format, before it was checked.
    written: Any
    entry: ServerEntry | None = None
    problem: str | None = None
    # The server itself, if it runs in this process.
    server_object: ServerObject | None = None
    # An API's OpenAPI document, if that is a file.
    document_file: Path | None = None

    @property
    def is_api(self) -> bool:
        return names_api(self.written)

    @property
    def label(self) -> str:
        """The words with which a message about it begins."""
        return f"The {'API' if self.is_api else 'MCP server'} {self.name!r}"

    @property
    def namespace(self) -> str:
        return namespace_of(self.name, API_PREFIX if self.is_api else MCP_PREFIX)


@dataclass(slots=True)
class _Document:
    """One file or dictionary that names servers."""

    scope: Scope
    path: Path | None
    content: dict[str, Any]
    # What was taken out of a dictionary, by the names of their entries.
    objects: dict[str, ServerObject] = field(default_factory=dict)


def load(config: McpConfig, workspace: Path) -> tuple[list[ConfiguredServer], list[Path]]:
    """Give the servers, and every file that has a say in them. A later entry replaces an earlier one of its name."""
    found: dict[str, ConfiguredServer] = {}
    files = []
    for document in _documents(config):
        path = document.path
        file = ConfigFile(document.content, path, workspace=None if workspace == Path.cwd() else workspace)
        servers = servers_in(file)
        files += [path, *file.side_files] if path else []
        for name, written in servers.entries.items():
            earlier, server_object = found.get(name), document.objects.get(name)
            if earlier and server_object is not None and earlier.server_object not in (None, server_object):
                raise UsageError(
                    f"Two server objects in `mcp` are named {name!r}. Name them in a dictionary, as {{NAME: server}}"
                )
            if earlier and server_object is None and isinstance(earlier.written, dict) and _is_override(written):
                earlier.written = _overridden(earlier.written, written, path)
            else:
                found[name] = ConfiguredServer(name, document.scope, path, written, server_object=server_object)
            if problem := servers.problems.get(name):
                found[name].problem = _cannot_be_used(found[name], problem)
    owners: dict[str, str] = {}
    expander = Expander(workspace, Secrets(), runs_commands=False)
    for server in found.values():
        try:
            if (owner := owners.setdefault(namespace_of(server.name), server.name)) != server.name:
                raise UsageError(f"its tools would have the same names as those of {owner!r}")
            server.entry = None if server.problem else _checked(server, expander)
        except UsageError as error:
            server.problem = _cannot_be_used(server, str(error))
    return list(found.values()), files + expander.files


def _cannot_be_used(server: ConfiguredServer, cause: str) -> str:
    where = f" (its entry is in {server.path})" if server.path else ""
    return f"{server.label} cannot be used: {cause}{where}"


def _checked(server: ConfiguredServer, expander: Expander) -> ServerEntry | None:
    """Validate a server's entry and its variables, running no command. Give None for one that is switched off."""
    if isinstance(server.written, dict) and server.written.get("enabled") is False:
        return None
    entry = check_entry(server.written, None if server.server_object is None else ObjectEntry)
    if entry.auth and server.scope not in ("global", "program"):
        raise UsageError(f"`auth` is allowed only in {global_file()}, so that no other file can redirect a token")
    if not entry.enabled:
        return None
    expanded = expander.entry(entry)
    if isinstance(expanded, ApiEntry) and not is_url(expanded.openapi):
        if "\0" in expanded.openapi:
            raise UsageError("its `openapi` has a NUL character")
        server.document_file = (server.path.parent if server.path else Path()).absolute() / expanded.openapi
        # Whoever can change the document chooses what is requested with the user's credentials.
        expander.files.append(server.document_file)
    if entry.headers_helper:
        # Helpers that were written for Claude Code read this.
        return entry.model_copy(update={"env": {"CLAUDE_CODE_MCP_SERVER_NAME": server.name} | entry.env})
    return entry


def _overridden(entry: dict[str, Any], changes: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """Apply a later file's changes to an entry.

    What the earlier entry says of single tools still holds, unless the later one names them.
    """
    if others := changes.keys() - set(_OVERRIDABLE):
        warnings.warn(f"In {path or '`mcp`'}, {min(others)!r} needs a whole entry, so that server is off", stacklevel=1)
        return entry | {"enabled": False}
    match entry.get("toolExposure"), changes.get("toolExposure"):
        case dict(earlier), dict(later):
            changes = changes | {"toolExposure": earlier | later}
    for key in ("excludeTools", "ask"):
        match entry.get(key), changes.get(key):
            case list(earlier_names), list(later_names):
                changes = changes | {key: united([earlier_names, later_names])}
    return entry | changes


def _is_override(written: object) -> bool:
    """Say whether an entry names no server of its own, and so only changes an earlier one."""
    return isinstance(written, dict) and not (written.keys() & {"command", "url", "type"} or names_api(written))


def _documents(config: object) -> list[_Document]:
    """Read each document that `mcp` names."""
    match config:
        case None | False:
            return []
        case True:
            return _usual_documents()
        case str() | os.PathLike():
            path = Path(config).expanduser()
            scope: Scope = "global" if path.absolute() == global_file() else "file"
            return [_Document(scope, path, document_in(read_bytes(path), path))]
        case Mapping():
            rest, objects = without_objects(config)
            return [_Document("program", None, json_object(rest, "mcp"), objects)]
        case list() | tuple():
            return [document for item in config for document in _documents(item)]
        case _ if is_server_object(config):
            return _documents({"server": config})
    raise UsageError(
        "`mcp` takes the path of a file, a dictionary, a server object, a list of these, or True for the usual files"
    )


def _usual_documents() -> list[_Document]:
    """Read the user's own file, and the project's if the user has trusted it."""
    documents = _documents(global_file()) if global_file().exists() else []
    if PROJECT_FILE.exists():
        content = read_bytes(PROJECT_FILE)
        if trust.is_trusted(PROJECT_FILE, content):
            return [*documents, _Document("project", PROJECT_FILE, document_in(content, PROJECT_FILE))]
        warnings.warn(f"{PROJECT_FILE} is ignored until you read it and run `toolweave mcp trust`", stacklevel=1)
    return documents
