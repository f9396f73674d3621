"""Whatever runs for a caller sees that caller's context variables, and no other's."""

import asyncio
import os
import socket
import warnings
from contextvars import ContextVar

import httpx2
import pytest
import uvicorn
from mcp.server.auth.provider import AccessToken
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from gateway.serving import connected
from servers.starting import config, over_http, over_stdio
from toolweave import Context, Decision, Engine, Hooks, Policy, UsageError, tool
from toolweave.gateway import Gateway

tenant = ContextVar("tenant", default=None)
ASK = Policy(rules=[{"tools": "approved", "action": "ask"}])
EVERY_WAY = "return [await tools.who(), ...await Promise.all([tools.plain(), tools.nested(), tools.approved()])]"


@tool(read_only=True, exposure="direct")
async def who() -> str | None:
    await asyncio.sleep(0.005)
    return tenant.get()


@tool(read_only=True)
def plain() -> str | None:
    return tenant.get()


@tool(read_only=True)
async def nested(ctx: Context) -> str | None:
    return await ctx.call("who")


@tool
async def approved() -> str | None:
    return tenant.get()


@tool
async def become(name: str, ctx: Context) -> str | None:
    tenant.set(name)
    return await ctx.call("who")


TOOLS = [who, plain, nested, approved, become]


async def as_tenants(names, work):
    """Do the work for all at once, each in its own context, and give what each got."""

    async def as_one(name):
        tenant.set(name)
        return await work(name)

    return dict(zip(names, await asyncio.gather(*map(as_one, names)), strict=True))


async def test_tools_hooks_approvers_and_progress_see_their_own_caller():
    seen = set()

    def note(place, user):
        seen.add((place, user["name"] == tenant.get()))

    async def approver(request):
        note("approver", request.principal)
        return Decision("approve")

    async def run(name):
        session = await engine.session(principal={"name": name})
        result = await engine.run(EVERY_WAY, session=session, progress=lambda _: note("progress", {"name": name}))
        return result.value

    hooks = Hooks(before_call=lambda c: note("before", c.principal), after_call=lambda c: note("after", c.principal))
    tenant.set("whoever opened the engine")
    # Two workers, so that callers wait for each other's, and use them again.
    async with Engine(tools=TOOLS, policy=ASK, approver=approver, hooks=hooks, max_workers=2) as engine:
        assert await as_tenants("ABCDEF", run) == {name: [name] * 4 for name in "ABCDEF"}
    assert seen == {(place, True) for place in ("before", "after", "approver", "progress")}


async def test_a_caller_that_set_nothing_sees_nothing(engine):
    await as_tenants("A", lambda _: engine.run("await tools.who()"))
    assert (await engine.run("return [await tools.who()]")).value == [None]


async def test_what_a_tool_sets_reaches_only_the_calls_that_it_makes(engine):
    tenant.set("A")
    assert (await engine.run("return [await tools.become({name: 'B'}), await tools.who()]")).value == ["B", "A"]
    assert (await engine.call("become", {"name": "B"})).value == "B"
    assert tenant.get() == "A"


async def test_resumed_calls_see_the_caller_that_resumes(tmp_path):
    async def start(name):
        return await engine.run(EVERY_WAY, session=await engine.session(tmp_path, id=name), run_id="r")

    async def resume(name):
        session = await engine.session(tmp_path, id=name.upper())
        [paused] = await engine.unfinished(session)
        return await engine.resume("r", session=session, decisions={paused.pending[0].id: Decision("approve")})

    async with Engine(tools=TOOLS, policy=ASK) as engine:
        await as_tenants("ABC", start)
        results = await as_tenants("abc", resume)
    assert {name: result.value for name, result in results.items()} == {n: [n.upper()] * 3 + [n] for n in "abc"}


async def test_a_servers_question_is_asked_in_its_callers_context():
    async def ask(name):
        return (await engine.run("return (await tools.mcp__s__ask()).json().content.name")).value

    async with Engine(mcp=config(s=over_stdio()), on_question=lambda _: {"name": tenant.get()}) as engine:
        for name in "AB":
            assert await as_tenants(name, ask) == {name: name}


async def test_credentials_are_chosen_in_the_callers_context():
    async def ask(name):
        session = await engine.session(principal={"name": name})
        return (await engine.run("return (await tools.mcp__s__whoami()).data", session=session)).value[::-1]

    with over_http("http") as server:
        async with Engine(mcp=config(s={"url": server.url}), credentials=lambda _: f"for-{tenant.get()}") as engine:
            for _ in range(2):
                assert await as_tenants("ABC", ask) == {name: f"Bearer for-{name}" for name in "ABC"}


@pytest.mark.parametrize("era", ["legacy", "2026-07-28"])
async def test_a_gateways_request_keeps_what_its_verifier_set(tmp_path, era):
    class Verifier:
        async def verify_token(self, token):
            tenant.set(token)
            return AccessToken(token=token, client_id="app", subject=token, scopes=[])

    async def ask(name):
        async with connected(url, era, name) as client:
            results = [
                await client.call_tool("codemode", {"code": "return tools.who()"}),
                await client.call_tool("who"),
            ]
        return [result.content[0].text.split()[-1] for result in results]

    async with Gateway(Engine(tools=TOOLS), sessions=tmp_path).serving_http(port=0, verifier=Verifier()) as url:
        assert await as_tenants("ABC", ask) == {name: [name, name] for name in "ABC"}


async def test_200_tenants_at_once_under_uvicorn():
    names, arrived, all_arrived = [f"tenant {number}" for number in range(200)], set(), asyncio.Event()

    @tool(read_only=True)
    async def meet() -> None:
        arrived.add(tenant.get())
        if len(arrived) == len(names):
            all_arrived.set()
        await all_arrived.wait()

    async def serve(request):
        tenant.set(request.headers["tenant"])
        return JSONResponse((await engine.run(f"await tools.meet(); {EVERY_WAY}")).value)

    def approver(request):
        return Decision("approve" if tenant.get() in names else "deny")

    server = uvicorn.Server(uvicorn.Config(Starlette(routes=[Route("/", serve)]), log_level="error", lifespan="off"))
    limits = httpx2.Limits(max_connections=None)
    with socket.create_server(("127.0.0.1", 0), backlog=len(names)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with (
            Engine(tools=[*TOOLS, meet], policy=ASK, approver=approver) as engine,
            httpx2.AsyncClient(base_url=url, limits=limits, timeout=120, trust_env=False) as client,
        ):
            serving = asyncio.create_task(server.serve([listener]))
            answers = await asyncio.gather(*(client.get("/", headers={"tenant": name}) for name in names))
            server.should_exit = True
            await serving
    assert [answer.json() for answer in answers] == [[name] * 4 for name in names]


USES = {
    "run": lambda engine, session: engine.run("return 1"),
    "call": lambda engine, session: engine.call("who"),
    "session": lambda engine, session: engine.session(),
    "resume": lambda engine, session: engine.resume("r", session=session),
    "replay": lambda engine, session: engine.replay("r", session=session),
    "cancel": lambda engine, session: engine.cancel("r", session=session),
    "unfinished": lambda engine, session: engine.unfinished(session),
    "definitions": lambda engine, session: engine.definitions(),
    "instructions": lambda engine, session: engine.instructions(),
    "search": lambda engine, session: engine.search("who"),
    "servers": lambda engine, session: engine.servers(),
    "close": lambda engine, session: engine.__aexit__(None, None, None),
}


@pytest.mark.parametrize("use", USES)
async def test_another_event_loop_is_refused(engine, use):
    with pytest.raises(UsageError, match="opened in another event loop"):
        await asyncio.to_thread(asyncio.run, USES[use](engine, await engine.session()))


async def test_another_thread_may_hand_work_to_the_engines_loop(engine):
    loop = asyncio.get_running_loop()
    result = await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(engine.run("return 1"), loop).result())
    assert result.value == 1


async def test_a_forked_child_is_refused(engine):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            engine.run("return 1").send(None)
        except UsageError as error:
            os._exit("forked" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
