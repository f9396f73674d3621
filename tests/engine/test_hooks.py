"""Hooks around every call. Each test passes its own through `deps`."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import pytest

from cases.fixtures import add, fail
from toolweave import Context, Engine, Hooks, Limits, UsageError, tool


@dataclass
class Plan:
    before: object = lambda call: None
    after: object = lambda call: None
    written: list = field(default_factory=list)


@tool
async def write(n: int, ctx: Context):
    ctx.deps.written.append(n)
    return await ctx.call("add", {"a": n, "b": 1})


TOOLS = [add, fail, write]
HOOKS = Hooks(before_call=lambda call: call.deps.before(call), after_call=[lambda call: call.deps.after(call)])


def refuse(call):
    if call.tool is write:
        raise PermissionError("not today")


async def test_hooks_surround_nested_calls_too(engine):
    seen = []

    async def note(call):
        seen.append((call.id, call.parent_id, call.tool.name, call.principal, call.result))

    session = await engine.session(principal={"u": 1})
    await engine.run("await tools.write({n: 1})", deps=Plan(note, note), run_id="r", session=session)
    outer, inner = ("r/1", "r", "write", {"u": 1}), ("r/1/1", "r/1", "add", {"u": 1})
    assert seen == [(*outer, None), (*inner, None), (*inner, 2), (*outer, 2)]


async def test_hooks_run_in_order():
    steps = [lambda call, digit=digit: call.arguments.update(a=call.arguments["a"] * 10 + digit) for digit in (2, 3)]
    async with Engine(tools=[add], hooks=Hooks(before_call=steps)) as engine:
        assert (await engine.call("add", {"a": 1, "b": 0})).value == 123


@pytest.mark.parametrize(("b", "status", "value"), [(10, "ok", 11), ("ten", "invalid", None)])
async def test_rewritten_arguments_are_validated_and_recorded(engine, b, status, value):
    result = await engine.run("return tools.add({a: 1, b: 2})", deps=Plan(lambda call: call.arguments.update(b=b)))
    assert (result.value, result.calls[0].status, result.calls[0].arguments) == (value, status, {"a": 1, "b": b})


@pytest.mark.parametrize(
    ("replacement", "status", "value"), [("redacted", "ok", "redacted"), (object(), "error", None)]
)
async def test_a_hook_replaces_the_result(engine, replacement, status, value):
    plan = Plan(after=lambda call: setattr(call, "result", replacement))
    result = await engine.run("return tools.add({a: 1, b: 2})", deps=plan)
    assert (result.value, result.calls[0].status) == (value, status)


async def test_a_hook_sees_the_tools_error(engine):
    errors = []
    result = await engine.call("fail", {"message": "no"}, deps=Plan(after=lambda call: errors.append(call.error)))
    assert errors == [result.error.message] == ["ValueError: no"]


@pytest.mark.parametrize(("when", "written", "words"), [("before", [], "was denied"), ("after", [1], "ran, but")])
async def test_a_hook_that_raises_denies_the_call(engine, when, written, words):
    plan = Plan(**{when: refuse})
    result = await engine.run("return tools.write({n: 1}).catch(e => e.message)", deps=plan)
    assert words in result.value and "not today" in result.value
    assert (result.calls[0].status, plan.written) == ("denied", written)


async def test_a_hook_that_swallows_cancellation_does_not_start_the_write(engine):
    async def stubborn(call):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    plan = Plan(stubborn)
    result = await engine.call("write", {"n": 1}, deps=plan, limits=Limits(timeout=0.02))
    assert (result.calls[0].status, plan.written) == ("cancelled", [])


def test_a_hook_must_be_callable():
    with pytest.raises(UsageError, match="hook"):
        Hooks(before_call=["name"])
