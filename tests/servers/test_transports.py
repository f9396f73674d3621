"""A real SDK server, over each transport and in both protocol eras."""

import asyncio
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from servers.starting import HERE, config, over_http
from toolweave import Engine, Limits

SLOW_LINKS = [pytest.param(link, marks=pytest.mark.slow) for link in ("stdio 2026", "http", "json", "sse")]


@pytest.fixture(scope="module", params=["stdio", "http 2026", *SLOW_LINKS])
async def link(request):
    kind, _, era = request.param.partition(" ")
    asked = []

    async def on_question(question):
        asked.append(question)
        await asyncio.sleep(1.2)
        return {"name": "Ann"}

    with nullcontext() if kind == "stdio" else over_http(kind) as server:
        entry = {"url": server.url} if server else {"command": sys.executable, "args": [f"{HERE}/sdk_server.py", kind]}
        entry |= {"protocol": "2026-07-28" if era else "auto"}
        async with Engine(mcp=config(s=entry, hasty=entry | {"timeout": 0.9}), on_question=on_question) as engine:
            assert [status.problem for status in await engine.servers()] == [None, None]
            yield SimpleNamespace(engine=engine, kind=kind, era=era or "2025", server=server, asked=asked)


async def until(condition):
    async with asyncio.timeout(20):
        while not await condition():
            await asyncio.sleep(0.02)


async def test_values_arrive_exact(link):
    result = await link.engine.run("return (await tools.mcp__s__echo({id: 2n ** 70n, x: 1e21, none: null})).data")
    assert result.value == {"id": 2**70, "x": 1e21, "none": None, "era": link.era}


async def test_a_write_that_was_given_up_keeps_the_next_waiting(link, tmp_path):
    await link.engine.call("mcp__s__hang", {"mark": str(tmp_path / "mark")}, limits=Limits(timeout=0.5))
    assert (await link.engine.call("mcp__s__echo", limits=Limits(timeout=0.2))).calls[0].status == "cancelled"


@pytest.mark.slow
async def test_20_mb_arrive(link):
    assert (await link.engine.run("return (await tools.mcp__s__big({size: 2e7})).data.length")).value == 2e7


@pytest.mark.slow
async def test_an_oversized_result_fails_only_its_call(link):
    result = await link.engine.run("await tools.mcp__s__big({size: 7e7})")
    assert result.calls[0].status == "uncertain"
    assert "64 MiB" in result.text or link.kind == "sse"
    assert (await link.engine.call("mcp__s__echo")).ok


async def test_progress_is_passed_on_and_moves_the_timeout(link):
    seen = []
    result = await link.engine.call("mcp__hasty__count", progress=seen.append)
    if link.kind == "json":
        assert (result.calls[0].status, "did not answer in time" in result.text) == ("uncertain", True)
    else:
        assert result.ok
        assert [(p.done, p.total, p.message) for p in seen if p.done][:2] == [(1, 6, "counting"), (2, 6, "counting")]


async def test_a_question_reaches_its_user_and_stops_the_clocks(link):
    await link.engine.servers()
    limits = Limits(timeout=30 if link.kind == "json" else 1)
    session = await link.engine.session(principal={"user": "ann"}, limits=limits)
    result = await link.engine.run("return (await tools.mcp__hasty__ask()).json().content", session=session)
    if link.kind == "json":
        # A plain JSON response cannot carry a question.
        assert result.calls[0].status == "error"
        return
    assert result.value == {"name": "Ann", "age": 30}, result.text
    question = link.asked.pop()
    assert (question.message, question.principal, question.call_id) == ("Who?", {"user": "ann"}, result.calls[0].id)


async def test_cancellation_reaches_the_server(link, tmp_path):
    async def marked(text):
        return mark.exists() and mark.read_text() == text

    mark = tmp_path / "mark"
    call = asyncio.create_task(link.engine.call("mcp__s__hang", {"mark": str(mark)}))
    await until(lambda: marked("started"))
    call.cancel()
    await until(lambda: marked("cancelled"))


@pytest.mark.slow
async def test_a_new_tool_appears(link):
    async def has_grown():
        return (await link.engine.call("mcp__s__grown")).ok

    assert not await has_grown()
    await link.engine.call("mcp__s__grow")
    await until(has_grown)


async def test_a_death_in_mid_write_is_uncertain_and_the_next_call_reconnects(link):
    result = await link.engine.call("mcp__s__die")
    assert result.calls[0].status == "uncertain", result.text
    if link.server:
        link.server.stop()
        link.server.start()
    assert (await link.engine.call("mcp__s__echo")).ok


async def test_a_resource_read_is_tried_again(tmp_path):
    async with Engine(mcp=config(s={"command": sys.executable, "args": [f"{HERE}/sdk_server.py", "stdio"]})) as engine:
        result = await engine.call("read_mcp_resource", {"server": "s", "uri": f"file://{tmp_path}/mark"})
    assert result.value["contents"][0]["text"] == "second try"
