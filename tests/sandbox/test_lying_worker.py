"""Whatever a worker sends, only its own run suffers. The worker here is the other end of a socket pair."""

import asyncio
import json
import socket
from contextlib import suppress

import pytest

from toolweave import Engine, Limits
from toolweave_sandbox.host import output as reading
from toolweave_sandbox.wire import ALLOTMENT, HEADER, LINE, MAX_VALUE_BYTES, Notice, State, frame
from toolweave_system.posix.channel import CallbackChannel
from toolweave_system.posix.workers import ForkedWorkers

WAITING = frame(Notice.SUMMARY, State.WAITING, ALLOTMENT.pack(1, 1))
RETURNED = frame(Notice.SUMMARY, State.RETURNED, ALLOTMENT.pack(1, 1))
DONE = frame(Notice.DONE)


def output(*items):
    return frame(Notice.OUTPUT, 0, b"".join(json.dumps(item).encode() + b"\n" for item in items))


def request(number, payload=b"tools.arrive\0{}"):
    return frame(Notice.REQUEST, number, LINE.pack(1) + payload)


def report(**fields):
    return frame(Notice.REPORT, 0, json.dumps(fields).encode())


BROKEN = {
    "unknown kind": frame(99),
    "oversized": HEADER.pack(Notice.REQUEST, 0, 2 * MAX_VALUE_BYTES),
    "short summary": frame(Notice.SUMMARY, 0, b"x"),
    "unknown state": frame(Notice.SUMMARY, 99, ALLOTMENT.pack(1, 1)),
    "nameless request": WAITING + request(0, b"{}"),
    "request cut within its line": WAITING + frame(Notice.REQUEST, 0, b"\0\0"),
    "skipped request": WAITING + request(1),
    "repeated request": WAITING + request(0) + request(0),
    "output not JSON": frame(Notice.OUTPUT, 0, b"\xff\n"),
    "output too deep": frame(Notice.OUTPUT, 0, b'{"a":' + b"[" * 100_000 + b"\n"),
    "text without text": output({"type": "text"}),
    "image without data": output({"type": "image", "mime_type": "image/png"}),
    "bulk in the image type": output({"type": "image", "data": "", "mime_type": "x" * 1000}),
    "too many items": frame(Notice.OUTPUT, 0, b'{"type":"text","text":""}\n' * 100_001),
    "too many characters": output({"type": "text", "text": "x" * 600}) * 2,
    "value before the end": WAITING + frame(Notice.VALUE, 0, b"1"),
    "two values": RETURNED + frame(Notice.VALUE, 0, b"1") * 2,
    "bad report": RETURNED + report(writes=[1]),
    "file in a folder": output({"type": "file", "name": "../a", "mime_type": "text/plain"}),
    "file of dots": output({"type": "file", "name": "..", "mime_type": "text/plain"}),
    "file with a header in its type": output({"type": "file", "name": "a", "mime_type": "a/b\r\nX: y"}),
    "two files of one name": output(*({"type": "file", "name": name, "mime_type": "a/b"} for name in "aA")),
    "file that is not base64": frame(Notice.OUTPUT, 0, b"<b>=\n"),
    "file in tiny pieces": frame(Notice.OUTPUT, 0, b"AAAA\n" * 2),
    "two fetches at once": frame(Notice.FETCH, 0, b"keys") * 2,
    "attachment that is not there": RETURNED + report(attached=[["a", 5]]) + frame(Notice.VALUE, 1, b"1"),
    "attachment of two lines": RETURNED + report(attached=[["a", 3]]) + frame(Notice.VALUE, 0, b"1\n2"),
    "frame between steps": WAITING + DONE + WAITING,
}


@pytest.fixture
async def run_on_liar(gate, monkeypatch):
    """Beside the liar's run, an honest one holds the only real worker. It and a later run must both succeed."""
    monkeypatch.setattr(reading, "MAX_OUTPUT_CHARACTERS", 1000)

    async def run(sent, **options):
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        with theirs, monkeypatch.context() as patch:
            patch.setattr(ForkedWorkers, "start_worker", lambda group, _: CallbackChannel(ours, group._scratch))
            running = asyncio.create_task(engine.run("return 1", **options))
            with suppress(ConnectionError):
                await asyncio.get_running_loop().sock_sendall(theirs, sent)
            return await running, ours.fileno() < 0

    async with Engine(tools=gate.tools, limits=Limits(timeout=10)) as engine:
        (bystander,) = await gate.hold(engine, 1)
        yield run
        gate.open()
        assert (await bystander).ok
        assert (await engine.run("return 2")).value == 2


async def test_a_broken_frame_ends_only_its_run(run_on_liar):
    for name, sent in BROKEN.items():
        result, retired = await run_on_liar(sent)
        assert "broke the protocol" in result.text, name
        assert result.error.kind == "sandbox"
        assert retired, name


async def test_what_the_guest_checks_is_checked_again(run_on_liar):
    endings = [
        frame(Notice.VALUE, 0, b"{"),
        frame(Notice.VALUE, 0, b"[" * 100_000),
        report(writes={"a": "not JSON"}),
        report(writes={"a": json.dumps("x" * (256 << 10))}),
    ]
    for ending in endings:
        result, _ = await run_on_liar(RETURNED + ending + DONE)
        assert "cannot be kept" in result.error.message
    result, _ = await run_on_liar(WAITING + b"".join(map(request, range(4))) + DONE, limits=Limits(calls=3))
    assert "`calls`" in result.error.message


async def test_a_worker_that_sends_more_after_the_end_is_retired(run_on_liar):
    for trailing in (b"", b"\x14", WAITING):
        result, retired = await run_on_liar(RETURNED + frame(Notice.VALUE, 0, b"5") + DONE + trailing)
        assert result.value == 5
        assert retired == bool(trailing)


async def test_a_silent_worker_meets_the_deadline(run_on_liar):
    result, retired = await run_on_liar(WAITING[:-1], limits=Limits(timeout=0.05))
    assert result.error.kind == "timeout"
    assert retired
