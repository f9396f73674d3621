"""What crosses between tools, the caller and scripts, and what cannot."""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import io
import json
import pathlib
import tracemalloc
import uuid
from collections import deque

import pytest
from pydantic import BaseModel

from cases.fixtures import echo
from toolweave import Context, Engine, Limits, ToolError, UsageError, tool


@tool(read_only=True)
async def give(ctx: Context):
    return ctx.deps


@tool(read_only=True)
async def relay(ctx: Context):
    await ctx.call("give")


@tool(read_only=True)
async def hold(value: list, ctx: Context):
    ctx.deps.append("in")
    await asyncio.sleep(0.05)
    ctx.deps.append("out")


TOOLS = [echo, give, relay, hold]


class Blob(BaseModel):
    data: bytes
    day: datetime.date


class Reading(BaseModel):
    level: float


@dataclasses.dataclass
class Point:
    x: object


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def circle():
    value = {}
    value["self"] = value
    return value


CONVERSIONS = {
    "model": (Blob(data=b"\xff", day=datetime.date(2030, 1, 2)), {"data": "/w==", "day": "2030-01-02"}),
    "dataclass": (Point(Point(None)), {"x": {"x": None}}),
    "scalars": (
        [decimal.Decimal("1.10"), uuid.UUID(int=0), enum.Enum("Colour", {"RED": "r"}).RED, pathlib.Path("a/b")],
        ["1.10", "00000000-0000-0000-0000-000000000000", "r", "a/b"],
    ),
    "collections": ([{1}, (2,), deque([3]), {4: 5}, {6: 7}.values()], [[1], [2], [3], {"4": 5}, [7]]),
    "large numbers": ([10**30, None, -(2**63) - 1, 1e300], [10**30, None, -(2**63) - 1, 1e300]),
    "half a pair": ({"\ud800": "a\udfff"}, {"\ufffd": "a\ufffd"}),
    "deepest": (nested(200), nested(200)),
}
REFUSALS = {
    "object": (lambda: {"rows": [1, object()]}, "rows[1]"),
    "nan": (lambda: {"mean": float("nan")}, "mean: nan"),
    "infinity in a model": (lambda: [Reading(level=float("inf"))], "[0].level"),
    "file": (lambda: Point(io.StringIO()), "x: a StringIO"),
    "key": (lambda: {"a": {(1, 2): 3}}, "a: a tuple"),
    "circle": (circle, "self: a circular"),
    "deep": (lambda: nested(201), "deep"),
    "very deep": (lambda: nested(5000), "deep"),
    "large": (lambda: "x" * (64 << 20), "64 MiB"),
}


@pytest.mark.parametrize(("value", "expected"), CONVERSIONS.values(), ids=CONVERSIONS)
async def test_a_result_crosses_and_is_serialised_exactly(engine, value, expected):
    for result in (await engine.run("return tools.give()", deps=value), await engine.call("give", deps=value)):
        assert result.value == json.loads(result.model_dump_json())["value"] == expected


@pytest.mark.parametrize(("make", "cause"), REFUSALS.values(), ids=REFUSALS)
async def test_a_result_that_cannot_cross_fails_only_its_call(engine, make, cause):
    value, ends = make(), []
    code = "return Promise.all([tools.give().catch(e => e.message), tools.echo({value: 1})])"
    result = await engine.run(code, deps=value, progress=lambda progress: ends.append(progress.call))
    assert cause in result.value[0]
    assert [call.status for call in result.calls] == ["error", "ok"]
    assert result.calls[0] in ends
    for name in ("give", "relay"):
        direct = await engine.call(name, deps=value)
        assert direct.calls[-1].status == "error" and cause in direct.text


async def test_a_large_result_is_taken_as_it_stood_at_one_moment(engine):
    accounts = [{"balance": 100} for _ in range(100_000)]

    async def move_money():
        while True:
            accounts[0]["balance"] -= 1
            accounts[-1]["balance"] += 1
            await asyncio.sleep(0)

    mover = asyncio.create_task(move_money())
    result = await engine.run("return (await tools.give()).reduce((sum, a) => sum + a.balance, 0)", deps=accounts)
    mover.cancel()
    assert result.value == 100 * len(accounts)


async def test_a_write_that_has_returned_many_rows_is_not_left_uncertain():
    has_written = asyncio.Event()

    @tool
    async def insert():
        has_written.set()
        return [{"id": 1}] * 100_000

    @tool(read_only=True)
    async def verify():
        await has_written.wait()
        raise ToolError("no")

    async with Engine(tools=[insert, verify]) as engine:
        result = await engine.run("await Promise.all([tools.insert(), tools.verify()])")
    assert [call.status for call in result.calls] == ["ok", "error"]


@pytest.mark.parametrize("turns", [5, 12])
async def test_a_direct_write_that_has_returned_stays_done_when_the_engine_closes(turns):
    has_written = asyncio.Event()

    @tool
    async def insert():
        has_written.set()
        return [{"id": 1}] * 1_000_000

    async with Engine(tools=[insert]) as engine:
        call = asyncio.create_task(engine.call("insert"))
        await has_written.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
    assert [record.status for record in (await call).calls] == ["ok"]


async def test_a_long_result_of_a_direct_call_is_read_whole_or_refused_for_its_depth(engine):
    rows = [{"id": n, "text": '\\"]},' * 10, "tags": [None, 0.5]} for n in range(50_000)]
    is_whole = (await engine.call("give", deps=[*rows, nested(199)])).value == [*rows, nested(199)]
    assert is_whole
    assert "200 levels" in (await engine.call("give", deps=[*rows, nested(200)])).text


async def test_brackets_in_text_are_not_nesting(engine):
    value = ["\\", '"' + "[{" * 500, [[]] * 500]
    assert (await engine.call("echo", {"value": value})).value == value


async def test_a_models_too_deep_arguments_are_a_result(engine):
    result = await engine.call("echo", {"value": nested(400)})
    assert json.loads(result.model_dump_json())["status"] == "failed"
    assert "200 levels" in result.text


async def test_inputs_reach_the_script(engine):
    inputs = {"id": 2**64, "rows": nested(199)}
    assert (await engine.run("return inputs", inputs=inputs)).value == inputs
    assert (await engine.run("return inputs")).value == {}


@pytest.mark.parametrize(("make", "cause"), REFUSALS.values(), ids=REFUSALS)
async def test_inputs_that_cannot_cross_are_the_callers_mistake(engine, make, cause):
    with pytest.raises(UsageError, match="inputs") as caught:
        await engine.run("return inputs", inputs={"v": make()})
    assert cause in str(caught.value)


async def test_inputs_too_large_for_the_vm_fail_the_script(engine):
    result = await engine.run("return inputs.v.length", inputs={"v": "x" * (8 << 20)}, limits=Limits(memory=4 << 20))
    assert "memory" in result.error.message


async def test_many_empty_objects_are_refused_before_the_host_builds_them(engine):
    flood = "const value = Array(1000).fill(Array(1000).fill({}));"
    tracemalloc.start()
    try:
        passed = await engine.run(f"{flood} return tools.echo({{value}}).catch(e => e.message)")
        returned = await engine.run(f"{flood} return value")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert passed.calls[0].status == "invalid" and "too many objects" in passed.value
    assert returned.error.kind == "budget"
    assert peak < 30 << 20


async def test_punctuation_in_text_weighs_nothing(engine):
    result = await engine.run(r"""return (await tools.echo({value: '\\"{[,:'.repeat(500000)})).length""")
    assert result.value == 3_000_000


async def test_heavy_arguments_take_turns_across_runs(engine):
    events, code = [], "await tools.hold({value: Array(400).fill(Array(1000).fill({}))})"
    await asyncio.gather(*(engine.run(code, deps=events) for _ in range(2)))
    assert events == ["in", "out", "in", "out"]
