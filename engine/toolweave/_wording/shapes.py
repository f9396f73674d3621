"""The real shape of a tool's result, for a script that misread it."""

from contextlib import suppress
from itertools import islice
from typing import Any

from pydantic_core import from_json

from toolweave_bridge.declarations.text import member_name
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.remote import text_of

_SAMPLE_BYTES = 1 << 18
_TOOLS, _KEYS, _DEPTH, _CHARACTERS = 3, 20, 4, 700
_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}


class LatestResults:
    """The start of the last result of each of the last few tools."""

    def __init__(self) -> None:
        self._samples: dict[str, bytes] = {}

    def keep(self, tool: str, json: bytes) -> None:
        self._samples.pop(tool, None)
        self._samples[tool] = json[:_SAMPLE_BYTES]
        if len(self._samples) > _TOOLS:
            del self._samples[next(iter(self._samples))]

    def describe(self, toolbox: Toolbox) -> list[str]:
        lines = [
            f"- {tool}: {_describe(sample, is_mcp=toolbox.kind_of(tool) == 'mcp')}"
            for tool, sample in reversed(self._samples.items())
        ]
        return ["The latest results had these shapes:", *lines] if lines else []


def _describe(sample: bytes, *, is_mcp: bool) -> str:
    value = _read_start(sample)
    more = " (from its start)" * (len(sample) == _SAMPLE_BYTES)
    if not (is_mcp and isinstance(value, dict)):
        return _bounded_shape(value) + more
    data, text = value.get("structuredContent"), text_of(value)
    if data is not None and not (isinstance(data, dict) and list(data.values()) == [text]):
        return f"a CallToolResult whose .data is {_bounded_shape(data)}{more}"
    if text and text.lstrip().startswith(("{", "[")) and (parsed := _read_start(text.encode())):
        return f"a CallToolResult whose .data is a string, and whose .json() is {_bounded_shape(parsed)}{more}"
    return "a CallToolResult whose .data is a string"


def _read_start(json: bytes) -> Any:
    with suppress(ValueError):
        return from_json(json, allow_partial="trailing-strings")
    return None


def _bounded_shape(value: Any) -> str:
    shapes = (_shape(value, depth) for depth in range(_DEPTH, 0, -1))
    return next((shape for shape in shapes if len(shape) <= _CHARACTERS), _shape(value, 1)[:_CHARACTERS])


def _shape(value: Any, depth: int) -> str:
    if isinstance(value, list):
        return f"{_shape(value[0], depth - isinstance(value[0], list)) if depth else 'unknown'}[]" if value else "[]"
    if isinstance(value, dict):
        shown = islice(value.items(), _KEYS if depth else 0)
        members = [f"{member_name(key[:60])}: {_shape(member, depth - 1)}" for key, member in shown]
        return "{" + ", ".join(members + ["…"] * (len(value) > len(members))) + "}"
    return "bigint" if type(value) is int and abs(value) >= 2**53 else _NAMES[type(value)]
