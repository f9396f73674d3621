"""Expressions in CEL, which see `args` and `principal`."""

from collections.abc import Mapping
from typing import Any, Literal

from toolweave_bridge.policy.cel.checking import check
from toolweave_bridge.policy.cel.errors import InvalidExpression, Unevaluable, WrongType
from toolweave_bridge.policy.cel.evaluation import compile_tree
from toolweave_bridge.policy.cel.syntax import parse
from toolweave_bridge.policy.cel.values import DYN, NUMERIC, type_of

_VARIABLES = ("args", "principal")


class Expression:
    """A compiled CEL expression: a rule's condition, or an amount that it sums."""

    def __init__(self, text: str, result: Literal["bool", "number"]) -> None:
        """Compile an expression that must give this type. Raise `InvalidExpression` if it is wrong."""
        self.text = text
        self._result_types = {kind.name for kind in NUMERIC} if result == "number" else {result}
        tree = parse(text)
        if (given := check(tree, _VARIABLES)) != DYN and given.name not in self._result_types:
            raise InvalidExpression(f"it gives {given}, not {result}")
        self._run = compile_tree(tree, _VARIABLES)

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        """Give the value for these variables, or raise `Unevaluable`."""
        try:
            value = self._run(variables)
        except RecursionError:
            raise Unevaluable("a value is nested too deeply") from None
        if type_of(value).name not in self._result_types:
            raise WrongType
        return value
