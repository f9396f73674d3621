"""A shop's refunds. Each one that is paid adds a line to refunds.log in the current folder."""

from pathlib import Path

from toolweave import tool


@tool(read_only=True)
def complaints() -> list[dict[str, int]]:
    """List the open complaints."""
    return [{"order": 1, "amount": 20}, {"order": 2, "amount": 150}, {"order": 3, "amount": 300}]


@tool(cost=0.02)
def refund(order: int, amount: int) -> str:
    """Pay money back to a customer."""
    with Path("refunds.log").open("a") as log:
        log.write(f"{order} {amount}\n")
    return "paid"
