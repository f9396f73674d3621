"""Tools as people write them: methods, partials and objects, and how many of their calls go on at once."""

import asyncio
import dataclasses
import functools
import time
import typing
from collections import Counter

import pytest

from toolweave import BlockingEngine, Context, Decision, Engine, Limits, Namespace, Policy, Tool, UsageError, tool


async def value_of(code, *tools, **options):
    async with Engine(tools=tools) as engine:
        result = await engine.run(code, **options)
    return result.value if result.ok else result.error.message


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Orders:
    def __init__(self, owner):
        self.owner = owner

    @tool(read_only=True)
    def late(self, days: int, ctx: Context[dict]) -> list:
        """List late orders."""
        return [self.owner, days, ctx.deps]

    @tool
    @logged
    async def close(self, order: int) -> str:
        return f"{self.owner} {order}"

    @tool
    @classmethod
    def kind(cls) -> str:
        return cls.__name__

    @tool
    @staticmethod
    def double(n: int) -> int:
        return 2 * n

    @tool
    def half(n: int) -> int:
        return n // 2


class RushOrders(Orders):
    pass


async def test_a_method_is_a_tool_of_its_instance():
    ann, bob = Orders("ann"), RushOrders("bob")
    assert (ann.late.description, list(ann.late.input_schema["properties"])) == ("List late orders.", ["days"])
    code = """return Promise.all([
        tools.late({days: 3}), tools.close({order: 1}), tools.kind(), tools.double({n: 2}), tools.half({n: 2})])"""
    found = await value_of(code, ann.late, bob.close, RushOrders.kind, ann.double, ann.half, deps={"a": 1})
    assert found == [["ann", 3, {"a": 1}], "bob 1", "RushOrders", 4, 1]
    assert "self" in await value_of("return tools.late({days: 3, self: 1})", ann.late)


def test_a_method_with_no_instance_is_refused():
    with pytest.raises(UsageError, match="late is a method, so take it from an instance"):
        Engine(tools=[Orders.late])


async def test_a_tool_is_called_like_its_function():
    context = Context[dict](deps={"a": 1}, principal={"user": "ann"})
    assert Orders("ann").late(3, context) == Orders.late(Orders("ann"), days=3, ctx=context) == ["ann", 3, {"a": 1}]
    assert await Orders("bob").close(1) == "bob 1"
    assert (Context().deps, Context().principal) == (None, None)
    with pytest.raises(UsageError, match="made by hand"):
        await context.call("late")


def search(client, query: str, tenant: str, limit: int = 5, **filters: str) -> list:
    """Search a tenant's records."""
    return [client, query, tenant, limit, filters]


async def test_a_script_cannot_change_what_a_partial_gives():
    narrowed = tool(functools.partial(functools.partial(search, "client"), tenant="ann"))
    assert (narrowed.name, narrowed.description) == ("search", "Search a tenant's records.")
    assert list(narrowed.input_schema["properties"]) == ["query", "limit"]
    found = await value_of("return tools.search({query: 'q', state: 'open'})", narrowed)
    assert found == ["client", "q", "ann", 5, {"state": "open"}]
    assert "tenant cannot be given" in await value_of("return tools.search({query: 'q', tenant: 'bob'})", narrowed)


async def test_a_partial_may_fix_an_argument_that_is_no_json():
    async def count(table: str, db: asyncio.Lock) -> bool:
        return db.locked()

    counting = tool(functools.partial(count, db=asyncio.Lock()))
    assert await value_of("return tools.count({table: 't'})", counting) is False
    assert "db" in await value_of("return tools.count({table: 't', db: 1})", counting)


async def test_a_callable_object_is_named_after_its_class():
    @dataclasses.dataclass
    class AddTax:
        """Add the tax."""

        rate: int

        async def __call__(self, cents: int, ctx: Context) -> list:
            return [cents + self.rate, bool(asyncio.current_task())]

    adding = tool(AddTax(7))
    assert (adding.name, adding.description) == ("add_tax", "Add the tax.")
    assert await value_of("return tools.add_tax({cents: 1})", adding) == [8, True]
    for wrong in (AddTax, adding):
        with pytest.raises(UsageError, match="takes a function"):
            tool(wrong)


async def test_a_context_or_result_may_name_a_type_that_is_imported_only_for_checking():
    def rows(limit: "int", ctx: "Context[Absent]") -> "absent.Frame":  # noqa: F821
        return [limit, ctx.deps]

    assert await value_of("return tools.rows({limit: '2'})", tool(rows), deps=1) == [2, 1]

    def broken(limit: "Absent"): ...  # noqa: F821

    with pytest.raises(UsageError, match="Cannot make a tool of broken: name 'Absent'"):
        tool(broken)


class Line(typing.TypedDict):
    item: str
    parts: typing.NotRequired[list["Line"]]


class PricedLine(Line, total=False):
    cents: int


@dataclasses.dataclass
class Basket:
    lines: list[PricedLine]


async def test_the_standard_typed_dict_works_at_any_depth():
    @tool
    def first(basket: Basket) -> PricedLine:
        return basket.lines[0]

    assert "PricedLine" in repr(first.input_schema)
    assert first.output_schema["required"] == ["item"]
    code = "return tools.first({basket: {lines: [{item: 'a', cents: '3', parts: [{item: %s}]}]}})"
    assert await value_of(code % "'b'", first) == {"item": "a", "cents": 3, "parts": [{"item": "b"}]}
    assert "lines[0].parts[0].item" in await value_of(code % "1", first)


class Gauge:
    """Makes tools, and notes how many of their calls went on at once."""

    def __init__(self):
        self.now, self.peak, self.order = Counter(), Counter(), []

    def tool(self, name, *, calls=None, **options):
        async def handler(ctx: Context, n: int = 0):
            if calls:
                return await asyncio.gather(*(ctx.call(calls, {"n": n}) for _ in range(3)))
            self.order.append(n)
            self.now.update([name, "all"])
            self.peak |= self.now
            await asyncio.sleep(0.01)
            self.now.subtract([name, "all"])
            return n

        return tool(handler, name=name, **options)


def many(*names):
    calls = ", ".join(f"tools.{name}({{n}})" for name in names)
    return f"await Promise.all([0, 1, 2, 3, 4, 5].flatMap(n => [{calls}])); return true"


async def test_concurrency_holds_for_a_tool_and_for_its_namespace():
    gauge, database = Gauge(), Namespace("db", concurrency=3)
    tools = gauge.tool("a", concurrency=1, namespace=database), gauge.tool("b", namespace=database), gauge.tool("c")
    assert await value_of(many("a"), *tools) is True
    assert (gauge.peak["a"], gauge.order) == (1, [0, 1, 2, 3, 4, 5])
    assert await value_of(many("a", "b"), *tools) is True
    assert (gauge.peak["a"], gauge.peak["all"]) == (1, 3)
    assert await value_of(many("a", "c"), *tools) is True
    assert gauge.peak["c"] > 3


async def test_concurrency_is_for_each_run_and_never_lifts_the_runs_own_limit():
    together = asyncio.Barrier(2)

    @tool(concurrency=1)
    async def meet():
        await together.wait()

    gauge = Gauge()
    async with Engine(tools=[meet, gauge.tool("a", concurrency=50)]) as engine:
        assert all(result.ok for result in await asyncio.gather(engine.call("meet"), engine.call("meet")))
        assert (await engine.run(many("a"), limits=Limits(concurrent_calls=2))).ok
    assert gauge.peak["a"] == 2


@pytest.mark.parametrize("limit", [1, 2])
async def test_a_tools_own_calls_use_its_turn(limit):
    gauge, database = Gauge(), Namespace("db", concurrency=limit)
    leaf, outer = gauge.tool("leaf", namespace=database), gauge.tool("outer", calls="between", namespace=database)
    assert await value_of(many("outer", "leaf"), leaf, gauge.tool("between", calls="leaf"), outer) is True
    assert gauge.peak["leaf"] == limit


def test_plain_and_async_tools_that_share_a_limit_do_not_wait_for_each_other():
    database = Namespace("db", concurrency=1)

    @tool(namespace=database)
    def query(n: int):
        return n

    @tool
    def report(n: int, ctx: Context):
        return ctx.call_blocking("query", {"n": n})

    @tool(namespace=database)
    async def summary(n: int):
        return n

    with BlockingEngine(tools=[query, report, summary], limits=Limits(timeout=30)) as engine:
        assert engine.run(many("report", "query", "summary")).value is True


async def test_calls_that_wait_for_a_turn_are_approved_together_and_are_not_timed_or_uncertain():
    asked = []

    @tool(concurrency=1, timeout=0.5)
    def write(n: int):
        time.sleep(0.15)

    def approver(request):
        asked.append(len(request.calls))
        return Decision("approve")

    async with Engine(tools=[write], policy=Policy(default="ask"), approver=approver) as engine:
        assert (await engine.run(many("write"))).ok
        assert asked == [6]
        raced = await engine.run("await Promise.race([0, 1, 2, 3, 4, 5].map(n => tools.write({n})))")
    assert [call.status for call in raced.calls[-2:]] == ["cancelled", "cancelled"]


async def test_a_thread_that_outlives_its_timeout_keeps_its_turn():
    events = []

    @tool(concurrency=1, timeout=0.05, read_only=True)
    def slow(n: int):
        events.append(n)
        time.sleep(0.2 * (n == 0))
        events.append(n)

    await value_of("await Promise.allSettled([0, 1].map(n => tools.slow({n})))", slow)
    assert events == [0, 0, 1, 1]


@pytest.mark.parametrize("wrong", [0, -1, 1.5, True, "1"])
def test_a_bad_concurrency_is_refused(wrong):
    with pytest.raises(UsageError, match="concurrency of db"):
        Namespace("db", concurrency=wrong)
    with pytest.raises(UsageError, match="concurrency of x"):
        Tool(name="x", handler=print, concurrency=wrong)


async def test_a_cached_method_is_a_method():
    class Rates:
        @tool
        @functools.cache  # noqa: B019
        def rate(self, currency: str) -> str:
            return currency.upper()

    async with Engine(tools=[Rates().rate]) as engine:
        assert (await engine.call("rate", {"currency": "eur"})).value == "EUR"


def test_a_partial_of_a_tool_is_refused_with_advice():
    with pytest.raises(UsageError, match="partial of its `handler`"):
        tool(functools.partial(tool(lambda a, b: a, name="first"), a=1))


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="Python 3.12 brought eager tasks")
def test_an_application_may_start_its_tasks_eagerly(tmp_path):
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        async with asyncio.timeout(60), Engine(tools=[tool(lambda: 1, name="one")]) as engine:
            session = await engine.session(tmp_path, id="chat")
            return await engine.run("return Promise.all([tools.one(), tools.one()])", session=session)

    assert asyncio.run(main()).value == [1, 1]
