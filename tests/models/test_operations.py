"""Model operations in the pipeline: limits, policy, the journal and a provider of one's own."""

import asyncio
import threading
import time

import pytest

from models.samples import ANSWERS, CONTEXT, SYSTEM_ONE
from toolweave import Decision, Engine, Limits, Policy, UsageError
from toolweave.models import Model, Price, Provider, SystemOne

MANY = """
    const model = await models.getModelOfType("classifier", "typesafe", "m");
    const ask = (n) => models.classify(model, {...inputs, state: {n}});
    const results = await Promise.all(Array.from({length: 200}, (_, n) => ask(n)));
    return results.filter(result => result.stopReason === "stop").length;"""
ONE = 'return models.classify({provider: "own", id: "judge"}, inputs)'


class Own(Provider):
    def __init__(self):
        super().__init__("own", [Model("judge", price=Price(input=100)), Model("talker", type="chat")])
        self.requests = []

    async def classify(self, request):
        self.requests.append(request)
        request.report(input=100)
        if request.context["state"].get("hang"):
            await asyncio.Event().wait()
        return ANSWERS


@pytest.fixture
async def own():
    async with Engine(models=[provider := Own()]) as engine:
        yield engine, provider


async def test_200_items_run_four_at_once_stop_at_the_cost_limit_and_replay_with_no_request(provider_api, tmp_path):
    lock, flying, counts = threading.Lock(), [], []

    def answer(body):
        with lock:
            flying.append(body)
            counts.append(len(flying))
        time.sleep(0.02)
        with lock:
            flying.remove(body)
        return SYSTEM_ONE | {"usage": {"input_tokens": 100}}

    provider_api.will_answer(answer)
    provider = SystemOne(base_url=provider_api.url, api_key="k", models=[Model("m", price=Price(input=100))])
    async with Engine(models=[provider]) as engine:
        session = await engine.session(tmp_path / "s.jsonl")
        stopped = await engine.run(MANY, inputs=CONTEXT, session=session, limits=Limits(cost=1))
        assert (stopped.error.kind, "`cost` limit" in stopped.error.message) == ("budget", True)
        assert 0.9 < stopped.usage.cost == len(provider_api.seen) / 100 <= 1
        assert (await engine.replay(stopped.run_id, session=session)).error == stopped.error

        done = await engine.resume(stopped.run_id, session=session, limits=Limits(cost=3))
        assert (done.value, done.usage.cost, done.usage.input_tokens, done.usage.calls) == (200, 2, 20_000, 200)
        assert sorted(seen.body["state"]["n"] for seen in provider_api.seen) == list(range(200))
        assert (await engine.run("return (await remaining()).session_cost", session=session)).value == 48
    async with Engine() as bare:
        again = await bare.replay(done.run_id, session=await bare.session(tmp_path / "s.jsonl"))
    assert (again.value, again.usage.cost, len(provider_api.seen), max(counts)) == (200, 2, 200, 4)


async def test_the_catalog(own):
    code = """return [
        await models.getModelsOfType("chat"), await models.getModelsOfType("classifier", "other"),
        (await models.getAvailableOfType("classifier", "own")).length, await models.getModelOfType("image", "own", "x"),
        ALL_TOOLS]"""
    chat = {"type": "chat", "provider": "own", "id": "talker", "name": "talker", "api": "own", "input": ["text"]}
    assert (await own[0].run(code)).value == [[chat | {"cost": {"input": 0, "output": 0}}], [], 1, None, []]
    assert '[{"provider":"own","id":"judge"}]' in (await own[0].definitions())[0]["description"]


async def test_a_provider_with_no_key_is_listed_but_not_available():
    async with Engine(models=[SystemOne()]) as engine:
        code = 'return Promise.all([models.getModelsOfType("classifier"), models.getAvailableOfType("classifier")])'
        assert [len(listed) for listed in (await engine.run(code)).value] == [1, 0]
        assert "models." not in (await engine.definitions())[0]["description"]


async def test_models_are_there_only_when_granted(engine, own):
    narrow = await own[0].session(tools=["other"])
    for host, session in ((engine, None), (own[0], narrow)):
        assert (await host.run('return models.getModelsOfType("classifier")', session=session)).value == []
        assert "granted no models" in (await host.run(ONE, inputs=CONTEXT, session=session)).error.message
    wide = await own[0].session(tools=["models.*"], principal={"user": "ann"})
    assert (await own[0].run(ONE, inputs=CONTEXT, session=wide)).value["answers"] == ANSWERS
    assert [request.principal for request in own[1].requests] == [{"user": "ann"}]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ('models.classify({provider: "own", id: "talker"}, inputs)', "cannot run chat models"),
        ('models.classify({provider: "own", id: "nobody"}, inputs)', "There are: own/judge"),
        ('models.classify("own/judge", inputs)', "{provider, id}"),
        (
            'models.classify({provider: "own", id: "judge"}, {state: {}, questions: {q: {type: "bool"}}})',
            "instructions",
        ),
        ('models.generateImages({provider: "own", id: "judge"}, {input: [{type: "text", text: ""}]}, {n: 2})', "`n`"),
        ('models.getModelOfType("classifier", "own/judge")', "three strings"),
        ('models.getModelsOfType("llm")', '"classifier", "image" or "chat"'),
    ],
)
async def test_a_scripts_mistake_throws_and_costs_nothing(own, code, cause):
    result = await own[0].run(f"await {code}", inputs=CONTEXT)
    assert cause in result.error.message
    assert (result.usage.cost, own[1].requests) == (0, [])


async def test_a_call_that_is_cut_off_keeps_its_reservation(own):
    result = await own[0].run(ONE, inputs=CONTEXT | {"state": {"hang": True}}, limits=Limits(timeout=0.5))
    assert (result.error.kind, result.calls[0].status) == ("timeout", "cancelled")
    assert result.usage.cost > 0.01


async def test_the_limit_in_tokens_stops_them(own):
    code = f"while (true) {ONE.replace('return', 'await')}"
    result = await own[0].run(code, inputs=CONTEXT, limits=Limits(tokens=250))
    assert ("`tokens` limit" in result.error.message, len(own[1].requests)) == (True, 3)


async def test_the_policy_judges_it(tmp_path):
    (file := tmp_path / "policy.toml").write_text(
        '[[rule]]\ntools = "models.*"\nwhen = "args.model.id == \'judge\'"\naction = "ask"'
    )
    async with Engine(models=[provider := Own()], policy=Policy.load(file)) as engine, Engine() as bare:
        session = await engine.session()
        paused = await engine.run(ONE, inputs=CONTEXT, session=session)
        assert (paused.pending[0].tool, provider.requests) == ("models.classify", [])
        decisions = {paused.pending[0].id: Decision("approve")}
        with pytest.raises(UsageError, match=r"not granted now: models\.classify"):
            await bare.resume(paused.run_id, session=session, decisions=decisions)
        assert (await engine.resume(paused.run_id, session=session, decisions=decisions)).usage.cost == 0.01


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Engine(models=Own()),
        lambda: Engine(models=[Model("m")]),
        lambda: Engine(models=[Own(), Own()]),
        lambda: Provider("p", ["m"]),
        lambda: Model("m", type="llm"),
        lambda: Price(input=-1),
    ],
)
def test_the_hosts_mistakes_raise(mistake):
    with pytest.raises(UsageError):
        mistake()
