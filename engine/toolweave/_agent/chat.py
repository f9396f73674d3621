"""A chat model with its context window and price. pydantic-ai speaks to the provider."""

import os
import warnings
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal

from pydantic_ai import ModelResponse, RequestUsage
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.settings import ModelSettings

from toolweave._agent.images import ImageLimits
from toolweave._agent.local_servers import LLAMA_CPP, how_served, is_local
from toolweave_bridge.errors import UsageError
from toolweave_bridge.models.pricing import Price, TokenCounts, cost_of

_UNKNOWN_WINDOW = 32_768
_RESERVE_TOKENS = 16_384
_KEEP_TOKENS = 20_000
# A key that is shorter is a placeholder, which could also be a word of the message.
_SHORTEST_KEY = 8
_IMAGE_LIMITS = ImageLimits(side=2000, bytes=9 << 19)
_LEAST_IMAGE_BYTES = 2048


@dataclass(frozen=True)
class ChatModel:
    """A pydantic-ai model, or its name, with what should differ from the figures that are known of it."""

    model: str | Model
    _: KW_ONLY
    context_window: int | None = None
    reserve_tokens: int | None = None
    keep_tokens: int | None = None
    cache_seconds: float | None = None
    price: Price | None = None
    settings: ModelSettings | None = None
    takes_images: bool | None = None
    max_image_side: int | None = None
    max_image_bytes: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | Model):
            raise UsageError('A chat model is a pydantic-ai model, or a name such as "anthropic:claude-sonnet-5-5"')
        for name in ("context_window", "reserve_tokens", "keep_tokens", "cache_seconds"):
            value = getattr(self, name)
            if value is not None and not (type(value) in (int, float) and value > 0):
                raise UsageError(f"`{name}` must be a positive number")
        for name, least in (("max_image_side", 1), ("max_image_bytes", _LEAST_IMAGE_BYTES)):
            if (value := getattr(self, name)) is not None and not (type(value) is int and value >= least):
                raise UsageError(f"`{name}` must be a whole number, at least {least:,}")
        if not isinstance(self.takes_images, bool | None):
            raise UsageError("`takes_images` is True, False or None")


class ChatClient:
    """A `ChatModel` that is ready for requests: it has its provider, and every default is filled in."""

    def __init__(self, given: ChatModel | Model | str) -> None:
        spec = given if isinstance(given, ChatModel) else ChatModel(given)
        self.model = _connect(spec.model) if isinstance(spec.model, str) else spec.model
        name = spec.model if isinstance(spec.model, str) and ":" in spec.model else self.model.model_id
        self.provider, _, self.id = name.partition(":")
        self.settings: ModelSettings = {"cache": True, **(self.model.settings or {}), **(spec.settings or {})}
        self._spec = spec
        self._takes_images = self.model.profile.get("supports_image_input") is not False
        self._set_window(
            int(spec.context_window or self.model.context_window or _UNKNOWN_WINDOW),
            spec.reserve_tokens,
            spec.keep_tokens,
        )
        if not self._has_room:
            raise UsageError(f"`reserve_tokens` and `keep_tokens` of {name} leave no room in its window")
        retention = self.model.resolve_cache_retention(self.settings) or self.model.profile.get(
            "default_cache_retention"
        )
        self.cache_seconds = spec.cache_seconds or (retention.total_seconds() if retention else None)
        self._price = spec.price or (Price() if self.provider == LLAMA_CPP else None)

    def _set_window(self, window: int, reserve_tokens: int | None = None, keep_tokens: int | None = None) -> None:
        self.window = window
        self.reserve_tokens = int(reserve_tokens or min(_RESERVE_TOKENS, window // 4))
        self.keep_tokens = int(keep_tokens or min(_KEEP_TOKENS, window // 4))

    @property
    def _has_room(self) -> bool:
        return self.reserve_tokens + self.keep_tokens < self.window

    @property
    def remembered(self) -> dict[str, object]:
        """What the user said of the model, as a session keeps it for the command line."""
        given = {"contextWindow": self._spec.context_window, "takesImages": self._spec.takes_images}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def image_limits(self) -> ImageLimits | None:
        """How large an image it takes, or None if it takes none."""
        spec = self._spec
        if not (self._takes_images if spec.takes_images is None else spec.takes_images):
            return None
        return ImageLimits(spec.max_image_side or _IMAGE_LIMITS.side, spec.max_image_bytes or _IMAGE_LIMITS.bytes)

    async def ask_server(self) -> None:
        """Learn from a local server how it runs the model, since it may have restarted with other settings.

        Its window counts unless a smaller one was given.
        """
        served, takes_images = await how_served(self.model)
        if takes_images is not None:
            self._takes_images = takes_images
        if not served:
            return
        given = int(self._spec.context_window or served)
        if given > served:
            warnings.warn(f"The server gives {self.name} a window of {served:,} tokens, not {given:,}", stacklevel=1)
        self._set_window(min(given, served), self._spec.reserve_tokens, self._spec.keep_tokens)
        if not self._has_room:
            fault = f"`reserve_tokens` and `keep_tokens` leave no room in the {served:,} tokens of {self.name}"
            warnings.warn(f"{fault}, so their defaults apply", stacklevel=1)
            self._set_window(served)

    @property
    def name(self) -> str:
        return f"{self.provider}:{self.id}"

    @property
    def keys(self) -> list[str]:
        """The API keys that an error's message must not show."""
        own = getattr(getattr(self.model, "client", None), "api_key", None)
        found = [own, *(value for name, value in os.environ.items() if name.endswith("_API_KEY"))]
        return [key for key in found if isinstance(key, str) and len(key) >= _SHORTEST_KEY]

    def cost_of(self, tokens: TokenCounts) -> Decimal:
        """Give what these tokens cost. If the price is not known, give zero, and warn unless the model is local."""
        if self._price:
            return cost_of(tokens, self._price)
        usage = RequestUsage(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
        )
        model = self.model
        response = ModelResponse(
            [], usage=usage, model_name=model.model_name, provider_name=model.system, provider_url=model.base_url
        )
        try:
            return response.cost().total_price
        except (LookupError, ValueError):
            if not is_local(model):
                unknown = f"The price of {self.name} is not known, so no limit on cost counts it"
                warnings.warn(f"{unknown}. Bound it with `max_tokens` or --max-tokens", stacklevel=1)
            return Decimal(0)

    def cost_of_response(self, tokens: TokenCounts, reported: Decimal | None) -> Decimal:
        """Give a response's cost. A price that the host gave wins over the provider's figure."""
        if reported is not None and not self._price:
            return reported
        return Decimal(0) if tokens == TokenCounts() else self.cost_of(tokens)


def _connect(name: str) -> Model:
    provider, _, model_name = name.partition(":")
    try:
        return _llama_cpp(model_name) if provider == LLAMA_CPP and model_name else infer_model(name)
    except (UserError, ImportError, ValueError) as error:
        cause = str(error).partition(" or pass it via")[0]
        raise UsageError(f"Cannot use the model {name}: {cause}") from error


def _llama_cpp(name: str) -> Model:
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

    from toolweave_bridge.models.providers.http_provider import check_key
    from toolweave_bridge.models.providers.llama_cpp import server_root

    root = server_root()
    key = os.environ.get("LLAMA_API_KEY")
    check_key(LLAMA_CPP, (key or "").strip())
    provider = OpenAICompatibleProvider(LLAMA_CPP, base_url=f"{root}/v1", api_key=key)
    return OpenAIChatModel(name, provider=provider)
