"""Our layer between the SDK and its transport. It keeps the SDK's strict checks from failing what can be understood."""

import re
from dataclasses import replace
from typing import Any

from mcp import types
from mcp.shared.exceptions import MCPError
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_MODERN_VERSION

from toolweave_bridge.values.encoding import encode
from toolweave_mcp.client.exchange import Exchange, current_exchange
from toolweave_mcp.client.raw_messages import words_of

# What the SDK is given to check in place of the result.
_EMPTY: dict[str, dict[str, Any]] = {
    "tools/call": {"content": []},
    "tools/list": {"tools": []},
    "resources/list": {"resources": []},
    "resources/templates/list": {"resourceTemplates": []},
    "resources/read": {"contents": []},
}
_REQUIRED_SINCE_2026 = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
# How servers refuse a version or a capability that is newer than they are. They ought to offer their own.
_TOO_NEW = re.compile(r"version|unrecognized field|unknown field", re.IGNORECASE)


async def leniently(message: Any, call_next: Any) -> dict[str, Any]:
    """Keep a result as it came in its `Exchange`, and give the SDK a stand-in to check. This is SDK middleware.

    The SDK would fail a whole result over one odd block or tool, and would copy a large one twice.
    """
    exchange = current_exchange.get()
    if exchange and message.method == "initialize":
        exchange.result = await _initialize(message, call_next, exchange)
        return _plain_handshake(exchange.result)
    is_kept = exchange and message.method in _EMPTY
    if exchange and is_kept and exchange.extra_params:
        message = replace(message, params={**message.params, **exchange.extra_params})
    if exchange and is_kept:
        exchange.meta = dict((message.params or {}).get("_meta") or {})
    if exchange and exchange.first_answer:
        result, exchange.first_answer = exchange.first_answer, None
    else:
        result = await call_next(message)
    if message.method == "server/discover" and "supportedVersions" in result:
        return {**_REQUIRED_SINCE_2026, "supportedVersions": result["supportedVersions"], **_about_server(result)}
    if not (exchange and is_kept) or result.get("resultType") == "input_required":
        return result
    exchange.result = result
    stand_in = _REQUIRED_SINCE_2026 | _EMPTY[message.method]
    if message.method == "tools/list":
        stand_in["tools"] = [_for_sdk(tool) for tool in named_tools(result)]
        if (cursor := result.get("nextCursor")) is not None:
            stand_in["nextCursor"] = str(cursor)
    return stand_in


async def _initialize(message: Any, call_next: Any, exchange: Exchange) -> dict[str, Any]:
    """Send `initialize`, and send it again with older versions for as long as the server refuses ours as too new."""
    older = list(HANDSHAKE_PROTOCOL_VERSIONS[:-1])
    while True:
        try:
            result: dict[str, Any] = await call_next(message)
        except MCPError as error:
            words = exchange.words or words_of(error.error)
            named = [version for version in older if version in words]
            is_stateless = error.code == types.UNSUPPORTED_PROTOCOL_VERSION or LATEST_MODERN_VERSION in words
            if not (older and _TOO_NEW.search(words)) or (is_stateless and not named):
                raise
            version = (named or older)[-1]
            older = older[: older.index(version)]
            # These versions know no kinds of elicitation.
            capabilities: dict[str, Any] = {name: {} for name in message.params["capabilities"]}
            params = {**message.params, "protocolVersion": version, "capabilities": capabilities}
            message = replace(message, params=params)
        else:
            return result


def _plain_handshake(result: dict[str, Any]) -> dict[str, Any]:
    """Cut an answer to `initialize` down to what we use. A version that we do not know counts as the one before it."""
    said = str(result.get("protocolVersion"))
    version = max((known for known in HANDSHAKE_PROTOCOL_VERSIONS if known <= said), default=None)
    version = version if version and said[:1].isdigit() else HANDSHAKE_PROTOCOL_VERSIONS[0]
    return {"protocolVersion": version, "serverInfo": {"name": "", "version": ""}, **_about_server(result)}


def _about_server(result: dict[str, Any]) -> dict[str, Any]:
    """Give a server's instructions and capabilities. PHP writes an empty object as `[]`, and others write `true`."""
    given = result["capabilities"] if isinstance(result.get("capabilities"), dict) else {}
    capabilities = {
        name: {"listChanged": isinstance(given[name], dict) and bool(given[name].get("listChanged"))}
        for name in ("tools", "resources")
        if given.get(name) not in (None, False)
    }
    instructions = result.get("instructions")
    return {"capabilities": capabilities, "instructions": instructions if isinstance(instructions, str) else ""}


def named_tools(page: dict[str, Any]) -> list[dict[str, Any]]:
    """Give the tools on a page of a list, without any that has no name."""
    tools = page["tools"] if isinstance(page.get("tools"), list) else ()
    return [tool for tool in tools if isinstance(tool, dict) and isinstance(tool.get("name"), str) and tool["name"]]


def _for_sdk(tool: dict[str, Any]) -> dict[str, Any]:
    """Cut a tool down to what the SDK needs: its name, and its schema if some argument goes into an HTTP header."""
    schema = tool.get("inputSchema")
    is_needed = isinstance(schema, dict) and b'"x-mcp-header"' in encode(schema)
    return {"name": tool["name"], "inputSchema": {**(tool["inputSchema"] if is_needed else {}), "type": "object"}}
