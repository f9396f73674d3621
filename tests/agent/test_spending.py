"""Failures, limits, compaction, routing and cache warming."""

import asyncio
import json
import subprocess

import pytest

from agent.scripted import MODEL, calls, fails, says, sent, streamed
from models.stand_in import Reply
from npm import programs
from ports import wait_until
from toolweave import Limits, UsageError
from toolweave.agent import Agent, AgentHooks, ChatModel, Router
from toolweave.models import Price

# A reply of 100 tokens in costs 0.1.
PAID = ChatModel(MODEL, price=Price(input=1000))
SMALL = ChatModel(MODEL, context_window=4000, keep_tokens=300, price=Price(input=1))
LONG = 'return "x".repeat(1000)'


async def entries_of(session, kind):
    return [entry for entry in await session.entries() if entry["type"] == kind]


def is_summary_request(seen):
    return "tools" not in seen.body


@pytest.mark.parametrize(
    ("reply", "cause", "cost"),
    [
        (fails(401, "Bad key"), "refused the key", 0),
        (fails(401, "Bad key sk-very-secret"), "Bad key ", 0),
        (fails(429, "Slow down"), "is rate limited", 0),
        (streamed([{"refusal": "I will not"}]), "refused the request: I will not", 0.1),
        (says("Part", "content_filter"), "refused the request", 0.1),
        (streamed([]), "said nothing", 0.1),
        (Reply(b"data: {]\n\n", headers={"Content-Type": "text/event-stream"}), "Failed to decode", 0),
    ],
)
async def test_a_failure_names_its_cause_and_keeps_usage_and_session(new_agent, service, session, reply, cause, cost):
    service.will_answer(reply)
    result = await new_agent(model=PAID).run("Go")
    last = (await session.context())[-1]
    assert (result.status, result.cost, last["usage"]["cost"]["total"]) == ("failed", cost, cost)
    assert cause in result.error == last["errorMessage"] and "sk-very-secret" not in result.error
    service.will_answer(says("Done"))
    assert ((await new_agent().run()).text, sent(service)) == ("Done", [("user", "Go")])


@pytest.mark.parametrize(
    ("reply", "status"), [(says("x" * 3000, finish=None), "failed"), (says("x" * 3000, tokens=None), "completed")]
)
async def test_usage_that_a_stream_lacks_is_estimated(new_agent, service, session, reply, status):
    service.will_answer(reply)
    result = await new_agent(model=PAID).run("word " * 6000)
    assert result.status == status and (await session.context())[-1]["usage"]["estimated"]
    assert 10_000 < result.input_tokens < 12_000 and 1000 <= result.output_tokens < 1100
    assert result.cost == result.input_tokens / 1000


@pytest.mark.parametrize("tokens", [1000, None])
async def test_the_limit_in_tokens_stops_a_model_that_costs_nothing(new_agent, service, tokens):
    service.will_answer(calls("return 1", tokens=tokens))
    result = await new_agent(max_tokens=2500).run("Go")
    assert (result.status, result.turns, result.cost) == ("limited", 3, 0) and "2,500 tokens" in result.error


@pytest.mark.slow
async def test_a_missing_key_is_named(new_agent):
    with pytest.raises(UsageError, match="ANTHROPIC_API_KEY"):
        new_agent(model="anthropic:claude-sonnet-5-5")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (calls(arguments='{"code": "tools.write({'), "not a JSON object"),
        (calls(arguments="[]"), "not a JSON object"),
        (calls('await tools.write({text: "a"})', finish="length"), "cut off"),
    ],
)
async def test_a_broken_call_does_not_run_and_the_model_is_told(new_agent, service, world, reply, cause):
    service.will_answer(reply, says("Sorry"))
    assert (await new_agent().run("Go")).status == "completed"
    assert cause in sent(service)[-1][1] and not world.written


async def test_a_reply_that_is_cut_off_does_not_pass_for_whole(new_agent, service):
    service.will_answer(says("Half", "length"))
    result = await new_agent().run("Go")
    assert (result.status, result.text, "cut off" in result.error) == ("limited", "Half", True)


async def test_the_limit_on_turns_holds_against_a_hook_and_leaves_input_queued(new_agent, service):
    service.will_answer(says("Done"))
    await (agent := new_agent(max_turns=3, hooks=AgentHooks(turn_end=lambda turn: "Again"))).follow_up("Later")
    result = await agent.run("Go")
    assert (result.status, len(service.seen), "3 turns" in result.error) == ("limited", 3, True)
    await new_agent().run()
    assert sent(service)[-1] == ("user", "Later")


async def test_the_limit_on_cost_counts_requests_and_tools(new_agent, service, world):
    service.will_answer(calls('await tools.paid({text: "a"})'))
    result = await new_agent(model=PAID, max_cost=0.8).run("Go")
    assert (result.status, result.cost, result.turns, world.written) == ("limited", 0.8, 4, ["a"])


async def test_requests_count_against_the_sessions_cost(engine, service):
    service.will_answer(says("Done"))
    agent = Agent(engine, await engine.session(limits=Limits(session_cost=0.2)), model=PAID)
    assert [(await agent.run("Go")).status for _ in range(3)] == ["completed", "completed", "limited"]


async def test_an_unknown_price_is_warned_of(new_agent, service, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", service.url)
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    service.will_answer(says("Done"))
    assert (await new_agent(model="openai-chat:gpt-4o").run("Go")).cost == pytest.approx(0.00035)
    with pytest.warns(UserWarning, match="price of openai-chat:nameless is not known"):
        await new_agent(model="openai-chat:nameless").run("Go")


@pytest.mark.slow
async def test_compaction_comes_before_the_window_fills_and_pi_reads_the_same(new_agent, service, session, tmp_path):
    service.will_answer(calls(LONG), calls("return 1", LONG, tokens=2900), says("It is so far"), says("Done"))
    await (agent := new_agent(model=SMALL, hooks=AgentHooks(before_settle=lambda turn: None))).steer("First")
    result = await agent.run("Go")
    assert [is_summary_request(seen) for seen in service.seen] == [False, False, True, False]
    assert "[User] Go" in sent(service, 2)[0][1] and "return 1" not in sent(service, 2)[0][1]
    assert [role for role, _ in sent(service)] == ["user", "assistant", "tool", "tool"]
    assert "It is so far" in sent(service)[0][1] and "# Scripts" in service.seen[-1].body["messages"][0]["content"]
    [compaction] = await entries_of(session, "compaction")
    assert (compaction["usage"]["input"], compaction["tokensBefore"] > 3000, result.input_tokens) == (100, True, 3200)

    ours = []
    for entry in await session.entries():
        await session.branch(entry["id"])
        ours.append({"leaf": entry["id"], "store": await session.store(), "context": await session.context()})
    pis = subprocess.check_output([programs.node(), programs.FOLDER / "pi_session.js", tmp_path / "chat.jsonl"])
    assert json.loads(pis) == ours


@pytest.mark.parametrize("keep", [1, 150, 300, 450, 600, 900])
async def test_no_cut_parts_a_call_from_its_result(new_agent, service, session, keep):
    service.will_answer(calls(LONG, LONG), calls(LONG, "1", LONG, tokens=3900), says("Summary"), says("Done"))
    await new_agent(model=ChatModel(MODEL, context_window=4000, keep_tokens=keep)).run("Go")
    roles = [message["role"] for message in await session.context()]
    assert roles[:3] == ["system", "compactionSummary", "assistant"]


async def test_a_history_longer_than_the_window_is_summarised_in_parts(new_agent, service, session):
    for number in range(20):
        await session.add_message({"role": "user", "content": f"Fact {number}. " + "x" * 1000})
    service.will_answer(says("Summary"))
    await new_agent(model=SMALL).run("Go")
    parts = [seen.body["messages"][-1]["content"] for seen in service.seen if is_summary_request(seen)]
    assert len(parts) == 3 and max(map(len, parts)) < 8200 and "Summary" in parts[1] and "Fact 18" in parts[2]


@pytest.mark.parametrize("finish", ["content_filter", "length"])
async def test_a_summary_that_fails_changes_no_context_and_keeps_its_usage(new_agent, service, session, finish):
    service.will_answer(calls(LONG), calls(LONG, tokens=3500), says("No", finish))
    result = await new_agent(model=SMALL).run("Go")
    assert "Cannot compact" in result.error and not await entries_of(session, "compaction")
    assert [(entry["kind"], entry["usage"]["input"]) for entry in await entries_of(session, "usage")] == [
        ("compaction", 100)
    ]


async def test_a_message_that_only_mentions_an_overflow_is_none(new_agent, service):
    service.will_answer(calls(LONG), fails(400, "Unknown tool exceed_context_size_error"))
    assert "Unknown tool" in (await new_agent().run("Go")).error
    assert len(service.seen) == 2


@pytest.mark.parametrize("cause", [{"code": "context_length_exceeded"}, {"type": "exceed_context_size_error"}])
async def test_an_overflow_is_compacted_and_retried_once(new_agent, service, cause):
    overflow = fails(400, "This model's maximum context length is 8 tokens", **cause)
    service.will_answer(calls(LONG), overflow, says("Summary"), overflow)
    assert "more than its window holds" in (await new_agent().run("Go")).error
    assert [is_summary_request(seen) for seen in service.seen] == [False, False, True, False]


async def test_a_router_picks_each_model_and_its_state_follows_the_branch(new_agent, service, session):
    routes = []

    async def route(request):
        routes.append((request.reason, request.previous, request.state))
        request.state = (request.state or 0) + 1
        return "big" if request.reason == "user" else "small"

    router = Router("auto", models={"big": "llama.cpp:big", "small": "llama.cpp:small"}, route=route)
    service.will_answer(calls("return 1"), says("Done"))
    await new_agent(model=router).run("Go")
    fork = session.leaf
    await new_agent(model=router).run("One way")
    await session.branch(fork)
    await new_agent(model=router).run("Another")
    assert routes == [("user", None, None), ("continuation", "big", 1), ("user", "small", 2), ("user", "small", 2)]
    assert [seen.body["model"] for seen in service.seen] == ["big", "small", "big", "big"]
    assert [(e["provider"], e["modelId"]) for e in await entries_of(session, "model_change")] == [("router", "auto")]
    assert [m["model"] for m in await session.context() if m["role"] == "assistant"] == ["big", "small", "big"]


async def test_the_routed_models_budget_decides_on_compaction(new_agent, service):
    routes = []

    def route(request):
        routes.append((request.reason, request.state))
        request.state = "kept"
        return "small" if len(routes) == 3 else "big"

    service.will_answer(calls(LONG, tokens=5000), calls(LONG, tokens=5000), says("Summary"), says("Done"))
    router = Router("auto", models={"big": "llama.cpp:big", "small": SMALL}, route=route)
    await (agent := new_agent(model=router)).run("Go")
    await agent.run("More")
    assert [seen.body["model"] for seen in service.seen] == ["big", "big", "big", "scripted", "big"]
    assert routes[3:] == [("direct", None), ("user", "kept")]


async def test_a_router_that_fails_ends_the_run(new_agent, service):
    router = Router("auto", models={"big": MODEL}, route=lambda request: "huge")
    assert "gave 'huge', and has only big" in (await new_agent(model=router).run("Go")).error


@pytest.mark.parametrize(
    ("options", "cached", "refreshes"),
    [
        ({"warm_cache": True}, 100_000, 3),
        ({"warm_cache": True}, 1000, 0),
        ({"warm_cache": True}, 0, 0),
        ({}, 100_000, 0),
    ],
)
@pytest.mark.slow
async def test_the_cache_is_warmed_only_while_that_saves_money(
    new_agent, service, session, world, options, cached, refreshes
):
    # A miss costs 0.8 more than a hit, and a refresh 0.2.
    model = ChatModel(MODEL, context_window=10**6, cache_seconds=5, price=Price(input=10, cache_read=2))
    service.will_answer(
        calls("return tools.wait()", tokens=100_000, cached=cached), says("…", tokens=100_000, cached=cached)
    )
    running = asyncio.create_task(new_agent(model=model, **options).run("Go"))
    await world.is_waiting.wait()
    await asyncio.to_thread(wait_until, lambda: len(service.seen) > refreshes)
    await asyncio.sleep(5)
    world.may_go.set()
    result = await running
    usage = [(entry["kind"], entry["usage"]["cost"]["total"]) for entry in await entries_of(session, "usage")]
    assert (usage, result.input_tokens) == ([("cache_warm", 0.2)] * refreshes, (2 + refreshes) * 100_000)
    assert all(seen.body["messages"] == service.seen[0].body["messages"] for seen in service.seen[:-1])
    assert [role for role, _ in sent(service)] == ["user", "assistant", "tool"]
