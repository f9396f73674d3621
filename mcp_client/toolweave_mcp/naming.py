"""The names of tools: `mcp__<server>__<tool>`, and `api__<name>__<operation>`."""

import re
from collections import Counter
from collections.abc import Collection
from hashlib import sha256

from toolweave_bridge.catalog import MCP_PREFIX

_MAX_PART = 100


def namespace_of(server: str, prefix: str = MCP_PREFIX) -> str:
    """Give a server's namespace, such as `mcp__<server>`.

    It holds no second `__` and ends in no `_`, so one server's prefix never begins another's.
    """
    words = re.findall(r"[A-Za-z0-9]+", server[:_MAX_PART])
    if not (words and server.isascii()):
        words.append(_digest(server))
    return prefix + "_".join(words)


def plain_name(namespace: str, tool: str) -> str:
    """Give the name that a tool has unless it needs a suffix."""
    return f"{namespace}__{re.sub(r'[^A-Za-z0-9_]', '_', tool[:_MAX_PART])}"


def tool_names(namespace: str, tools: Collection[str]) -> dict[str, str]:
    """Give each tool's name here, by its name at its server.

    Names that would be the same all get a suffix, so the plain one calls none of them.
    """
    plain = {tool: plain_name(namespace, tool) for tool in tools}
    counts = Counter(plain.values())
    suffixed = {
        tool: name if counts[name] == 1 and tool.isascii() else f"{name}_{_digest(tool)}"
        for tool, name in plain.items()
    }
    # A server could still give a tool the very name that another got by its suffix.
    counts = Counter(suffixed.values())
    return {tool: name for tool, name in suffixed.items() if counts[name] == 1}


def _digest(name: str) -> str:
    return sha256(name.encode(errors="replace")).hexdigest()[:6]
