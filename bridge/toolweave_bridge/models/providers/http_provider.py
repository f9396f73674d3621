"""What the HTTP providers share: an address, a key, and the way they count tokens."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

import msgspec

from toolweave_bridge.charges import as_decimal
from toolweave_bridge.errors import ToolError, UsageError
from toolweave_bridge.models.provider import Model, ModelRequest, Provider, meter_of
from toolweave_bridge.models.transport import TRANSIENT_STATUSES, error_in
from toolweave_bridge.tools.secrecy import masked_text


class HttpProvider(Provider):
    """The base of the providers that have an HTTP API. A subclass gives its defaults as class variables."""

    _NAME: ClassVar[str]
    # The start of the environment variables `_API_KEY` and `_BASE_URL`.
    _ENV_PREFIX: ClassVar[str]
    _BASE_URL: ClassVar[str]
    _MODELS: ClassVar[tuple[Model, ...]]
    _NEEDS_KEY: ClassVar[bool] = True

    def __init__(
        self,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        models: Iterable[Model] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name or self._NAME, self._MODELS if models is None else models)
        self._key = (os.environ.get(f"{self._ENV_PREFIX}_API_KEY", "") if api_key is None else api_key).strip()
        base_url = base_url or os.environ.get(f"{self._ENV_PREFIX}_BASE_URL") or self._BASE_URL
        self._base_url = checked_base_url(self.name, base_url)
        check_key(self.name, self._key)

    @property
    def problem(self) -> str | None:
        return f"There is no key. Set {self._ENV_PREFIX}_API_KEY" if self._NEEDS_KEY and not self._key else None

    @property
    def _root(self) -> str:
        """The URL to which the path of a request is added."""
        return self._base_url

    async def _post(
        self,
        request: ModelRequest,
        path: str,
        body: Mapping[str, Any],
        *,
        headers: Mapping[str, str] | None = None,
        retry_on: Collection[int] = TRANSIENT_STATUSES,
    ) -> dict[str, Any]:
        """Post to the provider's API, and give its answer. Usage is reported before anything else in that is read."""
        headers = dict(headers or {})
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        try:
            sent = {"model": request.model.id, **body}
            received = await meter_of(request).transport.post(self._root + path, sent, headers, retry_on)
            answer = msgspec.convert(received, dict[str, Any])
            _report_usage(request, msgspec.convert(answer, _Envelope))
            if error := error_in(answer):
                raise ToolError(f"The service failed: {error}")
        except ToolError as error:
            # Providers quote a key that they refuse.
            error.args = (masked_text(str(error), [self._key] if self._key else []),)
            raise
        return answer


def checked_base_url(provider: str, url: str) -> str:
    """Give a base URL without its last slash, or raise `UsageError` if it is none."""
    url = url.rstrip("/")
    if not re.match(r"https?://[^/]", url):
        raise UsageError(f"The base URL of {provider} must begin with http:// or https://")
    return url


def check_key(provider: str, key: str) -> None:
    """Raise `UsageError` if a key could not go into a header."""
    if not re.fullmatch(r"[!-~]*", key):
        raise UsageError(f"The key of {provider} has a character that no key has")


def data_url(image: Mapping[str, Any]) -> str:
    return f"data:{image['mimeType']};base64,{image['data']}"


class _Details(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    image_tokens: int | None = None
    upstream_inference_cost: float | None = None


class _Usage(msgspec.Struct):
    """The `usage` in an answer. Classifiers say input and output, and image models prompt and completion."""

    input_tokens: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens_details: _Details | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    cost: float | None = None
    is_byok: bool | None = None
    cost_details: _Details | None = None


class _Envelope(msgspec.Struct):
    id: str | int | None = None
    usage: _Usage | None = None


def _report_usage(request: ModelRequest, envelope: _Envelope) -> None:
    """Report the usage in an answer, if it is enough to tell the cost."""
    request.response_id = str(envelope.id) if envelope.id else None
    if not (usage := envelope.usage):
        return
    input_details = usage.input_tokens_details or usage.prompt_tokens_details or _Details()
    cost, fee = usage.cost, 0.0
    if cost is not None and usage.is_byok:
        # With the user's own upstream key, `cost` is only OpenRouter's fee.
        upstream = (usage.cost_details or _Details()).upstream_inference_cost
        if upstream is None:
            # The model's price stands in for the upstream cost, and the fee is added below.
            fee, cost = cost, None
        else:
            cost = round(cost + upstream, 12)
    inputs = usage.input_tokens or usage.prompt_tokens
    outputs = usage.output_tokens or usage.completion_tokens
    # Without the count that the price rests on, the estimate is the better figure.
    if cost is None and not (outputs if request.model.type == "image" else inputs):
        return
    request.report(
        input=inputs or 0,
        output=outputs or 0,
        cache_read=input_details.cached_tokens or 0,
        cache_write=input_details.cache_write_tokens or 0,
        image_output=(usage.completion_tokens_details or _Details()).image_tokens or 0,
        cost=cost,
    )
    if fee > 0:
        meter_of(request).cost += as_decimal(fee)
