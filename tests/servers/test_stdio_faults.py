"""Servers on stdio that hang, make noise, or bend the handshake and their lists."""

import asyncio
import json
import sys
import time

import pytest

from servers.starting import config, plain
from toolweave import Engine, Limits
from toolweave_mcp import limiter
from toolweave_mcp.config.entries import ServerEntry

ANSWER = '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"ok"}]}}'
WRONG = ANSWER.replace("ok", "wrong")


async def outcome(engine, **arguments):
    result = await engine.call("mcp__s__act", arguments)
    return result.calls[0].status, result.text


async def process_id(engine):
    return (await engine.run("return (await tools.mcp__s__act()).json().process")).value


@pytest.fixture(autouse=True)
def short_pause_after_a_lost_write(monkeypatch):
    monkeypatch.setattr(limiter, "_UNANSWERED_SECONDS", 0)


async def test_a_message_is_found_amid_other_output(tmp_path):
    lines = [
        f"\ufeff{ANSWER}",
        f"\x1b[0m...{ANSWER}\r",
        f'[info] {{x}} {{"level": 1}} {{"broken": ... {ANSWER} done',
        f'{{"jsonrpc":"2.0","method":"notifications/message","params":{{"level":"info","data":1}}}}{ANSWER}',
        f"[{ANSWER}]",
        f"Progress: {ANSWER}",
        f"Sending: {WRONG}\n{ANSWER}",
        ANSWER.replace('"jsonrpc":"2.0"', '"error":null'),
        ANSWER.replace("ID", '"ID"'),
        ANSWER.replace("ID", "ID.0"),
        '{"jsonrpc":"2.0","id":ID,"result":"ok"}',
        # None of these is an answer.
        f'{{"level":"info","id":ID,"result":"wrong"}}\nlog {{"sent": {WRONG}}}\n{ANSWER}',
        f'got {{"jsonrpc":"2.0","id":ID,"method":"tools/call"}}\n{ANSWER}',
    ]
    async with Engine(mcp=config(s=plain(tmp_path, entry={"timeout": 20}))) as engine:
        assert {line: await outcome(engine, raw=line) for line in lines} == dict.fromkeys(lines, ("ok", "ok"))


async def test_a_log_of_other_exchanges_answers_no_slow_call(tmp_path):
    log = [
        '[debug] upstream: {"jsonrpc":"2.0","id":ID,"error":{"code":-32005,"message":"busy"}}',
        '[debug] chain {"jsonrpc":"2.0","id":ID,"result":"0x1"}',
        'Received: {"jsonrpc":"2.0","id":ID,"result":{"action":"accept","content":{}}}',
        '{"id":ID,"result":"pass"}',
        '{"id":"job-7","error":"cache miss"}',
        '{"jsonrpc":"2.0","id":9041,"error":{"code":1,"message":"about another"}}',
    ]
    async with Engine(mcp=config(s=plain(tmp_path))) as engine:
        assert await outcome(engine, log="\n".join(log), sleep=1.5, result={"content": "ok"}) == ("ok", "ok")


async def test_a_log_that_quotes_our_reply_answers_nothing(tmp_path):
    async with Engine(mcp=config(s=plain(tmp_path))) as engine:
        assert await outcome(engine, echo_ping=True, raw=ANSWER) == ("ok", "ok")


@pytest.mark.parametrize(
    ("status", "error"),
    [
        ("error", '"id":ID,"error":"REASON"'),
        ("error", '"id":ID,"error":{"REASON":0}'),
        ("error", '"id":ID,"result":null,"error":{"code":"E_FULL","message":"REASON"}'),
        ("error", '"id":ID,"error":{"code":-32603,"data":{"why":"REASON"}}'),
        ("uncertain", '"id":ID,"error":{"code":-32001,"message":"REASON"}'),
        ("uncertain", '"id":null,"error":{"code":-32602,"message":"REASON"}'),
        ("uncertain", '"id":0,"error":{"message":"REASON"}'),
    ],
)
async def test_an_error_keeps_the_servers_words(tmp_path, status, error):
    async with Engine(mcp=config(s=plain(tmp_path))) as engine:
        found, text = await outcome(engine, raw=f'{{"jsonrpc":"2.0",{error}}}')
    assert (found, "REASON" in text, "in time" in text) == (status, True, False)


async def test_the_refusal_of_a_notification_fails_no_request(tmp_path):
    async with Engine(mcp=config(s=plain(tmp_path, refuses_notifications=1.3))) as engine:
        assert (await outcome(engine))[0] == "ok"


async def test_a_timeout_shows_what_was_written_instead(tmp_path):
    prompting = {"command": sys.executable, "args": ["-uc", "print(end='Proceed? (y)'); input(); input()"]}
    async with Engine(mcp=config(s=prompting | {"startupTimeout": 3})) as engine:
        assert "ends: Proceed? (y)" in (await engine.servers())[0].problem


@pytest.mark.parametrize("limits", [Limits(), Limits(timeout=0.3)], ids=["timed out", "run ended first"])
async def test_a_hung_process_is_replaced_before_the_next_write(tmp_path, limits):
    mark = tmp_path / "mark"
    async with Engine(mcp=config(s=plain(tmp_path, entry={"timeout": 1}))) as engine:
        first = await process_id(engine)
        hung = await engine.call("mcp__s__act", {"sleep": 300, "mark": str(mark)}, limits=limits)
        assert (hung.calls[0].status, await process_id(engine) != first) == ("uncertain", True)
    assert mark.read_text() == "act\n"


async def test_a_process_that_is_only_busy_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("toolweave_mcp.client.health._PROBE_SECONDS", 0.1)
    async with Engine(mcp=config(s=plain(tmp_path))) as engine:
        first = await process_id(engine)
        await engine.call("mcp__s__act", {"sleep": 1.5}, limits=Limits(timeout=0.3))
        assert await process_id(engine) == first


async def test_a_process_that_reports_progress_is_kept_and_a_restart_is_told(tmp_path):
    async with Engine(mcp=config(s=plain(tmp_path, entry={"timeout": 1.5}))) as engine:
        first = await process_id(engine)
        await engine.call("mcp__s__act", {"steps": 20}, limits=Limits(timeout=0.3))
        assert await process_id(engine) == first
        await outcome(engine, die="")
        assert ["was restarted" in (await outcome(engine))[1] for _ in range(2)] == [True, False]


async def test_a_read_whose_server_dies_is_sent_once_more(tmp_path):
    mark = tmp_path / "mark"
    async with Engine(mcp=config(s=plain(tmp_path, entry={"readOnly": ["*"]}))) as engine:
        assert (await outcome(engine, die="", mark=str(mark)))[0] == "error"
    assert mark.read_text() == "act\n" * 2


@pytest.mark.slow
async def test_calls_that_wait_their_turn_do_not_bunch_at_a_reconnection(tmp_path):
    code = """
        const died = tools.mcp__s__end({die: ""}).catch(() => {});
        return Promise.all(Array.from({length: 4}, async () => (await tools.mcp__s__act()).json().time));
    """
    server = plain(tmp_path, ["act", "end"], {"rate": "2/s", "readOnly": ["act"]}, delay=2.5)
    async with Engine(mcp=config(s=server)) as engine:
        await engine.servers()
        # A busy machine can only make calls later than this.
        earliest = time.time() + 2.5
        times = sorted((await engine.run(code)).value)
    assert times[2] >= earliest + 1


async def test_the_rate_counts_from_when_a_call_is_sent():
    pacer = limiter.CallLimiter(ServerEntry.model_validate({"command": "x", "rate": 5}))
    first = [limiter.CallSlot() for _ in range(5)]
    for slot in first:
        await pacer.take_turn(slot)
    sixth = asyncio.create_task(pacer.take_turn(limiter.CallSlot()))
    await asyncio.sleep(0.3)
    sent = time.monotonic()
    first[0].end_turn(is_sent=True)
    await sixth
    assert time.monotonic() - sent >= 0.99


async def test_an_odd_handshake_loses_nothing(tmp_path):
    oddities = [
        {"capabilities": {"tools": [], "logging": [], "experimental": [], "resources": False}},
        {"capabilities": {"tools": True}, "serverInfo": {"name": "no version"}},
        {"capabilities": None, "serverInfo": "text", "instructions": ["a list"]},
        *({"protocolVersion": version} for version in ("2024-10-07", "2025-09-01", "2031-01-01", "1.0", 1, None)),
    ]
    servers = {f"s{n}": plain(tmp_path, handshake=odd) for n, odd in enumerate(oddities)}
    servers |= {f"only{n}": plain(tmp_path, only=["2024-11-05", said]) for n, said in enumerate(["", "2024-11-05"])}
    async with Engine(mcp=config(**servers)) as engine:
        assert {(one.problem, len(one.tools)) for one in await engine.servers()} == {(None, 1)}


async def test_any_cursor_is_followed(tmp_path):
    cursors = {
        "numbers": [0, 1, None],
        "objects": [{"after": "a"}, ["b"], False],
        "empty": ["", "x", None],
        "empty_at_the_end": ["x", "y", ""],
        "always_the_same": ["scroll", "scroll", None],
    }
    servers = {name: plain(tmp_path, "abc", cursors=given) for name, given in cursors.items()}
    async with Engine(mcp=config(**servers)) as engine:
        assert {one.name: len(one.tools) for one in await engine.servers()} == dict.fromkeys(cursors, 3)


async def test_a_server_gets_certificates_and_no_proxy_unasked(tmp_path, monkeypatch):
    for name, value in {"NODE_EXTRA_CA_CERTS": "/ca.pem", "HTTPS_PROXY": "http://user:hunter22@proxy.invalid"}.items():
        monkeypatch.setenv(name, value)
    failing = {"command": sys.executable, "args": ["-c", "exit(1)"]}
    async with Engine(mcp=config(s=plain(tmp_path), a=failing, b=failing | {"passEnv": ["HTTPS_PROXY"]})) as engine:
        env = json.loads((await outcome(engine))[1])["env"]
        _, untold, told = (one.problem for one in await engine.servers())
    assert (env["NODE_EXTRA_CA_CERTS"], "HTTPS_PROXY" in env) == ("/ca.pem", False)
    assert ('"passEnv": [' in untold, '"HTTPS_PROXY"' in untold, "hunter22" in untold) == (True, True, False)
    assert "passEnv" not in told
