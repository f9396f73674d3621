"""A policy's expressions: CEL, with the functions `known`, `links` and `json`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from toolweave_bridge.policy.cel.checking import check
from toolweave_bridge.policy.cel.columns import compile_shortcut
from toolweave_bridge.policy.cel.errors import InvalidExpression, OutOfRange, Unevaluable, WrongType
from toolweave_bridge.policy.cel.evaluation import MAX_ITERATIONS, compile_tree
from toolweave_bridge.policy.cel.functions import define
from toolweave_bridge.policy.cel.syntax import Constant, FunctionCall, ListOf, Node, parse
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
        self.shortcut = compile_shortcut(tree, variables[0]) if gives == "values" else None

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        """Give the value for these variables, or raise `Unevaluable`."""
        try:
            value = self._run(variables)
        except RecursionError:
            raise Unevaluable("a value is nested too deeply") from None
        if type_of(value).name not in self._result_types:
            raise WrongType
        return value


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
