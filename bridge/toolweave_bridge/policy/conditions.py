"""A policy's expressions: CEL, with the functions `known`, `links` and `json`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any, Literal

from toolweave_bridge.policy.cel.checking import check
from toolweave_bridge.policy.cel.errors import InvalidExpression, OutOfRange, Unevaluable, WrongType
from toolweave_bridge.policy.cel.evaluation import MAX_ITERATIONS, compile_tree
from toolweave_bridge.policy.cel.functions import define
from toolweave_bridge.policy.cel.syntax import Constant, FunctionCall, ListOf, Macro, Name, Node, Select, parse
from toolweave_bridge.policy.cel.values import (
    BOOL,
    DYN,
    LIST,
    MAP,
    NULL,
    NUMERIC,
    STRING,
    LazyList,
    Map,
    type_of,
    with_checkpoints,
)
from toolweave_bridge.policy.links import links
from toolweave_bridge.policy.variables import as_cel
from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.memory import decode_untrusted

KNOWN = "known"
Gives = Literal["bool", "number", "values"]

_NUMBERS = {kind.name for kind in NUMERIC}
_RESULT_TYPES = {"bool": {BOOL.name}, "number": _NUMBERS, "values": {LIST.name, STRING.name, NULL.name, *_NUMBERS}}
# A result is often longer than any arguments.
_ITERATIONS_OVER_RESULT = 1_000_000
# A list is picked from in one go, with no turn for the event loop.
_PICKED_AT_ONCE = 20_000

_Picker = Callable[[list[Any]], list[Any]]


def _parsed(value: str | Map) -> Any:
    """Parse JSON text, or the `data` of an MCP result, as a script's `json()` does."""
    if isinstance(value, str):
        try:
            return as_cel(decode_untrusted(value.encode(errors="replace")))
        except NotJson:
            raise OutOfRange from None
    if not isinstance(data := value["data"], str):
        return data
    blocks = value["content"] if "content" in value else None  # noqa: SIM401 (a CEL map has no `get`)
    if isinstance(blocks, LazyList) and len(blocks) != 1:
        # The Python SDK sends a list as one block for each item.
        texts = (block["text"] for block in with_checkpoints(blocks) if isinstance(block, Map) and "text" in block)
        return [_parsed(str(text)) for text in texts]
    return _parsed(data)


def _not_given(*arguments: Any) -> Any:
    raise Unevaluable("`known` has nothing to go by")


# The real `known` comes with the variables, since it differs from call to call.
define(KNOWN, [DYN, LIST.of(STRING)], BOOL, _not_given)
define(KNOWN, [DYN, STRING], BOOL, _not_given)
define("links", [STRING], LIST.of(STRING), links)
define(".json", [STRING], DYN, _parsed)
define(".json", [MAP.of(DYN, DYN)], DYN, _parsed)


class Expression:
    """A compiled expression: a condition, an amount to sum, or the values that a trust takes."""

    def __init__(self, text: str, gives: Gives, variables: tuple[str, ...] = ("args", "principal")) -> None:
        """Compile an expression. Raise `InvalidExpression` if it is wrong."""
        self.text, self._result_types = text, _RESULT_TYPES[gives]
        tree = parse(text)
        if (given := check(tree, variables)) != DYN and given.name not in self._result_types:
            raise InvalidExpression(f"it gives {given}, not {'texts or numbers' if gives == 'values' else gives}")
        tests = [node for node in _nodes_in(tree) if isinstance(node, FunctionCall) and node.function == KNOWN]
        self.calls_known = bool(tests)
        # Those that are written out in its calls of `known`.
        self.trust_names = {name for test in tests for name in _literals_in(test.arguments[1])}
        iterations = _ITERATIONS_OVER_RESULT if gives == "values" else MAX_ITERATIONS
        self._run = compile_tree(tree, variables, given_functions=[KNOWN], max_iterations=iterations)
        self._picker = _picker_for(tree, variables[0]) if gives == "values" else None

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        """Give the value for these variables, or raise `Unevaluable`."""
        try:
            value = self._run(variables)
        except RecursionError:
            raise Unevaluable("a value is nested too deeply") from None
        if type_of(value).name not in self._result_types:
            raise WrongType
        return value

    def pick(self, json: Any) -> list[Any] | None:
        """Give the values of an expression that only selects members and maps over lists, from decoded JSON.

        That is many times quicker than `evaluate`. Give None for any other expression, or if the JSON does not fit it.
        """
        try:
            return self._picker([json]) if self._picker else None
        except (LookupError, TypeError):
            return None


def _picker_for(node: Node, variable: str) -> _Picker | None:
    """Make a function from values of the variable to all the values that the expression gives for them."""
    match node:
        case Name(name) if name == variable:
            return lambda values: values
        case Select(target, member, False) if not isinstance(target, Macro) and (pick := _picker_for(target, variable)):
            select = itemgetter(member)
            return lambda values: list(map(select, pick(values)))
        case Macro("map", iterable, item, Constant(True), result) if result and not isinstance(iterable, Macro):
            lists, each = _picker_for(iterable, variable), _picker_for(result, item)
            return (lambda values: each(_joined(lists(values)))) if lists and each else None
    return None


def _joined(lists: list[Any]) -> list[Any]:
    items: list[Any] = []
    for one in lists:
        if type(one) is not list or len(items) + len(one) > _PICKED_AT_ONCE:
            raise TypeError
        items += one
    return items


def _nodes_in(tree: Node) -> Iterator[Node]:
    waiting: list[Any] = [tree]
    while waiting:
        if isinstance(part := waiting.pop(), tuple):
            waiting += part
        elif isinstance(part, Node):
            yield part
            waiting += (getattr(part, field.name) for field in dataclasses.fields(part))


def _literals_in(node: Node) -> list[str]:
    items = node.items if isinstance(node, ListOf) else [node]
    return [str(item.value) for item in items if isinstance(item, Constant)]
