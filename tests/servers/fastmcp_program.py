"""A program with a FastMCP server in its own process. It needs the package `fastmcp`."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import ContextVar

from fastmcp import Context, FastMCP

from toolweave import Engine

tenant = ContextVar("tenant")


@asynccontextmanager
async def lifespan(_):
    print("opened")
    yield {"stock": 7}
    await asyncio.sleep(0.01)
    print("closed")


server = FastMCP("shop", lifespan=lifespan)


@server.tool
async def stock(ctx: Context) -> str:
    await ctx.report_progress(1, 2)
    asked = await ctx.elicit("Who?", response_type=str)
    return f"{ctx.lifespan_context['stock']} for {asked.data} of {tenant.get()}"


async def main():
    seen = []
    async with Engine(mcp=server, on_question=lambda question: {"value": "Ann"}) as engine:
        tenant.set("acme")
        result = await engine.run("return (await tools.mcp__shop__stock()).data", progress=seen.append)
        print(result.value if result.ok else result.text)
        print([(int(one.done), int(one.total)) for one in seen if one.done])


asyncio.run(main())
