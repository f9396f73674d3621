"""What a call adds to the totals that caps bound. Decimal, so that ten times 0.1 is 1."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import NamedTuple

COST, INPUT_TOKENS, OUTPUT_TOKENS = "cost", "input_tokens", "output_tokens"
NO_CAP = Decimal("Infinity")

Totals = dict[str, Decimal]


class Charge(NamedTuple):
    key: str
    amount: Decimal
    cap: Decimal
    is_per_session: bool
    # Whose cap it is, and how to name it. Cost has no rule.
    rule: str | None = None
    wording: str = ""


def exactly(number: float) -> Decimal:
    return Decimal(repr(number))


def first_over(charges: Iterable[Charge], totals: Mapping[str, Decimal]) -> Charge | None:
    return next((charge for charge in charges if totals.get(charge.key, 0) + charge.amount > charge.cap), None)


def amounts_of(charges: Iterable[Charge]) -> Totals:
    """A rule that is in two policies counts a call once."""
    return {charge.key: charge.amount for charge in charges}


def add(totals: Totals, amounts: Mapping[str, Decimal], sign: int = 1) -> None:
    for key, amount in amounts.items():
        totals[key] = totals.get(key, Decimal(0)) + sign * amount
