"""A call begins before it has a task of its own, and a plain function's thread serves the next. No tool can tell."""

import asyncio
import sys
import threading
import time
import types
import weakref
from contextvars import ContextVar

import anyio
import pytest

from toolweave import Engine, Limits, tool

THRICE = "return Promise.all([0, 1, 2].map(n => tools.act({n})))"


async def thrice(function, **options):
    async with Engine(tools=[tool(function, name="act", read_only=True)]) as engine:
        result = await engine.run(THRICE, **options)
    assert result.ok, result.text
    return result.value


async def test_timeouts_and_cancel_scopes_work_from_the_first_line():
    async def act(n: int):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(n / 100):
                await asyncio.sleep(60)
        with anyio.move_on_after(0) as scope:
            await anyio.sleep(60)
        return scope.cancelled_caught

    assert await thrice(act) == [True] * 3


async def test_a_task_that_a_tool_starts_runs_before_the_tool_goes_on():
    async def act(n: int):
        order = []

        async def child():
            order.append("child")

        async with asyncio.TaskGroup() as group:
            group.create_task(child())
            await asyncio.sleep(0)
            order.append("parent")
        return order

    assert await thrice(act) == [["child", "parent"]] * 3


async def test_calls_may_wait_for_one_future():
    shared = asyncio.get_running_loop().create_future()

    async def act(n: int):
        if n == 2:
            shared.set_result("done")
        return await shared

    assert await thrice(act) == ["done"] * 3


@pytest.mark.parametrize("waits", [False, True])
async def test_no_call_sees_the_variables_of_another(waits):
    variable = ContextVar("variable", default="unset")

    async def act(n: int):
        before = variable.get()
        variable.set(n)
        if waits:
            await asyncio.sleep(0.001)
        return [before, variable.get()]

    assert await thrice(act) == [["unset", n] for n in range(3)]


@pytest.mark.parametrize("kind", [dict, weakref.WeakKeyDictionary])
async def test_what_is_kept_by_task_is_kept_by_call(kind):
    kept = kind()

    async def act(n: int):
        return kept.setdefault(asyncio.current_task(), n)

    assert await thrice(act) == [0, 1, 2]


@pytest.mark.parametrize("use", ["attribute", "name", "callback"])
async def test_what_a_call_leaves_on_its_task_reaches_no_other(use):
    lock = asyncio.Lock()

    async def act(n: int):
        task = asyncio.current_task()
        is_fresh = not hasattr(task, "user") and task.get_name() != "mine"
        if use == "attribute":
            task.user = n
        elif use == "name":
            task.set_name("mine")
        else:
            await lock.acquire()
            task.add_done_callback(lambda _: lock.release())
        return is_fresh

    assert await thrice(act, limits=Limits(timeout=20)) == [True] * 3


async def test_awaiting_another_frameworks_object_fails_that_call_at_once():
    @types.coroutine
    def foreign():
        yield "checkpoint"

    async def act(n: int):
        with pytest.raises(RuntimeError, match="bad yield"):
            await foreign()
        return n

    assert await thrice(act, limits=Limits(timeout=20)) == [0, 1, 2]


async def test_plain_calls_in_turn_keep_to_one_thread():
    @tool(read_only=True)
    def thread() -> int:
        return threading.get_ident()

    @tool(read_only=True)
    async def elsewhere() -> None:
        await anyio.to_thread.run_sync(time.sleep, 0.05)

    async with Engine(tools=[thread, elsewhere]) as engine:
        result = await engine.run("return [await tools.thread(), await tools.elsewhere(), await tools.thread()]")
    assert result.value[0] == result.value[2]


async def test_a_tool_that_cancels_its_task_harms_no_other_call():
    async def act(n: int):
        if n == 0:
            asyncio.current_task().cancel()
        else:
            await asyncio.sleep(0.001)
        return n

    assert await thrice(act) == [0, 1, 2]


async def test_a_call_that_is_cancelled_as_it_first_waits_cancels_what_it_waits_for():
    awaited, cleaned_up = asyncio.get_running_loop().create_future(), []

    @tool(read_only=True)
    async def act(n: int) -> str:
        if n:
            return "x" * 2000
        try:
            return await awaited
        finally:
            cleaned_up.append(n)

    async with Engine(tools=[act]) as engine:
        result = await engine.run(THRICE, limits=Limits(transfer=1000))
    assert result.error.kind == "budget" and awaited.cancelled() and cleaned_up == [0]


async def test_every_plain_call_can_reach_the_event_loop_through_anyio():
    def act(n: int):
        return anyio.from_thread.run(asyncio.sleep, 0, n)

    assert await thrice(act, limits=Limits(concurrent_calls=1)) == [0, 1, 2]


async def test_a_function_that_was_quick_may_wait_for_its_fellows():
    together = threading.Barrier(3, timeout=20)

    @tool(read_only=True)
    def act(n: int | None = None) -> int | None:
        return None if n is None else together.wait()

    async with Engine(tools=[act]) as engine:
        result = await engine.run("for (let i = 0; i < 20; i++) await tools.act();" + THRICE)
    assert sorted(result.value) == [0, 1, 2]


@pytest.mark.parametrize("module", ["opentelemetry.trace", "opentelemetry.metrics", "sniffio", "numpy", "pandas"])
async def test_a_library_that_another_thread_is_importing_fails_no_run(module, monkeypatch):
    class Row:
        pass

    @tool(read_only=True)
    def row():
        return Row()

    async with Engine(tools=[row], encoder=lambda _: "a row") as engine:
        await engine.run("return tools.row()")
        monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
        assert (await engine.run("return tools.row()")).value == "a row"
