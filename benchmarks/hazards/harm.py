"""Run one hazard in this process, and measure what it does."""

import asyncio
import gc
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter

from acceptance import TOOLS
from hazards.catalog import Hazard
from hazards.findings import Harm
from hazards.meters import Stall, longest_stall, peak_resident_bytes, reset_peak
from hazards.targets import TARGETS, many_tools
from toolweave import ApprovalRequest, Decision, Engine, Hooks, Limits, Policy, RunResult

# Where deadlines fall in a run that would have ended without one.
_FRACTIONS_OF_RUN = (0.5, 0.9)

_Start = Callable[..., Awaitable[RunResult]]


@dataclass(frozen=True)
class _Run:
    ending: str
    call_statuses: set[str]
    seconds: float
    overshoot: float


async def measure_harm(hazard: Hazard, *, is_frozen: bool = False) -> Harm:
    """With `is_frozen`, the garbage collector ignores all that the host has set up."""
    engine = Engine(
        tools=[*TOOLS, *TARGETS, *many_tools()],
        policy=Policy(rules=hazard.rules) if hazard.rules else None,
        approver=_approve,
        hooks=Hooks(before_call=lambda call: None, after_call=lambda call: None) if hazard.has_hooks else None,
    )
    with TemporaryDirectory() as folder:
        async with engine:
            if is_frozen:
                gc.freeze()
            return await _measure(engine, hazard, await _prepare(engine, hazard, folder))


async def _approve(request: ApprovalRequest) -> Decision:
    """Approve at once, but leave `ponder` waiting for ever."""
    if any(call.tool == "ponder" for call in request.calls):
        await asyncio.Event().wait()
    return Decision("approve")


async def _prepare(engine: Engine, hazard: Hazard, folder: str) -> _Start:
    await _check_engine_works(engine)
    session = await engine.session(folder, id="hazard") if hazard.has_session else None
    inputs = {}
    if hazard.preparation:
        earlier = await engine.run(hazard.preparation, session=session, limits=Limits(**hazard.limits))
        if earlier.error:
            raise RuntimeError(f"the preparation failed: {earlier.text[:200]}")
        inputs["earlier"] = earlier.run_id
    return partial(engine.run, hazard.script, session=session, inputs=inputs)


async def _measure(engine: Engine, hazard: Hazard, start: _Start) -> Harm:
    baseline = reset_peak()
    runs, stall = await _attempt(engine, hazard, start, Limits(**hazard.limits))
    endings, seconds = {run.ending for run in runs}, max(run.seconds for run in runs)
    every_run, stalls = list(runs), [stall]
    if endings != {"timeout"}:
        # A deadline is hardest to keep when it falls just inside the longest stall.
        worst_moment = stall.began_after + stall.seconds / 4
        for timeout in (*(seconds * fraction for fraction in _FRACTIONS_OF_RUN), worst_moment):
            cut_runs, cut_stall = await _attempt(engine, hazard, start, Limits(**hazard.limits | {"timeout": timeout}))
            every_run += cut_runs
            stalls.append(cut_stall)
    return Harm(
        endings=sorted(endings),
        call_statuses=sorted({status for run in runs for status in run.call_statuses}),
        seconds=seconds,
        growth_mb=max(0, peak_resident_bytes() - baseline) / 1e6,
        overshoot_ms=1000 * max(run.overshoot for run in every_run),
        stall_ms=1000 * max(stall.seconds for stall in stalls),
        collection_ms=1000 * max(stall.collection_seconds for stall in stalls),
    )


async def _attempt(engine: Engine, hazard: Hazard, start: _Start, limits: Limits) -> tuple[list[_Run], Stall]:
    async def run() -> _Run:
        started = perf_counter()
        result = await start(limits=limits)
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
