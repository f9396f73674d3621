"""Encoding the values that the calling program passes in. One that is not JSON is a `UsageError`."""

from typing import Any

from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.encoding import NotJson, check_depth, decode, encode
from toolweave_sandbox.wire import MAX_VALUE_BYTES


def json_bytes(value: Any, name: str) -> bytes:
    """Encode the argument `name`. Raise `UsageError` if it is not JSON, or is too large or deep."""
    try:
        json = encode(value)
        if len(json) > MAX_VALUE_BYTES:
            raise NotJson("the JSON takes more than 64 MiB")
        check_depth(json)
    except NotJson as error:
        raise UsageError(f"Bad `{name}`: {error}") from None
    return json


def json_object_bytes(value: Any, name: str) -> bytes:
    """Encode the argument `name`, which must be a JSON object."""
    json = json_bytes(value, name)
    if not json.startswith(b"{"):
        raise UsageError(f"`{name}` must be a JSON object, not a {type(value).__name__}")
    return json


def json_object(value: Any, name: str) -> dict[str, Any]:
    """Check that the argument `name` is a JSON object, and give a copy that holds only plain JSON."""
    copy: dict[str, Any] = decode(json_object_bytes(value, name))
    return copy


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object for `json.loads`, and refuse a repeated key. The error does not name it: it may be a token."""
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members
