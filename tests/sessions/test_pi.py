"""Each program opens the other's files. pi-history was written and read by Pi 1.10.0."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from npm import programs

HISTORY = Path(__file__).parent.parent / "formats" / "pi-history"


async def view_at(session, leaf):
    await session.branch(leaf)
    return {"leaf": leaf, "store": await session.store(), "context": await session.context()}


async def test_the_store_and_context_are_pis_at_every_entry(engine, tmp_path):
    session = await engine.session(shutil.copyfile(HISTORY / "branches.jsonl", tmp_path / "pi.jsonl"))
    expected = [json.loads(line) for line in (HISTORY / "branches.expected.jsonl").read_bytes().split(b"\n") if line]
    assert [view["leaf"] for view in expected] == [entry["id"] for entry in await session.entries()]
    for view in expected:
        assert await view_at(session, view["leaf"]) == view


@pytest.mark.slow
async def test_pi_reads_what_we_wrote_and_we_read_what_it_adds(engine, tmp_path):
    path = tmp_path / "ours.jsonl"
    session = await engine.session(path, principal={"user": "ann"})
    await session.set_prompt(sections={"rules": "Be brief."}, tools=await engine.definitions())
    question = await session.add_message({"role": "user", "content": "é😀\u2028?"})
    await engine.run('store("a", {n: [1.5, "\\u2028"]}); store("b", 2); await tools.note({text: ""})', session=session)
    answer = await session.add_message({"role": "assistant", "content": "Done", "provider": "p", "model": "m"})
    await engine.run('store("b", undefined); store("c", null)', session=session)
    await engine.run('store("lost", 1); throw 1', session=session)
    await session.edit(answer, "Finished")
    await session.set_prompt(sections={"rules": None, "tone": "Be kind."}, tools=[])
    await session.compact("So far", keep_from=answer, tokens_before=10)
    await session.edit(answer, None)
    await session.branch(question, summary="Another way was tried")
    await engine.run('store("d", 4)', session=session)
    await session.compact("All of it")
    ours = [await view_at(session, entry["id"]) for entry in await session.entries()]

    printed = subprocess.check_output([programs.node(), programs.FOLDER / "pi_session.js", path])
    assert json.loads(printed) == ours
    assert {"a": {"n": [1.5, "\u2028"]}, "c": None} in [view["store"] for view in ours]
    assert await (await engine.session(path, principal={"user": "ann"})).store() == {"d": 4, "by": "pi"}
