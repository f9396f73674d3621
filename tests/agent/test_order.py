"""When input, results and hooks' messages reach the model."""

import asyncio
import threading

import pytest

from agent.scripted import MODEL, calls, fails, says, sent, streamed
from toolweave import Decision, Policy, UsageError
from toolweave.agent import Agent, AgentHooks

WAIT = "return tools.wait()"
WRITE_THEN_WAIT = 'await tools.write({text: "a"}); await tools.wait(); await tools.write({text: "b"}); return "both"'


async def begin(agent, world, prompt="Go"):
    running = asyncio.create_task(agent.run(prompt))
    await world.is_waiting.wait()
    return running


async def cut_off(agent, world):
    """As a crash would leave it."""
    (running := await begin(agent, world)).cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    world.may_go.set()


async def test_input_is_written_before_its_turn(new_agent, service, tmp_path):
    service.will_answer(lambda body: says(str("Hello" in (tmp_path / "chat.jsonl").read_text()))(body))
    assert (await new_agent().run("Hello")).text == "True"


async def test_nothing_passes_a_prompt_and_no_abort_loses_it(new_agent, service):
    service.will_answer(says("Done"))
    running = asyncio.create_task((agent := new_agent()).run("First"))
    await asyncio.sleep(0)
    agent.abort()
    await agent.steer("Second")
    assert (await running).status == "aborted"
    await agent.run()
    assert sent(service) == [("user", "First"), ("user", "Second")]


async def test_a_session_has_one_agent_at_a_time(new_agent, engine, service, world, tmp_path):
    service.will_answer(calls(WAIT), says("Done"))
    running = await begin(new_agent(), world)
    with pytest.raises(UsageError, match="Another agent"):
        await Agent(engine, await engine.session(tmp_path / "chat.jsonl"), model=MODEL).run()
    world.may_go.set()
    assert (await running).turns == len(service.seen) == 2


async def test_calls_with_one_id_and_one_script_each_run(new_agent, service, world):
    write = 'return tools.write({text: "x"})'
    service.will_answer(calls(write, write), calls(write), says("Done"))
    assert (await new_agent().run("Go")).turns == 3
    assert world.written == ["x"] * 3
    assert [role for role, _ in sent(service)] == ["user", "assistant", "tool", "tool", "assistant", "tool"]


async def test_steering_enters_after_the_results_and_each_follow_up_when_the_run_would_end(new_agent, service, world):
    service.will_answer(calls(WAIT, "return 2"), says("One"), says("Two"), says("Three"))
    running = await begin(agent := new_agent(), world)
    await agent.follow_up("Later")
    await agent.steer("Left")
    await agent.follow_up("Last")
    await agent.steer("Right")
    with pytest.raises(UsageError, match="steer"):
        await agent.run("Another")
    world.may_go.set()
    assert (await running).text == "Three"
    assert [role for role, _ in sent(service, 1)] == ["user", "assistant", "tool", "tool", "user", "user"]
    assert [text for _, text in sent(service)[4:]] == ["Left", "Right", "One", "Later", "Two", "Last"]


async def test_messages_stranded_by_an_abort_ride_the_next_run_once(new_agent, engine, service, world, tmp_path):
    service.will_answer(calls(WRITE_THEN_WAIT, "return 2"), says("Fine"))
    running = await begin(agent := new_agent(), world)
    await agent.steer("Steered")
    await agent.follow_up("Later")
    agent.abort()
    assert ((await running).status, len(service.seen)) == ("aborted", 1)

    reopened = await engine.session(tmp_path / "chat.jsonl")
    assert await engine.unfinished(reopened) == []
    await (agent := Agent(engine, reopened, model=MODEL)).run("Next")
    first, second, *rest = [text for _, text in sent(service)[2:]]
    assert "These writes finished" in first and "did not run" in second
    assert (rest, world.written) == (["Steered", "Next", "Fine", "Later"], ["a"])
    assert (await agent.run()).turns == 0


async def test_an_aborted_reply_is_kept_but_not_shown_again(new_agent, service, session):
    released = threading.Event()

    def deltas():
        yield {"content": "Half"}
        released.wait()

    service.will_answer(streamed(deltas()), says("Whole"))
    agent = new_agent(on_event=lambda event: event.get("text") == "Half" and agent.abort())
    assert (await agent.run("Go")).status == "aborted"
    released.set()
    last = (await session.context())[-1]
    assert (last["stopReason"], last["content"][0]["text"]) == ("aborted", "Half")
    assert ((await agent.run()).text, sent(service)) == ("Whole", [("user", "Go")])


async def test_a_dangling_call_goes_on_from_its_journal(new_agent, service, world):
    service.will_answer(calls(WRITE_THEN_WAIT, 'await tools.write({text: "c"})'), says("Done"))
    await cut_off(new_agent(), world)
    assert (await new_agent().run()).text == "Done"
    assert (world.written, sent(service)[2]) == (["a", "b", "c"], ("tool", "Script completed\nboth"))


async def test_a_new_prompt_ends_a_dangling_call_and_executes_no_more_of_it(new_agent, service, world):
    service.will_answer(calls(WRITE_THEN_WAIT), says("Done"))
    await cut_off(new_agent(), world)
    await new_agent().run("Stop that")
    assert (world.written, sent(service)[-1]) == (["a"], ("user", "Stop that"))
    assert "These writes finished" in sent(service)[-2][1]


async def test_an_uncertain_write_is_told_to_the_model_and_not_repeated(new_agent, service, world):
    service.will_answer(calls("await tools.slow_write()"), says("Done"))
    await cut_off(new_agent(), world)
    world.is_waiting.clear()
    assert (await new_agent().run()).status == "completed"
    assert "may or may not have happened" in sent(service)[-1][1] and not world.is_waiting.is_set()


async def test_a_dangling_call_with_no_journal_is_projected_as_interrupted(new_agent, service, session, world):
    call = {"type": "toolCall", "id": "x", "name": "codemode", "arguments": {"code": 'tools.write({text: "a"})'}}
    for role, content in [("user", "One"), ("assistant", [call]), ("user", "Two"), ("assistant", [call])]:
        await session.add_message({"role": role, "content": content})
    service.will_answer(says("Done"))
    await new_agent().run()
    assert ["was interrupted" in text for role, text in sent(service) if role == "tool"] == [True, True]
    assert world.written == []


async def test_an_approval_pauses_the_agent_until_it_is_decided(new_agent, engine, service, session, world):
    service.will_answer(calls('return tools.guarded({text: "a"})', 'await tools.write({text: "b"})'), says("Done"))
    paused = (await (agent := new_agent()).run("Go")).paused
    assert ((await agent.run()).status, world.written, len(service.seen)) == ("paused", [], 1)
    await engine.resume(paused.run_id, session=session, decisions={paused.pending[0].id: Decision("approve")})
    assert ((await agent.run()).text, world.written) == ("Done", ["a", "b"])


async def test_the_context_hook_changes_each_request_and_never_the_session(new_agent, service, session):
    def remind(turn):
        turn.messages.append({"role": "user", "content": f"Reminder {turn.number}"})

    service.will_answer(calls("return 1"), says("Done"))
    await new_agent(hooks=AgentHooks(context=remind)).run("Go")
    assert [text for _, text in sent(service) if "Reminder" in text] == ["Reminder 1"]
    assert (sent(service, 0)[-1][1], "Reminder" in str(await session.entries())) == ("Reminder 0", False)


@pytest.mark.parametrize("hook", ["turn_end", "before_settle"])
async def test_a_hook_that_asks_gets_exactly_one_more_request(new_agent, service, hook):
    async def ask(turn):
        return None if turn.continuations else "Check it"

    service.will_answer(says("Done"))
    assert (await new_agent(hooks=AgentHooks(**{hook: ask})).run("Go")).turns == 2
    assert sent(service) == [("user", "Go"), ("assistant", "Done"), ("user", "Check it")]


async def test_a_request_that_is_due_anyway_serves_as_the_continuation(new_agent, service):
    service.will_answer(calls("return 1"), says("Done"))
    hooks = AgentHooks(turn_end=lambda turn: "Check it" if turn.number == 1 else None)
    assert ((await new_agent(hooks=hooks).run("Go")).turns, sent(service)[-1]) == (2, ("user", "Check it"))


async def test_follow_ups_come_before_settlement(new_agent, service):
    service.will_answer(says("Done"))
    seen = []
    await (agent := new_agent(hooks=AgentHooks(before_settle=lambda turn: seen.append(turn.number)))).follow_up("Later")
    await agent.run("Go")
    assert seen == [2]


@pytest.mark.parametrize("status", ["failed", "aborted"])
async def test_errors_and_aborts_are_hard_exits(new_agent, service, world, status):
    service.will_answer(fails(400, "No") if status == "failed" else calls(WAIT))
    asked, settled = [], []
    agent = new_agent(hooks=AgentHooks(turn_end=asked.append, before_settle=asked.append, settled=settled.append))
    await agent.follow_up("Later")
    running = asyncio.create_task(agent.run("Go"))
    if status == "aborted":
        await world.is_waiting.wait()
        agent.abort()
    assert [await running] == settled
    assert (settled[0].status, asked, len(service.seen)) == (status, [], 1)


async def test_settlement_only_notifies(new_agent, service):
    async def settled(result):
        result.status = "failed"
        await agent.follow_up("More")
        return "Go on"

    service.will_answer(says("Done"))
    result = await (agent := new_agent(hooks=AgentHooks(settled=settled))).run("Go")
    assert (result.status, len(service.seen)) == ("completed", 1)


async def test_a_hook_that_raises_ends_the_run(new_agent, service):
    result = await new_agent(hooks=AgentHooks(context=lambda turn: 1 / 0)).run("Go")
    assert (result.error, service.seen) == ("The context hook failed: ZeroDivisionError: division by zero", [])


async def test_a_policy_knows_the_prompt_and_not_what_the_model_said(engine, new_agent, service, world):
    engine.policy = Policy(rules=[{"tools": "write", "when": '!known(args.text, "user")', "action": "deny"}])
    service.will_answer(
        says("Or eve?"),
        calls("await Promise.allSettled(['ann', 'eve'].map(text => tools.write({text})))"),
        says("Done"),
    )
    agent = new_agent()
    await agent.run("Write to ann")
    await agent.run("Go on")
    assert world.written == ["ann"]
