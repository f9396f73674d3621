"""`tools=` on a run: it narrows everything by which a script or a model reaches or learns of a tool."""

import pytest

from servers.starting import config, over_http
from toolweave import Context, Decision, Engine, Policy, UsageError, tool

LISTED = "return ALL_TOOLS.map(one => one.name)"
ASK_FIRST = Policy(rules=[{"tools": "pay", "action": "ask"}])


@pytest.fixture
def done():
    return []


@pytest.fixture
def tools(done):
    @tool(read_only=True)
    async def orders() -> list[int]:
        """List the orders."""
        return [1]

    @tool
    async def pay(amount: int = 1) -> str:
        """Pay for an order."""
        done.append("pay")
        return "paid"

    @tool(exposure="direct")
    async def erase() -> str:
        """Erase a customer."""
        done.append("erase")
        return "erased"

    @tool
    async def tidy(ctx: Context) -> str:
        """Tidy up."""
        return await ctx.call("erase", {})

    return [orders, pay, erase, tidy]


@pytest.fixture
async def engine(tools):
    async with Engine(tools=tools) as opened:
        yield opened


async def test_a_run_has_only_its_tools_and_the_next_has_all(engine, done):
    session = await engine.session()
    assert (await engine.run(LISTED, session=session, tools=["ord*", "pay"])).value == ["orders", "pay"]
    for code in ("await tools.erase({})", 'await tools["er" + "ase"]({})', "await tools.Erase({})"):
        assert not (await engine.run(code, session=session, tools=["orders"])).ok
    assert not (await engine.call("erase", session=session, tools=["orders"])).ok
    assert not (await engine.call("codemode", {"code": "await tools.erase({})"}, tools=["orders"])).ok
    assert done == []
    assert len((await engine.run(LISTED, session=session)).value) == 4


async def test_an_empty_list_grants_nothing(engine, done):
    assert (await engine.run(LISTED, tools=[])).value == []
    assert not (await engine.call("erase", tools=iter([]))).ok
    assert (await engine.search("erase a customer", tools=[]), done) == ([], [])


async def test_both_the_session_and_the_run_must_allow_a_tool(engine):
    session = await engine.session(tools=["orders", "pay"])
    assert (await engine.run(LISTED, session=session, tools=["pay", "erase"])).value == ["pay"]
    assert (await engine.run(LISTED, session=session, tools=["*"])).value == ["orders", "pay"]


async def test_a_tools_own_calls_are_narrowed_too(engine, done):
    assert (not (await engine.run("await tools.tidy({})", tools=["tidy"])).ok, done) == (True, [])
    assert (await engine.run("return tools.tidy({})", tools=["tidy", "erase"])).value == "erased"


@pytest.mark.parametrize(
    "lookup", ["api()", 'api("erase a customer")', 'searchTools("erase a customer")', 'describeTool("erase")']
)
async def test_a_lookup_shows_no_other_tool(engine, lookup):
    assert "rase" in str((await engine.run(f"return {lookup}")).value)
    assert "Erase a" not in (narrowed := await engine.run(f"return {lookup}", tools=["orders"])).text
    assert lookup != "api()" or "rase" not in narrowed.text


async def test_a_model_is_told_of_no_other_tool(engine):
    session = await engine.session()
    await engine.call("tool_search", {"query": "pay for an order"}, session=session)

    async def told(**narrowing):
        searched = await engine.call("tool_search", {"query": "customer"}, session=session, **narrowing)
        misspelt = await engine.run("await tools.erasee({})", **narrowing)
        return [
            str(await engine.definitions(session, **narrowing)) + await engine.instructions(session, **narrowing),
            str([one.name for one in await engine.search("customer", **narrowing)]),
            searched.text,
            misspelt.text.replace("erasee", ""),
        ]

    assert all("erase" in text for text in await told())
    assert not any("erase" in text or "Pay for" in text for text in await told(tools=["orders"]))


@pytest.mark.parametrize("by_retry", [False, True])
async def test_a_run_that_goes_on_gets_no_more_than_it_began_with(tools, done, place, by_retry):
    code = 'await tools.pay({}); return tools["er" + "ase"]({})'
    async with Engine(tools=tools, policy=ASK_FIRST) as engine:
        session = await engine.session(place[0], id=place[1])
        paused = await engine.run(code, session=session, tools=["pay"], run_id="r")
    async with Engine(tools=tools, approver=(lambda _: Decision("approve")) if by_retry else None) as engine:
        session = await engine.session(place[0], id=place[1])
        if by_retry:
            result = await engine.run(code, session=session, tools=["*"], run_id="r")
        else:
            result = await engine.resume("r", session=session, decisions={paused.pending[0].id: Decision("approve")})
    assert (result.status, done) == ("failed", ["pay"])


async def test_a_retry_with_fewer_tools_than_the_run_needs_leaves_it_paused(tools, done):
    async with Engine(tools=tools, policy=ASK_FIRST) as engine:
        session = await engine.session()
        assert (await engine.call("pay", session=session, call_id="c")).status == "paused"
    async with Engine(tools=tools, approver=lambda _: Decision("approve")) as engine:
        with pytest.raises(UsageError, match="not granted now: pay"):
            await engine.call("pay", session=session, call_id="c", tools=[])
        assert (await engine.call("pay", session=session, call_id="c", tools=["pay"])).ok
    assert done == ["pay"]


async def test_a_corrected_script_reuses_only_writes_of_its_own_tools(engine, done):
    session = await engine.session()
    failed = await engine.run("await tools.pay({}); throw 1", session=session, tools=["pay"])
    without = await engine.run("return tools.pay({})", session=session, tools=["orders"], reuse=failed.run_id)
    assert (without.ok, "paid" in without.text) == (False, False)
    code = "return [await tools.pay({}), await tools.erase({})]"
    fixed = await engine.run(code, session=session, tools=["pay", "erase"], reuse=without.run_id)
    assert ([call.status for call in fixed.calls], done) == (["reused", "ok"], ["pay", "erase"])


async def test_a_servers_tools_are_narrowed_like_any(tools):
    with over_http("http") as server:
        async with Engine(tools=tools, mcp=config(s={"url": server.url})) as engine:
            assert (await engine.run(LISTED, tools=["mcp__s__who*"])).value == ["mcp__s__whoami"]
            assert (await engine.call("mcp__s__whoami", tools=["mcp__s__*"])).ok
            assert not (await engine.call("mcp__s__whoami", tools=["orders"])).ok
            assert (await engine.run(LISTED, tools=["orders"])).value == ["orders"]
            assert "mcp__s" not in await engine.instructions(tools=["orders"])


@pytest.mark.parametrize("bad", ["pay", [1], 3, [None]])
async def test_anything_but_a_list_of_names_is_refused(engine, tools, bad):
    with pytest.raises(UsageError, match="list of names"):
        await engine.run("1", tools=bad)
