"""Finding an integer that JavaScript has already rounded, as it does the literal 9007199254740993."""

from collections.abc import Iterator
from typing import Any

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import Path

# How the guest writes the exponent of every double from 2**53 up.
LARGE_DOUBLE_MARK = b"e+"
ROUNDED = (
    "a number of 2^53 or more may have been rounded. "
    'Pass an exact integer as a BigInt, such as 9007199254740993n or BigInt("9007199254740993")'
)
# The largest double with a fraction. What refuses it for not being an integer wanted one.
_FRACTIONAL = 2.0**52 - 0.5


def is_large_double(value: object) -> bool:
    """Say whether a value is a double so large that it may be a rounded integer."""
    return isinstance(value, float) and abs(value) >= 2**53


def large_doubles(value: Any, path: Path = ()) -> Iterator[Path]:
    """Give the path of each large double in an object or array."""
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        checkpoint()
        if isinstance(member, dict | list):
            yield from large_doubles(member, (*path, key))
        elif is_large_double(member):
            yield (*path, key)


def with_fractions(value: Any) -> Any:
    """Put a fraction in place of each large double. What holds none is shared, and not copied."""
    if not isinstance(value, dict | list):
        return _FRACTIONAL if is_large_double(value) else value
    result: Any = value
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        checkpoint()
        if (changed := with_fractions(member)) is not member:
            if result is value:
                result = value.copy()
            result[key] = changed
    return result


def with_integers_but(value: Any, kept: Path | None) -> Any:
    """Copy a value, with an integer in place of each large double but the one at the path `kept`."""
    checkpoint()

    def copy(key: int | str, member: Any) -> Any:
        return with_integers_but(member, kept[1:] if kept and kept[0] == key else None)

    if isinstance(value, dict):
        return {key: copy(key, member) for key, member in value.items()}
    if isinstance(value, list):
        return [copy(index, item) for index, item in enumerate(value)]
    return int(value) if kept is None and is_large_double(value) else value
