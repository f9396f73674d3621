"""What a model used, and what that costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from toolweave_bridge.charges import as_decimal
from toolweave_bridge.errors import ToolError, UsageError


class NotBilled(ToolError):
    """The operation failed before the provider did any work."""


@dataclass(frozen=True, kw_only=True)
class TokenCounts:
    """The tokens that a request used.

    `input` includes what was read from the cache or written to it, and `output` includes `image_output`.
    """

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    image_output: int = 0

    @property
    def fresh_input(self) -> int:
        """The input tokens that were neither read from the cache nor written to it."""
        return max(0, self.input - self.cache_read - self.cache_write)

    def as_usage(self, cost: Decimal) -> dict[str, Any]:
        """Give the counts and the cost as a `usage` object in Pi's shape.

        Providers give only a total, so the parts of the cost stay zero.
        """
        parts = {"input": self.fresh_input, "output": self.output}
        parts |= {"cacheRead": self.cache_read, "cacheWrite": self.cache_write}
        return {**parts, "totalTokens": sum(parts.values()), "cost": dict.fromkeys(parts, 0) | {"total": float(cost)}}


@dataclass(frozen=True, kw_only=True)
class Price:
    """US dollars for a million tokens. A rate that is left out is that of plain input or output."""

    input: float = 0.0
    output: float = 0.0
    cache_read: float | None = None
    cache_write: float | None = None
    image_output: float | None = None
    # Other prices, for requests with more input tokens than the key.
    above: Mapping[int, "Price"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for rate in (self.input, self.output, self.cache_read or 0, self.cache_write or 0, self.image_output or 0):
            check_amount(rate, "A price")


def cost_of(tokens: TokenCounts, price: Price) -> Decimal:
    """Give what so many tokens cost, in US dollars."""
    if exceeded := [threshold for threshold in price.above if tokens.input > threshold]:
        return cost_of(tokens, price.above[max(exceeded)])
    counted = (
        (tokens.fresh_input, price.input),
        (tokens.cache_read, _rate_or(price.cache_read, price.input)),
        (tokens.cache_write, _rate_or(price.cache_write, price.input)),
        (max(0, tokens.output - tokens.image_output), price.output),
        (tokens.image_output, _rate_or(price.image_output, price.output)),
    )
    return sum((count * as_decimal(rate) for count, rate in counted), Decimal(0)) / 1_000_000


def check_amount(amount: Any, subject: str) -> None:
    """Raise `UsageError` unless this is a finite number, at least 0. A negative one would make room in a budget."""
    if type(amount) not in (int, float) or not 0 <= amount < math.inf:
        raise UsageError(f"{subject} must be a number, at least 0, not {amount!r}")


def _rate_or(rate: float | None, default: float) -> float:
    return default if rate is None else rate
