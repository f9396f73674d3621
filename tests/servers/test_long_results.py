"""A long result goes to the VM as its server wrote it. A script gets what it would have got of a decoded one."""

import json

import pytest

from servers.plain_http import plain_http, reply
from servers.starting import config, plain
from toolweave import Engine
from toolweave_mcp import results
from toolweave_mcp.client import raw_messages

TOKEN = "sk-1234567890/abcdef+ghijkl"
ROWS = [{"id": n, "name": f'é "{n}" 😀', "tags": [None, n / 7]} for n in range(1500)]
PROSE = "A line of text.\n" * 3000
SCRIPT = "const result = await tools.mcp__s__read(inputs); return [result, result.isError || typeof result.data]"


def texts(*texts, **members):
    return json.dumps({"content": [{"type": "text", "text": text} for text in texts], **members})


IMAGE = {"type": "image", "mimeType": "image/png", "data": "AAAA" * 20_000}
RESOURCE = {"type": "resource", "resource": {"uri": "a:b", "_meta": {"about": PROSE}, "text": "short"}}
LEFT_AS_THEY_ARE = {
    "text": texts(PROSE),
    "a copy as text": texts(json.dumps({"rows": ROWS}), structuredContent={"rows": ROWS}),
    "wrapped text": texts(PROSE, structuredContent={"result": PROSE}, isError=False),
    "the protocol's members": texts(PROSE, resultType="complete", ttlMs=5, _meta={"a": 1}),
    "an image": json.dumps({"content": [IMAGE]}),
    "a resource whose text comes last": json.dumps({"content": [RESOURCE]}),
    "a key twice": texts(PROSE)[:-1] + ', "more": {"a": 1, "b": 2, "a": 3}}',
    "numbers": texts(PROSE)[:-1] + ', "more": [1E2, 1.0, 12345678901234567890, 1e-7]}',
}
DECODED = {
    "an error": texts(PROSE, isError=True),
    "text beside other data": texts(PROSE, structuredContent={"rows": ROWS}),
    "an image and its copy": json.dumps({"content": [IMAGE], "structuredContent": {"content": [IMAGE]}}),
    "text that goes on": texts(PROSE + "WARNING", structuredContent={"result": PROSE}),
    "text that ends otherwise": texts(PROSE + "a", structuredContent={"result": PROSE + "b"}),
    "text after spaces": texts(" " * 40_000 + "WARNING", structuredContent={"rows": []}),
    "many blocks": texts(*map(json.dumps, ROWS)),
    "bare content": json.dumps({"content": PROSE}),
    "no content": json.dumps({"rows": ROWS}),
    "half a pair": texts(PROSE + "\ud83d"),
    "not finite": texts(PROSE, more=float("nan")),
}


@pytest.fixture(params=["stdio", "json", "events"])
async def run(request, tmp_path):
    """Give a function that has a server send this result, and gives what came of it."""
    with plain_http() as server:
        entry = {"url": server.url, "headers": {"Authorization": f"Bearer {TOKEN}"}}
        if request.param == "stdio":
            entry = plain(tmp_path, ["read"], {"env": {"API_TOKEN": TOKEN}})

        async def run(result):
            message, inputs = f'{{"result":{result},"jsonrpc":"2.0","id":ID}}', {}
            if request.param == "stdio":
                inputs = {"raw": message}
            elif request.param == "json":
                server.queued["tools/call"].append(reply(body=message.encode()))
            else:
                event = f"id: 7\r\nevent: message\r\ndata: {message}\r\n\r\n"
                server.queued["tools/call"].append(reply(body=event.encode(), content_type="text/event-stream"))
            ran = await engine.run(SCRIPT, inputs=inputs)
            return (
                ran.value,
                ran.error,
                ran.calls[0].status,
                [line for line in ran.text.split("\n") if "`.data`" in line],
            )

        async with Engine(mcp=config(s=entry)) as engine:
            yield run


async def test_a_script_cannot_tell(run, monkeypatch):
    taken = []

    def noting(members):
        taken.append(found := results.long_result(members))
        return found

    for name, result in (LEFT_AS_THEY_ARE | DECODED).items():
        monkeypatch.setattr(raw_messages, "long_result", lambda members: None)
        decoded = await run(result)
        monkeypatch.setattr(raw_messages, "long_result", noting)
        taken.clear()
        assert await run(result) == decoded, name
        assert any(taken) == (name in LEFT_AS_THEY_ARE), name


@pytest.mark.parametrize("spelling", [TOKEN, TOKEN.replace("/", r"\/"), TOKEN.replace("+", r"\u002B")])
async def test_a_credential_is_masked_however_it_is_escaped(run, spelling):
    value, *_ = await run(texts(PROSE + "HERE").replace("HERE", spelling))
    assert value[0]["content"][0]["text"].startswith(PROSE) and "abcdef" not in json.dumps(value)


async def test_bytes_that_are_not_utf8_are_replaced():
    with plain_http() as server:
        body = b'{"jsonrpc":"2.0","id":ID,"result":%b}' % texts(PROSE + "HERE").encode().replace(b"HERE", b"\xff")
        assert raw_messages.long_answer(body.replace(b"ID", b"1")) is None
        server.queued["tools/call"].append(reply(body=body))
        async with Engine(mcp=config(s={"url": server.url})) as engine:
            result = await engine.run("return (await tools.mcp__s__read()).data.at(-1)")
    assert result.value == "\ufffd"
