"""TypeSafe's System One, whose format OpenRouter also speaks."""

from collections.abc import Mapping
from typing import Any

import msgspec

from toolweave_bridge.models.pricing import NotBilled, Price
from toolweave_bridge.models.provider import Model, ModelRequest
from toolweave_bridge.models.providers.http_provider import HttpProvider

_FORMATS = {"image/png": "png", "image/jpeg": "jpeg"}


class SystemOne(HttpProvider):
    """Classifiers at TypeSafe, or at any provider whose API has a `/systemone` of the same format."""

    _NAME, _ENV_PREFIX, _BASE_URL = "typesafe", "TYPESAFE", "https://api.typesafe.ai/v1"
    _MODELS = (Model("jev-latest", takes_images=True, context_window=64_000, price=Price(input=0.042)),)

    async def classify(self, request: ModelRequest) -> Mapping[str, Any]:
        body = {"state": request.context["state"], "questions": questions_of(request)}
        headers = {}
        if images := request.context.get("images"):
            assets = {f"<image-{number}>": _asset(image) for number, image in enumerate(images, 1)}
            body |= {"state": [*assets, body["state"]], "assets": assets}
            headers["TypeSafe-Danger-Zone-Images"] = "true"
        return answers_of(await self._post(request, "/systemone", body, headers=headers))


def questions_of(request: ModelRequest) -> dict[str, Any]:
    """Convert a request's questions to System One's format, which calls a bool a `noul`."""
    questions = request.context["questions"].items()
    return {name: {**asked, "type": "noul"} if asked["type"] == "bool" else asked for name, asked in questions}


class _SystemOneResponse(msgspec.Struct):
    answers: dict[str, dict[str, Any]]


def answers_of(body: Mapping[str, Any]) -> dict[str, Any]:
    """Convert System One's answers to the format that a script gets."""
    return {
        name: {"type": "bool", "probability": answer.get("noul")} if answer.get("type") == "noul" else answer
        for name, answer in msgspec.convert(body, _SystemOneResponse).answers.items()
    }


def _asset(image: Mapping[str, Any]) -> dict[str, str]:
    if image["mimeType"] not in _FORMATS:
        raise NotBilled(f"It takes PNG and JPEG images, not {image['mimeType']}")
    return {"type": "image", "format": _FORMATS[image["mimeType"]], "data_base64": image["data"]}
