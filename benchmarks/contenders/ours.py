"""Toolweave, through its public API, with default limits and the whole pipeline."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from acceptance import TOOLS
from contenders.base import Contender, timed
from toolweave import Engine
from workloads import Workload


@asynccontextmanager
async def start() -> AsyncIterator[Contender]:
    async with Engine(tools=TOOLS) as engine:

        async def evaluate(workload: Workload) -> object:
            result = await engine.run(workload.script)
            if result.error:
                raise RuntimeError(result.error.message)
            return result.value

        yield Contender(version("toolweave"), timed(evaluate))
