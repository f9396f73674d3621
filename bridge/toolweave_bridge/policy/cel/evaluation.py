"""A checked expression, compiled to closures. An error is an exception, which only logic may pass over."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from toolweave_bridge.policy.cel.errors import Undecided, Unevaluable, WrongType
from toolweave_bridge.policy.cel.functions import CONSTANTS, FUNCTIONS, A, B
from toolweave_bridge.policy.cel.syntax import Call, Choice, Constant, ListOf, Logic, Macro, MapOf, Name, Node, Select
from toolweave_bridge.policy.cel.values import (
    DYN,
    NUMBER,
    NUMERIC,
    LazyList,
    Map,
    Type,
    WrittenMap,
    require_room,
    size_of,
    type_of,
)
from toolweave_bridge.slicing import checkpoint

# For all the macros of one evaluation together. Nested ones would otherwise take a power of the arguments' size.
_MAX_ITERATIONS = 10_000


class _Frame:
    """The state of one evaluation."""

    __slots__ = ("items", "iterations", "variables")

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables, self.iterations = variables, 0
        # The item that each running macro is at, by how many macros lie around it.
        self.items: dict[int, Any] = {}


_Code = Callable[[_Frame], Any]


def compile_tree(node: Node, variables: Collection[str]) -> Callable[[Mapping[str, Any]], Any]:
    """Make a function from the variables' values to the expression's value. It raises `Unevaluable`."""
    code = _Compiler(variables, ()).compile(node)
    return lambda values: code(_Frame(values))


class _Compiler:
    def __init__(self, variables: Collection[str], macro_variables: tuple[str, ...]) -> None:
        self._variables, self._macro_variables = variables, macro_variables

    def compile(self, node: Node) -> _Code:
        match node:
            case Constant(value):
                return lambda frame: value
            case Name(name):
                return self._name(name)
            case Select(target, member, is_test):
                return _select(self.compile(target), member, is_test)
            case Call("matches" | ".matches", (text, Constant() as pattern)):
                return _call("matches a literal", [self.compile(text), self.compile(pattern)])
            case Call(function, arguments):
                return _call(function, [self.compile(argument) for argument in arguments])
            case Logic(operator, terms):
                codes, decisive = [self.compile(term) for term in terms], operator == "||"
                return lambda frame: _decide(frame, codes, decisive)
            case Choice():
                test, first, second = map(self.compile, (node.condition, node.if_true, node.if_false))
                return lambda frame: first(frame) if _as_bool(test(frame)) else second(frame)
            case ListOf(items):
                codes = [self.compile(item) for item in items]
                return lambda frame: [code(frame) for code in codes]
            case MapOf(entries):
                pairs = [(self.compile(key), self.compile(value)) for key, value in entries]
                return lambda frame: WrittenMap([(key(frame), value(frame)) for key, value in pairs])
            case Macro():
                return self._macro(node)

    def _name(self, name: str) -> _Code:
        if name in self._macro_variables:
            level = max(level for level, variable in enumerate(self._macro_variables) if variable == name)
            return lambda frame: frame.items[level]
        name = name.removeprefix(".")
        if name in self._variables:
            return lambda frame: frame.variables[name]
        # No value has the type `dyn`, so its name stands for none.
        return _wrong_type if CONSTANTS[name] is DYN else lambda frame: CONSTANTS[name]

    def _macro(self, macro: Macro) -> _Code:
        level, inner = len(self._macro_variables), _Compiler(self._variables, (*self._macro_variables, macro.variable))
        source, test = self.compile(macro.source), inner.compile(macro.test)

        def tests(frame: _Frame) -> Iterator[_Code]:
            """Give the test once for each item, with the variable set to that item."""
            if not isinstance(items := source(frame), list | LazyList | Map):
                raise WrongType
            for frame.items[level] in items:
                checkpoint()
                frame.iterations += 1
                if frame.iterations >= _MAX_ITERATIONS:
                    raise Unevaluable(f"it takes over {_MAX_ITERATIONS:,} steps")
                yield test

        if macro.result:
            result, makes_values = inner.compile(macro.result), macro.name == "map"
            return lambda frame: _collect(frame, tests(frame), result, makes_values)
        if macro.name == "exists_one":
            return lambda frame: sum(_as_bool(code(frame)) for code in tests(frame)) == 1
        decisive = macro.name == "exists"
        return lambda frame: _decide(frame, tests(frame), decisive)


def _decide(frame: _Frame, terms: Iterable[_Code], decisive: bool) -> bool:
    """Give `decisive` if any term does, even where another has no value."""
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


def _collect(frame: _Frame, tests: Iterable[_Code], result: _Code, makes_values: bool) -> list[Any]:
    collected, size = [], 0
    for test in tests:
        if _as_bool(test(frame)):
            collected.append(value := result(frame))
            if makes_values:
                require_room(size := size + size_of(value))
    return collected


def _select(target: _Code, member: str, is_test: bool) -> _Code:
    def select(frame: _Frame) -> Any:
        if not isinstance(holder := target(frame), Map):
            raise WrongType
        return member in holder if is_test else holder[member]

    return select


def _call(function: str, arguments: Sequence[_Code]) -> _Code:
    """Compile a call. The overload is chosen by the classes of the values, and remembered."""
    chosen: dict[tuple[type, ...], Callable[..., Any]] = {}

    def call(frame: _Frame) -> Any:
        values = [argument(frame) for argument in arguments]
        if not (run := chosen.get(classes := tuple(map(type, values)))):
            run = chosen[classes] = _overload_for(function, [type_of(value) for value in values])
        checkpoint()
        return run(*values)

    return call


def _overload_for(function: str, given: Sequence[Type]) -> Callable[..., Any]:
    for parameters, _, run in FUNCTIONS[function]:
        if len(parameters) == len(given) and all(map(_takes, parameters, given)):
            return run
    return _wrong_type


def _takes(parameter: Type, given: Type) -> bool:
    return parameter in (A, B, DYN) or parameter.name == given.name or (parameter == NUMBER and given in NUMERIC)


def _as_bool(value: Any) -> bool:
    if type(value) is not bool:
        raise WrongType
    return value


def _wrong_type(*given: Any) -> Any:
    raise WrongType
