"""The real shape of a tool's result, for a script that misread it."""

from itertools import islice
from typing import Any

from toolweave_bridge.declarations.text import member_name
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import decode_start

_KEYS, _DEPTH, _CHARACTERS = 20, 4, 700
_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}


def describe_sample(sample: bytes, backend: ToolBackend | None, *, is_cut: bool) -> str:
    """Describe a tool's result from its JSON, or from the start of that."""

    def shape_of(value: Any) -> str:
        return _bounded_shape(value) + (" (from its start)" if is_cut else "")

    result = decode_start(sample)
    return backend.describe_result(result, shape_of) if backend else shape_of(result)


def _bounded_shape(value: Any) -> str:
    shapes = (_shape(value, depth) for depth in range(_DEPTH, 0, -1))
    return next((shape for shape in shapes if len(shape) <= _CHARACTERS), _shape(value, 1)[:_CHARACTERS])


def _shape(value: Any, depth: int) -> str:
    if isinstance(value, list):
        if not value:
            return "[]"
        if not depth:
            return "unknown[]"
        # A list of objects or plain values takes no level of its own.
        return f"{_shape(value[0], depth - 1 if isinstance(value[0], list) else depth)}[]"
    if isinstance(value, dict):
        shown = islice(value.items(), _KEYS if depth else 0)
        members = [f"{member_name(key[:60])}: {_shape(member, depth - 1)}" for key, member in shown]
        if len(value) > len(members):
            members.append("…")
        return "{" + ", ".join(members) + "}"
    return "bigint" if type(value) is int and abs(value) >= 2**53 else _NAMES[type(value)]
