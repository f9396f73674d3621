"""Runs that are cut short, and what becomes of their calls."""

import asyncio
import contextlib

import anyio
import pytest

from cases.fixtures import echo
from toolweave import Context, Engine, Limits, tool


class Watch:
    def __init__(self):
        self.started, self.stopped, self.released = asyncio.Event(), asyncio.Event(), asyncio.Event()


async def wait(ctx: Context):
    ctx.deps.started.set()
    try:
        await ctx.deps.released.wait()
    finally:
        ctx.deps.stopped.set()


@tool
async def stubborn(ctx: Context):
    with contextlib.suppress(asyncio.CancelledError):
        await ctx.deps.released.wait()
    await wait(ctx)


TOOLS = [echo, stubborn, tool(wait, name="read", read_only=True), tool(wait, name="write")]


async def test_only_a_write_that_started_is_uncertain(engine):
    code = "tools.write({}); tools.read(); await tools.echo(); tools.write(); return"
    result = await engine.run(code, deps=Watch())
    assert [call.status for call in result.calls] == ["uncertain", "cancelled", "ok", "cancelled"]
    assert "may or may not have happened; check before you repeat them:\n- write {}" in result.text


async def test_a_write_that_waited_its_turn_never_starts(engine):
    code = "tools.read(); tools.write(); await remaining()"
    result = await engine.run(code, deps=Watch(), limits=Limits(concurrent_calls=1))
    assert [call.status for call in result.calls] == ["cancelled", "cancelled"]


async def test_a_tool_that_ignores_cancellation_is_left_behind(engine):
    watch = Watch()
    result = await engine.call("stubborn", deps=watch, limits=Limits(timeout=0.05))
    assert result.error.kind == "timeout" and "may or may not have happened" in result.text
    watch.released.set()
    await watch.stopped.wait()
    assert result.calls[0].status == "uncertain"


@pytest.mark.parametrize(
    ("name", "arguments"), [("write", {}), ("codemode", {"code": 'store("a", 1); await tools.write()'})]
)
async def test_cancelling_stops_the_calls_and_commits_nothing(engine, name, arguments):
    watch, session, seen = Watch(), await engine.session(), []
    task = asyncio.create_task(engine.call(name, arguments, deps=watch, session=session, progress=seen.append))
    await watch.started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await watch.stopped.wait()
    assert (seen[-1].call.status, await session.store()) == ("uncertain", {})


async def test_cancelling_a_spinning_script_frees_its_worker():
    async with Engine(max_workers=1) as engine:
        with anyio.move_on_after(0.1) as scope:
            await engine.run("for (;;);")
        assert scope.cancelled_caught
        assert (await engine.run("return 1")).value == 1


async def test_queued_runs_time_out_and_closing_aborts_the_rest():
    watch = Watch()
    async with Engine(tools=TOOLS, max_workers=1) as engine:
        running = asyncio.create_task(engine.run("await tools.write()", deps=watch))
        await watch.started.wait()
        queued = asyncio.create_task(engine.run("return 1"))
        assert (await engine.run("return 1", limits=Limits(timeout=0.02))).error.kind == "timeout"
    assert [(await task).error.kind for task in (running, queued)] == ["aborted", "aborted"]
    assert running.result().calls[0].status == "uncertain"
