"""QuickJS compiled for this machine, with no sandbox: the baseline for computation."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

import quickjs  # type: ignore[import-untyped]

from contenders.base import MEMORY_BYTES, Contender, timed
from workloads import Workload


async def _evaluate(workload: Workload) -> object:
    context = quickjs.Context()
    context.set_memory_limit(MEMORY_BYTES)
    context.eval(
        f"(async () => {{{workload.script}\n}})().then("
        "value => globalThis.outcome = JSON.stringify({value}),"
        "error => globalThis.outcome = JSON.stringify({error: String(error)}))"
    )
    while context.execute_pending_job():
        pass
    outcome = json.loads(context.get("outcome"))
    if "error" in outcome:
        raise RuntimeError(outcome["error"])
    return outcome.get("value")


@asynccontextmanager
async def start() -> AsyncIterator[Contender]:
    yield Contender(f"quickjs-ng {version('quickjs-ng')}", timed(_evaluate), lambda workload: not workload.calls_tools)
