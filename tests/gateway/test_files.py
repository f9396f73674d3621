"""The files that a script hands over: saved over stdio, and linked over HTTP."""

import asyncio
import base64
import os
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters

from gateway.serving import ANN, BOB, SERVE, TOKENS, collect, connected, run_id, script, status, until
from gateway.test_http import HELLO, post

NAME = "é #1?%2F.html"


async def read(client, link):
    [contents] = (await client.read_resource(link.uri)).contents
    assert (contents.uri, contents.mime_type) == (link.uri, link.mime_type)
    return base64.b64decode(contents.blob)


@pytest.mark.slow
async def test_over_stdio_a_file_is_saved_once(era, tmp_path):
    arguments = [*SERVE[1:], "--output", "out", "--sessions", "out"]
    server = StdioServerParameters(command=SERVE[0], args=arguments, cwd=tmp_path, env=dict(os.environ))
    async with Client(server, mode=era) as client:
        result = await script(client, "file('a.png', new Uint8Array([1, 2])); throw 1")
        again = await asyncio.gather(collect(client, result), collect(client, result))
        assert client.server_capabilities.resources is None
    assert (status(result), [block.type for block in result.content]) == ("failed", ["text", "text"])
    path = Path(result.content[1].text.removeprefix("Saved "))
    assert (path.read_bytes(), list((tmp_path / "out").rglob("a.png"))) == (b"\1\2", [path])
    assert [one.content for one in again] == [result.content] * 2


async def test_only_its_principal_reads_a_link_at_any_gateway(shop, era):
    serving = {"http": {"tokens": TOKENS}}
    async with shop.serving(**serving) as url, connected(url, era, ANN) as ann:
        result = await script(ann, f"file({NAME!r}, '<b>é'); throw 1")
    _, link = result.content
    assert (link.type, link.name, link.mime_type.split(";")[0], link.size) == ("resource_link", NAME, "text/html", 5)
    async with shop.serving(**serving) as url, connected(url, era, ANN) as ann, connected(url, era, BOB) as bob:
        assert await read(ann, link) == "<b>é".encode()
        assert (await collect(ann, result)).content == result.content
        other_run = link.uri.replace(run_id(result), run_id(result)[:-12] + "0" * 12)
        for client, uri in ((bob, link.uri), (ann, link.uri + "x"), (ann, other_run), (ann, "file:///a")):
            with pytest.raises(MCPError, match="There is no file"):
                await client.read_resource(uri)
        assert (await ann.list_resources()).resources == []


async def test_a_file_may_be_larger_than_a_clients_largest_event(shop, era):
    async with shop.serving() as url, connected(url, era) as client:
        _, link = (await script(client, "file('a.txt', 'x'.repeat(3e6))")).content
        assert await read(client, link) == b"x" * 3_000_000


async def test_reading_a_paused_runs_file_does_not_resume_it(shop):
    async with shop.serving() as url, connected(url) as client:
        paused = await script(client, "file('plan.txt', 'pay'); await tools.pay({amount: 200})")
        [journal] = shop.sessions.rglob(f"{run_id(paused)}*")
        before = journal.read_bytes()
        assert (status(paused), await read(client, paused.content[1])) == ("paused", b"pay")
        assert journal.read_bytes() == before


async def test_a_long_runs_file_comes_with_collect(shop):
    async with shop.serving(wait=0.2) as url, connected(url) as client:
        running = await script(client, "file('a.txt', await tools.hold())")
        await until(lambda: shop.held)
        shop.gate.set()
        while status(result := await collect(client, running)) == "running":
            pass
        assert await read(client, result.content[1]) == b"released"


async def test_a_client_from_before_links_is_told_the_uri(shop):
    async with shop.serving() as url:
        hello = await post(url, params=HELLO | {"protocolVersion": "2025-03-26"})
        call = {"name": "codemode", "arguments": {"code": "file('a.txt', 'x')"}}
        answer = await post(url, None, "tools/call", call, **{"mcp-session-id": hello.headers["mcp-session-id"]})
    assert "toolweave://files/" in answer.text and "resource_link" not in answer.text
