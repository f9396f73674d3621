"""`Context`, and calls between tools."""

import asyncio

import anyio
import pytest

from cases.fixtures import echo, fail, note, slow
from toolweave import Context, Limits, ToolError, tool


async def forward(ctx: Context, name: str, arguments: dict | None = None):
    try:
        return await ctx.call(name, arguments)
    except ToolError as error:
        return f"caught {error}"


@tool
def threaded(ctx: Context):
    return anyio.from_thread.run(ctx.call, "echo", {"value": "from a thread"})


@tool
async def who(ctx: Context):
    ctx.deps.append(ctx)
    return [ctx.call_id, ctx.principal]


@tool
async def recurse(ctx: Context):
    return await ctx.call("recurse")


@tool
async def abandon(ctx: Context):
    ctx.deps.append(asyncio.create_task(ctx.call("slow", {"ms": 60_000})))
    await ctx.call("echo")


TOOLS = [echo, fail, note, slow, threaded, who, recurse, abandon, tool(forward)]
TOOLS += [tool(forward, name="look", read_only=True), tool(lambda: 1, name="secret", exposure="hidden")]


async def test_a_tool_sees_its_id_principal_and_deps(engine):
    session, deps = await engine.session(principal={"user": "ada"}), []
    result = await engine.run("return tools.who()", session=session, deps=deps, run_id="r")
    assert result.value == ["r/1", {"user": "ada"}]
    assert deps[0].deps is deps
    assert (await engine.call("who", deps=deps, call_id="c")).value == ["c", None]


async def test_ids_show_who_called_whom_and_nesting_cannot_deadlock(engine):
    code = """
        const nested = () => tools.forward({name: "forward", arguments: {name: "echo", arguments: {value: 7}}});
        return Promise.all([nested(), nested()]);
    """
    result = await engine.call("codemode", {"code": code}, call_id="c", limits=Limits(concurrent_calls=1))
    assert result.value == [7, 7]
    assert [call.id for call in result.calls] == ["c/1", "c/2", "c/1/1", "c/1/1/1", "c/2/1", "c/2/1/1"]
    assert all(call.parent_id == call.id.rpartition("/")[0] for call in result.calls)


async def test_a_plain_function_calls_from_its_thread(engine):
    assert (await engine.run("return tools.threaded()")).value == "from a thread"


@pytest.mark.parametrize(
    ("caller", "name", "arguments", "status", "cause"),
    [
        ("forward", "fail", {"message": "no"}, "error", "ValueError: no"),
        ("forward", "note", {}, "invalid", "text"),
        ("forward", "secret", {}, "invalid", "no tool named"),
        ("forward", "codemode", {"code": "1"}, "invalid", "cannot start scripts"),
        ("look", "note", {"text": "a"}, "denied", "read-only"),
    ],
)
async def test_a_nested_call_takes_the_whole_pipeline(engine, caller, name, arguments, status, cause):
    result = await engine.call(caller, {"name": name, "arguments": arguments})
    assert result.value.startswith("caught") and cause in result.value
    assert [call.status for call in result.calls] == ["ok", status]


async def test_a_nested_call_reaches_only_the_sessions_tools(engine):
    result = await engine.call("forward", {"name": "echo"}, session=await engine.session(tools=["forward"]))
    assert result.calls[1].status == "invalid"


async def test_nested_calls_share_the_runs_budget(engine):
    result = await engine.run("return tools.recurse()", limits=Limits(calls=5))
    assert (result.error.kind, len(result.calls)) == ("budget", 5)


async def test_tools_that_call_in_a_circle_are_stopped(engine):
    result = await engine.run("return tools.recurse()")
    assert "more than 32 levels deep" in result.error.message


async def test_calls_that_outlive_their_tool_are_cancelled(engine):
    tasks = []
    result = await engine.run("await tools.abandon()", deps=tasks)
    assert {call.tool: call.status for call in result.calls} == {"abandon": "ok", "echo": "ok", "slow": "cancelled"}
    with pytest.raises(ToolError, match="cancelled"):
        await tasks[0]


async def test_a_context_is_of_no_use_once_its_tool_has_returned(engine):
    kept = []
    await engine.call("who", deps=kept)
    with pytest.raises(ToolError, match="caller has ended"):
        await kept[0].call("note", {"text": "late"})
