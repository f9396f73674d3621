"""What becomes of subagents at a pause, a crash or a correction, and of their sessions."""

import itertools
import json
import os
import signal
import subprocess
import sys

import pytest
from pydantic_ai.models.function import FunctionModel

from agent.scripted import MODEL, calls, says
from agent.subagents.scripted import delegating, subagent
from cli.conftest import cli as cli
from durable import bank
from npm import programs
from ports import wait_until
from toolweave import Decision, Engine, UsageError
from toolweave.agent import Agent

pytestmark = pytest.mark.filterwarnings("ignore:The price of function")


async def test_a_corrected_script_reuses_finished_ones(run, model, world):
    code = f"await {subagent('await tools.write({text: `a`})')}; await tools.subagent({{task: 'say b'}})"
    failed = await run(f"{code}; oops")
    asked = len(model.requests)
    again = await run(f"{code}; oops", reuse=failed.run_id)
    assert (await run(code, reuse=again.run_id)).ok
    assert (len(model.requests), world.written) == (asked, ["a"])


WRITE_A = "await tools.write({text: `a`})"
FIRST, REWORDED = (f"await {subagent(WRITE_A + words)};" for words in ("", " // Please"))


@pytest.mark.parametrize(
    ("corrections", "writes"),
    [
        ([REWORDED], 1),
        ([WRITE_A], 1),
        (["", FIRST, REWORDED, FIRST], 1),
        ([FIRST + WRITE_A], 2),
        ([FIRST, FIRST + REWORDED], 2),
    ],
)
async def test_each_write_of_a_finished_one_is_reused_once(run, world, corrections, writes):
    result = await run(FIRST)
    for code in corrections:
        result = await run(f"{code}; return 1", reuse=result.run_id)
    assert result.ok and world.written == ["a"] * writes


async def test_the_writes_of_a_reused_one_stay_used_after_a_pause(engine, session, model, world):
    view = Agent(engine, session, model=model.model, subagents=True).engine
    first = await view.run(FIRST, session=session)
    paused = await view.run(
        f'{FIRST} await tools.guarded({{text: "b"}}); {WRITE_A}', session=session, reuse=first.run_id
    )
    await view.resume(paused.run_id, session=session, decisions={paused.pending[0].id: Decision("approve")})
    assert world.written == ["a", "b", "a"]


async def test_only_its_writes_are_said_to_stand(run):
    first = await run(f'{FIRST} await tools.subagent({{task: "say b"}})')
    assert (await run("return 1", reuse=first.run_id)).text.endswith("which stand: 1")


async def test_it_does_not_go_on_without_the_model_that_it_names(engine, session, model, run, world):
    code = delegating('await tools.guarded({text: "a"})').replace('{"task"', '{model: "function:scripted", "task"')
    paused = await run(code)
    decisions = {paused.pending[0].id: Decision("approve")}
    other = Agent(engine, session, model=FunctionModel(stream_function=model.answer), subagents=True)
    with pytest.raises(UsageError, match="a model that is not granted now"):
        await other.engine.resume(paused.run_id, session=session, decisions=decisions)
    for _ in range(2):
        assert "are recorded" in (await engine.resume(paused.run_id, session=session, decisions=decisions)).text
    with pytest.raises(UsageError, match="Continue its agent"):
        await engine.resume(paused.run_id, session=session)
    assert (await run(code, run_id=paused.run_id)).ok and world.written == ["a"]


@pytest.mark.parametrize("resumer", ["engine", "agent.engine"])
async def test_it_pauses_and_goes_on(place, world, model, under, resumer):
    scripts = 'store("n", 1); await tools.write({text: "a"})', 'return [await tools.guarded({text: "b"}), load("n")]'
    code = f"return tools.subagent({{task: {json.dumps('run ' + '@'.join(scripts))}.replace('@', ' th' + 'en '), "
    async with under('[[rule]]\ntools = "guarded"\naction = "ask"') as engine:
        session = await engine.session(place[0], id=place[1])
        agent = Agent(engine, session, model=model.model, subagents=True)
        paused = (await agent.run(f"run {code} tools: ['*']}})")).paused
        assert ([call.tool for call in paused.pending], world.written) == (["guarded"], ["a"])
        assert [one.call.id for one in await engine.waiting(place[0]) if one.session_id == place[1]]
        if resumer == "engine":
            with pytest.raises(UsageError, match="does not wait"):
                await engine.resume(paused.run_id, session=session, decisions={"other": Decision("approve")})
        decisions = {paused.pending[0].id: Decision("approve")}
        decider = engine if resumer == "engine" else agent.engine
        assert not (await decider.resume(paused.run_id, session=session, decisions=decisions)).pending
        result = await Agent(engine, session, model=model.model, subagents=True).run()
        assert '["written",1]' in result.text and world.written == ["a", "b"] and len(model.requests) == 5
        assert (await engine.replay(paused.run_id, session=session)).ok
        assert [one.id for one in await engine.sessions(place[0], limit=None)].count(place[1]) == 1


async def test_their_sessions_expire_with_their_run(run, tmp_path):
    await run('await tools.subagent({task: "say a"})')
    assert len(list(tmp_path.glob("chat.jsonl.runs/*"))) == 2
    async with Engine(retain=1e-9) as engine:
        await engine.session(tmp_path / "chat.jsonl")
    assert not list(tmp_path.glob("chat.jsonl.runs/*"))


@pytest.mark.slow
async def test_pi_opens_its_session(engine, run, tmp_path):
    await run(delegating('store("n", 1)', 'return load("n")'))
    (file,) = tmp_path.glob("chat.jsonl.runs/subagent.*")
    context = await (await engine.session(file)).context()
    last = json.loads(subprocess.check_output([programs.node(), programs.FOLDER / "pi_session.js", file]))[-1]
    assert (last["context"], last["store"]) == (context, {"n": 1}) and len(context) == 7


TOOLS = """
import time
from pathlib import Path
from toolweave import tool

@tool
def append(text: str) -> None:
    with open("ledger", "a") as ledger:
        print(text, file=ledger)

@tool(read_only=True)
def wait(n: int) -> None:
    while n >= 20 and Path("hold").exists():
        Path(f"waiting{n}").touch()
        time.sleep(0.02)
"""


@pytest.mark.slow
def test_after_a_kill_no_finished_one_is_asked_again_and_the_others_go_on(cli, service, tmp_path):
    def answer(body):
        said = [message for message in body["messages"] if message["role"] != "system"]
        if said[-1]["role"] == "tool":
            return says(said[-1]["content"].split("\n")[1])(body)
        if (task := said[0]["content"]) == "Go":
            each = "tools.subagent({task: `${n}`, tools: ['append', 'wait']})"
            return calls(f"return (await Promise.all(Array.from({{length: 50}}, (_, n) => {each}))).join()")(body)
        return calls(f'await tools.append({{text: "{task}"}}); await tools.wait({{n: {task}}}); return {task}')(body)

    service.will_answer(answer)
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "hold").touch()
    options = ["--tools", "tools.py", "--subagents", "--model", MODEL, "--session", "chat.jsonl"]
    with subprocess.Popen([sys.executable, "-m", "toolweave", "agent", "Go", *options], cwd=tmp_path) as process:
        wait_until(lambda: len(list(tmp_path.glob("waiting*"))) == 4, 60)
        os.kill(process.pid, signal.SIGKILL)
    (tmp_path / "hold").unlink()
    done = cli("agent", "--continue", *options)
    assert done.stdout == ",".join(map(str, range(50))) + "\n", done.stderr
    assert sorted(map(int, (tmp_path / "ledger").read_text().split())) == list(range(50))
    assert len(service.seen) == 2 + 50 * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torn line")
@pytest.mark.parametrize("share", [0.5, 1])
async def test_a_kill_at_any_write_to_disk_repeats_no_payment_and_one_request_at_most(tmp_path, share):
    task = 'await tools.pay({to: `lucky ${Math.random()}`}); store("first", 6); file("a.txt", "A")'
    code = f'return tools.subagent({{task: {json.dumps(task)}, tools: ["*"]}})'
    for number in itertools.count(1):
        (folder := tmp_path / str(number)).mkdir()
        if not await bank.was_killed(str(folder), code=code, die_at=[number, share], subagents=True):
            break
        async with Engine(tools=bank.TOOLS) as plain:
            session = await plain.session(folder, id="s")
            engine = bank.with_subagents(plain, session, folder)
            result = await engine.run(code, session=session, run_id="run", deps=folder)
            while result.pending:
                (call,) = result.pending
                is_paid = call.arguments["to"] in bank.marks(folder)
                decision = Decision("resolve", value="paid later") if is_paid else Decision("retry")
                result = await engine.resume("run", session=session, decisions={call.id: decision}, deps=folder)
            assert result.value.endswith('[6,"paid later"]') and [item.name for item in result.output] == ["a.txt"]
            assert (await engine.replay("run", session=session)).ok and not await engine.unfinished(session)
        assert len(bank.marks(folder)) == 2 and len((folder / "requests").read_text().split()) in (3, 4)
    assert number > 20
