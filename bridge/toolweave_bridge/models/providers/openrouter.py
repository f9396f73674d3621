"""OpenRouter: image models over two routes, and classifiers in System One's format."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from toolweave_bridge.errors import ToolError
from toolweave_bridge.models.pricing import Price
from toolweave_bridge.models.provider import Model, ModelRequest
from toolweave_bridge.models.providers.http_provider import HttpProvider, data_url
from toolweave_bridge.models.providers.system_one import answers_of, questions_of
from toolweave_bridge.models.schemas import Malformed

_BY_CHAT = "openrouter-chat-images"
_DATA_URL = re.compile(r"data:([^;,]+);base64,")


class _GeneratedImage(msgspec.Struct):
    b64_json: str
    media_type: str | None = None


class _ImagesResponse(msgspec.Struct):
    data: list[_GeneratedImage]


class _Link(msgspec.Struct):
    url: str


class _MessageImage(msgspec.Struct):
    image_url: str | _Link


class _Message(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    images: list[_MessageImage] | None = None


class _Choice(msgspec.Struct):
    message: _Message


class _ChatCompletion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]


class OpenRouter(HttpProvider):
    """Image models and classifiers at OpenRouter, which reports the cost of each call."""

    _NAME, _ENV_PREFIX, _BASE_URL = "openrouter", "OPENROUTER", "https://openrouter.ai/api/v1"
    _MODELS = (
        Model("typesafe/jev-1.13", takes_images=True, price=Price(input=0.042)),
        Model("typesafe/jev-1.14", takes_images=True, price=Price(input=0.042)),
        Model(
            "google/gemini-2.5-flash-image",
            type="image",
            api=_BY_CHAT,
            takes_images=True,
            price=Price(input=0.3, output=2.5, image_output=30),
        ),
        Model("black-forest-labs/flux.2-pro", type="image", takes_images=True, price=Price(output=7.33)),
    )

    async def classify(self, request: ModelRequest) -> Mapping[str, Any]:
        state = request.context["state"]
        if images := request.context.get("images"):
            state = [*map(_message_part, images), state]
        return answers_of(await self._post(request, "/systemone", {"state": state, "questions": questions_of(request)}))

    async def generate_images(self, request: ModelRequest) -> Sequence[Mapping[str, Any]]:
        """Generate images over the model's route. Nothing is retried, since a failed request may have been billed."""
        if request.model.api == _BY_CHAT:
            return await self._by_chat(request)
        return await self._by_images(request)

    async def _by_images(self, request: ModelRequest) -> list[dict[str, Any]]:
        blocks, options = request.context["input"], request.options
        body = _without_empty(
            prompt="\n\n".join(block["text"] for block in blocks if block["type"] == "text"),
            response_format="b64_json",
            aspect_ratio=options.get("aspectRatio"),
            resolution=options.get("size"),
            input_references=[_message_part(block) for block in blocks if block["type"] == "image"],
        )
        made = msgspec.convert(await self._post(request, "/images", body, retry_on=()), _ImagesResponse)
        return [_image_block(image.b64_json, image.media_type) for image in made.data]

    async def _by_chat(self, request: ModelRequest) -> list[dict[str, Any]]:
        body = {"stream": False} | _without_empty(
            messages=[{"role": "user", "content": [_message_part(block) for block in request.context["input"]]}],
            modalities=["image", "text"],
            image_config=_without_empty(
                aspect_ratio=request.options.get("aspectRatio"), image_size=request.options.get("size")
            ),
        )
        completion = msgspec.convert(await self._post(request, "/chat/completions", body, retry_on=()), _ChatCompletion)
        message = completion.choices[0].message
        if message.refusal:
            raise ToolError(f"The model refused: {message.refusal}")
        links = [image.image_url for image in message.images or ()]
        images = [_image_block(link if isinstance(link, str) else link.url, None) for link in links]
        return [{"type": "text", "text": message.content}, *images] if message.content else images


def _without_empty(**members: Any) -> dict[str, Any]:
    """Make an object of the members that are not empty."""
    return {name: value for name, value in members.items() if value}


def _message_part(block: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a text or image block to a part of a chat message."""
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    return {"type": "image_url", "image_url": {"url": data_url(block)}}


def _image_block(text: str, media_type: str | None) -> dict[str, Any]:
    """Make an image block of a data URL, or of base64 with a media type."""
    if start := _DATA_URL.match(text):
        text, media_type = text[start.end() :], start[1]
    if not media_type:
        raise Malformed("an image is neither a data URL nor base64 with a media type")
    return {"type": "image", "data": text, "mimeType": media_type}
