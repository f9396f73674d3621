"""The limits and caps that bound what subagents spend."""

import asyncio

import pytest

from agent.subagents.scripted import FIFTY, delegating
from toolweave import Decision, Limits
from toolweave.agent import Agent, ChatModel
from toolweave.models import Price

pytestmark = pytest.mark.filterwarnings("ignore:The price of function")


THEN_FIFTY = f'await tools.subagent({{task: "say a"}}); await tools.guarded({{text: "a"}}); {FIFTY}'


@pytest.mark.parametrize("limit", ["cost", "session_cost", "tokens"])
async def test_a_limit_stops_them_and_a_higher_one_asks_none_again(engine, session, model, limit):
    paid = ChatModel(model.model, price=Price(input=1000))
    agent = Agent(engine, session, model=paid, subagents=True)
    result = await agent.engine.run(FIFTY, session=session, limits=Limits(**{limit: 1000 if limit == "tokens" else 1}))
    assert f"`{limit}` limit" in result.error.message and 4 < len(model.asked) < 30
    assert limit == "tokens" or 0.5 < result.usage.cost <= 1
    assert '"reuse"' in result.text and "document" not in result.text
    raised = Limits(**{limit: 1_000_000})
    result = await agent.engine.resume(result.run_id, session=session, limits=raised)
    assert len(result.value) == 50 and sorted(model.asked) == sorted(f"say document {n}" for n in range(50))


async def test_the_agents_own_limits_count_its_subagents(engine, session, model):
    paid = ChatModel(model.model, price=Price(input=1000))
    result = await Agent(engine, session, model=paid, subagents=True, max_cost=1).run(f"run {FIFTY}")
    assert 0.5 < result.cost < 1.3 and 4 < len(model.asked) < 30
    model.asked.clear()
    result = await Agent(engine, await engine.session(), model=paid, subagents=True, max_tokens=900).run(f"run {FIFTY}")
    assert result.input_tokens <= 1100 and 4 < len(model.asked) < 30


async def test_a_request_counts_its_tokens_before_it_is_sent(run, model, world):
    call = 'tools.subagent({task: "say " + "word ".repeat(6000)})'
    assert "`tokens` limit" in (await run(f"await {call}", limits=Limits(tokens=1000))).text and not model.requests
    model.may_answer.clear()
    # The script ends while the request is under way.
    running = asyncio.Task(run(f"await Promise.race([{call}, tools.wait()])"))
    await model.until_working(1)
    world.may_go.set()
    result = await running
    assert (result.calls[0].status, result.usage.input_tokens > 10_000) == ("cancelled", True)


async def test_estimates_that_fill_the_limit_only_make_the_others_wait(run, model):
    paid = ChatModel(model.model, price=Price(input=15, output=75))
    result = await run(FIFTY, subagents=paid, limits=Limits(cost=0.25))
    assert result.ok and result.usage.cost < 0.1 and model.most_working <= 3


async def test_no_estimate_is_missed_while_it_is_being_charged(run, model):
    paid = ChatModel(model.model, price=Price(output=1000))
    code = f"await Promise.all(Array.from({{length: 8}}, () => {{{delegating('1', '2', '3')}}}))"
    assert (await run(code, subagents=paid, limits=Limits(cost=1.9))).ok


async def test_a_continued_run_is_held_to_the_new_agents_limit(engine, session, model):
    paused = (await Agent(engine, session, model=model.model, subagents=True).run(f"run {THEN_FIFTY}")).paused
    await engine.resume(paused.run_id, session=session, decisions={paused.pending[0].id: Decision("approve")})
    result = await Agent(engine, session, model=model.model, subagents=True, max_tokens=900).run()
    assert result.input_tokens <= 1100 and 1 < len(model.asked) < 30


async def test_what_a_paused_run_spent_does_not_stop_a_new_prompt(engine, session, model):
    paid = ChatModel(model.model, price=Price(input=1000))
    paused = (await Agent(engine, session, model=paid, subagents=True).run(f"run {THEN_FIFTY}")).paused
    result = await Agent(engine, session, model=paid, subagents=True, max_cost=paused.usage.cost / 2).run("Never mind")
    assert result.turns == 1 and result.cost > paused.usage.cost


async def test_caps_are_shared(under, run, world, model):
    policy = """
        [[rule]]\ntools = "write"\nmax_calls = 2\naction = "allow"
        [[rule]]\ntools = "subagent"\nmax_cost = 1\naction = "allow"
    """
    async with under(policy) as engine:
        twice = 'await tools.write({text: "b"}); await tools.write({text: "c"})'
        result = await run(f'await tools.write({{text: "a"}}); {delegating(twice)}', on=engine)
        assert "denied" in result.value and world.written == ["a", "b"]
        result = await run(FIFTY, on=engine, subagents=ChatModel(model.model, price=Price(input=1000)))
    assert "denied by the policy" in result.error.message and result.usage.cost <= 1
