"""The tools of the worker processes. Their ledger is a file that the engine knows nothing of."""

import asyncio
import os
from pathlib import Path

from toolweave import tool


@tool
async def pay(to: str, ms: int = 0) -> int:
    await asyncio.sleep(ms / 1000)
    with Path("ledger").open("a") as ledger:
        ledger.write(f"{to}\n")
    await asyncio.sleep(ms / 1000)
    return os.getpid()


@tool(read_only=True)
async def wait(ms: int) -> int:
    await asyncio.sleep(ms / 1000)
    return os.getpid()
