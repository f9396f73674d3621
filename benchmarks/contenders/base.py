"""What every engine offers the benchmark."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter

from workloads import Workload

# Toolweave's defaults, so that every engine works under limits of the same size.
TIMEOUT_SECONDS = 120
MEMORY_BYTES = 256 * 2**20

# Runs a workload in a fresh VM, and gives the seconds that took and the value.
Run = Callable[[Workload], Awaitable[tuple[float, object]]]


@dataclass(frozen=True)
class Contender:
    """An engine that is measured, and how to run a workload on it."""

    version: str
    run: Run
    accepts: Callable[[Workload], bool] = lambda workload: True


def timed(evaluate: Callable[[Workload], Awaitable[object]]) -> Run:
    async def run(workload: Workload) -> tuple[float, object]:
        started = perf_counter()
        value = await evaluate(workload)
        return perf_counter() - started, value

    return run
