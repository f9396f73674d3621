"""Server objects in this process."""

import asyncio
import logging
import threading
from contextlib import asynccontextmanager
from contextvars import ContextVar

import pytest
from mcp import types
from mcp.server import Server
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel

from servers.starting import config, plain
from toolweave import Engine, Limits, UsageError

tenant = ContextVar("tenant", default="nobody")
ERAS = pytest.mark.parametrize("protocol", ["auto", "2026-07-28"])


class Name(BaseModel):
    name: str


def shop(events=None, name="shop"):
    events = [] if events is None else events

    @asynccontextmanager
    async def lifespan(_):
        events.append(f"opened for {tenant.get()}")
        yield {"stock": 7}
        await asyncio.sleep(0.01)
        events.append("closed")

    server = MCPServer(name, instructions="A small shop.", lifespan=lifespan)

    @server.tool()
    async def stock(ctx: Context) -> int:
        return ctx.request_context.lifespan_context["stock"]

    @server.tool()
    def whose() -> str:
        seen = tenant.get()
        tenant.set("the last caller")
        return seen

    @server.tool()
    async def count(ctx: Context) -> None:
        for step in (1, 2):
            await ctx.report_progress(step, 2, "counting")
            await asyncio.sleep(0.01)

    @server.tool()
    async def hang() -> None:
        events.append("hanging")
        try:
            await asyncio.Event().wait()
        finally:
            events.append("cancelled")

    @server.tool()
    async def grow(ctx: Context) -> None:
        server.add_tool(lambda: "here", name="grown")
        await ctx.notify_tools_changed()

    @server.tool()
    def fail() -> None:
        raise RuntimeError("the disk is full")

    @server.resource("shop://hours")
    def hours() -> str:
        return f"9 to 5 for {tenant.get()}"

    return server


def low_level(answer, **options):
    """A server with one tool, `act`."""

    async def list_tools(ctx, params):
        return types.ListToolsResult(tools=[types.Tool(name="act", input_schema={"type": "object"})])

    async def call_tool(ctx, params):
        return types.CallToolResult(content=[], structured_content=await answer(ctx, params.arguments))

    return Server("low", on_list_tools=list_tools, on_call_tool=call_tool, **options)


async def echo(ctx, arguments):
    return arguments


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


async def as_tenant(name, work):
    tenant.set(name)
    return await work


@ERAS
async def test_the_lifespan_lasts_from_the_engines_opening_to_its_closing(protocol):
    events = []
    engine = Engine(mcp={"server": shop(events), "protocol": protocol})

    async def use():
        async with engine:
            for _ in range(2):
                assert (await engine.run("return (await tools.mcp__shop__stock()).data")).value == {"result": 7}
            assert events == ["opened for nobody"]
            assert "A small shop." in await engine.instructions()

    for _ in range(2):
        await asyncio.create_task(as_tenant("whoever opens it", use()))
        assert events == ["opened for nobody", "closed"]
        events.clear()


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (lambda server: server, "low"),
        (lambda server: [server], "low"),
        (lambda server: {"server": server}, "low"),
        (lambda server: {"mine": server}, "mine"),
        (lambda server: {"mine": {"server": server}}, "mine"),
        (lambda server: config(mine=server), "mine"),
        (lambda server: config(server=server), "server"),
        (lambda server: config(mine={"server": server, "timeout": 5}), "mine"),
    ],
)
async def test_each_way_to_name_one_and_values_arrive_exact(given, name):
    async with Engine(mcp=given(low_level(echo))) as engine:
        result = await engine.run(f"return (await tools.mcp__{name}__act({{id: 2n ** 70n, x: 1e21, no: null}})).data")
    assert result.value == {"id": 2**70, "x": 1e21, "no": None}


async def test_its_settings_apply_among_other_servers(tmp_path):
    entry = {"server": shop(), "includeTools": ["stock", "whose", "fail"], "readOnly": ["stock"], "exposure": "direct"}
    mcp = [{"shop": entry, "other": plain(tmp_path)}, config(shop={"excludeTools": ["fail"]})]
    async with Engine(mcp=mcp) as engine:
        ours, other = await engine.servers()
    shown = {tool.name: (tool.read_only, tool.exposure) for tool in ours.tools if tool.exposure != "hidden"}
    assert shown == {"mcp__shop__stock": (True, "direct"), "mcp__shop__whose": (False, "direct")}
    assert other.state == "connected"
    assert "server" in entry


async def test_it_replaces_an_earlier_entry_of_its_name(tmp_path):
    async with Engine(mcp=[config(shop=plain(tmp_path)), shop()]) as engine:
        assert (await engine.call("mcp__shop__stock")).ok


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"url": "http://127.0.0.1/mcp"}, "takes no `url`"),
        ({"envFile": ".env"}, "takes no `envFile`"),
        ({"readonly": ["stock"]}, "Did you mean 'readOnly'"),
        ({"rate": "often"}, "calls per second"),
    ],
)
async def test_a_setting_that_makes_no_sense_is_refused(settings, cause):
    with pytest.warns(UserWarning, match=cause):
        async with Engine(mcp={"server": shop(), **settings}) as engine:
            assert [status.state for status in await engine.servers()] == ["invalid"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (lambda: [shop(), shop()], "Two server objects in `mcp` are named 'shop'"),
        (lambda: MCPServer, "a server object"),
        (lambda: {1: shop()}, "name must be text"),
        (lambda: {"mcpServers": {}, "shop": shop()}, "Bad `mcp`"),
    ],
)
def test_what_cannot_be_meant_is_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        Engine(mcp=given())


@ERAS
async def test_each_call_has_a_copy_of_its_own_callers_variables(protocol):
    code = """
    const calls = await Promise.all([1, 2, 3].map(() => tools.mcp__shop__whose()));
    const hours = await tools.read_mcp_resource({server: "shop", uri: "shop://hours"});
    return [...calls.map(call => call.content[0].text), hours.contents[0].text];
    """
    async with Engine(mcp={"server": shop(), "protocol": protocol, "readOnly": ["*"]}) as engine:
        results = await asyncio.gather(*(as_tenant(name, engine.run(code)) for name in ("ann", "bob")))
        results.append(await engine.run(code))
    assert [one.value for one in results] == [[who] * 3 + [f"9 to 5 for {who}"] for who in ("ann", "bob", "nobody")]


async def test_a_question_goes_to_its_own_caller_whichever_task_asks_it():
    waiting, asked = asyncio.Queue(), []

    async def ask_for_both():
        for ctx, answer in [await waiting.get(), await waiting.get()]:
            form = await ctx.session.elicit_form("Who?", Name.model_json_schema(), ctx.request_id)
            answer.set_result(form.content)

    async def act(ctx, arguments):
        waiting.put_nowait((ctx, answer := asyncio.get_running_loop().create_future()))
        if not asked:
            # This task has the first caller's variables, and serves the second too.
            asked.append(asyncio.create_task(ask_for_both()))
        return await answer

    def on_question(question):
        return {"name": f"{question.principal['user']} as {tenant.get()}"}

    async def call(user):
        session = await engine.session(principal={"user": user})
        return (await engine.run("return (await tools.mcp__low__act()).data.name", session=session)).value

    async with Engine(mcp={"server": low_level(act), "readOnly": ["*"]}, on_question=on_question) as engine:
        names = await asyncio.gather(*(as_tenant(user, call(user)) for user in ("ann", "bob")))
    assert names == ["ann as ann", "bob as bob"]


@ERAS
async def test_progress_and_a_new_tool_arrive(protocol):
    seen = []
    async with Engine(mcp={"server": shop(), "protocol": protocol}) as engine:
        await engine.call("mcp__shop__count", progress=seen.append)
        assert [(p.done, p.total, p.message) for p in seen if p.done] == [(1, 2, "counting"), (2, 2, "counting")]
        await engine.call("mcp__shop__grow")
        async with asyncio.timeout(20):
            while not (await engine.call("mcp__shop__grown")).ok:
                await asyncio.sleep(0.01)


@ERAS
async def test_a_timeout_cancels_the_tool_and_the_server_goes_on(protocol):
    events = []
    async with Engine(mcp={"server": shop(events), "protocol": protocol, "timeout": 0.5}) as engine:
        result = await engine.call("mcp__shop__hang")
        assert (result.calls[0].status, "did not answer in time" in result.text) == ("uncertain", True)
        await until(lambda: "cancelled" in events)
        assert (await engine.call("mcp__shop__stock")).ok
    assert events == ["opened for nobody", "hanging", "cancelled", "closed"]


async def test_cancelling_the_caller_cancels_the_tool():
    events = []
    async with Engine(mcp=shop(events)) as engine:
        call = asyncio.create_task(engine.call("mcp__shop__hang"))
        await until(lambda: "hanging" in events)
        call.cancel()
        await until(lambda: "cancelled" in events)


async def test_a_tools_failure_is_the_calls():
    async def fail(ctx, arguments):
        raise RuntimeError("the disk is full")

    async with Engine(mcp=[shop(), low_level(fail)], mcp_errors="throw") as engine:
        for name in ("mcp__shop__fail", "mcp__low__act"):
            result = await engine.run(f"await tools.{name}()")
            assert (result.ok, result.calls[0].status) == (False, "error")
        assert [status.state for status in await engine.servers()] == ["connected"] * 2


async def test_what_json_cannot_hold_is_repaired_as_from_any_server():
    async def odd(ctx, arguments):
        return {"ratio": float("nan"), "file": "caf\udce9"}

    async with Engine(mcp=low_level(odd)) as engine:
        result = await engine.run("return (await tools.mcp__low__act()).data")
    assert result.value == {"ratio": None, "file": "caf\ufffd"}, result.text


@pytest.mark.slow
async def test_an_oversized_result_fails_only_its_call():
    async def big(ctx, arguments):
        return {"text": "x" * arguments["size"]}

    async with Engine(mcp=low_level(big)) as engine:
        assert "64 MiB" in (await engine.call("mcp__low__act", {"size": 70_000_000})).text
        assert (await engine.call("mcp__low__act", {"size": 1})).ok


async def test_a_lifespan_that_cannot_start_is_named_and_logged(caplog):
    @asynccontextmanager
    async def lifespan(_):
        raise OSError("no database")
        yield

    async with Engine(mcp=low_level(echo, lifespan=lifespan)) as engine:
        (status,) = await engine.servers()
    assert status.problem == "The MCP server 'low' could not connect: it raised OSError: no database"
    assert any(record.exc_info for record in caplog.records if record.name == "toolweave.mcp")


async def test_a_server_that_crashes_in_mid_write_is_started_again():
    crash = asyncio.Event()

    async def background():
        await crash.wait()
        crash.clear()
        raise OSError("the queue is gone")

    @asynccontextmanager
    async def lifespan(_):
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(background())
            yield
            task.cancel()

    async def act(ctx, arguments):
        if arguments:
            crash.set()
            await asyncio.Event().wait()
        return {}

    async with Engine(mcp=low_level(act, lifespan=lifespan)) as engine:
        assert (await engine.call("mcp__low__act", {"crash": True})).calls[0].status == "uncertain"
        result = await engine.call("mcp__low__act")
    assert (result.ok, "was restarted" in result.text) == (True, True), result.text


async def test_closing_leaves_no_task_behind():
    before = asyncio.all_tasks()
    async with Engine(mcp=shop()) as engine:
        await engine.call("mcp__shop__hang", limits=Limits(timeout=0.3))
    assert asyncio.all_tasks() <= before


@pytest.mark.slow
async def test_a_tool_that_is_stuck_in_a_thread_does_not_hold_up_closing(caplog):
    server, began, released = MCPServer("stuck"), threading.Event(), threading.Event()
    server.add_tool(lambda: began.set() or released.wait(), name="wait")
    try:
        async with Engine(mcp=server) as engine:
            call = asyncio.create_task(engine.call("mcp__stuck__wait"))
            await until(began.is_set)
            call.cancel()
    finally:
        released.set()
    assert ("toolweave.mcp", logging.WARNING, "[stuck] it did not stop within 3 s, so it was cancelled") in (
        caplog.record_tuples
    )
