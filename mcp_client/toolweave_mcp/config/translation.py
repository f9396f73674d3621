"""The keys that other clients give an entry, in our terms. What cannot be translated is left for its check to report.

These hold in any file, since people paste entries from one client's file into another's.
"""

import glob
import re
from collections.abc import Callable
from typing import Any

from toolweave_mcp.config.reading import Members, items, members
from toolweave_mcp.config.restrictions import Action, Restrictions, Rule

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
    "http_headers_helper": "headersHelper",
    "enabled_tools": "includeTools",
    "disabled_tools": "excludeTools",
    "disabledTools": "excludeTools",
    "startup_timeout_sec": "startupTimeout",
    "tool_timeout_sec": "timeout",
}
_RENAMED_IN_OAUTH = {
    "redirectUri": "callbackUrl",
    "scopes": "scope",
    "client_id": "clientId",
    "client_secret": "clientSecret",
    "callback_port": "callbackPort",
    "callback_url": "callbackUrl",
    "CLIENT_ID": "clientId",
    "CLIENT_SECRET": "clientSecret",
}
_BARE_VARIABLE = re.compile(r"(\w+ )?\$([A-Z_][A-Z0-9_]*)")


def translated(given: Members) -> Members:
    """Put one server's entry into our format, except for what depends on whose file it is in."""
    entry: Members = {}
    for key, value in given.items():
        ours = _RENAMED.get(key, key)
        entry[ours] = items(entry[ours]) + items(value) if ours == "excludeTools" and ours in entry else value
    match entry.get("command"):
        case {"path": path} as nested:
            entry |= {**members(nested), "command": path}
        case [program, *arguments]:
            entry |= {"command": program, "args": arguments}
    kind = entry.get("type", "http" if "httpUrl" in given else None)
    if isinstance(kind, str):
        entry["type"] = _TYPES.get(kind, kind)
    if is_set(entry.pop("disabled", False)):
        entry["enabled"] = False
    if (milliseconds := as_number(entry.pop("startup_timeout_ms", None))) is not None:
        entry["startupTimeout"] = milliseconds / 1000
    if isinstance(entry.get("passEnv"), list):
        entry["passEnv"] = [members(variable).get("name", variable) for variable in entry["passEnv"]]
    _translate_tools(entry)
    _translate_oauth(entry)
    _translate_values(entry)
    return {key: value for key, value in entry.items() if value is not None}


def is_set(switch: object) -> bool:
    """Say whether a switch is on, even if it was written in quotes."""
    return bool(switch) and str(switch).lower() not in ("false", "no", "off", "0")


def as_number(value: object) -> float | None:
    """Give a number, even if it was written in quotes, or None for anything else."""
    try:
        return float(str(value))
    except ValueError:
        return None


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Give a value with each text in it changed, at any depth."""
    if isinstance(value, dict):
        return {key: with_texts(member, change) for key, member in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def bare_reference(found: re.Match[str], name: str) -> str:
    """Turn a `$NAME` that was found into our form. Within a word, as in `pa$Sword`, it stays unless it is set."""
    is_within_word = found.string[found.start() - 1 : found.start()].isalnum()
    return optional_bare_reference(name) if is_within_word else f"${{{name}}}"


def optional_bare_reference(name: str) -> str:
    """Give our form of a `$NAME` that stays as it is unless it is set."""
    return f"${{{name}:-${name}}}"


def _translate_tools(entry: Members) -> None:
    """Translate `tools`: Copilot's names, Claude Code's policies, or Codex's approval modes."""
    tools = entry.pop("tools", None)
    rules: list[Rule] = [("*", _approval(entry.pop("default_tools_approval_mode", None)))]
    if isinstance(tools, dict):
        for name, settings in tools.items():
            if members(settings).get("enabled", settings) is False:
                rules.append((glob.escape(name), "deny"))
            elif mode := members(settings).get("approval_mode"):
                rules.append((glob.escape(name), _approval(mode)))
    elif isinstance(tools, list) and any(isinstance(tool, dict) for tool in tools):
        rules += [(glob.escape(str(members(tool).get("name"))), _permission(members(tool))) for tool in tools]
    elif isinstance(tools, list):
        entry["includeTools"] = tools
    restrictions = Restrictions("")
    restrictions.add(rules)
    entry |= restrictions.applied_to(entry)


def _approval(mode: object) -> Action:
    # Codex's "writes" goes by the server's own hints, which decide no approval here. So it asks as "prompt" does.
    return "allow" if mode in (None, "auto", "approve") else "ask"


def _permission(policy: Members) -> Action:
    own, ceiling = policy.get("permission_policy", "always_allow"), policy.get("org_max_permission", "allow")
    if own not in ("always_allow", "always_ask") or ceiling not in ("allow", "ask"):
        return "deny"
    return "ask" if own == "always_ask" or ceiling == "ask" else "allow"


def _translate_oauth(entry: Members) -> None:
    # Cursor has its OAuth client under `auth`, where Codex names a way to sign in.
    if "CLIENT_ID" in members(entry, "auth"):
        entry["oauth"] = entry.pop("auth")
    elif entry.get("auth") == "oauth":
        del entry["auth"]
    if isinstance(entry.get("scopes"), list) and entry["scopes"] and entry.get("oauth") is not False:
        entry["oauth"] = {"scopes": entry.pop("scopes")} | members(entry, "oauth")
    if isinstance(entry.get("oauth"), dict):
        oauth = {_RENAMED_IN_OAUTH.get(key, key): value for key, value in entry["oauth"].items()}
        if isinstance(oauth.get("scope"), list):
            oauth["scope"] = " ".join(map(str, oauth["scope"]))
        entry["oauth"] = oauth.pop("enabled", True) is not False and oauth


def _translate_values(entry: Members) -> None:
    """Translate the ways in which `env`, `headers` and `security` name variables."""
    # Codex leaves out a header whose variable is not set.
    headers = {name: f"${{{variable}:-}}" for name, variable in members(entry.pop("env_http_headers", None)).items()}
    if variable := entry.pop("bearer_token_env_var", None):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    if headers:
        entry["headers"] = members(entry, "headers") | headers
    for key in ("env", "headers", "security"):
        if isinstance(entry.get(key), dict):
            entry[key] = {name: _with_braces(value) for name, value in entry[key].items() if value is not None}


def _with_braces(value: object) -> object:
    """Turn `$NAME` or `Bearer $NAME` into our form, with `${NAME}`."""
    bare = _BARE_VARIABLE.fullmatch(value) if isinstance(value, str) else None
    return f"{bare[1] or ''}${{{bare[2]}}}" if bare else value
