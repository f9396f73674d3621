"""A worker that lies. It is the other end of a socket pair."""

import asyncio
import json
import socket
from contextlib import suppress

from fuzz.mutation import mutate_bytes, mutate_json, mutate_list
from toolweave import Limits
from toolweave._engine import engine_state
from toolweave_sandbox.host.pool import Worker
from toolweave_sandbox.wire import ALLOTMENT, LINE, Notice, State, frame
from toolweave_system.posix.channel import CallbackChannel

_REQUESTS = {
    "options": '{"timeout_ms": 1000}',
    "tools.echo": {"value": [1, {"a": "b"}]},
    "tools.note": {"text": "a"},
    "remaining": {},
    "api": [["echo", {"query": "a", "limit": 2}]],
    "searchTools": ["a", None],
    "readOutput": "r",
    "listModels": ["image", True],
}
_THROWN = {"message": "TypeError: cannot read property 'a' of undefined", "stack": "    at f (codemode.js:1:2)"}
_REPORT = {"error": _THROWN, "writes": {"k": "[1]", "gone": None}, "unhandled": [_THROWN], "notes": ["a"]}
_USED = ALLOTMENT.pack(1, 1)


def _honest_frames(random):
    """Each is a kind, an id, what comes before its JSON, and that."""
    asked = random.sample(sorted(_REQUESTS), 4)
    ending = random.choice([State.RETURNED] * 8 + list(State))
    return [
        (Notice.SUMMARY, State.WAITING, _USED, ...),
        (Notice.OUTPUT, 0, b"", random.choice([{"type": "text", "text": "a"}, {"type": "image", "data": "AA=="}])),
        *((Notice.REQUEST, n, LINE.pack(1) + name.encode() + b"\0", _REQUESTS[name]) for n, name in enumerate(asked)),
        (Notice.DONE, 0, b"", ...),
        (Notice.SUMMARY, ending, _USED, ...),
        (Notice.UNREADABLE, 1, b"", ...),
        (Notice.REQUEST, 4, LINE.pack(2) + b"tools.echo\0", {"value": 1}),
        (Notice.REPORT, 0, b"", _REPORT),
        (Notice.VALUE, 0, b"", {"rows": [1, "a"]}),
        (Notice.DONE, 0, b"", ...),
    ]


def _as_bytes(kind, number, head, body):
    return frame(kind, number, head + (b"" if body is ... else json.dumps(body).encode() + b"\n"))


def _lies(random):
    def change(item):
        kind, number, head, body = item
        if body is not ... and random.random() < 0.6:
            return kind, number, head, mutate_json(random, body, [_REQUESTS, _REPORT])
        if random.random() < 0.7:
            return kind, number, mutate_bytes(random, payload := _as_bytes(*item)[9:], [payload]), ...
        return random.choice([kind, random.randrange(18, 28)]), random.choice([0, 1, 11, 2**32 - 1]), head, body

    frames = [_as_bytes(*item) for item in mutate_list(random, _honest_frames(random), change)]
    return (
        mutate_list(random, frames, lambda one: mutate_bytes(random, one, frames)) if random.random() < 0.2 else frames
    )


async def _speak(connection, frames):
    loop = asyncio.get_running_loop()
    with connection, suppress(OSError):
        await loop.sock_recv(connection, 1 << 20)
        for one in frames:
            await loop.sock_sendall(connection, one)
            if one == frame(Notice.DONE):
                await loop.sock_recv(connection, 1 << 20)


async def lying_worker(engine, random, folder):
    """Its run gives a result, and leaves a session that still opens and that the next run can use."""
    pool, (ours, theirs) = engine_state(engine).runtime.pool, socket.socketpair()
    theirs.setblocking(False)
    pool._idle.append(liar := Worker(2**40, CallbackChannel(ours, pool._group._scratch), pool._group))
    speaking, session = asyncio.create_task(_speak(theirs, _lies(random))), await engine.session(folder, id="s")
    result = await engine.run("1", session=session, limits=Limits(timeout=0.05))
    speaking.cancel()
    await asyncio.wait([speaking])
    liar.channel.close()
    result.model_dump_json()
    assert len(result.text) <= 40_000
    await engine.unfinished(session := await engine.session(folder, id="s"))
    assert (await engine.run('load("k"); return 1', session=session)).value == 1
