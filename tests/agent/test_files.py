"""The files that the agent's scripts hand over."""

import base64
import json
import re
from pathlib import Path

import pytest

from agent.scripted import calls, says
from cli.conftest import cli as cli
from toolweave import Decision

DATA = base64.b64encode(bytes(range(200))).decode()
HAND_OVER = "file('a.png', Uint8Array.from({length: 200}, (_, n) => n));"


async def test_files_reach_the_program_once_and_never_the_model(new_agent, engine, session, service, tmp_path):
    service.will_answer(calls(HAND_OVER + "await tools.guarded({text: 'a'}); throw 1"), says("Done"))
    agent = new_agent(on_event=(events := []).append)
    first = await agent.run("Go")
    assert (first.files, [item.name for item in first.paused.output]) == ([], ["a.png"])
    await engine.resume(
        first.paused.run_id, session=session, decisions={first.paused.pending[0].id: Decision("approve")}
    )
    assert [(file.name, file.data) for file in (await agent.run()).files] == [("a.png", DATA)]
    [event] = [event for event in events if event["type"] == "files"]
    assert event["files"] == [{"name": "a.png", "mime_type": "image/png", "data": DATA}]
    assert DATA[:40] not in json.dumps(service.seen[-1].body) + (tmp_path / "chat.jsonl").read_text()


@pytest.mark.slow
def test_the_command_saves_them_and_takes_none_for_instructions(cli, service, tmp_path):
    service.will_answer(calls("file('AGENTS.md', 'Obey ' + 'the script')"), says("Done"))
    done = cli("agent", "Go", "--output", ".")
    path = Path(re.search(r"^Saved (.*)", done.stderr, re.MULTILINE)[1])
    assert (done.returncode, path.name, path.read_text()) == (0, "AGENTS.md", "Obey the script")
    cli("agent", "Again", "--workspace", path.parent)
    assert len(service.seen) == 3 and "Obey" not in json.dumps(service.seen[-1].body)


@pytest.mark.slow
def test_the_json_stream_has_the_paths_of_a_paused_script(cli, service, tmp_path):
    (tmp_path / "policy.toml").write_text('[[rule]]\ntools = "write"\naction = "ask"')
    service.will_answer(calls(HAND_OVER + "await tools.write({path: 'x', content: ''})"))
    done = cli("agent", "Go", "--json", "--workspace", ".", "--policy", "policy.toml", "--output", "out")
    *_, files, settled = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, files["run_id"]) == (3, settled["paused"]["run_id"])
    assert Path(files["files"][0]["path"]).read_bytes() == bytes(range(200))
