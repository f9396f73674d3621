"""Time a short script and the event loop, alone and beside a script that spins."""

import asyncio
from statistics import median
from time import perf_counter

from acceptance import TOOLS
from hazards.findings import Responsiveness
from hazards.meters import longest_stall
from toolweave import Engine, tool

_SHORT_SCRIPT = "return tools.echo({value: 1})"
_WATCH_SECONDS = 1.5
_PAUSE_SECONDS = 0.005


async def measure_neighbour() -> tuple[Responsiveness, Responsiveness]:
    about_to_spin = asyncio.Event()

    @tool(read_only=True)
    async def announce() -> None:
        """Say that the script is running."""
        about_to_spin.set()

    async with Engine(tools=[*TOOLS, announce]) as engine:
        await engine.run(_SHORT_SCRIPT)
        alone = await _watch(engine)
        spinner = asyncio.create_task(engine.run("await tools.announce({}); for (;;);"))
        await about_to_spin.wait()
        beside_spinner = await _watch(engine)
        if spinner.done():
            raise RuntimeError(f"the spinning script ended before the measurement: {spinner.result().text[:200]}")
        spinner.cancel()
        await asyncio.wait([spinner])
    return alone, beside_spinner


async def _watch(engine: Engine) -> Responsiveness:
    durations = []
    ends = perf_counter() + _WATCH_SECONDS
    async with longest_stall() as stall:
        while (started := perf_counter()) < ends:
            result = await engine.run(_SHORT_SCRIPT)
            durations.append(perf_counter() - started)
            if result.value != 1:
                raise RuntimeError(f"the short script failed: {result.text[:200]}")
            await asyncio.sleep(_PAUSE_SECONDS)
    return Responsiveness(1000 * median(durations), 1000 * max(durations), 1000 * stall.seconds)
