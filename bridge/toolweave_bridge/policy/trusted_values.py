"""The values that a `[[trust]]` takes from a call's result."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from toolweave_bridge.decisions import Scalar
from toolweave_bridge.policy.cel.errors import Unevaluable, WrongType
from toolweave_bridge.policy.cel.values import LazyList, with_checkpoints
from toolweave_bridge.policy.knowledge import MAX_LEARNED, fingerprint_of, scalars_in
from toolweave_bridge.policy.rules import Trust
from toolweave_bridge.policy.variables import as_cel
from toolweave_bridge.slicing import checkpoint

# A shorter text turns up by chance, as the id 5 does in any date, so it must stand apart from letters and digits.
_LONG_ENOUGH = 4


def quick_values(trust: Trust, result: Any) -> set[Scalar] | None:
    """Give what a simple trust takes from a result in which all that it reads is plain JSON, and otherwise None."""
    values = trust.values.shortcut(result) if trust.values.shortcut else None
    return None if values is None else set(values)


def values_from(trust: Trust, result: Any) -> set[Scalar]:
    """Give the texts and numbers that a trust takes from a decoded result. Raise `Unevaluable` if it cannot."""
    if (values := quick_values(trust, result)) is not None:
        return values
    values = set()
    for value in _flattened(trust.values.evaluate({"result": as_cel(result)})):
        values.add(value)
        if len(values) > MAX_LEARNED:
            raise Unevaluable(f"it gives over {MAX_LEARNED:,} values")
    return values


def without_echoes(values: Collection[Scalar], arguments: Any) -> dict[Scalar, str]:
    """Give the fingerprint of each value that is not empty, and did not stand in its call's own arguments."""
    given = _Arguments(arguments)
    fingerprints = {}
    for value in values:
        checkpoint()
        if value != "" and not given.hold(value):
            fingerprints[value] = fingerprint_of(value)
    return fingerprints


def _flattened(value: Any) -> Iterator[Scalar]:
    waiting = [value]
    while waiting:
        checkpoint()
        if isinstance(value := waiting.pop(), list | LazyList):
            waiting += with_checkpoints(value)
        elif isinstance(value, str | float):
            yield value
        elif isinstance(value, int) and not isinstance(value, bool):
            yield int(value)
        elif value is not None:
            raise WrongType


class _Arguments:
    """A call's arguments, in the forms in which a tool might give them back: in another case or type, or in part."""

    def __init__(self, arguments: Any) -> None:
        scalars = list(scalars_in(arguments, with_keys=True))
        self._text = "\0".join(map(_loosely, with_checkpoints(scalars)))
        self._numbers = {_as_number(one) for one in with_checkpoints(scalars)} - {None}

    def hold(self, value: Scalar) -> bool:
        if self._numbers and _as_number(value) in self._numbers:
            return True
        if (text := _loosely(value)) not in self._text:
            return False
        return len(text) >= _LONG_ENOUGH or bool(re.search(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", self._text))


def _loosely(value: Scalar) -> str:
    if not isinstance(value, str):
        return str(value).removesuffix(".0")
    return (value if value.isascii() else unicodedata.normalize("NFKC", value)).casefold()


def _as_number(value: Scalar) -> float | None:
    """Give the number that a value is, or that a tool would convert it to."""
    if not isinstance(value, str):
        return value
    if value.lstrip(" \t\r\n+-.")[:1].isdigit():
        for convert in (int, float):
            with suppress(ValueError):
                return convert(value)
    return None
