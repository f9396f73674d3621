"""From a client's second script on, a quick run is answered without the SDK. No guard and no feature is lost."""

import asyncio
import json

import httpx2
import pytest

from gateway.serving import ANN, BOB, TOKENS, User, collect, connected, script, status, text, until
from toolweave._gateway.handlers import Handlers

CALL = {"jsonrpc": "2.0", "id": 5, "method": "tools/call"}
PAY = CALL | {"params": {"name": "codemode", "arguments": {"code": "tools.pay({amount: 1})"}}}


@pytest.fixture
def through_sdk(monkeypatch):
    """List the calls that the SDK has passed on."""
    calls, respond = [], Handlers._respond

    def noting(self, request, params):
        calls.append(params)
        return respond(self, request, params)

    monkeypatch.setattr(Handlers, "_respond", noting)
    return calls


async def open_session(http, url, token):
    """Give the headers of a stateful client whose first script has run."""
    headers = {"authorization": f"Bearer {token}", "accept": "application/json, text/event-stream"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    opened = await http.post(url, headers=headers, json=CALL | {"method": "initialize", "params": hello})
    headers |= {"mcp-session-id": opened.headers["mcp-session-id"], "mcp-protocol-version": "2025-06-18"}
    await http.post(url, headers=headers, json={"jsonrpc": "2.0", "method": "notifications/initialized"})
    assert (await http.post(url, headers=headers, json=PAY)).is_success
    return headers


@pytest.mark.parametrize("code", ["return 'é'", "throw 1", ""])
async def test_the_answer_is_the_one_that_the_sdk_gives(shop, era, through_sdk, code):
    async with shop.serving() as url, connected(url, era) as client:
        answers = [await script(client, code, session="chat") for _ in range(2)]
    assert len(through_sdk) == 1
    first, second = (json.loads(one.model_dump_json().replace(one.meta["toolweave/run_id"], "")) for one in answers)
    assert first == second and answers[0].model_fields_set == answers[1].model_fields_set


async def test_a_request_that_the_sdk_would_refuse_runs_nothing(shop, through_sdk):
    async with shop.serving(http={"tokens": TOKENS}) as url, httpx2.AsyncClient(trust_env=False) as http:
        headers = await open_session(http, url, ANN)
        assert (await http.post(url, headers=headers, json=PAY)).json()["result"]["isError"] is False
        assert (shop.paid, len(through_sdk)) == ([1, 1], 1)
        for change in (
            {"authorization": f"Bearer {BOB}"},
            {"authorization": "Bearer " + "c" * 20},
            {"origin": "https://elsewhere.example"},
            {"mcp-session-id": "0" * 32},
            {"mcp-protocol-version": "1999-01-01"},
            {"content-type": "text/plain"},
            {"accept": "text/html"},
        ):
            assert (await http.post(url, headers=headers | change, json=PAY)).is_client_error, change
        assert (await http.delete(url, headers=headers)).is_success
        assert (await http.post(url, headers=headers, json=PAY)).status_code == 404
    assert shop.paid == [1, 1]


async def test_a_question_reaches_the_client_and_the_script_runs_once(shop, era):
    user = User()
    async with shop.serving() as url, connected(url, era, elicitation_callback=user) as client:
        await script(client, "1")
        result = await script(client, "await tools.pay({amount: 1}); return tools.pay({amount: 200})")
    assert (status(result), shop.paid, len(user.questions)) == ("completed", [1, 200], 1)


async def test_a_long_run_reports_progress_and_can_be_collected(shop, era):
    reports = []

    async def note(progress, total, message):
        reports.append(message)

    async with shop.serving(wait=1.5) as url, connected(url, era) as client:
        await client.call_tool("codemode", {"code": "1"}, progress_callback=note)
        running = await client.call_tool("codemode", {"code": "tools.hold()"}, progress_callback=note)
        assert (status(running), shop.held) == ("running", [""]) and reports
        shop.gate.set()
        assert "released" in text(await collect(client, running))


async def test_a_client_that_gives_up_at_once_ends_its_run(shop, era):
    async with shop.serving() as url, connected(url, era) as client:
        await script(client, "1")
        call = asyncio.create_task(script(client, "tools.hold()"))
        await until(lambda: shop.held)
        call.cancel()
        await until(lambda: not shop.held)
        # The SDK's client fails if the cancelled call's answer arrives while it closes.
        await script(client, "1")


@pytest.mark.parametrize("ends_session", [False, True])
async def test_only_its_own_client_cancels_a_request(shop, ends_session):
    async def cancel(headers):
        which = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 5}}
        await (http.delete(url, headers=headers) if ends_session else http.post(url, headers=headers, json=which))

    hold = CALL | {"params": {"name": "codemode", "arguments": {"code": "await tools.hold(); tools.pay({amount: 2})"}}}
    async with shop.serving(http={"tokens": TOKENS}) as url, httpx2.AsyncClient(trust_env=False) as http:
        headers = await open_session(http, url, ANN)
        call = asyncio.create_task(http.post(url, headers=headers, json=hold))
        await until(lambda: shop.held)
        await cancel(headers | {"authorization": f"Bearer {BOB}"})
        assert shop.held and not call.done()
        await cancel(headers)
        shop.gate.set()
        assert '"error"' in (await call).text
    assert shop.paid == [1]


async def test_a_request_is_cancelled_on_its_way_to_the_sdk(shop, monkeypatch):
    async def cancel_and_hand_over(self, started):
        which = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 5}}
        await http.post(url, headers=headers, json=which)

    hold = CALL | {"params": {"name": "codemode", "arguments": {"code": "tools.hold()"}}}
    async with shop.serving(http={"tokens": TOKENS}, wait=0.2) as url, httpx2.AsyncClient(trust_env=False) as http:
        headers = await open_session(http, url, ANN)
        monkeypatch.setattr(Handlers, "plain_result", cancel_and_hand_over)
        await http.post(url, headers=headers, json=hold)
        await until(lambda: not shop.held)


async def test_an_image_still_arrives(shop, era):
    png = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
    async with shop.serving() as url, connected(url, era) as client:
        await script(client, "1")
        result = await script(client, f"image('data:image/png;base64,{png}'); file('a.txt', 'a')")
    assert [block.type for block in result.content] == ["text", "resource_link", "image"]
