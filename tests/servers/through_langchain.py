"""A script calls an MCP server through LangChain's own client. It needs `langchain-mcp-adapters`, and so `mcp` 1."""

import asyncio
import sys

from langchain_mcp_adapters.client import MultiServerMCPClient

from toolweave import Engine
from toolweave.langchain import from_langchain

SERVER = """
from mcp.server import FastMCP

server = FastMCP()

@server.tool()
def add(a: int, b: int) -> str:
    return f"It is {a + b}."

server.run()
"""


async def main():
    client = MultiServerMCPClient({"sums": {"transport": "stdio", "command": sys.executable, "args": ["-c", SERVER]}})
    async with Engine(tools=from_langchain(await client.get_tools())) as engine:
        print((await engine.run("return tools.add({a: 2, b: 3})")).text)


asyncio.run(main())
