"""Calls that take more than one request: those that run as tasks, and those that wait for the user to visit a page."""

import asyncio
import json

import pytest

from servers.plain_http import plain_http, reply
from servers.starting import config, plain, reference
from toolweave import Engine, Limits

WORKING = {"status": "working"}
DONE = {"status": "completed", "result": {"content": [{"type": "text", "text": "ok"}]}}
FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}}}
ASKING = {"status": "input_required", "inputRequests": {"q": {"method": "elicitation/create", "params": FORM}}}
VISIT = {"mode": "url", "elicitationId": "1", "url": "https://example.com/pay", "message": "Pay first"}
VISIT_FIRST = {"code": -32042, "message": "Not yet", "data": {"elicitations": [VISIT]}}


@pytest.mark.slow
async def test_the_reference_servers_task_and_pages():
    code = """
        const report = await tools.mcp__s__simulate_research_query({topic: "bees", ambiguous: true});
        while (!await describeTool("mcp__s__trigger_url_elicitation"));
        const visit = await tools.mcp__s__trigger_url_elicitation({url: "https://example.com/a", errorPath: true});
        return [report.data, visit.data];
    """
    asked, progress = [], []

    def on_question(question):
        asked.append(question.url)
        return {"interpretation": "technical"}

    # The task takes longer than this timeout.
    async with Engine(mcp=config(s=reference("everything", timeout=3)), on_question=on_question) as engine:
        report, visit = (await engine.run(code, progress=progress.append)).value
    assert ("Research Report: bees (technical)" in report, "User completed" in visit) == (True, True)
    assert asked == [None, "https://modelcontextprotocol.io", "https://example.com/a"]
    assert {"Gathering sources...", "Analyzing content..."} & {one.message for one in progress}


@pytest.mark.parametrize(
    ("states", "status", "text"),
    [
        ([WORKING, DONE], "ok", "ok"),
        ([{"status": "failed", "error": {"code": -32603, "message": "No seats"}}], "error", "No seats"),
        ([{"status": "cancelled", "statusMessage": "Shutting down"}], "uncertain", "Shutting down"),
        ([WORKING, None], "uncertain", "its task could not be followed"),
    ],
)
async def test_a_stateless_servers_task_is_followed_to_its_end(tmp_path, states, status, text):
    async with Engine(mcp=config(s=plain(tmp_path, stateless=True))) as engine:
        result = await engine.call("mcp__s__act", {"states": states, "mark": str(tmp_path / "mark")})
    assert (result.calls[0].status, text in result.text) == (status, True), result.text


async def test_a_server_whose_tasks_need_the_stateless_protocol_gets_it(tmp_path):
    tools = [{"name": "act", "execution": {"taskSupport": "required"}}]
    handshake = {"capabilities": {"tools": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}}
    async with Engine(mcp=config(s=plain(tmp_path, tools, stateless=True, handshake=handshake))) as engine:
        assert (await engine.call("mcp__s__act", {"states": [DONE]})).text == "ok"


async def test_a_tasks_question_is_answered_once(tmp_path):
    mark, servers = tmp_path / "mark", config(s=plain(tmp_path, stateless=True))
    async with Engine(mcp=servers, on_question=lambda question: {"name": "Ann"}) as engine:
        assert (await engine.call("mcp__s__act", {"states": [ASKING, ASKING, DONE], "mark": str(mark)})).text == "ok"
    answer = {"q": {"action": "accept", "content": {"name": "Ann"}}}
    assert mark.read_text().splitlines() == ["act", f"tasks/update {json.dumps(answer)}"]


async def test_a_task_that_is_given_up_is_cancelled(tmp_path):
    mark = tmp_path / "mark"
    async with Engine(mcp=config(s=plain(tmp_path, stateless=True))) as engine:
        await engine.servers()
        result = await engine.call("mcp__s__act", {"states": [WORKING], "mark": str(mark)}, limits=Limits(timeout=1))
        assert result.calls[0].status == "uncertain"
        async with asyncio.timeout(20):
            while "tasks/cancel" not in mark.read_text():
                await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("on_question", "refusals", "status", "requests"),
    [
        (None, 1, "error", 1),
        (lambda question: None, 1, "error", 1),
        (lambda question: {}, 1, "ok", 2),
        (lambda question: {}, 2, "ok", 3),
        (lambda question: {}, 9, "error", 3),
    ],
    ids=["nobody to ask", "declined", "visited at once", "visited later", "never visited"],
)
async def test_a_call_goes_on_after_the_visit_that_it_needs(on_question, refusals, status, requests):
    with plain_http() as server:
        server.queued["tools/call"] += [
            reply(body=b'{"jsonrpc":"2.0","id":ID,"error":%s}' % json.dumps(VISIT_FIRST).encode())
        ] * refusals
        async with Engine(mcp=config(s={"url": server.url, "timeout": 2}), on_question=on_question) as engine:
            result = await engine.call("mcp__s__write")
    assert (result.calls[0].status, len(server.calls)) == (status, requests)
    assert result.ok or "must first visit https://example.com/pay (Pay first)" in result.text
