"""A shortcut for simple expressions over plain JSON, which takes each step for all the items of a list at once.

It is many times quicker than `evaluation.py`, and knows only the usual case. At anything else, errors included,
it gives up, and the caller evaluates the expression in the full way.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat
from typing import Any

from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.cel.evaluation import overload_for
from toolweave_bridge.policy.cel.syntax import Constant, FunctionCall, ListOf, Logic, Macro, Name, Node, Select
from toolweave_bridge.policy.cel.values import type_of
from toolweave_bridge.slicing import checkpoint

# A step has no turn for the event loop.
_MAX_ITEMS = 20_000
_SCALARS = frozenset((str, int, float, bool, type(None)))
_TEXTS_AND_NUMBERS = frozenset((str, int, float))
# No step takes it, so a missing member makes the shortcut give up.
_MISSING = object()
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# None of these makes a value that is larger than its arguments.
_FUNCTIONS = (*_COMPARISONS, "!", ".startsWith", ".endsWith", ".contains", ".lowerAscii", ".trim")

# From the values that a variable takes to the expression's value for each.
_Step = Callable[[list[Any]], list[Any]]


class _GiveUp(Exception):
    """The expression or the data is not of the usual kind."""


def compile_shortcut(tree: Node, variable: str) -> Callable[[Any], list[Any] | None] | None:
    """Make a function from a variable's value to the texts and numbers that the expression gives, at any depth.

    Give None for an expression that is not simple. The function gives None for data that does not suit it.
    """
    try:
        step = _compile(tree, variable)
    except _GiveUp:
        return None

    def run(value: Any) -> list[Any] | None:
        try:
            return _flattened(step([value]))
        except (_GiveUp, Unevaluable, TypeError, OverflowError, RecursionError):
            return None

    return run


def _compile(node: Node, variable: str) -> _Step:
    match node:
        case Constant(value):
            return lambda column: [value] * len(column)
        case Name(name) if name == variable:
            return lambda column: column
        case Select(target, member, is_test):
            objects = _compile(target, variable)
            if is_test:
                return lambda column: _have(_all_of(dict, objects(column)), member)
            return lambda column: list(map(dict.get, objects(column), repeat(member), repeat(_MISSING)))
        case ListOf(items) if items:
            steps = [_compile(item, variable) for item in items]
            return lambda column: list(map(list, zip(*[step(column) for step in steps], strict=True)))
        case FunctionCall(function, arguments) if function in _FUNCTIONS:
            steps = [_compile(argument, variable) for argument in arguments]
            return lambda column: _call(function, [step(column) for step in steps])
        case Logic(symbol, terms):
            steps = [_compile(term, variable) for term in terms]
            return lambda column: _short_circuit(steps, column, symbol == "||")
        case Macro(_, iterable, item, test, result) if result:
            lists, passes, each = _compile(iterable, variable), _compile(test, item), _compile(result, item)
            if test == Constant(True):
                return lambda column: [each(items) for items in _all_of(list, lists(column))]
            return lambda column: [
                each(list(compress(items, _all_of(bool, passes(items))))) for items in _all_of(list, lists(column))
            ]
    raise _GiveUp


def _all_of(kind: type, column: list[Any]) -> list[Any]:
    checkpoint()
    if not {kind}.issuperset(map(type, column)) or (kind is list and sum(map(len, column)) > _MAX_ITEMS):
        raise _GiveUp
    return column


def _have(objects: list[dict[Any, Any]], member: str) -> list[bool]:
    # In JSON, a key of another type is text.
    if not {str}.issuperset(map(type, chain.from_iterable(objects))):
        raise _GiveUp
    return [member in one for one in objects]


def _call(function: str, columns: Sequence[list[Any]]) -> list[Any]:
    checkpoint()
    kinds = [set(map(type, column)) for column in columns]
    if not all(map(_SCALARS.issuperset, kinds)):
        raise _GiveUp
    if function in _COMPARISONS and len(kinds[0]) == len(kinds[1]) == 1:
        if kinds[0] == kinds[1] <= _TEXTS_AND_NUMBERS:
            return list(map(_COMPARISONS[function], *columns))
        if kinds[0] | kinds[1] == {int, float}:
            # As the standard has it, an integer beside a double counts as a double.
            doubles = (
                column if float in kind else map(float, column) for column, kind in zip(columns, kinds, strict=True)
            )
            return list(map(_COMPARISONS[function], *doubles))
    if function not in ("==", "!=") and any(len(kind) > 1 and kind != {int, float} for kind in kinds):
        raise _GiveUp
    return list(map(overload_for(function, [type_of(column[0]) for column in columns]), *columns)) if columns[0] else []


def _short_circuit(terms: Sequence[_Step], column: list[Any], decisive: bool) -> list[bool]:
    """Evaluate `||` or `&&`. Each term is given only the items that those before it have left open."""
    results, open_places = [decisive] * len(column), list(range(len(column)))
    for term in terms:
        values = _all_of(bool, term([column[place] for place in open_places]))
        open_places = [place for place, value in zip(open_places, values, strict=True) if value is not decisive]
    for place in open_places:
        results[place] = not decisive
    return results


def _flattened(values: list[Any]) -> list[Any]:
    checkpoint()
    kinds = set(map(type, values))
    if kinds <= _TEXTS_AND_NUMBERS:
        return values
    if not kinds <= {*_TEXTS_AND_NUMBERS, list, type(None)}:
        raise _GiveUp
    lists = (
        values
        if kinds == {list}
        else [value if type(value) is list else [value] for value in values if value is not None]
    )
    if sum(map(len, lists)) > _MAX_ITEMS:
        raise _GiveUp
    return _flattened(list(chain.from_iterable(lists)))
