"""A tool's kind comes from where it was declared, never from its name or its result."""

from gateway.serving import connected
from toolweave import Engine, Tool, ToolError
from toolweave.gateway import Gateway

MESSAGE = {"id": "msg_7", "isError": True, "content": [{"type": "text", "text": "hi"}]}


def fail():
    raise ToolError("It failed")


TOOLS = [
    Tool(name="mcp__local__message", handler=lambda: MESSAGE, exposure="direct"),
    Tool(name="mcp__local__fail", handler=fail),
]


async def test_a_script_gets_a_python_tools_result_as_it_is(engine):
    result = await engine.run("const got = await tools.mcp__local__message(); return [got, typeof got.json]")
    assert result.value == [MESSAGE, "undefined"]
    assert result.calls[0].status == "ok"


async def test_a_model_reads_all_of_a_python_tools_result(engine):
    assert "msg_7" in (await engine.call("mcp__local__message")).text


async def test_an_error_that_the_script_caught_is_not_told_again(engine):
    assert "It failed" not in (await engine.run("await tools.mcp__local__fail().catch(() => {}); return 1")).text


async def test_a_gateways_client_gets_all_of_a_python_tools_result(tmp_path):
    gateway = Gateway(Engine(tools=TOOLS), sessions=tmp_path)
    async with gateway.serving_http(port=0) as url, connected(url) as client:
        result = await client.call_tool("mcp__local__message")
    assert "msg_7" in result.content[0].text and not result.is_error
