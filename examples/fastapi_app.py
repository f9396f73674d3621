"""A FastAPI application whose scripts use SQLAlchemy, stream their output, and wait for a manager's approval.

pip install fastapi aiosqlite 'sqlalchemy[asyncio]'
uvicorn --app-dir examples fastapi_app:app
curl -N localhost:8000/chats/1/runs -H 'Authorization: Bearer clerk-token' \\
    --json '{"code": "text(await tools.orders())"}'
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Annotated, Any, Literal

from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field
from sqlalchemy import CheckConstraint, Numeric, inspect, select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from toolweave import (
    Context,
    Decision,
    Engine,
    Namespace,
    OutputItem,
    Policy,
    RunResult,
    ToolError,
    WaitingCall,
    tool,
)

CHATS = "chats"
# This stands in for your own sign-in.
USERS = {"clerk-token": {"user": "1", "role": "clerk"}, "manager-token": {"user": "2", "role": "manager"}}

database = create_async_engine("sqlite+aiosqlite:///shop.db")
new_db_session = async_sessionmaker(database, expire_on_commit=False)


class Base(DeclarativeBase):
    """The shop's tables."""


class Order(Base):
    """An order. Its amounts are in dollars."""

    __tablename__ = "orders"
    __table_args__ = (CheckConstraint("refunded <= total"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[Decimal] = mapped_column(Numeric(10, 2))
    refunded: Mapped[Decimal] = mapped_column(Numeric(10, 2), default=0)


# A run has one database session, and that allows one call at a time.
shop = Namespace("shop", "Orders and refunds", concurrency=1)


@tool(read_only=True, namespace=shop)
async def orders(ctx: Context[AsyncSession]) -> list[Order]:
    """List the orders, each with its id, total and refunded dollars."""
    async with ctx.deps.begin():
        return list(await ctx.deps.scalars(select(Order).execution_options(populate_existing=True)))


@tool(namespace=shop)
async def refund(id: int, dollars: Annotated[int, Field(gt=0)], ctx: Context[AsyncSession]) -> Order:
    """Refund part of an order."""
    # It commits for itself, since a run that is resumed never repeats a write that has finished.
    async with ctx.deps.begin():
        if not (order := await ctx.deps.get(Order, id)):
            raise ToolError(f"There is no order {id}")
        order.refunded = Order.refunded + dollars
        await ctx.deps.flush()
        await ctx.deps.refresh(order)
    return order


def row_to_dict(row: Base) -> dict[str, Any]:
    return {column.key: getattr(row, column.key) for column in inspect(type(row)).column_attrs}


engine = Engine(
    tools=[orders, refund],
    policy=Policy(rules=[{"name": "large refunds", "tools": "refund", "when": "args.dollars > 100", "action": "ask"}]),
    identity=["user"],
    encoder=row_to_dict,
    mask_errors=True,
)
running: set[asyncio.Task[RunResult]] = set()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with database.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with new_db_session.begin() as db:
        if not await db.scalar(select(Order).limit(1)):
            db.add_all(Order(total=total) for total in (40, 250, 900))
    async with engine:
        yield
    await database.dispose()


app = FastAPI(lifespan=lifespan)


def signed_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> dict[str, str]:
    if bearer.credentials not in USERS:
        raise HTTPException(401)
    return USERS[bearer.credentials]


User = Annotated[dict[str, str], Depends(signed_in)]


def as_manager(user: User) -> dict[str, str]:
    if user["role"] != "manager":
        raise HTTPException(403)
    return user


Manager = Annotated[dict[str, str], Depends(as_manager)]


@app.post("/chats/{chat}/runs")
async def run_script(chat: int, code: Annotated[str, Body(embed=True)], user: User) -> AsyncIterable[dict[str, Any]]:
    """Run a model's script. Give a line of JSON for each output item as it comes, and then one for the result."""
    items = asyncio.Queue[OutputItem | None]()

    async def run() -> RunResult:
        session = await engine.session(CHATS, id=f"{user['user']}-{chat}", principal=user)
        async with new_db_session() as db:
            return await engine.run(code, session=session, deps=db, on_output=items.put_nowait)

    # In a task of its own, so that a client that leaves does not cut off a write.
    running.add(task := asyncio.create_task(run()))
    task.add_done_callback(running.discard)
    task.add_done_callback(lambda _: items.put_nowait(None))
    while item := await items.get():
        yield {"output": item}
    yield summary(task.result())


def summary(result: RunResult) -> dict[str, Any]:
    return result.model_dump(mode="json", include={"status", "value", "text"})


@app.get("/approvals")
async def approvals(manager: Manager) -> list[WaitingCall]:
    """List the calls that wait, in everyone's chats."""
    return await engine.waiting(CHATS)


class Answer(BaseModel):
    """What a manager says of one waiting call."""

    call_id: str
    action: Literal["approve", "deny"]


@app.post("/approvals")
async def decide(answer: Answer, manager: Manager) -> dict[str, Any]:
    """Decide one call, and let its script go on as the user who began it."""
    found = [one for one in await engine.waiting(CHATS) if one.call.id == answer.call_id]
    if not found or found[0].call.reason != "approval":
        raise HTTPException(404, "No such call waits for approval")
    [waiting] = found
    if waiting.principal and waiting.principal["user"] == manager["user"]:
        raise HTTPException(403, "Someone else must decide your own calls")
    session = await engine.session(CHATS, id=waiting.session_id, as_owner=True)
    decisions = {answer.call_id: Decision(answer.action, by=manager["user"])}
    async with new_db_session() as db:
        return summary(await engine.resume(waiting.run_id, session=session, decisions=decisions, deps=db))
