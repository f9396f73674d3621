"""A real llama.cpp server with a very small model. This checks the protocol, and not accuracy."""

import subprocess
from contextlib import suppress

import httpx
import pytest

import conda
from models.samples import CONTEXT, PNG
from models.small_model import model_file
from ports import free_port, wait_until
from toolweave import Engine
from toolweave.agent import Agent, ChatModel
from toolweave.models import LlamaCpp

pytestmark = pytest.mark.slow

CLASSIFY = 'return models.classify((await models.getAvailableOfType("classifier"))[0], inputs)'


@pytest.fixture(scope="module")
def url():
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [conda.program("llama-server", "llama.cpp=*=cpu*"), "--model", model_file(), "--port", str(port)]

    def is_ready():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    with subprocess.Popen([*command, "--parallel", "1", "--api-key", "right"]) as server:
        try:
            wait_until(is_ready)
            yield url
        finally:
            server.kill()


async def classify(url, context, key="right"):
    async with Engine(models=[LlamaCpp(base_url=url, api_key=key)]) as engine:
        return (await engine.run(CLASSIFY, inputs=context)).value


async def test_each_kind_of_question_is_answered(url):
    result = await classify(f"{url}/v1", CONTEXT)
    assert result["stopReason"] == "stop", result
    mood, haste, spam = result["answers"].values()
    assert sum(mood["probabilities"].values()) == pytest.approx(1)
    assert mood["probabilities"][mood["choice"]] == pytest.approx((1 + mood["confidence"]) / 2)
    assert 0 < haste["score"] < 2 and 0 < spam["probability"] < 1


async def test_all_62_labels_are_found(url):
    question = {"type": "choice", "instructions": "Which?", "criteria": {str(n): "" for n in range(62)}}
    result = await classify(url, {"state": {}, "questions": {"q": question}})
    assert len(result["answers"]["q"]["probabilities"]) == 62, result


@pytest.mark.parametrize(
    ("context", "key", "cause"),
    [
        (CONTEXT, "wrong", "refused the key (HTTP 401)"),
        (CONTEXT | {"images": [PNG]}, "right", "takes no images"),
        (CONTEXT | {"state": {"text": "word " * 3000}}, "right", "exceeds the available context"),
        (
            {"state": {}, "questions": {"q": {"type": "score", "instructions": "", "criteria": [""] * 11}}},
            "right",
            "10",
        ),
    ],
)
async def test_its_failures_are_results(url, context, key, cause):
    assert cause in (await classify(url, context, key))["errorMessage"]


async def test_an_agents_turn_is_streamed(url, monkeypatch):
    monkeypatch.setenv("LLAMA_BASE_URL", url)
    monkeypatch.setenv("LLAMA_API_KEY", "right")
    model, events = ChatModel("llama.cpp:local", settings={"max_tokens": 24, "temperature": 0}), []
    async with Engine() as engine:
        session = await engine.session()
        result = await Agent(engine, session, model=model, on_event=events.append).run("Describe the sea.")
        assert (result.status, result.turns, result.cost) in [("completed", 1, 0), ("limited", 1, 0)], result
        pieces = [event["text"] for event in events if event["type"] == "text"]
        assert len(pieces) > 1 and "".join(pieces) == result.text
        assert (await session.context())[-1]["usage"]["totalTokens"] == result.input_tokens + result.output_tokens > 100

        too_long = await Agent(engine, await engine.session(), model=model).run("word " * 3000)
        assert "more than its window holds" in too_long.error
