"""A guess, for the user to check, at which of a server's tools change nothing."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from toolweave_bridge.search.terms import words
from toolweave_mcp.config.entries import matches

_READING = re.compile("get|list|read|search|find|describe|show|view|lookup|count")
_WRITING = re.compile("and|or|create|delete|remove|update|set|write|replace|edit|add|send|run|execute|mark|save")


def read_only_patterns(listed: Sequence[Mapping[str, Any]]) -> list[str]:
    """A pattern is proposed only where it would take in several such tools and no other."""
    reading = {tool["name"] for tool in listed if _seems_to_read(tool)}
    patterns = set()
    for name in reading:
        verb = re.match(r"[a-z]+[_-]", name)
        taken = {tool["name"] for tool in listed if verb and matches(tool["name"], [f"{verb[0]}*"])}
        is_general = verb and _READING.fullmatch(verb[0][:-1]) and len(taken) > 1 and taken <= reading
        patterns.add(f"{verb[0]}*" if verb and is_general else re.sub(r"[*?\[]", r"[\g<0>]", name))
    return sorted(patterns)


def _seems_to_read(tool: Mapping[str, Any]) -> bool:
    match tool:
        case {"annotations": {"readOnlyHint": bool(hint)}}:
            return hint
    parts = [word.lower() for word in words(tool["name"])]
    return any(map(_READING.fullmatch, parts[:1])) and not any(map(_WRITING.fullmatch, parts))
