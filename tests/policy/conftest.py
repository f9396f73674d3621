import sys
from contextlib import AsyncExitStack
from decimal import Decimal
from types import SimpleNamespace

import anyio
import pytest
from pydantic import SecretStr

from policy.office import Office
from toolweave import Context, Engine, Policy, tool

# The library that this module compares with has no build for later Pythons.
collect_ignore = ["test_cel_reference.py"] if sys.version_info >= (3, 15) else []


@tool(name="refund-order")
async def refund(amount: Decimal, ctx: Context, urgent: bool = False, to: str = "ann") -> str:
    ctx.deps.append(float(amount))
    await anyio.sleep(0.001)
    return "refunded"


@tool
async def relay(name: str, arguments: dict, ctx: Context):
    return await ctx.call(name, arguments)


@tool(read_only=True)
async def crm_get(ctx: Context, fail: bool = False) -> str:
    if fail:
        raise ValueError("private data")
    return "private data"


@tool
async def crm_update() -> str:
    return "private data"


@tool
async def mail(ctx: Context, text: str = "") -> None:
    ctx.deps.append(text)


@tool(cost=0.1)
async def paid(ctx: Context) -> None:
    ctx.deps.append("paid")
    await anyio.sleep(0.005)


@tool(secret=["pin"])
async def log_in(user: str, password: SecretStr, pin: str = "", padding: str = "") -> None:
    raise ValueError(f"wrong: {password.get_secret_value()} {pin}")


TOOLS = [refund, relay, crm_get, crm_update, mail, paid, log_in]


@pytest.fixture
async def under(tmp_path):
    """Open an engine with these rules, on the test's one session file and one list of effects."""
    effects = []

    async def opening(*rules, default="allow", principal=None, **options):
        policy = Policy(default=default, rules=rules) if rules or default != "allow" else None
        engine = await stack.enter_async_context(Engine(tools=TOOLS, policy=policy, **options))
        session = await engine.session(tmp_path / "s.jsonl", principal=principal)

        def bound(method):
            return lambda *given, **named: method(*given, **{"session": session, "deps": effects} | named)

        methods = {name: bound(getattr(engine, name)) for name in ("run", "call", "resume")}
        return SimpleNamespace(engine=engine, session=session, effects=effects, **methods)

    async with AsyncExitStack() as stack:
        yield opening


@pytest.fixture
async def office(tmp_path):
    async with (opened := Office(tmp_path)).stack:
        yield opened
