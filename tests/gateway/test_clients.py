"""Both official SDKs use the command, in front of the reference servers."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest
from mcp import Client, StdioServerParameters

from gateway.serving import SERVE, User, command_over_http, text
from npm import programs
from servers.starting import config, reference

SCRIPT = """
const numbers = (await tools.mcp__files__read_text_file({path: "numbers.json"})).json();
const sum = await tools.mcp__everything__get_sum({a: numbers.length, b: 1});
await tools.mcp__files__write_file({path: "sum.txt", content: sum.data});
store("count", numbers.length);
return "written";
"""
CALLS = [
    {"name": "tool_search", "arguments": {"query": "sum of two numbers"}},
    {"name": "codemode", "arguments": {"code": SCRIPT, "session": "chat"}},
    {"name": "codemode", "arguments": {"code": "return load('count') * 2", "session": "chat"}},
]


async def python_client(era, target, folder):
    if len(target) > 1:
        target = [StdioServerParameters(command=target[0], args=target[1:], cwd=folder, env=dict(os.environ))]
    async with Client(target[0], mode=era, elicitation_callback=(user := User())) as client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        texts = [text(await client.call_tool(**call)) for call in CALLS]
    return {"tools": tools, "texts": texts, "questions": user.questions}


async def typescript_client(era, target, folder):
    command = [programs.node(), programs.FOLDER / "gateway_client.js", era, json.dumps(CALLS), *target]
    return json.loads(subprocess.check_output(command, cwd=folder))


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("client", [python_client, typescript_client])
@pytest.mark.slow
async def test_a_conversation_with_an_approval(client, transport, era, tmp_path):
    (files := tmp_path / "files").mkdir()
    (files / "numbers.json").write_text(json.dumps(list(range(5000))))
    servers = config(files=reference("filesystem", files), everything=reference("everything"))
    (tmp_path / "mcp.json").write_text(json.dumps(servers))
    (tmp_path / "policy.toml").write_text('[[rule]]\ntools = "mcp__files__write*"\naction = "ask"')
    options = ["--mcp", "mcp.json", "--policy", "policy.toml", "--sessions", "sessions"]
    with ExitStack() as stack:
        is_http = transport == "http"
        target = [stack.enter_context(command_over_http(tmp_path, *options)).url] if is_http else [*SERVE, *options]
        seen = await client(era, target, tmp_path)
    assert seen["tools"] == ["codemode", "tool_search", "collect"]
    found, written, doubled = seen["texts"]
    assert "mcp__everything__get_sum" in found
    assert "written" in written
    assert "10000" in doubled
    [question] = seen["questions"]
    assert "mcp__files__write_file" in question and "5001" in question
    assert "5001" in (files / "sum.txt").read_text()
