"""A shop's late orders and its bank. Each refund that is paid adds a line to refunds.log in the current folder."""

import time
from pathlib import Path

from toolweave import tool

LOG = Path("refunds.log")
# Each order's number, amount, and days past its promised date.
ORDERS = [(1, 20, 40), (2, 60, 12), (3, 150, 9), (4, 80, 8), (5, 300, 8), (6, 45, 2)]


@tool(read_only=True)
def late_orders(days: int) -> list[dict[str, int]]:
    """List the orders that are at least so many days late, and have not been refunded."""
    paid = {int(line.split()[0]) for line in LOG.read_text().splitlines()} if LOG.exists() else set()
    return [{"order": order, "amount": amount} for order, amount, late in ORDERS if late >= days and order not in paid]


@tool(cost=0.02)
def refund(order: int, amount: int) -> str:
    """Pay money back to a customer."""
    with LOG.open("a") as log:
        log.write(f"{order} {amount}\n")
    # The bank takes a moment to answer.
    time.sleep(0.3)
    return "paid"
