"""Learned shapes in the gateway's `tool_search`."""

import json
import os

import pytest
from mcp import Client, StdioServerParameters

from gateway.serving import ANN, BOB, SERVE, TOKENS, connected, script, text
from servers.starting import config, plain
from toolweave import Engine, Policy
from toolweave.gateway import Gateway

CONTENTS = {
    "crm": [{"type": "text", "text": '{"customer": "x"}'}],
    "weather": [{"type": "text", "text": '{"degrees": 20}'}],
}
TEACH = "await tools.mcp__s__crm(); await tools.mcp__s__weather()"
MAIL = "return tools.mcp__s__mail().then(() => 'was sent', () => 'was denied')"


@pytest.fixture
def folder(tmp_path):
    servers = config(s=plain(tmp_path, ["crm", "weather", "mail"], contents=CONTENTS))
    (tmp_path / "mcp.json").write_text(json.dumps(servers))
    (tmp_path / "policy.toml").write_text('[[rule]]\ntools = "mcp__s__mail"\nafter = "mcp__s__crm"\naction = "deny"')
    return tmp_path


async def search(client, query):
    return text(await client.call_tool("tool_search", {"query": query}))


@pytest.mark.slow
async def test_over_stdio_only_a_scripts_lookup_taints_the_conversation(folder, era):
    arguments = [*SERVE[1:], "--mcp", "mcp.json", "--policy", "policy.toml", "--sessions", "sessions"]
    server = StdioServerParameters(command=SERVE[0], args=arguments, cwd=folder, env=dict(os.environ))
    async with Client(server, mode=era) as client:
        await script(client, TEACH)
    async with Client(server, mode=era) as client:
        listed = (await client.list_tools()).tools
        assert "degrees: number" in await search(client, "weather")
        assert "customer: string" not in await search(client, "crm")
        assert "was sent" in text(await script(client, MAIL))
        assert "customer: string" in text(await script(client, 'return api("mcp__s__crm")'))
        assert "was denied" in text(await script(client, MAIL))
        assert [tool.name for tool in (await client.list_tools()).tools] == [tool.name for tool in listed]


async def test_over_http_a_search_leaves_out_a_shape_that_would_taint(folder, era):
    def serving():
        engine = Engine(mcp=folder / "mcp.json", policy=Policy.load(folder / "policy.toml"))
        return Gateway(engine, sessions=folder / "sessions", drain=0.1).serving_http(port=0, tokens=TOKENS)

    async with serving() as url, connected(url, era, ANN) as ann:
        await script(ann, TEACH, session="first")
    async with serving() as url, connected(url, era, ANN) as ann, connected(url, era, BOB) as bob:
        assert "degrees: number" in await search(ann, "weather")
        for found in (await search(ann, "crm"), await search(bob, "weather")):
            assert "Promise<CallToolResult>" in found and "observed" not in found
        assert "was sent" in text(await script(ann, MAIL, session="second"))
        assert "customer: string" in text(await script(ann, 'return api("mcp__s__crm")', session="second"))
        assert "was denied" in text(await script(ann, MAIL, session="second"))
