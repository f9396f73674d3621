"""Tools over a small SQLite shop.

toolweave run examples/late_orders.js --tools examples/shop.py
"""

import sqlite3

from pydantic import BaseModel

from toolweave import ToolError, tool

database = sqlite3.connect(":memory:")
database.row_factory = sqlite3.Row
database.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, cents INTEGER, days_late INTEGER, refunded INTEGER)")
database.executemany(
    "INSERT INTO orders VALUES (?, ?, ?, 0)",
    [(number, 900 + number * 37 % 20_000, number * 7 % 401 - 390) for number in range(1, 1001)],
)


class Order(BaseModel):
    """An order. Its amounts are in cents."""

    id: int
    cents: int
    days_late: int
    refunded: int


@tool(read_only=True)
async def orders(page: int = 0) -> list[Order]:
    """List orders, 100 to a page. A page past the end is empty."""
    rows = database.execute("SELECT * FROM orders LIMIT 100 OFFSET ?", [page * 100])
    return [Order(**row) for row in rows]


@tool
async def refund(id: int, cents: int) -> int:
    """Refund part of an order, and give its total refunded so far."""
    row = database.execute(
        "UPDATE orders SET refunded = refunded + :cents WHERE id = :id AND refunded + :cents <= cents"
        " RETURNING refunded",
        {"id": id, "cents": cents},
    ).fetchone()
    if row is None:
        raise ToolError(f"Order {id} does not exist, or has less than {cents} cents left")
    return int(row["refunded"])
