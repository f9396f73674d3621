"""The values that a `[[trust]]` takes from a call's result."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from toolweave_bridge.decisions import Scalar
from toolweave_bridge.policy.cel.errors import Unevaluable, WrongType
from toolweave_bridge.policy.cel.values import LazyList, with_checkpoints
from toolweave_bridge.policy.knowledge import MAX_LEARNED, fingerprint_of, scalars_in
from toolweave_bridge.policy.rules import Trust
from toolweave_bridge.policy.variables import as_cel
from toolweave_bridge.slicing import checkpoint

# A shorter text turns up by chance, as the id 5 does in any date, so it must stand apart from letters and digits.
_LONG_ENOUGH = 4
_WORD = re.compile(r"[^\W_]+")
_MANY = 500

_Item = TypeVar("_Item")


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
    """Give the fingerprint of each value that is not empty, and did not stand in its call's own arguments.

    A tool might give an argument back in another case or type, or only a part of it.
    """
    given = list(scalars_in(arguments, with_keys=True))
    numbers = {_as_number(one) for one in with_checkpoints(given)} - {None}
    text = "\0".join(map(_loosely, with_checkpoints(given)))
    forms = {value: _loosely(value) for batch in _batches(values) for value in batch}
    echoes = {"", *_standing_in(text, set(forms.values()))}
    return {
        value: fingerprint_of(value)
        for batch in _batches(values)
        for value in batch
        if forms[value] not in echoes and not (numbers and _as_number(value) in numbers)
    }


def _standing_in(text: str, forms: set[str]) -> set[str]:
    """Give those of the forms that stand in a text."""
    if len(text) < _MANY:
        found = {form for batch in _batches(forms) for form in batch if form in text}
    elif len(forms) < _MANY:
        found = {form for form in with_checkpoints(forms) if form in text}
    else:
        found = _found_in_one_pass(text, forms)
    if short := {form for form in found if len(form) < _LONG_ENOUGH and form.isalnum()}:
        found -= short.difference(word[0] for word in with_checkpoints(_WORD.finditer(text)))
    return found


def _found_in_one_pass(text: str, forms: set[str]) -> set[str]:
    """Look for all the forms at each place, so that the work is not their number times the text's length."""
    lengths: dict[str, set[int]] = {}
    for form in with_checkpoints(forms):
        lengths.setdefault(form[:_LONG_ENOUGH], set()).add(len(form))
    short, found = {len(start) for start in lengths} - {_LONG_ENOUGH}, set()
    for at in with_checkpoints(range(len(text))):
        for length in (*short, *lengths.get(text[at : at + _LONG_ENOUGH], ())):
            if (part := text[at : at + length]) in forms:
                found.add(part)
    return found


def _batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """Give the items in lists, with a checkpoint before each. One before each item would take as long as the work."""
    rest = iter(items)
    while batch := list(islice(rest, _MANY)):
        checkpoint()
        yield batch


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


def _loosely(value: Scalar) -> str:
    if not isinstance(value, str):
        return str(value).removesuffix(".0")
    return (value if value.isascii() else unicodedata.normalize("NFKC", value)).casefold()


def _as_number(value: Scalar) -> float | None:
    """Give the number that a value is, or that a tool would convert it to."""
    if not isinstance(value, str):
        return value
    if not value[:1].isalpha() and value.lstrip(" \t\r\n+-.")[:1].isdigit():
        for convert in (int, float):
            with suppress(ValueError):
                return convert(value)
    return None
