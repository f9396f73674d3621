"""Exposure, searching, and what the model is told."""

import json

import pytest

from servers.starting import config, plain
from toolweave import Engine, Namespace, tool


def described(name, description, **properties):
    return {"name": name, "description": description, "inputSchema": {"type": "object", "properties": properties}}


SHOP = [
    described("refundOrder", "Give a customer's money back. It cannot be undone.", id={"type": "integer"}),
    described("list_orders", "List recent orders."),
    described("drop_tables", "Delete all orders."),
    described("ping", "Check the link."),
    described("vector", "Search by vector.", **{"$query": {"type": "string"}}),
    described("weather", "查询城市天气预报"),
]
EXPOSURES = {"ping": "direct", "vector": "direct", "drop_*": "hidden", "list_*": "deferred", "*": "codemode"}


@tool(read_only=True, namespace=Namespace("crm", "Customer records"))
def find_customer(email: str) -> str:
    """Look up a buyer."""
    return email


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    servers = {
        "my-shop": plain(folder, SHOP, {"exposure": "hidden", "toolExposure": EXPOSURES}, instructions="A shop.\nPay."),
        "vast": plain(folder, [described(f"job_{n}", "Do a job.") for n in range(300)], {"description": "Jobs"}),
        "private": plain(folder, entry={"exposure": "hidden"}),
        "broken": {"command": "no-such-program"},
    }
    async with Engine(mcp=config(**servers), tools=[find_customer]) as opened:
        yield opened


async def names(engine, session=None):
    return [definition["name"] for definition in await engine.definitions(session)]


async def test_definitions_stay_the_same_as_servers_connect(tmp_path):
    gate = tmp_path / "gate"
    async with Engine(mcp=config(s=plain(tmp_path, gate=str(gate), instructions="Acts."))) as engine:
        before = json.dumps(await engine.definitions())
        assert "- mcp__s (connecting)" in await engine.instructions()
        gate.touch()
        await engine.servers()
        assert json.dumps(await engine.definitions()) == before
        assert "- mcp__s (tools: 1): Acts." in await engine.instructions()


async def test_the_first_prompt_waits_only_so_long_for_direct_tools(tmp_path, monkeypatch):
    monkeypatch.setattr("toolweave_mcp.source._FIRST_CONNECTION_SECONDS", 3)
    direct = {"exposure": "direct"}
    async with Engine(
        mcp=config(a=plain(tmp_path, entry=direct), b=plain(tmp_path, entry=direct, delay=300))
    ) as engine:
        assert await names(engine) == ["codemode", "mcp__a__act"]


async def test_each_exposure(engine):
    assert await names(engine) == ["codemode", "tool_search", "mcp__my_shop__ping"]
    for name, ok in {"my_shop__vector": True, "my_shop__drop_tables": False, "private__act": False}.items():
        assert (await engine.call(f"mcp__{name}")).ok is ok
    instructions = await engine.instructions()
    assert ("mcp__broken (failed)" in instructions, "private" in instructions) == (True, False)


async def test_tool_search_loads_declarations_onto_the_branch(engine, tmp_path):
    session = await engine.session(tmp_path / "s.jsonl")
    found = await engine.call("tool_search", {"query": "recent orders", "limit": 1}, session=session)
    assert "mcp__my_shop__list_orders(" in found.text
    assert (await names(engine, await engine.session(tmp_path / "s.jsonl")))[3:] == ["mcp__my_shop__list_orders"]
    await session.branch(None)
    assert (await names(engine, session))[3:] == []


@pytest.mark.parametrize(
    ("query", "best"),
    [("refunding an order", "refundOrder"), ("list_orders", "list_orders"), ("天气", "weather"), ("job 17", "job_17")],
)
async def test_search(engine, query, best):
    assert (await engine.search(query))[0].name.endswith(f"__{best}")


async def test_a_narrowed_session_learns_nothing_of_the_rest(engine):
    session = await engine.session(tools=["mcp__my-shop__list*"])
    assert [found.name for found in await engine.search("orders job", session=session)] == ["mcp__my_shop__list_orders"]
    code = 'return [await api(), await api("vast"), await describeTool("mcp__vast__job_1"), ALL_TOOLS]'
    told = (await engine.run(code, session=session)).text + await engine.instructions(session)
    assert not any(word in told for word in ("mcp__vast", "refund", "broken", "crm"))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('searchTools("orders", {limit: 1, namespace: "my-shop"})', '"name":"mcp__my_shop__list_orders"'),
        ('searchTools("delete tables")', "[]"),
        ('describeTool("mcp__my-shop__refundOrder")', "id?: number }): Promise<CallToolResult>"),
        ('describeTool("absent").then(String)', "undefined"),
        ('describeNamespace("MyShop")', '"instructions":"A shop.\\nPay.","tools":["mcp__my_shop__refundOrder",'),
        ('describeNamespace("crm")', '{"name":"crm","description":"Customer records","tools":["find_customer"]}'),
        ('describeNamespace("broken").catch(String)', "cannot start no-such-program"),
        ('api("my_shop")', "Give a customer's money back.… */"),
        ('api("my-shop.refundOrder")', "It cannot be undone."),
        ('api("vast")', "has 300 tools: job_0, job_1"),
        ('api({namespace: "vast", query: "job 7"}, "buyer")', "find_customer(args"),
        ('api("money back")', "not searched: mcp__broken"),
        ("api()", "// mcp__vast (tools: 300): Jobs"),
        ("searchTools(5).catch(String)", "Use searchTools(query, {limit?, namespace?}?)"),
    ],
)
async def test_a_script_looks_up_tools_and_replays(engine, code, expected):
    session = await engine.session()
    result = await engine.run(f"return {code}", session=session)
    assert result.ok and expected in result.text, result.text
    assert (await engine.replay(result.run_id, session=session)).text == result.text


@pytest.mark.slow
async def test_the_semantic_extra_finds_a_tool_that_shares_no_word(tmp_path):
    servers = config(shop=plain(tmp_path, SHOP))
    async with Engine(mcp=servers) as lexical, Engine(mcp=servers, semantic=True) as semantic:
        assert await lexical.search("reimburse purchaser") == []
        assert (await semantic.search("reimburse purchaser"))[0].name == "mcp__shop__refundOrder"
