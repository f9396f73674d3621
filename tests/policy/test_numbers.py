"""A verdict depends on a number's value and declared type, and never on its spelling."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, Json, RootModel
from typing_extensions import TypedDict

from toolweave import Engine, Policy, Tool, UsageError, tool

NUMBER, INTEGER = {"type": "number"}, {"type": "integer"}


def declared(schema, **definitions):
    whole = {"type": "object", "properties": {"n": schema}, "$defs": definitions}
    return Tool(name="pay", input_schema=whole, handler=lambda n: None)


def typed(annotation):
    def pay(n):
        pass

    pay.__annotations__["n"] = annotation
    return tool(pay)


async def outcomes(pay, when, values, principal=None):
    """Give True or False for each value of `n`, or None where the condition cannot be evaluated."""
    policy = Policy(default="deny", rules=[{"when": when, "action": "allow"}])
    async with Engine(tools=[pay], policy=policy) as engine:
        session = await engine.session(principal=principal)
        calls = [(await engine.call("pay", {"n": value}, session=session)).calls[0] for value in values]
    return [
        {("allow", "rule 1"): True, ("deny", None): False, ("deny", "rule 1"): None}[c.verdict, c.rule] for c in calls
    ]


REAL_599 = """args.n / 100 == 5.99 && args.n * 1.5 > 898 && args.n + 0.5 == 599.5 && 1000 - args.n == 401
    && args.n % 2 == 1 && args.n % 100 / 2 == 49.5 && (args.n + 1) / 400 == 1.5 && -args.n / 2 == -299.5
    && int(args.n) / 100 == 5 && args.n in [1, 599] && {599: true}[args.n] && ['a', 'b'][args.n - 598] == 'b'
    && string(args.n) == '599' && args.n * 9223372036854775807 > 5e21 && [args.n].map(x, x / 2) == [299.5]"""
WHOLE_599 = """args.n / 100 == 5 && args.n / 100.0 == 5.99 && args.n * 1.5 > 898 && args.n % 2 == 1
    && type(args.n) == int && '%d'.format([args.n]) == '599' && 'ab'.charAt(args.n - 598) == 'b'"""


@pytest.mark.parametrize(
    ("pay", "when", "spellings"),
    [
        (declared(NUMBER), f"{REAL_599} && type(args.n) == int", [599, 599.0]),
        (declared({"type": ["integer", "number", "null"]}), REAL_599, [599, 599.0]),
        (typed(float), f"{REAL_599} && type(args.n) == double", [599, 599.0, "599", "5.99e2"]),
        (typed(Decimal), f"{REAL_599} && type(args.n) == double", [599, 599.0, "599.00", "5.99e2"]),
        (typed(int | float), f"{REAL_599} && type(args.n) == int", [599, 599.0, "599", "5.99e2"]),
        (typed(int | Decimal), f"{REAL_599} && type(args.n) == int", [599, 599.0, "599", "5.99e2"]),
        (declared(INTEGER), WHOLE_599, [599, 599.0]),
        (declared({"allOf": [NUMBER, INTEGER]}), WHOLE_599, [599, 599.0]),
        (typed(int), WHOLE_599, [599, 599.0, "599"]),
        (declared({}), WHOLE_599, [599, 599.0]),
        (typed(Any), WHOLE_599, [599, 599.0]),
    ],
)
async def test_every_spelling_gets_the_same_verdict(pay, when, spellings):
    assert await outcomes(pay, when, spellings) == [True] * len(spellings)


class Line(BaseModel):
    price: int | float = Field(alias="unit-price")


class Pieces(BaseModel):
    unit: Literal["piece"]
    x: int


class Weight(BaseModel):
    unit: Literal["kg"]
    x: int | float


@dataclass
class Renamed:
    x: Annotated[float, Field(alias="y")]


class RenamedKey(TypedDict):
    x: Annotated[int | float, Field(alias="y")]


def tagged(unit, schema):
    return {"properties": {"unit": {"const": unit}, "x": schema}}


TAGGED = declared({"oneOf": [tagged("piece", INTEGER), {"$ref": "#/$defs/kg"}]}, kg=tagged("kg", NUMBER))
TREE = {"anyOf": [NUMBER, *[{"type": "array", "items": {"$ref": "#/$defs/tree"}} for _ in range(3)]]}
PATTERNS = declared({"patternProperties": {"^price_": NUMBER}, "additionalProperties": INTEGER})
PAIR = declared({"prefixItems": [INTEGER], "items": NUMBER})
CONDITIONAL = declared(
    {"if": {"properties": {"unit": {"const": "piece"}}}, "then": tagged("piece", INTEGER), "else": tagged("kg", NUMBER)}
)


def nested(value, depth):
    return nested([value], depth - 1) if depth else value


@pytest.mark.parametrize(
    ("pay", "place", "holding", "half"),
    [
        (declared({"$ref": "#/$defs/money"}, money=NUMBER), "", lambda x: x, 2.5),
        (declared({"allOf": [{"minimum": 0}, NUMBER]}), "", lambda x: x, 2.5),
        (declared({"anyOf": [INTEGER, {"type": "null"}]}), "", lambda x: x, 2),
        (declared({"$ref": "#/$defs/tree"}, tree=TREE), "[0]" * 25, lambda x: nested(x, 25), 2.5),
        (declared({"additionalProperties": NUMBER}), ".a", lambda x: {"a": x}, 2.5),
        (declared({"unevaluatedProperties": NUMBER}), ".a", lambda x: {"a": x}, 2.5),
        (PAIR, "[0]", lambda x: [x, x], 2),
        (PAIR, "[1]", lambda x: [x, x], 2.5),
        (PAIR, ".filter(x, true)[1]", lambda x: [x, x], 2.5),
        (PATTERNS, ".price_a", lambda x: {"price_a": x}, 2.5),
        (PATTERNS, ".count", lambda x: {"count": x}, 2),
        (TAGGED, ".x", lambda x: {"unit": "piece", "x": x}, 2),
        (TAGGED, ".x", lambda x: {"unit": "kg", "x": x}, 2.5),
        (CONDITIONAL, ".x", lambda x: {"unit": "kg", "x": x}, 2.5),
        (CONDITIONAL, ".x", lambda x: {"unit": "piece", "x": x}, 2),
        (typed(list[Line]), "[0]['unit-price']", lambda x: [{"unit-price": x}], 2.5),
        (typed(Pieces | Weight), ".x", lambda x: {"unit": "piece", "x": x}, 2),
        (typed(Pieces | Weight), ".x", lambda x: {"unit": "kg", "x": x}, 2.5),
        (typed(dict[int, int | float]), "['7']", lambda x: {"7": x}, 2.5),
        (typed(set[int | float]), "[0]", lambda x: [x], 2.5),
        (typed(tuple[int, Decimal]), "[1]", lambda x: [x, x], 2.5),
        (typed(RootModel[list[int | float]]), ".root[0]", lambda x: [x], 2.5),
        (typed(Renamed), ".x", lambda x: {"y": x}, 2.5),
        (typed(RenamedKey), ".x", lambda x: {"y": x}, 2.5),
        (typed(Json[dict[str, int | float]]), ".a", lambda x: f'{{"a": {x}}}', 2.5),
    ],
)
async def test_the_declared_type_is_found_at_any_depth(pay, place, holding, half):
    assert await outcomes(pay, f"args.n{place} / 2 == {half}", [holding(5), holding(5.0)]) == [True, True]


@pytest.mark.parametrize(
    ("pay", "when", "values", "expected"),
    [
        (declared(NUMBER), "args.n % 2 == 0", [4, 4.0, 3, 4.5, 1e30], [True, True, False, None, None]),
        (declared(NUMBER), "1 / args.n > 0", [0, 0.0, -0.0], [None] * 3),
        (declared(NUMBER), "string(args.n) == '1000000'", [10**6, 1e6], [True, True]),
        (declared(NUMBER), "args.n == 9007199254740993", [2**53 + 1, 2**53], [True, False]),
        (declared(NUMBER), "args.n / 3 > 1e29", [10**30, 1e30], [True, True]),
        (declared({}), "args.n > 1e29", [10**30, 1e30, 10**400], [True, True, None]),
        (declared(INTEGER), "args.n > 0", [2**64 - 1, 2**64], [True, None]),
        (declared(INTEGER), "args.n * 2 > 0", [2**62 - 1, 2**62], [True, None]),
        (typed(float), "string(args.n) == '0' && 1.0 / args.n > 0", [0, -0.0, "-0"], [True] * 3),
        (typed(str), "!(double(args.n) > 100 || double(args.n) <= 0)", ["5", "NaN", "-nan"], [True, None, None]),
        (typed(str), "!(double(args.n) - double(args.n) > 0)", ["5", "inf"], [True, None]),
    ],
)
async def test_the_edges(pay, when, values, expected):
    assert await outcomes(pay, when, values) == expected


@pytest.mark.parametrize("nan", [float("nan"), Decimal("NaN"), Decimal("sNaN")])
async def test_a_nan_that_a_validator_makes_passes_no_bound(nan):
    assert await outcomes(typed(Annotated[float, AfterValidator(lambda _: nan)]), "!(args.n > 100)", [1]) == [None]


@pytest.mark.parametrize(("limit", "users", "share"), [(5, 2, 2), (5.0, 2.0, 2.5)])
async def test_the_principals_numbers_keep_the_types_that_the_host_gave(limit, users, share):
    when = f"principal.limit / principal.users == {share} && principal.limit * args.n == 2.5"
    assert await outcomes(declared(NUMBER), when, [0.5], principal={"limit": limit, "users": users}) == [True]


async def test_a_script_cannot_slip_past_a_sum_with_whole_amounts():
    policy = Policy(rules=[{"action": "allow", "max_sum": {"args.n > 0 ? args.n / 100 : 0": 2}}])
    async with Engine(tools=[declared(NUMBER)], policy=policy) as engine:
        result = await engine.run("for (const n of [99, 50.5, 50n, 0.5, 1]) await tools.pay({n})")
    assert [call.status for call in result.calls] == ["ok", "ok", "ok", "ok", "denied"]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"when": "args.n * 2"}, "gives number, not bool"),
        ({"when": "args.n % 0.5 == 0"}, "takes whole values"),
        ({"when": "args.n + 1 == 'a'"}, r"'==' applied to \(number, string\)"),
        ({"max_sum": {"args.n > 1": 5}}, "gives bool, not number"),
    ],
)
def test_wrong_arithmetic_is_refused_at_load(rule, cause):
    with pytest.raises(UsageError, match=cause):
        Policy(rules=[{"action": "allow", **rule}])
