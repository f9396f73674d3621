"""OpenAI's Decisions API."""

from collections.abc import Mapping
from typing import Any

import msgspec

from toolweave_bridge.errors import ToolError
from toolweave_bridge.models.pricing import NotBilled, Price
from toolweave_bridge.models.provider import Model, ModelRequest
from toolweave_bridge.models.providers.http_provider import HttpProvider, data_url
from toolweave_bridge.models.transport import TRANSIENT_STATUSES
from toolweave_bridge.values.encoding import encode

_MAX_IMAGES = 128
# A gateway timeout means that the input takes too long, as it would again.
_RETRIED = TRANSIENT_STATUSES - {504}


class _ChoiceProbability(msgspec.Struct):
    value: str
    probability: float


class _Answer(msgspec.Struct):
    name: str
    type: str
    choice: str | None = None
    probabilities: Any = None
    probability: float | None = None
    score: float | None = None
    confidence: float | None = None


class _DecisionsResponse(msgspec.Struct):
    answers: list[_Answer]


class OpenAIDecisions(HttpProvider):
    """Classifiers at OpenAI."""

    _NAME, _ENV_PREFIX, _BASE_URL = "openai", "OPENAI", "https://api.openai.com/v1"
    _MODELS = (
        Model(
            "gpt-6-luna",
            takes_images=True,
            context_window=922_000,
            price=Price(input=0.1, above={272_000: Price(input=0.2)}),
        ),
    )

    async def classify(self, request: ModelRequest) -> Mapping[str, Any]:
        questions = [_question(name, asked) for name, asked in request.context["questions"].items()]
        body = {"input": _input(request.context), "questions": questions}
        response = msgspec.convert(await self._post(request, "/decisions", body, retry_on=_RETRIED), _DecisionsResponse)
        return {answer.name: _answer(answer) for answer in response.answers}


def _input(context: Mapping[str, Any]) -> Any:
    """Give the state and any images as the API's `input`."""
    state, images = encode(context["state"]).decode(), context.get("images")
    if not images:
        return state
    if len(images) > _MAX_IMAGES:
        raise NotBilled(f"It takes at most {_MAX_IMAGES} images")
    parts = [{"type": "input_image", "image_url": data_url(image)} for image in images]
    return [{"role": "user", "content": [{"type": "input_text", "text": state}, *parts]}]


def _question(name: str, asked: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a script's question to the API's format."""
    question = {"name": name, "type": asked["type"], "instructions": asked["instructions"]}
    criteria = asked["criteria"]
    if asked["type"] == "choice":
        choices = [{"value": value} | ({"description": text} if text else {}) for value, text in criteria.items()]
        return question | {"choices": choices}
    if asked["type"] == "score":
        return question | {"levels": [{"label": label} for label in criteria]}
    instructions = f"{asked['instructions']}\n\nTrue: {criteria['true']}\nFalse: {criteria['false']}"
    return question | {"type": "predicate", "instructions": instructions}


def _answer(answer: _Answer) -> dict[str, Any]:
    """Convert the API's answer to the format that a script gets."""
    if answer.type == "refusal":
        raise ToolError(f"The model refused question {answer.name!r}")
    members = msgspec.structs.asdict(answer)
    if answer.type == "choice":
        choices = msgspec.convert(answer.probabilities, list[_ChoiceProbability])
        members["probabilities"] = {choice.value: choice.probability for choice in choices}
    return members | {"type": "bool" if answer.type == "predicate" else answer.type}
