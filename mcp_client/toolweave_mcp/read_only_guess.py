"""A guess, for the user to check, at which of a server's tools change nothing."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from toolweave_bridge.search.terms import words
from toolweave_mcp.config.entries import matches

_READING = re.compile("get|list|read|search|find|describe|show|view|lookup|count")
_WRITING = re.compile("and|or|create|delete|remove|update|set|write|replace|edit|add|send|run|execute|mark|save")


def read_only_patterns(listed: Sequence[Mapping[str, Any]]) -> list[str]:
    """Propose a server's `readOnly`: the tools that seem only to read, by name or by a pattern such as `get_*`.

    A pattern is proposed only where it would take in several such tools and no other.
    """
    reading = {tool["name"] for tool in listed if _seems_to_read(tool)}
    patterns = set()
    for name in reading:
        prefix = re.match(r"([a-z]+)[_-]", name)
        if prefix and _READING.fullmatch(prefix[1]):
            pattern = f"{prefix[0]}*"
            covered = {tool["name"] for tool in listed if matches(tool["name"], [pattern])}
            if len(covered) > 1 and covered <= reading:
                patterns.add(pattern)
                continue
        # The name alone, with its wildcards escaped.
        patterns.add(re.sub(r"[*?\[]", r"[\g<0>]", name))
    return sorted(patterns)


def _seems_to_read(tool: Mapping[str, Any]) -> bool:
    """Go by the server's hint, or else by whether the name begins with a verb that reads and has none that writes."""
    match tool:
        case {"annotations": {"readOnlyHint": bool(hint)}}:
            return hint
    parts = [word.lower() for word in words(tool["name"])]
    return any(map(_READING.fullmatch, parts[:1])) and not any(map(_WRITING.fullmatch, parts))
