"""HTTP servers, and what stands before them, as they misbehave."""

import asyncio
import gzip
import time
import zlib
from email.utils import formatdate

import pytest

from servers.plain_http import Handler, plain_http, reply
from servers.starting import config
from toolweave import Engine
from toolweave_mcp.client import health

EVENTS = "text/event-stream"
NO_SESSION = b'{"jsonrpc":"2.0","id":null,"error":{"code":-32000,"message":"No valid session"}}'


@pytest.fixture(autouse=True)
def short_pause_after_a_lost_write(monkeypatch):
    monkeypatch.setattr("toolweave_mcp.limiter._UNANSWERED_SECONDS", 0)


@pytest.fixture
def server():
    with plain_http() as server:
        yield server


@pytest.fixture
async def engine(server):
    async with Engine(mcp=config(s={"url": server.url, "readOnly": ["read"], "timeout": 20})) as engine:
        assert (await engine.servers())[0].state == "connected"
        yield engine


async def outcome(engine, tool):
    result = await engine.call(f"mcp__s__{tool}")
    return result.calls[0].status, result.text


def called(server):
    return [tool for tool, _ in server.calls]


STALE = [reply(status, NO_SESSION) for status in (404, 400, 401, 410, 500, 200)] + [reply(503), reply(403)]


@pytest.mark.parametrize("stale", STALE, ids=lambda stale: stale[0])
async def test_a_forgotten_session_costs_a_read_nothing_and_a_write_is_not_sent_again(server, engine, stale):
    server.stale, server.session = stale, server.session + 1
    assert await outcome(engine, "read") == ("ok", "ok")
    server.session += 1
    status, _ = await outcome(engine, "write")
    assert status in (("error",) if 400 <= stale[0] < 500 else ("uncertain",))
    assert await outcome(engine, "write") == ("ok", "ok")
    assert (called(server), server.connections) == (["read", "read", "write", "write"], 3)


async def test_a_write_does_not_try_a_session_that_has_lain_unused(server, engine, monkeypatch):
    monkeypatch.setattr(health, "_SESSION_SECONDS", 0.2)
    server.session += 1
    await asyncio.sleep(0.3)
    assert (await outcome(engine, "write"), called(server)) == (("ok", "ok"), ["write"])


@pytest.mark.parametrize("status", [400, 403, 500])
async def test_the_failure_of_one_call_keeps_the_session(server, engine, status):
    server.queued["tools/call"].append(reply(status))
    assert (await outcome(engine, "write"))[0] != "ok"
    assert (await outcome(engine, "write"), server.connections) == (("ok", "ok"), 1)


async def test_a_hint_is_not_enough_to_send_a_call_again(server, monkeypatch):
    monkeypatch.setattr("servers.plain_http.TOOLS", [{"name": "read", "annotations": {"readOnlyHint": True}}])
    server.queued["tools/call"].append(reply(502))
    async with Engine(mcp=config(s={"url": server.url})) as engine:
        assert ((await outcome(engine, "read"))[0], called(server)) == ("error", ["read"])


@pytest.mark.parametrize("status", [429, 503])
async def test_a_read_waits_as_it_is_told(server, engine, status):
    server.queued["tools/call"] += [reply(status, retry_after="1"), reply(status, retry_after="0")]
    assert await outcome(engine, "read") == ("ok", "ok")
    (_, first), (_, second), _ = server.calls
    assert second - first >= 1


async def test_a_throttled_write_fails_and_holds_back_the_next_call(server, engine):
    until = int(time.time()) + 2
    server.queued["tools/call"].append(reply(429, b"Slow down", retry_after=formatdate(until, usegmt=True)))
    status, text = await outcome(engine, "write")
    assert (status, "Slow down" in text, called(server)) == ("error", True, ["write"])
    assert await outcome(engine, "write") == ("ok", "ok")
    assert server.calls[1][1] >= until - 0.01


async def test_a_wait_beyond_the_timeout_is_reported(server, engine):
    server.queued["tools/call"].append(reply(429, retry_after="3600"))
    status, text = await outcome(engine, "read")
    assert (status, "wait 3600 s" in text, called(server)) == ("error", True, ["read"])


async def test_connecting_waits_as_it_is_told(server):
    server.queued["initialize"].append(reply(429, retry_after="1.5"))
    began = time.time()
    async with Engine(mcp=config(s={"url": server.url})) as engine:
        assert await outcome(engine, "write") == ("ok", "ok")
    assert server.calls[0][1] - began >= 1.5


READABLE = {
    "gzip": reply(body=gzip.compress, content_encoding="gzip"),
    "deflate": reply(body=zlib.compress, content_encoding="deflate"),
    "gzip events": reply(
        body=lambda body: gzip.compress(b"data: %s\n\n" % body), content_encoding="gzip", content_type=EVENTS
    ),
    "no such encoding": reply(body=bytes, content_encoding="UTF-8"),
    "labelled as text": reply(body=bytes, content_type="text/plain"),
    "byte order mark": reply(body=lambda body: b"\xef\xbb\xbf" + body),
    "a warning first": reply(body=lambda body: b"<b>Deprecated</b>: {x}<br>\n" + body, content_type="text/html"),
    "a batch": reply(body=lambda body: b"[%s]" % body),
    "another id": reply(body=b'{"jsonrpc":"2.0","id":0,"result":{"content":[{"type":"text","text":"ok"}]}}'),
    "no version": reply(body=b'{"id":ID,"error":null,"result":{"content":"ok"}}'),
    "events labelled as JSON": reply(body=lambda body: b"event: message\ndata: %s\n\n" % body),
    "JSON labelled as events": reply(body=bytes, content_type=EVENTS),
    "no blank line at the end": reply(body=lambda body: b"data: %s\n" % body, content_type=EVENTS),
    "pings first": reply(
        body=lambda body: b": hi\r\n\r\ndata: ping\r\n\r\ndata: %s\r\n\r\n" % body, content_type=EVENTS
    ),
    "a log first": reply(
        body=lambda body: b'event: log\ndata: {"id":"a","error":"miss"}\n\ndata: %s\n\n' % body, content_type=EVENTS
    ),
    "another's error first": reply(body=lambda body: b'[{"jsonrpc":"2.0","id":777,"error":"no"},%s]' % body),
    "another event name": reply(body=lambda body: b"event: response\ndata: %s\n\n" % body, content_type=EVENTS),
}


async def test_an_answer_that_can_be_understood_is(server, engine):
    server.queued["tools/call"] += READABLE.values()
    assert {name: await outcome(engine, "write") for name in READABLE} == dict.fromkeys(READABLE, ("ok", "ok"))


REFUSALS = [
    ("uncertain", reply(500, b'{"jsonrpc":"2.0","id":ID,"error":{"code":-32603,"message":"REASON"}}')),
    ("error", reply(403, b'{"message":"REASON"}')),
    ("error", reply(401, b'{"error":"invalid_token","error_description":"REASON"}')),
    ("error", reply(400, b"REASON", content_type="text/plain")),
    ("error", reply(422, gzip.compress(b'{"detail":[{"msg":"REASON"}]}'), content_encoding="gzip")),
    ("uncertain", reply(502, b"<html><style>p {}</style><p>REASON</p></html>", content_type="text/html")),
    ("uncertain", reply(200, b"<html><title>REASON</title></html>", content_type="text/html")),
    ("error", reply(200, b'{"jsonrpc":"2.0","id":ID,"error":"REASON"}')),
    ("error", reply(200, b'{"jsonrpc":"2.0","error":{"code":"E_FULL","message":"REASON"}}')),
    ("error", reply(200, b'data: {"jsonrpc":"2.0","id":null,"error":{"why":"REASON"}}\n\n', content_type=EVENTS)),
    ("uncertain", reply(200, b"event: error\ndata: REASON\n\n", content_type=EVENTS)),
]


@pytest.mark.parametrize(("status", "refusal"), REFUSALS)
async def test_an_error_keeps_the_servers_words(server, engine, status, refusal):
    server.queued["tools/call"].append(refusal)
    found, text = await outcome(engine, "write")
    assert (found, "REASON" in text, "<" in text, called(server)) == (status, True, False, ["write"])


async def test_what_is_not_this_calls_answer_leaves_it_uncertain(server, engine):
    replies = [
        reply(202),
        reply(body=b'{"id":"req_8f2","error":"upstream timed out"}'),
        reply(body=b'{"jsonrpc":"2.0","id":777,"error":{"code":1,"message":"about another"}}'),
        reply(body=b'{"jsonrpc":"2.0","id":777,"result":{"content":[]}}'),
        reply(body=b'{"jsonrpc":"2.0","id":ID}'),
        reply(body=b'{"id":ID,"result":null}'),
    ]
    server.queued["tools/call"] += replies
    assert [(await outcome(engine, "write"))[0] for _ in replies] == ["uncertain"] * len(replies)


async def test_an_encoding_that_cannot_be_read_is_named(server, engine):
    server.queued["tools/call"] += [reply(body=b"\x8b\x01", content_encoding=name) for name in ("compress", "gzip")]
    assert "its encoding is compress" in (await outcome(engine, "write"))[1]
    assert "Content-Encoding" in (await outcome(engine, "write"))[1]


async def test_compression_does_not_get_past_the_cap(server, engine):
    server.queued["tools/call"].append(reply(body=gzip.compress(b" " * (70 << 20), 1), content_encoding="gzip"))
    status, text = await outcome(engine, "write")
    assert (status, "64 MiB" in text) == ("uncertain", True)


async def test_an_error_does_not_pass_on_a_credential(server):
    server.queued["tools/call"].append(reply(403, b"x" * 1960 + b" the key sk-0123456789abcdef0123456789 is revoked"))
    entry = {"url": server.url, "headers": {"Authorization": "Bearer sk-0123456789abcdef0123456789"}}
    async with Engine(mcp=config(s=entry)) as engine:
        text = (await outcome(engine, "write"))[1]
    assert ("the key [secret]" in text, "sk-0" in text) == (True, False)


async def test_calls_that_are_answered_with_events_share_connections(server, monkeypatch):
    monkeypatch.setattr(Handler, "protocol_version", "HTTP/1.1")
    server.queued["tools/call"] += [reply(body=lambda json: b"data: %b\n\n" % json, content_type=EVENTS)] * 10
    async with Engine(mcp=config(s={"url": server.url, "readOnly": ["read"]})) as engine:
        assert [await outcome(engine, "read") for _ in range(10)] == [("ok", "ok")] * 10
    assert len(set(server.ports[-10:])) <= 3
