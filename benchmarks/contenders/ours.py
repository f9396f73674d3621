"""Toolweave, through its public API, with default limits and the whole pipeline."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from acceptance import TOOLS
from contenders.base import Contender, timed
from toolweave import Engine, Session
from workloads import Workload


def contender(engine: Engine, session: Session | None) -> Contender:
    async def evaluate(workload: Workload) -> object:
        result = await engine.run(workload.script, session=session)
        if result.error:
            raise RuntimeError(result.error.message)
        return result.value

    return Contender(version("toolweave"), timed(evaluate))


@asynccontextmanager
async def start() -> AsyncIterator[Contender]:
    async with Engine(tools=TOOLS) as engine:
        yield contender(engine, None)
