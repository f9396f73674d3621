import enum
import random
import re
import struct
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated
from uuid import UUID

import pytest
from pydantic import Base64Bytes, BaseModel, Field

from toolweave import Context, Engine, Tool, tool

CHARACTERS = 'a"\\/\0\n\x7fé\u2028\ufeff\uffff😀'
KEYS = ["", "a", "__proto__", "constructor", "toJSON", "then", "7", "-1", "é😀", "k" * 40]


def generate(rng, depth=0):
    kinds = [
        lambda: rng.choice([None, True, False]),
        lambda: rng.choice([-1, 1]) * (2 ** rng.choice([0, 31, 32, 53, 63, 64, 200]) + rng.randint(-2, 2)),
        lambda: rng.choice([struct.unpack("d", rng.randbytes(8))[0], 0.1, 2.0**53, 1e21, 5e-324]),
        lambda: "".join(rng.choices(CHARACTERS, k=rng.choice([0, 3, 40]))),
        lambda: rng.choice([float("nan"), float("inf"), object()]) if rng.random() < 0.1 else 0,
        lambda: [generate(rng, depth + 1) for _ in range(rng.randint(0, 4))],
        lambda: {key: generate(rng, depth + 1) for key in rng.sample(KEYS, rng.randint(0, 4))},
    ]
    return rng.choice(kinds[-2:] if not depth else kinds if depth < 4 else kinds[:5])()


def first_fault(value, path):
    if isinstance(value, list | dict):
        steps = enumerate(value) if isinstance(value, list) else value.items()
        faults = (first_fault(item, f"{path}[{key}]" if type(key) is int else f"{path}.{key}") for key, item in steps)
        return next(filter(None, faults), None)
    return path if type(value) is object or (type(value) is float and value - value != 0) else None


def typed(value):
    """For a comparison in which 2.0**53 is not 2**53."""
    if isinstance(value, dict):
        return {key: typed(member) for key, member in value.items()}
    return [typed(item) for item in value] if isinstance(value, list) else (type(value), value)


@tool(read_only=True)
async def give(ctx: Context):
    return {"v": ctx.deps[0]}


@tool
async def take(v, ctx: Context):
    ctx.deps.append(v)


@pytest.mark.slow
async def test_generated_values_come_back_equal_or_fail_with_their_path(tmp_path):
    rng, failures = random.Random(6), 0
    code = "const {v} = await tools.give(); await tools.take({v}); store('k', v); return [v]"
    async with Engine(tools=[give, take]) as engine:
        for number in range(400):
            session, seen = await engine.session(tmp_path, id=f"s{number}"), [value := generate(rng)]
            result = await engine.run(code, session=session, deps=seen)
            if path := first_fault(value, "v"):
                failures += 1
                assert f"{path}: " in result.error.message
                continue
            session = await engine.session(tmp_path, id=f"s{number}")
            replayed = await engine.replay(result.run_id, session=session)
            loaded = await engine.run("return [load('k')]", session=session)
            copies = [seen[1], (await session.store())["k"], result.value[0], replayed.value[0], loaded.value[0]]
            assert typed(copies) == typed([value] * 5)
    assert 5 < failures < 100


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Part:
    content: bytes
    lasts: timedelta


class Parcel(BaseModel):
    label: bytes
    parts: list[Part]
    price: Decimal
    at: datetime
    day: date
    id: UUID
    colour: Colour


async def test_python_types_arrive_as_declared():
    parcel = Parcel(
        label=b"\xff\xfe>",
        parts=[Part(b"\0\xfb", timedelta(seconds=1.5))],
        price=Decimal("0.100000000000000000001"),
        at=datetime(2026, 1, 2, 3, 4, 5, 678901, UTC),
        day=date(2026, 1, 2),
        id=UUID(int=7),
        colour=Colour.RED,
    )

    @tool
    def same(parcel: Parcel, seal: Base64Bytes) -> bool:
        return (parcel, seal) == (original, b"\xff")

    original = parcel
    async with Engine(tools=[tool(name="get")(lambda: original), same]) as engine:
        result = await engine.run("tools.same({parcel: await tools.get(), seal: new Uint8Array([255])})")
    assert result.value is True, result.text


@pytest.mark.parametrize("others", [0, 200])
async def test_keys_that_collide_as_text_fail_the_call(others):
    value = {f"k{n}": n for n in range(others)} | {1: "a", "1": "b"}
    async with Engine(tools=[tool(name="get")(lambda: value)]) as engine:
        result = await engine.run("await tools.get()")
    assert ('both read "1"' in result.text, result.calls[0].status) == (True, "error")


async def test_a_schema_refuses_a_rounded_integer_and_takes_a_large_number():
    schema = {"type": "object", "properties": {"id": {"type": "integer"}, "size": {"type": "number"}}}
    async with Engine(tools=[Tool(name="t", description="", input_schema=schema, handler=dict)]) as engine:
        assert re.search("id: .*BigInt", (await engine.run("tools.t({id: 1234567890123456789})")).text)
        assert (await engine.run("tools.t({id: 1, size: 1e30})")).value == {"id": 1, "size": 1e30}


class Line(BaseModel):
    price: float = 0
    id: int = 0


@tool
async def numbers(
    amount: float = 0,
    exact: Decimal = Decimal(0),
    lines: tuple[Line, ...] = (),
    by_name: dict[str, float | None] | None = None,
    bound: Annotated[float, Field(allow_inf_nan=True)] = float("inf"),
    id: int | None = None,
) -> str:
    return str(bound)


TOOLS = [numbers]


@pytest.mark.parametrize("text", ["NaN", "-nan", "Infinity", "1e999"])
@pytest.mark.parametrize("form", ["{amount: X}", "{lines: [{price: X}]}", "{by_name: {a: X}}"])
async def test_text_does_not_become_a_float_that_json_lacks(engine, form, text):
    [call] = (await engine.run(f"await tools.numbers({form.replace('X', repr(text))})")).calls
    assert call.status == "invalid" and "finite" in call.error


async def test_a_tool_may_ask_for_infinity(engine):
    assert (await engine.run("return [await tools.numbers(), await tools.numbers({bound: '-inf'})]")).value == [
        "inf",
        "-inf",
    ]
    assert (await engine.call("numbers", {"exact": "NaN"})).calls[0].status == "invalid"


@pytest.mark.parametrize(("form", "path"), [("{id: X}", "id"), ("{amount: X, lines: [{}, {id: X}]}", "lines[1].id")])
@pytest.mark.parametrize("number", ["9007199254740993", "-1e30"])
async def test_a_typed_tool_refuses_a_rounded_integer(engine, form, path, number):
    [call] = (await engine.run(f"await tools.numbers({form.replace('X', number)})")).calls
    assert call.status == "invalid" and f"numbers: {path}: " in call.error


async def test_a_rounded_integer_is_told_by_the_schema_and_not_by_a_faults_wording():
    members = {"id": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "integer": {"type": "number"}}
    async with Engine(tools=[Tool(name="t", input_schema={"properties": members}, handler=dict)]) as engine:
        assert re.search("t: id: .*BigInt", (await engine.run("tools.t({integer: 2 ** 60, id: 2 ** 60})")).text)
        assert (await engine.run("tools.t({id: 2n ** 60n, integer: 2 ** 60})")).status == "completed"
