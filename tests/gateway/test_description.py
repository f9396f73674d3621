"""What a client that cuts a tool's description at 2 KB still shows its model."""

import json
import re

import pytest

from servers.starting import config, plain
from toolweave import Engine
from toolweave._engine import engine_state
from toolweave._gateway.tool_list import list_tools


@pytest.mark.parametrize("count", [2, 20, 70])
@pytest.mark.parametrize("mcp_errors", ["resolve", "throw"])
async def test_the_start_has_the_essentials_and_every_server(tmp_path, count, mcp_errors):
    names = [f"company_server_{number:02}" for number in range(count)]
    servers = config(**{name: {"command": "false", "description": "Long. " * 50} for name in names})
    async with Engine(mcp=servers, mcp_errors=mcp_errors, workspace=tmp_path) as engine:
        state = engine_state(engine)
        script, *_ = await list_tools(state.toolbox_for(None), state.limits, state, takes_session=False)
    start = script.description.encode()[:2000].decode(errors="ignore")
    essentials = ["async", "tools.mcp__server__tool(", "api(", ".data", ".json()"]
    if count <= 20:
        essentials += ["store(", "file(", "return value", "read, write, edit", "120 s"]
    assert [text for text in [*names, *essentials] if text not in start] == []
    assert ("isError" in start, "read(args" in script.description) == (mcp_errors == "resolve", True)


async def description_of(engine):
    state = engine_state(engine)
    script, *_ = await list_tools(state.toolbox_for(None), state.limits, state, takes_session=False)
    return script.description


async def test_with_ten_servers_the_start_has_the_built_ins_too():
    names = ["files", "memory", "everything", "playwright", "git", "time", "duck", "excel", "markitdown", "sqlite"]
    async with Engine(mcp=config(**{name: {"command": "false"} for name in names}), timers=True) as engine:
        start = (await description_of(engine))[:2000]
        assert len(json.dumps(await engine.definitions())) / 4 < 500
    essentials = ["CSV.parse", "Intl", "subtle.digest", "UTC", "stands still", "`setTimeout`"]
    assert [start.count(text) for text in essentials] == [1] * len(essentials)


async def test_the_example_calls_a_tool_that_is_there_and_only_reads(tmp_path):
    async with Engine(mcp=config(shop=plain(tmp_path, ["refund", "orders"], {"readOnly": ["orders"]}))) as engine:
        await engine.servers()
        [code] = re.findall(r"```js\n(.*?)```", await description_of(engine), re.DOTALL)
        result = await engine.run(code)
    assert (result.ok, [call.tool for call in result.calls]) == (True, ["mcp__shop__orders"])


async def test_modules_are_named_only_if_granted(tmp_path):
    (tmp_path / "a.js").write_text("export default 1")
    async with Engine(modules={"yaml": tmp_path / "a.js"}) as granting, Engine() as bare:
        assert "no others: yaml." in await description_of(granting)
        assert "require" not in await description_of(bare)
