"""The files of other clients, in our terms. What cannot be translated is left for the entry's check to report."""

import re
import warnings
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from toolweave_bridge.errors import UsageError

Members = dict[str, Any]

_TYPES = {
    "local": "stdio",
    "remote": None,
    "streamable-http": "http",
    "streamableHttp": "http",
    "streamable_http": "http",
}
_RENAMED = {
    "serverUrl": "url",
    "httpUrl": "url",
    "transport": "type",
    "environment": "env",
    "env_vars": "passEnv",
    "http_headers": "headers",
    "enabled_tools": "includeTools",
    "disabled_tools": "excludeTools",
    "disabledTools": "excludeTools",
    "startup_timeout_sec": "startupTimeout",
    "tool_timeout_sec": "timeout",
}
_RENAMED_IN_OAUTH = {"redirectUri": "callbackUrl", "scopes": "scope"}
_GEMINI_KEYS = {"httpUrl", "trust"}
_BARE_VARIABLE = re.compile(r"(\w+ )?\$([A-Z_][A-Z0-9_]*)")


def servers_in(document: Members, path: Path | None) -> dict[str, Any]:
    """Give the servers in any client's document by name, each translated to our format."""
    shared = _object(document.get("mcp"))
    is_gemini = _is_gemini(document, path)
    # VS Code's settings have `mcp.servers`. Gemini's `mcp` holds options, and OpenCode's holds servers.
    # Each section comes with whether its timeouts are in milliseconds.
    sections = [(document.get(key), False) for key in ("mcpServers", "servers", "mcp_servers")]
    sections += [(document.get("context_servers"), True), (shared.get("servers"), False)]
    # Claude Code keeps each project's own beside the user's.
    projects = {folder: _object(one).get("mcpServers") for folder, one in _object(document.get("projects")).items()}
    sections.append((projects.pop(str(Path.cwd()), None), False))
    if elsewhere := [folder for folder, servers in projects.items() if servers]:
        warnings.warn(f"{path} also has servers that count only in {', '.join(elsewhere[:5])}", stacklevel=1)
    found: dict[str, Any] = {}
    for section, in_milliseconds in sections:
        if not isinstance(section, dict | None):
            raise UsageError(f"Cannot read {path or '`mcp`'}: its servers must be an object, with their names as keys")
        for name, entry in _object(section).items():
            found[name] = _translated(entry, in_milliseconds or is_gemini) if isinstance(entry, dict) else entry
    if is_gemini:
        for name, entry in found.items():
            if isinstance(entry, dict) and not _is_allowed_by_gemini(name, shared):
                entry["enabled"] = False
    elif "servers" not in shared:
        entries = {name: entry for name, entry in shared.items() if isinstance(entry, dict)}
        found |= {name: _from_opencode(name, entry, _object(document.get("tools"))) for name, entry in entries.items()}
    return found or _outside_any_section(document, path)


def _outside_any_section(document: Members, path: Path | None) -> dict[str, Any]:
    """Read a document that is itself a map of servers. Refuse one whose section's name is misspelt."""
    if document and all({"command", "url"} & _object(entry).keys() for entry in document.values()):
        return servers_in({"mcpServers": document}, path)
    for key, value in document.items():
        if value and re.fullmatch(r"(?i)\W*(mcp|context)?[\W_]?servers?\W*", str(key)):
            raise UsageError(f"Cannot read {path or '`mcp`'}: {key!r} should be 'mcpServers'")
    return {}


def _translated(given: Members, in_milliseconds: bool) -> Members:
    """Put one server's entry into our format. `in_milliseconds` gives the unit of its `timeout`."""
    entry = {_RENAMED.get(key, key): value for key, value in given.items()}
    if isinstance(entry.get("tools"), list):
        entry["includeTools"] = entry.pop("tools")
    match entry.get("command"):
        case {"path": path} as nested:
            entry |= {**_object(nested), "command": path}
        case [program, *arguments]:
            entry |= {"command": program, "args": arguments}
    kind = entry.get("type", "http" if "httpUrl" in given else None)
    if isinstance(kind, str):
        entry["type"] = _TYPES.get(kind, kind)
    if entry.pop("disabled", False) in (True, "true"):
        entry["enabled"] = False
    if isinstance(milliseconds := entry.pop("startup_timeout_ms", None), int | float):
        entry["startupTimeout"] = milliseconds / 1000
    if (in_milliseconds or _GEMINI_KEYS & given.keys()) and isinstance(entry.get("timeout"), int | float):
        entry["timeout"] /= 1000
    if isinstance(oauth := entry.get("oauth"), dict):
        entry["oauth"] = _oauth(oauth)
    headers = {name: f"${{{variable}}}" for name, variable in _object(entry.pop("env_http_headers", None)).items()}
    if variable := entry.pop("bearer_token_env_var", None):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    if headers:
        entry["headers"] = _object(entry.get("headers")) | headers
    for key in ("env", "headers"):
        if isinstance(entry.get(key), dict):
            entry[key] = {name: _with_braces(value) for name, value in entry[key].items()}
    return {key: value for key, value in entry.items() if value is not None}


def _oauth(given: Members) -> Members | bool:
    """Translate OAuth settings, or give False if they switch it off."""
    oauth = {_RENAMED_IN_OAUTH.get(key, key): value for key, value in given.items()}
    if isinstance(oauth.get("scope"), list):
        oauth["scope"] = " ".join(map(str, oauth["scope"]))
    if oauth.pop("enabled", True) is False:
        return False
    return oauth


def _with_braces(value: object) -> object:
    """Turn `$NAME` or `Bearer $NAME` into our form, with `${NAME}`."""
    bare = _BARE_VARIABLE.fullmatch(value) if isinstance(value, str) else None
    return f"{bare[1] or ''}${{{bare[2]}}}" if bare else value


def _is_gemini(document: Members, path: Path | None) -> bool:
    if path is not None and path.absolute().parent.name == ".gemini":
        return True
    options = _object(document.get("mcp"))
    return any(isinstance(options.get(key), list) for key in ("allowed", "excluded"))


def _is_allowed_by_gemini(name: str, options: Members) -> bool:
    allowed, excluded = options.get("allowed"), options.get("excluded")
    return (not isinstance(allowed, list) or name in allowed) and not (isinstance(excluded, list) and name in excluded)


def _from_opencode(name: str, given: Members, switches: Members) -> Members:
    """Translate an entry of OpenCode's. `switches` is its file's `tools`, which turns tools on and off."""
    entry = _translated(_opencode_variables(given), in_milliseconds=True)
    if "timeout" in entry:
        entry["startupTimeout"] = entry.pop("timeout")
    # Its switches match `server_tool`, and the last that matches wins.
    for pattern, is_on in switches.items():
        exposure = "codemode" if is_on else "hidden"
        if fnmatchcase(f"{name}_\0", pattern):
            entry |= {"exposure": exposure, "toolExposure": {}}
        elif pattern.startswith((f"{name}_", "*")):
            entry["toolExposure"] = {pattern.removeprefix(f"{name}_"): exposure} | _object(entry.get("toolExposure"))
    return entry


def _opencode_variables(value: Any) -> Any:
    """Turn OpenCode's `{env:NAME}` and `{file:PATH}` into our form, at any depth."""
    if isinstance(value, dict):
        return {key: _opencode_variables(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_opencode_variables(item) for item in value]
    return re.sub(r"(?<!\$)(\{(?:env|file):)", r"$\1", value) if isinstance(value, str) else value


def _object(value: object) -> Members:
    return value if isinstance(value, dict) else {}
