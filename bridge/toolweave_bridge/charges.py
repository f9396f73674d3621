"""What a call adds to the totals that caps bound. Decimal, so that ten times 0.1 is 1."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Literal, NamedTuple

COST, INPUT_TOKENS, OUTPUT_TOKENS = "cost", "input_tokens", "output_tokens"
NO_CAP = Decimal("Infinity")

Totals = dict[str, Decimal]
# Whose total a cap bounds.
Scope = Literal["run", "session", "principal"]


class Charge(NamedTuple):
    """An amount that a call adds to the total named `key`, and the cap on that total."""

    key: str
    amount: Decimal
    cap: Decimal
    per: Scope
    # The rule that sets the cap, and how a denial describes the cap. Cost has no rule.
    rule: str | None = None
    cap_description: str = ""
    # For how many seconds a principal's charge counts. With None it always does.
    window: float | None = None
    # Whether it is a rule's count of the call's cost, which may be corrected afterwards.
    is_cost: bool = False


def as_decimal(number: float) -> Decimal:
    """Convert a number to the Decimal that it prints as, so that 0.1 is exactly a tenth."""
    return Decimal(repr(number))


def first_over(charges: Iterable[Charge], totals: Mapping[str, Decimal]) -> Charge | None:
    """Give the first charge that would take its total over its cap, if any."""
    return next((charge for charge in charges if totals.get(charge.key, 0) + charge.amount > charge.cap), None)


def amounts_of(charges: Iterable[Charge]) -> Totals:
    """Give the charges' amounts by key. A rule that is in two policies counts a call once."""
    return {charge.key: charge.amount for charge in charges}


def add_amounts(totals: Totals, amounts: Mapping[str, Decimal], sign: int = 1) -> None:
    """Add the amounts to the totals in place, or subtract them if `sign` is -1."""
    for key, amount in amounts.items():
        totals[key] = totals.get(key, Decimal(0)) + sign * amount
