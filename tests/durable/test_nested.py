"""Writes that tools make through their context, across resume and reuse."""

import asyncio

import pytest

from toolweave import Context, Decision, Engine, Limits, tool


@tool
async def send(ctx: Context) -> None:
    ctx.deps.append("sent")


@tool(timeout=0.05)
async def flaky(ctx: Context) -> None:
    ctx.deps.append("flaky")
    await asyncio.sleep(60 * (ctx.deps.count("flaky") == 1))


@tool
async def batch(note: str, ctx: Context) -> None:
    await ctx.call("send")
    if note == "hang" and "hung" not in ctx.deps:
        ctx.deps.append("hung")
        await asyncio.sleep(60)
    if note in ("flaky", "absent"):
        await ctx.call(note)


@pytest.fixture(scope="module")
async def engine():
    async with Engine(tools=[send, flaky, batch]) as opened:
        yield opened


def batches(*notes):
    return f"for (const note of {list(notes)}) await tools.batch({{note}})"


@pytest.mark.parametrize("action", ["resolve", "retry"])
@pytest.mark.parametrize("notes", [("hang", "other"), ("other", "hang")])
async def test_an_uncertain_calls_writes_are_no_other_calls_to_take(engine, session, action, notes):
    options = {"session": session, "deps": (marks := [])}
    await engine.run(batches("hang"), run_id="one", limits=Limits(timeout=0.5), **options)
    await engine.run(batches(*notes), run_id="two", reuse="one", **options)
    paused = await engine.run(batches(*notes), run_id="three", reuse="two", **options)
    assert (await engine.resume("three", decisions={paused.pending[0].id: Decision(action)}, **options)).ok
    assert marks.count("sent") == 2


async def test_an_uncertain_write_beneath_a_failed_call_can_be_decided(engine, session):
    options = {"session": session, "deps": (marks := [])}
    await engine.run(batches("flaky"), run_id="one", **options)
    paused = await engine.run(batches("flaky"), run_id="two", reuse="one", **options)
    assert (await engine.resume("two", decisions={paused.pending[0].id: Decision("retry")}, **options)).ok
    assert marks == ["sent", "flaky", "flaky"]


async def test_the_writes_of_a_call_that_failed_are_reused_under_other_arguments(engine, session):
    options = {"session": session, "deps": (marks := [])}
    await engine.run(batches("absent"), run_id="one", **options)
    assert (await engine.run(batches("mended"), reuse="one", **options)).ok
    assert marks == ["sent"]
