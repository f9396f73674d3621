"""The bound on nesting, for JSON that no VM reads or writes. The guest checks the rest as it parses."""

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import MAX_DEPTH, TOO_DEEP, NotJson
from toolweave_bridge.values.long_json import ALL_BUT_BRACKETS, slices_of

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")


def check_depth(json: bytes | bytearray) -> None:
    """Raise `NotJson` if valid JSON is nested too deep. A walk over the value in Python would be far slower."""
    if len(json) <= 2 * MAX_DEPTH:
        return
    brackets = bytearray()
    for part in slices_of(json):
        checkpoint()
        brackets += part.outside_strings.translate(_AS_SQUARE, ALL_BUT_BRACKETS)
    for _ in range(MAX_DEPTH):
        checkpoint()
        # Each pass removes the innermost level.
        if not (brackets := brackets.replace(b"[]", b"")):
            return
    raise NotJson(TOO_DEEP)
