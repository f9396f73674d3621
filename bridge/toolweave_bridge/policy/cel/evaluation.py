"""A checked expression, compiled to closures. An error is an exception, which only logic may pass over."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from toolweave_bridge.policy.cel.errors import Undecided, Unevaluable, WrongType
from toolweave_bridge.policy.cel.functions import CONSTANTS, FUNCTIONS, A, B
from toolweave_bridge.policy.cel.syntax import (
    Conditional,
    Constant,
    FunctionCall,
    ListOf,
    Logic,
    Macro,
    MapOf,
    Name,
    Node,
    Select,
)
from toolweave_bridge.policy.cel.values import (
    DYN,
    NUMBER,
    NUMERIC,
    CelType,
    LazyList,
    LiteralMap,
    Map,
    check_size,
    size_of,
    type_of,
)
from toolweave_bridge.slicing import checkpoint

# For all the macros of one evaluation together. Nested ones would otherwise take a power of the arguments' size.
MAX_ITERATIONS = 10_000


class _Frame:
    """The state of one evaluation."""

    __slots__ = ("items", "iterations", "max_iterations", "variables")

    def __init__(self, variables: Mapping[str, Any], max_iterations: int) -> None:
        self.variables, self.iterations, self.max_iterations = variables, 0, max_iterations
        # The item that each running macro is at, by how many macros lie around it.
        self.items: dict[int, Any] = {}


_Closure = Callable[[_Frame], Any]


def compile_tree(
    node: Node, variables: Collection[str], given_functions: Collection[str] = (), max_iterations: int = MAX_ITERATIONS
) -> Callable[[Mapping[str, Any]], Any]:
    """Make a function from the variables' values to the expression's value. It raises `Unevaluable`.

    Each of the `given_functions` is looked up among those values, and not in the table of functions.
    """
    closure = _Compiler(variables, given_functions, ()).compile(node)
    return lambda values: closure(_Frame(values, max_iterations))


class _Compiler:
    def __init__(
        self, variables: Collection[str], functions: Collection[str], macro_variables: tuple[str, ...]
    ) -> None:
        self._variables, self._functions, self._macro_variables = variables, functions, macro_variables

    def compile(self, node: Node) -> _Closure:
        match node:
            case Constant(value):
                return lambda frame: value
            case Name(name):
                return self._name(name)
            case Select(target, member, is_test):
                return _select(self.compile(target), member, is_test)
            case FunctionCall("matches" | ".matches", (text, Constant() as pattern)):
                return _call("matches a literal", [self.compile(text), self.compile(pattern)])
            case FunctionCall(function, arguments) if function in self._functions:
                closures = [self.compile(argument) for argument in arguments]
                return lambda frame: frame.variables[function](*[closure(frame) for closure in closures])
            case FunctionCall(function, arguments):
                return _call(function, [self.compile(argument) for argument in arguments])
            case Logic(operator, terms):
                closures = [self.compile(term) for term in terms]
                decisive = operator == "||"
                return lambda frame: _short_circuit(frame, closures, decisive)
            case Conditional():
                test, first, second = map(self.compile, (node.condition, node.if_true, node.if_false))
                return lambda frame: first(frame) if _as_bool(test(frame)) else second(frame)
            case ListOf(items):
                closures = [self.compile(item) for item in items]
                return lambda frame: [closure(frame) for closure in closures]
            case MapOf(entries):
                pairs = [(self.compile(key), self.compile(value)) for key, value in entries]
                return lambda frame: LiteralMap([(key(frame), value(frame)) for key, value in pairs])
            case Macro():
                return self._macro(node)

    def _name(self, name: str) -> _Closure:
        if name in self._macro_variables:
            level = max(level for level, variable in enumerate(self._macro_variables) if variable == name)
            return lambda frame: frame.items[level]
        name = name.removeprefix(".")
        if name in self._variables:
            return lambda frame: frame.variables[name]
        # No value has the type `dyn`, so its name stands for none.
        return _wrong_type if CONSTANTS[name] is DYN else lambda frame: CONSTANTS[name]

    def _macro(self, macro: Macro) -> _Closure:
        level = len(self._macro_variables)
        inner = _Compiler(self._variables, self._functions, (*self._macro_variables, macro.variable))
        iterable, test = self.compile(macro.iterable), inner.compile(macro.test)

        def tests(frame: _Frame) -> Iterator[_Closure]:
            """Give the test once for each item, with the variable set to that item."""
            items = iterable(frame)
            if not isinstance(items, list | LazyList | Map):
                raise WrongType
            for item in items:
                frame.items[level] = item
                checkpoint()
                frame.iterations += 1
                if frame.iterations >= frame.max_iterations:
                    raise Unevaluable(f"it takes over {frame.max_iterations:,} steps")
                yield test

        if macro.result:
            result = inner.compile(macro.result)
            makes_values = macro.name == "map"
            return lambda frame: _collect(frame, tests(frame), result, makes_values)
        if macro.name == "exists_one":
            return lambda frame: sum(_as_bool(closure(frame)) for closure in tests(frame)) == 1
        decisive = macro.name == "exists"
        return lambda frame: _short_circuit(frame, tests(frame), decisive)


def _short_circuit(frame: _Frame, terms: Iterable[_Closure], decisive: bool) -> bool:
    """Evaluate `||` or `&&`: give `decisive` if any term does, even where another has no value."""
    first_error = None
    for term in terms:
        try:
            if _as_bool(term(frame)) is decisive:
                return decisive
        except Undecided as error:
            first_error = first_error or error.with_traceback(None)
    if first_error:
        raise first_error
    return not decisive


def _collect(frame: _Frame, tests: Iterable[_Closure], result: _Closure, makes_values: bool) -> list[Any]:
    """Evaluate `filter` or `map`: list the result for each item that passes its test."""
    collected, size = [], 0
    for test in tests:
        if _as_bool(test(frame)):
            value = result(frame)
            collected.append(value)
            if makes_values:
                size += size_of(value)
                check_size(size)
    return collected


def _select(target: _Closure, member: str, is_test: bool) -> _Closure:
    def select(frame: _Frame) -> Any:
        container = target(frame)
        if not isinstance(container, Map):
            raise WrongType
        return member in container if is_test else container[member]

    return select


def _call(function: str, arguments: Sequence[_Closure]) -> _Closure:
    """Compile a call. The overload is chosen by the classes of the values, and remembered."""
    chosen: dict[tuple[type, ...], Callable[..., Any]] = {}

    def call(frame: _Frame) -> Any:
        values = [argument(frame) for argument in arguments]
        classes = tuple(map(type, values))
        if not (run := chosen.get(classes)):
            run = chosen[classes] = overload_for(function, [type_of(value) for value in values])
        checkpoint()
        return run(*values)

    return call


def overload_for(function: str, given: Sequence[CelType]) -> Callable[..., Any]:
    """Give the Python function that runs a function for values of these types."""
    for parameters, _, run in FUNCTIONS[function]:
        if len(parameters) == len(given) and all(map(_takes, parameters, given)):
            return run
    return _wrong_type


def _takes(parameter: CelType, given: CelType) -> bool:
    return parameter in (A, B, DYN) or parameter.name == given.name or (parameter == NUMBER and given in NUMERIC)


def _as_bool(value: Any) -> bool:
    if type(value) is not bool:
        raise WrongType
    return value


def _wrong_type(*given: Any) -> Any:
    raise WrongType
