"""The type of an expression, found without evaluating it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce

from toolweave_bridge.policy.cel.errors import InvalidExpression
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
    BOOL,
    DURATION,
    DYN,
    LIST,
    MAP,
    NULL,
    NUMBER,
    NUMERIC,
    TIMESTAMP,
    CelType,
    type_of,
)

# Checking, compiling and evaluating all recurse for each level of the tree.
_MAX_DEPTH = 128
# The type of an empty list's items. It fits anywhere like `dyn`, but gives way to any type that it meets.
_UNKNOWN = CelType("unknown")
_FITS_ANYWHERE = (DYN, _UNKNOWN)


def check(node: Node, variables: Collection[str]) -> CelType:
    """Give the expression's type, where each variable may hold anything. Raise `InvalidExpression` if it has none."""
    found = _Checker(variables).type_of(node, {})
    return DYN if found == _UNKNOWN else found


class _Checker:
    def __init__(self, variables: Collection[str]) -> None:
        self._variables, self._depth = variables, 0

    def type_of(self, node: Node, scope: Mapping[str, CelType]) -> CelType:
        """Give a node's type. The scope holds the variables of the macros around it."""
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise InvalidExpression("it is nested too deeply")
        found = self._type_by_kind(node, scope)
        self._depth -= 1
        return found

    def _type_by_kind(self, node: Node, scope: Mapping[str, CelType]) -> CelType:
        match node:
            case Constant(value):
                return type_of(value)
            case Name(name):
                return scope.get(name) or self._global(name.removeprefix("."))
            case Select(target, member, is_test):
                container = self.type_of(target, scope)
                if container not in _FITS_ANYWHERE and container.name != MAP.name:
                    raise InvalidExpression(f"{container} has no member {member!r}")
                if is_test:
                    return BOOL
                return container.parameters[1] if container.parameters else DYN
            case FunctionCall(function, arguments):
                if function == "%" and any(map(_is_fraction, arguments)):
                    raise InvalidExpression("'%' takes whole values")
                return _result_of(function, [self.type_of(argument, scope) for argument in arguments])
            case Logic(operator, terms):
                for term in terms:
                    _require_bool(self.type_of(term, scope), repr(operator))
                return BOOL
            case Conditional(condition, if_true, if_false):
                _require_bool(self.type_of(condition, scope), "'?'")
                first, second = self.type_of(if_true, scope), self.type_of(if_false, scope)
                if not (either := _common_type(first, second)):
                    raise InvalidExpression(f"the two sides of ':' are {first} and {second}")
                return either
            case ListOf(items):
                return LIST.of(_widest([self.type_of(item, scope) for item in items]))
            case MapOf(entries):
                keys = _widest([self.type_of(key, scope) for key, _ in entries])
                return MAP.of(keys, _widest([self.type_of(value, scope) for _, value in entries]))
            case Macro():
                return self._macro(node, scope)

    def _global(self, name: str) -> CelType:
        if name in self._variables:
            return DYN
        if name in CONSTANTS:
            return type_of(CONSTANTS[name])
        seen = " and ".join(f"`{variable}`" for variable in self._variables)
        raise InvalidExpression(f"undeclared reference to {name!r}. It sees {seen}")

    def _macro(self, macro: Macro, scope: Mapping[str, CelType]) -> CelType:
        iterable = self.type_of(macro.iterable, scope)
        if iterable not in _FITS_ANYWHERE and not iterable.parameters:
            raise InvalidExpression(f"{macro.name}() takes a list or a map, not {iterable}")
        inner = {**scope, macro.variable: iterable.parameters[0] if iterable.parameters else DYN}
        _require_bool(self.type_of(macro.test, inner), f"{macro.name}()")
        return LIST.of(self.type_of(macro.result, inner)) if macro.result else BOOL


def _is_fraction(node: Node) -> bool:
    return isinstance(node, Constant) and isinstance(node.value, float) and not node.value.is_integer()


def _require_bool(given: CelType, user: str) -> None:
    if given != BOOL and given not in _FITS_ANYWHERE:
        raise InvalidExpression(f"{user} takes bool, not {given}")


def _result_of(function: str, given: Sequence[CelType]) -> CelType:
    """Give the type that a function returns for arguments of these types."""
    shown = function.removeprefix(".")
    if function not in FUNCTIONS:
        kind = "method" if function.startswith(".") else "function"
        raise InvalidExpression(f"undeclared reference to {shown!r}: there is no such {kind}")
    results = []
    for parameters, result, _ in FUNCTIONS[function]:
        if parameters == tuple(given):
            return result
        bound: dict[CelType, CelType] = {}
        if len(parameters) == len(given) and all(_fits(*pair, bound) for pair in zip(parameters, given, strict=True)):
            results.append(_substituted(result, bound))
    if not results:
        raise InvalidExpression(f"found no matching overload for {shown!r} applied to ({', '.join(map(str, given))})")
    if len(set(results)) == 1:
        return results[0]
    return NUMBER if NUMERIC.issuperset(results) and not NUMERIC.isdisjoint(given) else DYN


def _fits(parameter: CelType, given: CelType, bound: dict[CelType, CelType]) -> bool:
    """Say whether an argument fits a parameter, and note in `bound` what `A` and `B` stand for."""
    if parameter in (A, B):
        if both := _common_type(bound.get(parameter, _UNKNOWN), given):
            bound[parameter] = both
        return both is not None
    if parameter == DYN or given in _FITS_ANYWHERE:
        return True
    if NUMBER in (parameter, given):
        return parameter in NUMERIC and given in NUMERIC
    if given == NULL and parameter in (TIMESTAMP, DURATION):
        return True
    inner = zip(parameter.parameters, given.parameters, strict=True)
    return parameter.name == given.name and all(_fits(*pair, bound) for pair in inner)


def _substituted(result: CelType, bound: Mapping[CelType, CelType]) -> CelType:
    """Replace `A` and `B` in a result's type with the types that they stand for."""
    if result in (A, B):
        return bound.get(result, DYN)
    return result.of(*(_substituted(parameter, bound) for parameter in result.parameters))


def _common_type(first: CelType, second: CelType, *, numbers_mix: bool = True) -> CelType | None:
    """Give the type that covers both, or None if they do not go together."""
    if first == second or second == _UNKNOWN:
        return first
    if first == _UNKNOWN:
        return second
    if DYN in (first, second):
        return DYN
    if first in NUMERIC and second in NUMERIC:
        return NUMBER if numbers_mix else None
    if NULL in (first, second):
        # To Protocol Buffers these two are messages, and a message may be null.
        return next((one for one in (first, second) if one in (TIMESTAMP, DURATION)), None)
    if first.name != second.name:
        return None
    pairs = zip(first.parameters, second.parameters, strict=True)
    inner = [both for pair in pairs if (both := _common_type(*pair, numbers_mix=numbers_mix))]
    return first.of(*inner) if len(inner) == len(first.parameters) else None


def _widest(types: Iterable[CelType]) -> CelType:
    """Give the type of a literal's items, which is `dyn` if they differ."""

    def widen(first: CelType, second: CelType) -> CelType:
        return _common_type(first, second, numbers_mix=False) or DYN

    return reduce(widen, types, _UNKNOWN)
