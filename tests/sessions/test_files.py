"""Session files that are shared, torn, damaged or saved by an editor."""

import asyncio
import sys

import pytest

from toolweave import StorageError

APPENDER = """
import asyncio, sys
from toolweave import Engine

async def main(path, name):
    async with Engine() as engine:
        print(flush=True)
        sys.stdin.readline()
        session = await engine.session(path)
        for n in range(25):
            await session.add_message({"role": "user", "content": f"{name}-{n}" + " " * 1000 * n})
            assert (await engine.run(f'store("{name}-{n}", {n})', session=session)).ok

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
async def path(engine, tmp_path):
    session = await engine.session(tmp_path / "s.jsonl")
    for n in range(2):
        await engine.run(f'store("n", {n})', session=session)
    return tmp_path / "s.jsonl"


@pytest.mark.slow
async def test_eight_processes_that_append_lose_nothing(engine, tmp_path):
    path, pipes = tmp_path / "s.jsonl", {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    writers = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", APPENDER, path, n, **pipes) for n in "abcdefgh"
    ]
    for writer in writers:
        await writer.stdout.readline()
    await asyncio.gather(*(writer.communicate(b"\n") for writer in writers))
    assert [writer.returncode for writer in writers] == [0] * 8
    session, expected = await engine.session(path), {f"{name}-{n}": n for name in "abcdefgh" for n in range(25)}
    assert await session.store() == expected
    assert sorted(message["content"].strip() for message in await session.context()) == sorted(expected)


@pytest.mark.parametrize("torn", [b'{"type":"custom","id":"ab', '{"a":"é'.encode()[:-1], b"\0" * 50])
async def test_a_torn_last_line_is_reported_and_set_aside(engine, path, torn):
    whole = path.read_bytes()
    path.write_bytes(whole + torn)
    with pytest.warns(UserWarning, match="s.jsonl ends in a torn line"):
        session = await engine.session(path)
    await engine.run('store("n", load("n") + 1)', session=session)
    assert await (await engine.session(path)).store() == {"n": 2}
    assert path.read_bytes().startswith(whole)
    assert path.with_suffix(".jsonl.torn").read_bytes() == torn + b"\n"


SAVED = {
    "no last line break": lambda data: data.rstrip(),
    "byte order mark": lambda data: b"\xef\xbb\xbf" + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "unknown entry": lambda data: data.replace(b"\n", b'\n{"type":"new","id":"x","parentId":null,"a":"\\ud800"}\n', 1),
}


@pytest.mark.parametrize("name", SAVED)
async def test_a_file_as_an_editor_saves_it_is_kept_and_goes_on(engine, path, name):
    path.write_bytes(saved := SAVED[name](path.read_bytes()))
    await engine.run('store("n", load("n") + 1)', session=await engine.session(path))
    assert await (await engine.session(path)).store() == {"n": 2}
    assert path.read_bytes().startswith(saved)


DAMAGE = {
    "is damaged: line 3": lambda lines: [*lines[:2], lines[2][:40] + b"\n", *lines[3:]],
    "line 2: no earlier line holds its parent": lambda lines: [lines[0], *lines[2:]],
    "line 6: an earlier entry has the id": lambda lines: [*lines, lines[1]],
    "format version 4, not 3. Upgrade": lambda lines: [lines[0].replace(b'"version":3', b'"version":4'), *lines[1:]],
    "is not a session: line 1": lambda lines: [b"Dear reader"],
}


@pytest.mark.parametrize("cause", DAMAGE)
async def test_damage_is_named_and_nothing_is_overwritten(engine, path, cause):
    path.write_bytes(damaged := b"".join(DAMAGE[cause](path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(StorageError, match=f"s.jsonl.*{cause}"):
        await engine.session(path)
    assert path.read_bytes() == damaged


async def test_entries_that_a_crash_left_out_come_from_the_journal(engine, path):
    lines = path.read_bytes().splitlines(keepends=True)
    for kept in range(1, len(lines)):
        path.write_bytes(b"".join(lines[:kept]))
        session = await engine.session(path)
        assert (await session.store(), len(await session.entries())) == ({"n": 1}, 4)


async def test_a_new_session_takes_nothing_from_one_that_was_removed_by_hand(engine, tmp_path):
    await engine.run('store("secret", 1)', session=await engine.session(tmp_path, id="s"), run_id="r")
    (tmp_path / "s.jsonl").unlink()
    with pytest.warns(UserWarning, match="journals of an earlier session"):
        session = await engine.session(tmp_path, id="s", principal={"user": "bo"})
    assert (await engine.run('return load("secret") ?? 0', session=session, run_id="r")).value == 0
