"""Slow, large or odd tools, and what they do to the calls around them."""

import asyncio
import threading
from datetime import date
from typing import Any

from pydantic import BaseModel

from toolweave import Engine, Limits, Tool, tool


async def test_large_arguments_hold_up_no_other_run():
    arrived, done = asyncio.Event(), asyncio.Event()

    @tool
    async def upload(text: str) -> None:
        arrived.set()
        await done.wait()

    async with Engine(tools=[upload]) as engine:
        code = "const text = 'é' + 'x'.repeat(17e6); await Promise.all([1, 2].map(() => tools.upload({text})))"
        large = asyncio.create_task(engine.run(code))
        await arrived.wait()
        await asyncio.sleep(0.5)
        assert (await engine.run("return 'x'.repeat(5000)", limits=Limits(timeout=10))).ok
        done.set()
        assert (await large).ok


async def test_a_thread_that_timed_out_keeps_its_turn():
    started, release = [], threading.Event()
    stuck = Tool(name="stuck", handler=lambda: started.append(1) or release.wait(), timeout=0.02)
    async with Engine(tools=[stuck], limits=Limits(concurrent_calls=2, timeout=0.5)) as engine:
        await engine.run("await Promise.allSettled(Array.from({length: 9}, () => tools.stuck()))")
        release.set()
    assert len(started) == 2


async def test_a_write_whose_result_is_lost_is_listed_as_finished():
    async with Engine(tools=[Tool(name="pay", handler=lambda: float("nan"))]) as engine:
        result = await engine.run("await tools.pay().catch(() => {})")
    assert (result.calls[0].status, result.calls[0].ran) == ("error", True)
    assert "finished, and are not undone:\n- pay" in result.text


class Strict(BaseModel, strict=True):
    when: date
    extra: Any = None


async def test_strict_and_untyped_fields_of_models():
    @tool
    def stamp(form: Strict) -> Strict:
        return Strict(when=form.when, extra=b"abc")

    async with Engine(tools=[stamp]) as engine:
        result = await engine.call("stamp", {"form": {"when": "2020-01-02"}})
        assert result.value == {"when": "2020-01-02", "extra": "YWJj"}
        assert "form" in (await engine.call("stamp", {"form": float("inf")})).error.message
