"""A replay gives the same calls, output and fuel, with no tool executed."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import toolweave_sandbox
from durable import bank
from systems import not_on_windows
from toolweave import Engine, Limits
from toolweave._journal import codec, lines
from toolweave._journal.reading import Reader
from toolweave._sessions.session import session_state

GUEST = Path(__file__).parents[2] / "sandbox" / "guest"
BUILD = """
import pathlib, sys, guest_compiler, guest_snapshot
sys.stdout.buffer.write(guest_snapshot.take_snapshot(guest_compiler.compile_guest()[0], pathlib.Path(sys.argv[1])))
"""


def expression(choose, depth):
    leaves = [
        "Date.now()",
        "new Date().toISOString()",
        "Math.random()",
        "performance.now()",
        "remaining()",
        "load('k')",
        "tools.slow({ms: Math.floor(Math.random() * 4), value: Date.now()})",
        "tools.fail({message: `${Math.random()}`})",
        "tools.note({text: `${Date.now()}`})",
        "tools.add({a: 'invalid'})",
        "tools.rows({n: Date.now() % 50})",
    ]
    if not depth or choose.random() < 0.2:
        return f"(async () => {choose.choice(leaves)})()"
    a, b, c = (expression(choose, depth - 1) for _ in range(3))
    return choose.choice(
        [
            f"Promise.{choose.choice(['race', 'any', 'all', 'allSettled'])}([{a}, {b}, {c}])",
            f"{a}.then(value => tools.echo({{value}}), () => {b})",
            f"(Math.random() < 0.5 ? {a} : {b})",
            f"(Date.now() % 2 ? {a} : {b})",
            f"({a}.then(text, console.log), {b})",
        ]
    )


def generated_script(seed):
    choose = random.Random(seed)
    steps = [f"try {{ text(await {expression(choose, 3)}) }} catch (error) {{ text(`${{error}}`) }}" for _ in range(4)]
    return "\n".join([*steps, "store('k', Math.random());", f"return {expression(choose, 2)}"])


def essence(result):
    return result.model_dump(exclude={"usage": {"wall_ms"}})


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
@pytest.mark.slow
async def test_generated_scripts_replay_exactly(engine, file_session, tmp_path, first_seed):
    results = [await engine.run(generated_script(first_seed + n), session=file_session) for n in range(100)]
    assert {result.status for result in results} == {"completed", "failed"}
    assert {"ok", "error", "invalid", "cancelled"} <= {call.status for result in results for call in result.calls}
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.jsonl")}
    async with Engine() as without_tools:
        reopened = await without_tools.session(tmp_path, id="s")
        for result in results:
            assert essence(await without_tools.replay(result.run_id, session=reopened)) == essence(result)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.jsonl")}


async def forge(session, journal, old, new):
    """Change the source, and mend the chain."""
    chunks, last, reader = [], b"", Reader(session_state(session).storage, journal.stem)
    while link := await reader.next():
        data = link.data and await link.data.load()
        data = data.replace(old, new) if isinstance(link.line, lines.Start) else data
        last = codec.encode_lines(last, [(link.line, data)], chunks)
    journal.write_bytes(b"".join(chunks))


async def test_a_divergence_names_its_first_call_and_executes_nothing(engine, tmp_path):
    code = "await tools.pay({to: 'a'}); await tools.pay({to: 'b'}); await tools.crash()"
    assert await bank.was_killed(tmp_path, code=code)
    await forge(await engine.session(tmp_path, id="s"), tmp_path / "s.jsonl.runs" / "run.jsonl", b"'b'", b"'z'")
    session = await engine.session(tmp_path, id="s")
    for result in (await engine.replay("run", session=session), await engine.resume("run", session=session)):
        assert result.error.kind == "aborted"
        assert 'at call run/2: the journal has tools.pay({"to":"b"}), but' in result.error.message
    assert bank.marks(tmp_path) == ["a", "b", "crash"]
    assert len(await engine.unfinished(session)) == 1


@pytest.fixture
def other_build(tmp_path):
    """The environment of a host whose guest has another prelude, and so uses other fuel."""
    prelude = shutil.copytree(GUEST / "prelude", tmp_path / "build" / "prelude")
    with (prelude / "main.js").open("a") as main:
        main.write("JSON.stringify = (...given) => { for (let n = 0; n < 99; n++); return stringify(...given); };")
    package = shutil.copytree(Path(toolweave_sandbox.__file__).parent, tmp_path / "build" / "toolweave_sandbox")
    # In a process of its own, since one that has compiled wasm cannot fork to compile more.
    built = subprocess.check_output([sys.executable, "-c", BUILD, prelude], cwd=GUEST / "packaging")
    (package / "guest.wasm").write_bytes(built)
    return os.environ | {"PYTHONPATH": str(package.parent), "XDG_CACHE_HOME": str(tmp_path / "cache")}


@not_on_windows("compiler in these tests")
async def test_a_run_resumes_under_another_guest_build(engine, file_session, tmp_path, other_build):
    code = "for (const n of 'abc') await tools.pay({to: JSON.stringify([n, Math.random(), Date.now()])}); return 1"
    stopped = await engine.run(code, session=file_session, run_id="run", deps=tmp_path, limits=Limits(calls=2))
    journal = tmp_path / "s.jsonl.runs" / "run.jsonl"
    assert stopped.error.kind == "budget"
    host = await bank.start_host(tmp_path, env=other_build, limits={"calls": 3})
    printed, errors = await host.communicate()
    assert json.loads(printed or errors)["value"] == 1
    assert [json.loads(mark)[0] for mark in bank.marks(tmp_path)] == list("abc")
    assert len({line["guest"] for line in map(json.loads, journal.read_text().splitlines()) if "guest" in line}) == 2
    replayed = await engine.replay("run", session=file_session)
    assert replayed.value == 1
    assert replayed.usage.fuel < json.loads(printed)["usage"]["fuel"]
