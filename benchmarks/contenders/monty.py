"""Monty: a Python interpreter in a pool of worker processes. It runs each workload's Python twin."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import msgspec
from pydantic_monty import AsyncMonty, ResourceLimits

from acceptance import FUNCTIONS
from contenders.base import MEMORY_BYTES, TIMEOUT_SECONDS, Contender, Run, timed
from workloads import Workload

# A thousand calls need more than the default of a thousand suspensions.
_LIMITS = ResourceLimits(max_memory=MEMORY_BYTES, max_feed_duration_secs=TIMEOUT_SECONDS, max_suspensions=100_000)
_TRIALS = 3


def _as_json(function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[str]]:
    async def call(**arguments: Any) -> str:
        return msgspec.json.encode(await function(**arguments)).decode()

    return call


async def _fastest(runs: list[Run], workload: Workload) -> Run:
    trials = [((await run(workload))[0], run) for _ in range(_TRIALS) for run in runs]
    return min(trials, key=lambda trial: trial[0])[1]


@asynccontextmanager
async def start() -> AsyncIterator[Contender]:
    functions = FUNCTIONS | {f"{name}_as_json": _as_json(function) for name, function in FUNCTIONS.items()}
    fastest_runs: dict[str, Run] = {}

    def run_in(pool: AsyncMonty) -> Run:
        async def evaluate(workload: Workload) -> object:
            assert workload.python is not None
            async with pool.checkout(limits=_LIMITS) as session:
                return await session.feed_run(workload.python, external_lookup=functions)

        return timed(evaluate)

    # Streaming speeds up parallel calls and slows sequential ones, so each workload gets the mode that suits it.
    async with AsyncMonty(stream_async_calls=False) as plain, AsyncMonty(stream_async_calls=True) as streaming:

        async def run(workload: Workload) -> tuple[float, object]:
            if workload.name not in fastest_runs:
                fastest_runs[workload.name] = await _fastest([run_in(plain), run_in(streaming)], workload)
            return await fastest_runs[workload.name](workload)

        yield Contender(version("pydantic-monty"), run, lambda workload: workload.python is not None)
