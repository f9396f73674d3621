"""The interface of a model provider: its models, and the request that it is given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from typing import Any, Literal, get_args

from toolweave_bridge.charges import as_decimal
from toolweave_bridge.errors import ToolError, UsageError
from toolweave_bridge.models.pricing import Price, TokenCounts, check_amount, cost_of
from toolweave_bridge.models.transport import Transport

ModelType = Literal["classifier", "image", "chat"]


@dataclass(frozen=True)
class Model:
    """One of a provider's models. A chat model is listed, but no script can run it."""

    id: str
    _: KW_ONLY
    type: ModelType = "classifier"
    name: str | None = None
    # Which of its provider's wire formats it speaks, where there are several.
    api: str | None = None
    takes_images: bool = False
    context_window: int | None = None
    price: Price = field(default_factory=Price)

    def __post_init__(self) -> None:
        if not (isinstance(self.id, str) and self.id):
            raise UsageError(f"A model's id is text, not {self.id!r}")
        if self.type not in get_args(ModelType):
            raise UsageError(f"The type of {self.id} is {self.type!r}, not one of {get_args(ModelType)}")
        if not isinstance(self.price, Price):
            raise UsageError(f"The price of {self.id} must be a Price(input=..., output=...)")


@dataclass(slots=True)
class UsageMeter:
    """The usage that a provider has reported for one request, and the transport on which it may send the request."""

    transport: Transport
    # None until the provider reports.
    tokens: TokenCounts | None = None
    cost: Decimal = Decimal(0)


@dataclass(slots=True, kw_only=True)
class ModelRequest:
    """One operation. `context` and `options` are the script's, and have been checked."""

    model: Model
    context: Mapping[str, Any]
    options: Mapping[str, Any]
    principal: Mapping[str, Any] | None
    response_id: str | None = None
    _meter: UsageMeter = field(repr=False)

    def report(
        self,
        *,
        input: int = 0,
        output: int = 0,
        cache_read: int = 0,
        cache_write: int = 0,
        image_output: int = 0,
        cost: float | None = None,
    ) -> None:
        """Tell what was used. It is charged even if the operation then fails. `cost` overrides the model's price."""
        for amount in (input, output, cache_read, cache_write, image_output, cost or 0):
            check_amount(amount, "Usage")
        tokens = TokenCounts(
            input=input, output=output, cache_read=cache_read, cache_write=cache_write, image_output=image_output
        )
        self._meter.cost = cost_of(tokens, self.model.price) if cost is None else as_decimal(cost)
        self._meter.tokens = tokens


def meter_of(request: ModelRequest) -> UsageMeter:
    """Give a request's meter. Toolweave's own providers use its transport."""
    return request._meter  # noqa: SLF001 (a public member would be promised for good)


class Provider:
    """A supplier of models. Override what it can do. An exception becomes an error result."""

    def __init__(self, name: str, models: Iterable[Model]) -> None:
        self.name, self.models = name, tuple(models)
        if not (isinstance(name, str) and name):
            raise UsageError(f"A provider's name is text, not {name!r}")
        if not all(isinstance(model, Model) for model in self.models):
            raise UsageError(f"The `models` of {name} must be a list of Model")

    @property
    def problem(self) -> str | None:
        """Why it cannot be used now, such as a missing key."""
        return None

    async def classify(self, request: ModelRequest) -> Mapping[str, Any]:
        """Give an answer for each question, by its id."""
        raise ToolError(f"{self.name} does not classify")

    async def generate_images(self, request: ModelRequest) -> Sequence[Mapping[str, Any]]:
        """Give image blocks, and any text blocks."""
        raise ToolError(f"{self.name} does not generate images")
