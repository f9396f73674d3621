"""The hosted providers, against a local server that follows their formats."""

import json

import pytest

from models.samples import ANSWERS, CONTEXT, PNG, PNG_URL, QUESTIONS, SYSTEM_ONE
from models.stand_in import Reply
from ports import free_port
from toolweave import Engine, UsageError
from toolweave.models import OpenAIDecisions, OpenRouter, SystemOne

KEY = "sk-secret-key"
AT_ONCE = {"Retry-After": "0"}
DECISIONS = {
    "answers": [
        {"name": "spam", "type": "predicate", "probability": 0.25},
        {"name": "haste", **ANSWERS["haste"]},
        {
            "name": "mood",
            **ANSWERS["mood"],
            "probabilities": [{"value": "glad", "probability": 0.9}, {"value": "sad", "probability": 0.1}],
        },
    ],
    "usage": {"input_tokens": 1000, "output_tokens": 0, "input_tokens_details": {"cached_tokens": 400}},
}
PROMPT = {"input": [{"type": "text", "text": "A fox"}, PNG]}
PART = {"type": "image_url", "image_url": {"url": PNG_URL}}
BY_CHAT, BY_IMAGES = "google/gemini-2.5-flash-image", "black-forest-labs/flux.2-pro"


async def classify(kind, provider_api, context=CONTEXT, key=KEY):
    async with Engine(models=[kind(base_url=f"{provider_api.url}/v1/", api_key=key)]) as engine:
        code = 'return models.classify((await models.getModelsOfType("classifier"))[0], inputs)'
        return await engine.run(code, inputs=context)


async def generate(provider_api, model):
    async with Engine(models=[OpenRouter(base_url=provider_api.url, api_key=KEY)]) as engine:
        code = """
            const made = await models.generateImages(inputs.model, inputs.prompt, {aspectRatio: "4:3", size: "2K"});
            for (const block of made.output) if (block.type === "image") image(block);
            return made;"""
        return await engine.run(code, inputs={"model": {"provider": "openrouter", "id": model}, "prompt": PROMPT})


async def test_system_one(provider_api):
    provider_api.will_answer(SYSTEM_ONE)
    result = await classify(SystemOne, provider_api)
    [seen] = provider_api.seen
    assert (seen.path, seen.headers["Authorization"]) == ("/v1/systemone", f"Bearer {KEY}")
    questions = QUESTIONS | {"spam": QUESTIONS["spam"] | {"type": "noul"}}
    assert seen.body == {"model": "jev-latest", "state": CONTEXT["state"], "questions": questions}
    assert (result.value["answers"], result.value["responseId"], result.value["stopReason"]) == (ANSWERS, "r1", "stop")
    assert (result.usage.input_tokens, result.usage.output_tokens, result.usage.cost) == (1000, 3, 0.000042)
    assert result.value["usage"]["cost"]["total"] == 0.000042


async def test_each_provider_takes_images_in_its_own_way(provider_api):
    provider_api.will_answer(SYSTEM_ONE, SYSTEM_ONE, DECISIONS)
    for kind in (SystemOne, OpenRouter, OpenAIDecisions):
        assert (await classify(kind, provider_api, CONTEXT | {"images": [PNG]})).value["answers"] == ANSWERS
    typesafe, openrouter, openai = provider_api.seen
    assert typesafe.body["state"] == ["<image-1>", CONTEXT["state"]]
    assert typesafe.body["assets"] == {"<image-1>": {"type": "image", "format": "png", "data_base64": PNG["data"]}}
    assert typesafe.headers["TypeSafe-Danger-Zone-Images"] == "true"
    assert openrouter.body["state"] == [PART, CONTEXT["state"]]
    assert openai.body["input"][0]["content"][1] == {"type": "input_image", "image_url": PNG_URL}


async def test_openai_decisions(provider_api):
    provider_api.will_answer(DECISIONS)
    result = (await classify(OpenAIDecisions, provider_api)).value
    [seen] = provider_api.seen
    assert (seen.path, json.loads(seen.body["input"])) == ("/v1/decisions", CONTEXT["state"])
    mood, haste, spam = seen.body["questions"]
    assert mood["choices"] == [{"value": "glad", "description": "Pleased"}, {"value": "sad", "description": "Upset"}]
    assert (haste["name"], haste["levels"][2]) == ("haste", {"label": "now"})
    assert spam["type"] == "predicate" and "An advert" in spam["instructions"]
    assert (result["answers"], result["usage"]["input"], result["usage"]["cacheRead"]) == (ANSWERS, 600, 400)


async def test_a_long_input_has_its_own_price(provider_api):
    provider_api.will_answer(DECISIONS | {"usage": {"input_tokens": 300_000}})
    assert (await classify(OpenAIDecisions, provider_api)).usage.cost == 0.06


async def test_a_refusal_keeps_its_usage(provider_api):
    provider_api.will_answer(DECISIONS | {"answers": [{"name": "mood", "type": "refusal"}]})
    result = await classify(OpenAIDecisions, provider_api)
    assert (result.value["stopReason"], result.calls[0].status, result.usage.cost) == ("error", "error", 0.0001)
    assert "refused question 'mood'" in result.value["errorMessage"]


@pytest.mark.parametrize(
    "answers",
    [
        None,
        {},
        ANSWERS | {"mood": ANSWERS["mood"] | {"choice": "other"}},
        ANSWERS | {"haste": ANSWERS["haste"] | {"score": 2.5}},
        ANSWERS | {"haste": ANSWERS["mood"]},
        ANSWERS | {"spam": {"type": "noul", "noul": 7}},
    ],
)
async def test_a_malformed_answer_keeps_its_usage(provider_api, answers):
    provider_api.will_answer(SYSTEM_ONE | {"answers": answers})
    result = await classify(SystemOne, provider_api)
    assert "The answer is malformed" in result.value["errorMessage"]
    assert (result.value["answers"], result.usage.input_tokens, result.usage.cost) == ({}, 1000, 0.000042)


@pytest.mark.parametrize(
    ("kind", "reply", "requests", "cause"),
    [
        (SystemOne, Reply({"error": {"message": f"Bad key {KEY}"}}, 401), 1, "refused the key (HTTP 401): Bad key"),
        (SystemOne, Reply({"error": "Slow down"}, 429, AT_ONCE), 3, "is rate limited (HTTP 429): Slow down"),
        (SystemOne, Reply({"error": "Tomorrow"}, 429, {"Retry-After": "86400"}), 1, "is rate limited"),
        (SystemOne, Reply(b"<h1>Late</h1>", 504, AT_ONCE), 3, "(HTTP 504): <h1>Late"),
        (OpenAIDecisions, Reply(b"Late", 504, AT_ONCE), 1, "HTTP 504"),
        (OpenRouter, Reply({"error": {"message": "No credit"}}), 1, "failed: No credit"),
        (SystemOne, Reply(b"", 307, {"Location": "/elsewhere"}), 1, "HTTP 307"),
        (SystemOne, Reply(b"{"), 1, "malformed"),
        (SystemOne, Reply([]), 1, "malformed"),
        (SystemOne, Reply(SYSTEM_ONE | {"usage": {"input_tokens": -5}}), 1, "at least 0"),
    ],
)
async def test_a_failure_is_a_result_that_the_model_reads(provider_api, kind, reply, requests, cause):
    provider_api.will_answer(reply)
    result = await classify(kind, provider_api)
    assert (result.ok, len(provider_api.seen), result.usage.cost > 0) == (True, requests, reply.status == 200)
    assert cause in result.value["errorMessage"] and "These calls failed" in result.text
    assert KEY not in result.model_dump_json()


async def test_a_passing_fault_is_retried(provider_api):
    provider_api.will_answer(Reply(b"", 503, AT_ONCE), SYSTEM_ONE)
    assert (await classify(SystemOne, provider_api)).value["answers"] == ANSWERS


async def test_without_a_key_or_a_server_the_cause_is_named(provider_api):
    assert "Set TYPESAFE_API_KEY" in (await classify(SystemOne, provider_api, key=None)).value["errorMessage"]
    assert not provider_api.seen
    provider_api.url = f"http://127.0.0.1:{free_port()}"
    assert "ConnectError" in (await classify(SystemOne, provider_api)).value["errorMessage"]
    with pytest.raises(UsageError, match="http://"):
        SystemOne(base_url="localhost:8080")


@pytest.mark.parametrize("datum", [{"b64_json": PNG["data"], "media_type": "image/png"}, {"b64_json": PNG_URL}])
async def test_the_images_route(provider_api, datum):
    provider_api.will_answer({"data": [datum], "usage": {"prompt_tokens": 5, "completion_tokens": 4000, "cost": 0.03}})
    result = await generate(provider_api, BY_IMAGES)
    sent = {"model": BY_IMAGES, "prompt": "A fox", "response_format": "b64_json", "input_references": [PART]}
    assert (provider_api.seen[0].path, provider_api.seen[0].body) == (
        "/images",
        sent | {"aspect_ratio": "4:3", "resolution": "2K"},
    )
    assert (result.value["output"], result.output[0].data, result.usage.cost) == ([PNG], PNG["data"], 0.03)


@pytest.mark.parametrize(
    ("link", "billing", "cost"),
    [
        (PNG_URL, {}, 0.03028),
        ({"url": PNG_URL}, {"cost": 0.002, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.04}}, 0.042),
    ],
)
async def test_the_chat_route(provider_api, link, billing, cost):
    usage = {"prompt_tokens": 100, "completion_tokens": 1100, "completion_tokens_details": {"image_tokens": 1000}}
    message = {"content": "Here", "images": [{"image_url": link}]}
    provider_api.will_answer({"choices": [{"message": message}], "usage": usage | billing})
    result = await generate(provider_api, BY_CHAT)
    [seen] = provider_api.seen
    assert (seen.path, seen.body["image_config"]) == ("/chat/completions", {"aspect_ratio": "4:3", "image_size": "2K"})
    assert (seen.body["stream"], seen.body["messages"][0]["content"]) == (False, [PROMPT["input"][0], PART])
    assert (result.value["output"], result.usage.cost) == ([{"type": "text", "text": "Here"}, PNG], cost)


@pytest.mark.parametrize(
    ("model", "reply", "cause"),
    [
        (BY_IMAGES, Reply({}, 429, AT_ONCE), "rate limited"),
        (BY_IMAGES, {"data": [{"b64_json": PNG["data"]}]}, "malformed"),
        (BY_IMAGES, {"data": [{"b64_json": "?", "media_type": "image/png"}]}, "malformed"),
        (BY_CHAT, {"choices": []}, "malformed"),
        (BY_CHAT, {"choices": [{"message": {"content": "I will not"}}]}, "made no image: I will not"),
    ],
)
async def test_an_image_that_fails_is_not_asked_for_again(provider_api, model, reply, cause):
    provider_api.will_answer(reply)
    assert cause in (await generate(provider_api, model)).value["errorMessage"]
    assert len(provider_api.seen) == 1


@pytest.mark.parametrize("usage", [None, {}, {"total_tokens": 4200}, {"cost": 0.001, "is_byok": True}])
async def test_usage_that_gives_no_price_leaves_the_estimate(provider_api, usage):
    provider_api.will_answer({"data": [{"b64_json": PNG_URL}], "usage": usage})
    assert (await generate(provider_api, BY_IMAGES)).usage.cost > 0.03
