"""Run one hazard in this process, and measure what it does."""

import asyncio
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from acceptance import TOOLS
from hazards.catalog import Hazard
from hazards.findings import Harm
from hazards.meters import Stall, longest_stall, peak_resident_bytes, resident_bytes
from toolweave import Engine, Limits, tool

# Where deadlines fall in a run that would have ended without one.
_FRACTIONS_OF_RUN = (0.5, 0.9)


@tool(read_only=True)
async def hold(value: Any) -> None:
    """Keep the value for a moment, so that parallel calls overlap."""
    await asyncio.sleep(0.1)


@dataclass(frozen=True)
class _Run:
    ending: str
    call_statuses: set[str]
    seconds: float
    overshoot: float


async def measure_harm(hazard: Hazard) -> Harm:
    async with Engine(tools=[*TOOLS, hold]) as engine:
        await _check_engine_works(engine)
        baseline = resident_bytes()
        runs, stall = await _attempt(engine, hazard, Limits(**hazard.limits))
        endings, seconds = {run.ending for run in runs}, max(run.seconds for run in runs)
        every_run, stalls = list(runs), [stall]
        if endings != {"timeout"}:
            # A deadline is hardest to keep when it falls just inside the longest stall.
            worst_moment = stall.began_after + stall.seconds / 4
            for timeout in (*(seconds * fraction for fraction in _FRACTIONS_OF_RUN), worst_moment):
                cut_runs, cut_stall = await _attempt(engine, hazard, Limits(**hazard.limits | {"timeout": timeout}))
                every_run += cut_runs
                stalls.append(cut_stall)
        return Harm(
            endings=sorted(endings),
            call_statuses=sorted({status for run in runs for status in run.call_statuses}),
            seconds=seconds,
            growth_mb=max(0, peak_resident_bytes() - baseline) / 1e6,
            overshoot_ms=1000 * max(run.overshoot for run in every_run),
            stall_ms=1000 * max(stall.seconds for stall in stalls),
        )


async def _attempt(engine: Engine, hazard: Hazard, limits: Limits) -> tuple[list[_Run], Stall]:
    async def run() -> _Run:
        started = perf_counter()
        result = await engine.run(hazard.script, limits=limits)
        seconds = perf_counter() - started
        ending = result.error.kind if result.error else "completed"
        return _Run(ending, {call.status for call in result.calls}, seconds, max(0, seconds - limits.timeout))

    async with longest_stall() as stall:
        runs = await asyncio.gather(*(run() for _ in range(hazard.simultaneous_runs)))
        await _check_engine_works(engine)
    return runs, stall


async def _check_engine_works(engine: Engine) -> None:
    result = await engine.run("return tools.echo({value: 1})")
    if result.value != 1:
        raise RuntimeError(f"the engine failed a harmless script: {result.text[:200]}")
