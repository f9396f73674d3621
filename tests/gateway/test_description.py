"""What a client that cuts a tool's description at 2 KB still shows its model."""

import pytest

from servers.starting import config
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
        essentials += ["store(", "return value", "read, write, edit", "120 s"]
    assert [text for text in [*names, *essentials] if text not in start] == []
    assert ("isError" in start, "read(args" in script.description) == (mcp_errors == "resolve", True)
