"""The bound on nesting, for JSON that no VM reads or writes. The guest checks the rest as it parses."""

from toolweave_bridge.values.encoding import MAX_DEPTH, TOO_DEEP, NotJson

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def check_depth(json: bytes | bytearray) -> None:
    """Raise `NotJson` if valid JSON is nested too deep. A walk over the value in Python would be far slower."""
    if len(json) <= 2 * MAX_DEPTH:
        return
    unescaped = bytes(json).replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_AS_SQUARE, _ALL_BUT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        # Each pass removes the innermost level.
        if not (brackets := brackets.replace(b"[]", b"")):
            return
    raise NotJson(TOO_DEEP)
