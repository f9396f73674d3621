"""A few tools that remember their writes, and a folder of saved scripts to use them."""

import asyncio
import json

from toolweave import Context, Engine, Policy, tool

ASKS_ABOUT_LARGE = """
default = "allow"

[[rule]]
tools = "refund"
when = "args.amount > 100"
action = "ask"
"""


class Shop:
    def __init__(self, folder):
        self.folder, self.paid = folder, []
        folder.mkdir()

    @tool(read_only=True)
    async def orders(self) -> list[int]:
        return [20, 150, 300]

    @tool(cost=1)
    async def refund(self, amount: int, note: str = "") -> str:
        self.paid.append(amount)
        return f"paid {amount}"

    @tool(read_only=True)
    async def wait(self, ms: int) -> None:
        await asyncio.sleep(ms / 1000)

    @tool
    async def relay(self, name: str, ctx: Context) -> object:
        return await ctx.call(name)

    def save(self, name, code, tools=("*",), **header):
        (self.folder / f"{name}.js").write_text(f"// @tool: {json.dumps({'tools': tools, **header})}\n{code}\n")

    def engine(self, policy=None, **options):
        if policy:
            (path := self.folder.with_name("policy.toml")).write_text(policy)
            options["policy"] = Policy.load(path)
        tools = [self.orders, self.refund, self.wait, self.relay, *options.pop("tools", ())]
        return Engine(tools=tools, **{"scripts": self.folder} | options)
