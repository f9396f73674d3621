"""Time one workload on several engines, interleaved so that a change in the machine's speed reaches all."""

import asyncio
import json
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter

from contenders.base import Contender
from workloads import Workload

# A turn repeats the workload back to back, so work that an engine defers counts against its own next run.
_TURN_SECONDS = 0.15
_WARM_UP_SECONDS = 0.5
# Lets the last engine finish cleaning up before the next is timed.
_SETTLE_SECONDS = 0.03


@dataclass
class Timing:
    """The times of one contender on one workload, or why it failed."""

    seconds: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def median_ms(self) -> float | None:
        return None if self.error else 1000 * median(self.seconds)


async def measure(workload: Workload, contenders: Mapping[str, Contender], rounds: int) -> dict[str, Timing]:
    """Give each engine that accepts the workload a turn in every round, after one to warm up."""
    timings = {name: Timing() for name, contender in contenders.items() if contender.accepts(workload)}
    order = deque(timings)
    for number in range(rounds + 1):
        for name in order:
            if timings[name].error:
                continue
            try:
                seconds = await _take_turn(contenders[name], workload, _TURN_SECONDS if number else _WARM_UP_SECONDS)
            except Exception as error:
                timings[name].error = f"{type(error).__name__}: {error}"
            else:
                timings[name].seconds += seconds if number else []
        order.rotate()
    return timings


async def _take_turn(contender: Contender, workload: Workload, duration: float) -> list[float]:
    await asyncio.sleep(_SETTLE_SECONDS)
    # As text, since Python holds True equal to 1.
    expected = json.dumps(workload.expected, sort_keys=True)
    samples: list[float] = []
    ends = perf_counter() + duration
    while not samples or perf_counter() < ends:
        seconds, value = await contender.run(workload)
        if (actual := json.dumps(value, sort_keys=True)) != expected:
            raise ValueError(f"expected {expected[:100]}, got {actual[:100]}")
        samples.append(seconds)
    return samples
