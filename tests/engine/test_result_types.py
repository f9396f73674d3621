"""Results that JSON cannot hold as they are: generators, NumPy, pandas, and what an `encoder` converts."""

import asyncio
import dataclasses
import io
import itertools
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Generator, Iterator
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import sqlmodel
from pydantic import BaseModel, ConfigDict

from toolweave import Context, Engine, Limits, ToolError, tool


@tool
def plain(ctx: Context):
    return ctx.deps()


@tool
async def awaited(ctx: Context):
    return ctx.deps()


class Row:
    def __init__(self, **members):
        self.members = members


def encoder(value):
    return value.members if isinstance(value, Row) else value


@pytest.fixture(scope="module")
async def engine():
    async with Engine(tools=[plain, awaited], encoder=encoder) as opened:
        yield opened


@pytest.fixture(params=["plain", "awaited"])
def sent(engine, request):
    """Give what a script gets from a tool that returns what this function makes, or the call's error."""

    async def send(make, **options):
        result = await engine.run(f"return tools.{request.param}()", deps=make, **options)
        return result.value if result.ok else result.error.message

    return send


class Measured(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    samples: np.ndarray


@dataclasses.dataclass
class Holder:
    held: object


SALES = pd.DataFrame({"city": ["Oslo", "Rome", "Oslo"], "n": [1, 2**60 + 1, 3], "price": [1.5, None, 2.5]})
DAY = pd.Timestamp("2026-03-01")

VALUES = {
    "scalars": (
        [np.int8(3), np.uint64(2**40), np.bool_(True), np.float32(0.5), np.str_("a")],
        [3, 2**40, True, 0.5, "a"],
    ),
    "matrix": (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
    "no dimensions": (np.array(5), 5),
    "keys": ({np.int64(1): np.int64(2), np.str_("a"): None}, {"1": 2, "a": None}),
    "times": (np.array(["2026-03-01T10:00", "NaT"], "M8[ns]"), ["2026-03-01T10:00:00.000000000", None]),
    "day": (np.datetime64("2026-03-01"), "2026-03-01"),
    "duration": (np.array([90 * 10**9], "m8[ns]"), ["PT90S"]),
    "records": (np.array([(1, 2.5)], [("id", "i4"), ("x", "f8")]), [{"id": 1, "x": 2.5}]),
    "masked": (np.ma.masked_array([1, 2], [False, True]), [1, None]),
    "in a model": (Measured(samples=np.arange(2)), {"samples": [0, 1]}),
    "in a dataclass": (Holder(np.arange(2)), {"held": [0, 1]}),
    "filtered frame": (SALES[SALES.n == 3], [{"city": "Oslo", "n": 3, "price": 2.5}]),
    "missing": (SALES[["price"]], [{"price": 1.5}, {"price": None}, {"price": 2.5}]),
    "missing of each kind": (
        pd.DataFrame(
            {"a": pd.array([None], "Int64"), "b": [pd.NaT], "c": pd.Categorical([None]), "d": pd.array([None], "str")}
        ),
        [dict.fromkeys("abcd")],
    ),
    "grouped": (SALES.groupby("city")[["price"]].count(), [{"city": "Oslo", "price": 2}, {"city": "Rome", "price": 0}]),
    "two levels of columns": (
        SALES[:1].groupby("city").agg({"n": ["min", "max"]}),
        [{"city": "Oslo", "n.min": 1, "n.max": 1}],
    ),
    "index that is a column too": (SALES[:1].set_index("city", drop=False)[["city"]], [{"city": "Oslo"}]),
    "index of labels": (pd.DataFrame({0: [1]}, index=[DAY]), [{"index": "2026-03-01T00:00:00", "0": 1}]),
    "empty frame": (SALES[:0], []),
    "objects in a frame": (
        pd.DataFrame({"a": [Decimal("1.10")], "b": [[1]], "c": [Row(x=1)]}),
        [{"a": "1.10", "b": [1], "c": {"x": 1}}],
    ),
    "series": (SALES.price, [1.5, None, 2.5]),
    "counts": (pd.Series([5, 5, 7]).value_counts(), {"5": 2, "7": 1}),
    "repeated labels": (pd.Series([1, 2], ["a", "a"]), [{"index": "a", "value": 1}, {"index": "a", "value": 2}]),
    "two levels of labels": (SALES[:1].groupby(["city", "n"]).size(), [{"city": "Oslo", "n": 1, "value": 1}]),
    "columns": (SALES.columns, ["city", "n", "price"]),
    "unique": (SALES.city.unique(), ["Oslo", "Rome"]),
    "pandas scalars": (
        [pd.NA, pd.NaT, DAY.tz_localize("UTC"), DAY + pd.Timedelta(1), pd.Timedelta("90s"), DAY.to_period("M")],
        [None, None, "2026-03-01T00:00:00Z", "2026-03-01T00:00:00.000000001", "PT90S", "2026-03"],
    ),
    "encoded": ({"rows": [Row(id=np.int64(1), owner=Row(name=None))]}, {"rows": [{"id": 1, "owner": {"name": None}}]}),
}


@pytest.mark.parametrize("name", VALUES)
async def test_a_value_arrives_as_plain_json(sent, name):
    value, right = VALUES[name]
    assert await sent(lambda: value) == right


async def test_a_frames_large_integers_are_not_made_floats(engine):
    assert (await engine.call("plain", deps=lambda: SALES[["n", "price"]])).value[1]["n"] == 2**60 + 1


LOOP = Row()
LOOP.members["self"] = LOOP
REFUSED = {
    "x[1]: nan is not JSON": np.array([1, np.nan]),
    "x: nan is not JSON": np.float32("nan"),
    "x[0].a: inf is not JSON": pd.DataFrame({"a": [np.inf]}),
    "two columns called 'a'": pd.DataFrame([[1, 2]], columns=["a", "a"]),
    "more digits": np.timedelta64(1, "ns"),
    "x.y: a object is not JSON": Row(y=object()),
    "x.self: a circular reference": LOOP,
    "x: a BytesIO is not JSON": io.BytesIO(b"a\nb"),
}


@pytest.mark.parametrize("message", REFUSED)
async def test_what_has_no_exact_form_is_refused_with_its_path(sent, message):
    assert message in await sent(lambda: {"x": REFUSED[message]})


def test_neither_library_is_imported():
    program = """if True:
        import pathlib, sys, toolweave
        path = toolweave.tool(lambda: pathlib.Path("a"), name="path")
        assert toolweave.run("return tools.path()", tools=[path]).value == "a"
        assert not {"numpy", "pandas"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_the_encoder_sees_each_object_once_and_in_its_tools_thread():
    seen = []

    def noting(row):
        seen.append(threading.get_ident())
        return row.members

    # The null and the half of a character each make the encoding take another pass.
    async with Engine(tools=[plain], encoder=noting) as engine:
        result = await engine.call("plain", deps=lambda: [Row(a=None), "\ud800", threading.get_ident()])
    assert result.value == [{"a": None}, "\ufffd", *seen]


async def test_an_iterator_is_a_list_at_any_depth(sent):
    assert await sent(lambda: (Row(n=n) for n in range(2))) == [{"n": 0}, {"n": 1}]
    assert await sent(lambda: iter(())) == []
    assert await sent(lambda: {"a": map(str, [1]), "b": [zip([1], [None], strict=True)], "c": "\ud800"}) == {
        "a": ["1"],
        "b": [[[1, None]]],
        "c": "\ufffd",
    }
    assert "item 1: nan is not JSON" in await sent(lambda: iter([1, float("nan")]))
    assert "a: item 1: nan is not JSON" in await sent(lambda: {"a": iter([1, float("nan")])})


async def test_a_generator_function_is_declared_and_read_as_a_list():
    @tool
    def numbers() -> Iterator[int]:
        yield from (threading.get_ident(), 2)

    @tool
    async def letters() -> AsyncIterator[str]:
        yield "a"

    @tool
    def failing() -> Generator[int, None, None]:
        yield 1
        raise ToolError("no more")

    assert numbers.output_schema == failing.output_schema == {"type": "array", "items": {"type": "integer"}}
    async with Engine(tools=[numbers, letters, failing]) as engine:
        result = await engine.run(
            "return Promise.all([tools.numbers(), tools.letters(), tools.failing().catch(e => e.message)])"
        )
    assert result.value[0][0] != threading.get_ident()
    assert result.value[1:] == [["a"], "no more"]
    assert not result.calls[2].ran


@pytest.mark.parametrize("item", ["x" * 1_000_000, 1], ids=["at the size limit", "at the deadline"])
async def test_an_endless_generator_is_stopped_and_closed(sent, item):
    closed = threading.Event()

    def endless():
        try:
            yield from itertools.repeat(item)
        finally:
            closed.set()

    message = await sent(endless, limits=Limits(timeout=0.3 if item == 1 else 60))
    assert ("`timeout` limit" if item == 1 else "its first 68 items pass the 64 MiB") in message
    assert await asyncio.to_thread(closed.wait, 5)


class Hero(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    name: str


async def test_a_sqlmodel_row_is_loaded_again_after_a_commit(sent, tmp_path):
    database = sqlmodel.create_engine(f"sqlite:///{tmp_path}/heroes.db")
    Hero.metadata.create_all(database)

    def add():
        session.add(hero := Hero(name="ann"))
        session.commit()
        return [hero]

    def add_and_close():
        with session:
            return add()

    with sqlmodel.Session(database) as session:
        assert await sent(add) == [{"id": 1, "name": "ann"}]
        assert "is not bound to a Session" in await sent(add_and_close)
    database.dispose()
