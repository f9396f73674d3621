"""When subagents get to work: their queue, and their turns at the workspace."""

import asyncio
import json
from pathlib import Path

import pytest

from agent.subagents.scripted import FIFTY, delegating, subagent
from ports import wait_until
from toolweave import Decision, Engine, Hooks, Limits, Policy, tool
from toolweave.agent import Agent

pytestmark = pytest.mark.filterwarnings("ignore:The price of function")


async def test_fifty_start_in_order_and_four_work_at_once(engine, session, model):
    events = []
    agent = Agent(engine, session, model=model.model, subagents=True, on_event=events.append)
    model.may_answer.clear()
    running = asyncio.Task(agent.run(f"run {FIFTY}"))
    await model.until_working(4)
    model.may_answer.set()
    assert json.loads((await running).text.split("\n")[1]) == [f"document {n}" for n in range(50)]
    assert (model.asked, model.most_working) == ([f"say document {n}" for n in range(50)], 4)
    began = [event for event in events if event["type"] == "subagent"]
    header = json.loads(Path(began[7]["session"]).read_text().split("\n")[0])
    assert len(began) == 50 and header["parentCall"] == {"runId": began[7]["run_id"], "callId": began[7]["call_id"]}
    assert header["parentSession"].endswith("chat.jsonl")


async def test_the_order_holds_across_the_engine_and_other_calls_do_not_queue(engine, model, run, world):
    model.may_answer.clear()
    first = asyncio.Task(run(f'const all = (async () => {{{FIFTY}}})(); await tools.write({{text: "a"}}); await all'))
    await asyncio.to_thread(wait_until, lambda: model.working == 4 and world.written)
    queued = asyncio.Event()
    other = await engine.session()
    second = asyncio.Task(run('await tools.subagent({task: "say b"})', within=other, progress=lambda _: queued.set()))
    await queued.wait()
    model.may_answer.set()
    assert (await first).ok and (await second).ok
    assert "say b" in model.asked[-4:] and model.most_working == 4


async def test_scripts_that_hold_every_worker_do_not_stop_direct_calls(world, model):
    async with Engine(tools=world.tools, max_workers=1) as plain:
        engine = Agent(plain, await plain.session(), model=model.model, subagents=True).engine
        script = asyncio.Task(engine.run('await tools.wait(); await tools.subagent({task: "say a"})'))
        await world.is_waiting.wait()
        direct = [asyncio.Task(engine.call("subagent", {"task": "run 1", "tools": ["write"]})) for _ in range(4)]
        await asyncio.to_thread(wait_until, lambda: len(model.requests) >= 4)
        world.may_go.set()
        assert all(result.ok for result in await asyncio.wait_for(asyncio.gather(script, *direct), 60))


ADD = 'await tools.write({path: "n", content: `${+await tools.read({path: "n"}) + 1}`})'
ADDING, RISKY = subagent(ADD), subagent(f"{ADD} // risky")


@pytest.fixture
def counter(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "n").write_text("0")
    return folder / "n"


@pytest.mark.parametrize(
    ("code", "total"),
    [
        (f"await Promise.all([{RISKY}, {ADDING}])", "2"),
        (f"const first = tools.add(); await tools.wait(); await Promise.all([first, {ADDING}])", "2"),
        # These take all the slots that the paused one's script could have.
        ("await Promise.all([...Array.from({length: 33}, () => tools.risky()), tools.add()])", "34"),
        # The first cannot go on, and must not be waited for.
        (f"const first = tools.refused(); await tools.wait(); await Promise.allSettled([first, {ADDING}])", "1"),
        (f"await Promise.allSettled([{subagent(ADD, tools=['read', 'write', 'gone'])}, {ADDING}])", "1"),
    ],
)
async def test_a_paused_writer_goes_first_in_whatever_order_calls_come(
    model, session, world, counter, tmp_path, code, total
):
    (scripts := tmp_path / "scripts").mkdir()
    for name, call in {"add": ADDING, "refused": ADDING, "risky": RISKY}.items():
        (scripts / f"{name}.js").write_text(f'// @tool: {{"tools": ["subagent", "read", "write"]}}\nawait {call}')
    rules = [{"tools": "write"}, {"tools": "subagent", "when": 'args.task.contains("risky")'}]
    policy = Policy(rules=[rule | {"action": "ask"} for rule in rules])
    tools = [tool(world.wait, read_only=True), tool(world.wait, name="gone")]

    def let_go(progress):
        if progress.call.tool == "read":
            world.may_go.set()

    def refuse(call):
        assert call.tool.name != "refused"

    async with Engine(tools=tools, workspace=counter.parent, scripts=scripts, policy=policy) as plain:
        engine = Agent(plain, session, model=model.model, subagents=True).engine
        result = await engine.run(code, session=session, progress=let_go)
    async with Engine(
        tools=tools[:1], workspace=counter.parent, scripts=scripts, hooks=Hooks(before_call=refuse)
    ) as plain:
        engine = Agent(plain, session, model=model.model, subagents=True).engine
        while result.pending:
            decisions = {call.id: Decision("approve") for call in result.pending}
            result = await engine.resume(result.run_id, session=session, decisions=decisions, limits=Limits(timeout=60))
    assert (result.status, counter.read_text()) == ("completed", total)


async def test_a_held_writer_that_is_given_up_holds_up_no_other(model, session, world, counter, tmp_path):
    held = subagent("await tools.guarded({text: `a`})")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/quick.js").write_text(
        f'// @tool: {{"tools": ["*"]}}\nawait Promise.race([{held}, tools.wait()])'
    )
    tools, shown = [tool(world.write, name="guarded"), tool(world.wait, read_only=True)], []

    async def let_go(call):
        if call.tool.name == "guarded":
            asyncio.get_running_loop().call_later(0.2, world.may_go.set)

    options = {"policy": Policy(rules=[{"tools": "guarded", "action": "ask"}]), "hooks": Hooks(before_call=let_go)}
    async with Engine(tools=tools, workspace=counter.parent, scripts=tmp_path / "scripts", **options) as plain:
        engine = Agent(plain, session, model=model.model, subagents=True).engine
        code = f'text("once"); await tools.quick(); await {ADDING}'
        result = await engine.run(code, session=session, on_output=shown.append)
        assert (result.status, counter.read_text(), len(shown), world.written) == ("completed", "1", 1, [])
        assert (await engine.replay(result.run_id, session=session)).ok


async def test_a_writer_keeps_its_turn_while_the_run_is_paused(model, session, counter, tmp_path):
    (policy := tmp_path / "ask.toml").write_text('[[rule]]\ntools = "write"\naction = "ask"')
    async with Engine(workspace=counter.parent, policy=Policy.load(policy)) as plain:
        engine = Agent(plain, session, model=model.model, subagents=True).engine
        result = await engine.run(f"await Promise.all([1, 2, 3].map(() => {ADDING}))", session=session)
        while result.pending:
            (call,) = result.pending
            assert "- subagent" not in result.text
            result = await engine.resume(result.run_id, session=session, decisions={call.id: Decision("approve")})
    assert (result.ok, counter.read_text()) == (True, "3")


async def test_its_approvals_reach_the_approver_and_those_that_wait_hold_up_no_other(under, run, world, model):
    asked, may_approve = [], asyncio.Event()

    async def approver(request):
        asked.extend(request.calls)
        await may_approve.wait()
        return Decision("approve")

    def each(count):
        task = "`run await tools.guarded({text: '${n}'})`"
        return f"...Array.from({{length: {count}}}, (_, n) => tools.subagent({{task: {task}, tools: ['guarded']}}))"

    async with under('[[rule]]\ntools = "guarded"\naction = "ask"', approver=approver) as engine:
        code = f'await Promise.all([{each(7)}, tools.subagent({{task: "say a"}}), {each(3)}])'
        running = asyncio.Task(run(code, on=engine))
        # Eight are admitted: seven that wait, and one in the place of the reader.
        await asyncio.to_thread(wait_until, lambda: len(model.requests) == 9)
        await asyncio.sleep(0.3)
        assert (len(model.requests), model.asked, world.written) == (9, ["say a"], [])
        may_approve.set()
        assert (await running).ok
    assert len(asked) == len(world.written) == 10


async def test_those_that_may_write_to_the_workspace_take_turns(run, model, counter):
    add = 'store("n", +await tools.read({path: "n"}))', 'await tools.write({path: "n", content: `${load("n") + 1}`})'
    code = f"await Promise.all([1, 2, 3, 4, 5, 6].map(() => {{{delegating(*add, tools=['read', 'write'])}}}))"
    async with Engine(workspace=counter.parent) as engine:
        assert (await run(code, on=engine)).ok
    assert counter.read_text() == "6"


async def test_cancelling_the_parent_ends_them_and_frees_their_places(engine, session, model, run):
    model.may_answer.clear()
    agent = Agent(engine, session, model=model.model, subagents=True)
    running = asyncio.Task(agent.run(f"run {FIFTY}"))
    await model.until_working(4)
    agent.abort()
    assert (await running).status == "aborted"
    await model.until_working(0)
    assert (await run(FIFTY, limits=Limits(timeout=0.5))).error.kind == "timeout"
    await model.until_working(0)
    model.asked.clear()
    running = asyncio.Task(run(FIFTY))
    await model.until_working(4)
    model.may_answer.set()
    assert len((await running).value) == len(model.asked) == 50 and model.most_working == 4
