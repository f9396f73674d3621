"""Toolweave, through its public API, with default limits and the whole pipeline."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from acceptance import SERVERS, TOOLS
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
    """Run with a journal on disk."""
    # Beside the checkout, since the system's temporary folder may be in memory.
    with TemporaryDirectory(dir=Path(__file__).parents[1], prefix=".sessions-") as folder:
        async with Engine(tools=TOOLS, mcp=SERVERS) as engine:
            yield contender(engine, await engine.session(folder, id="speed"))


@asynccontextmanager
async def start_unrecorded() -> AsyncIterator[Contender]:
    """Run with no session, to compare with Monty, which keeps none."""
    async with Engine(tools=TOOLS, mcp=SERVERS) as engine:
        yield contender(engine, None)
