"""Measure each workload at ten times its data, against itself."""

import asyncio
import tracemalloc
from statistics import median
from tempfile import TemporaryDirectory

from acceptance import SERVERS, TOOLS
from reporting import describe_machine, figure, print_table
from toolweave import Engine, Limits, RunResult, Session
from workloads import load_workloads

_ROUNDS = 5
_LIMITS = Limits(calls=20_000, memory=2**30)


async def _run(engine: Engine, session: Session, script: str) -> RunResult:
    if not (result := await engine.run(script, session=session)).ok:
        raise RuntimeError(result.text)
    return result


async def measure(engine: Engine, session: Session, scripts: list[str]) -> list[list[float]]:
    """For each script: milliseconds, fuel, and the peak bytes of the VM and of the host's Python objects."""
    rounds = [[await _run(engine, session, script) for script in scripts] for _ in range(_ROUNDS + 1)]
    figures = []
    for script, results in zip(scripts, zip(*rounds[1:], strict=True), strict=True):
        tracemalloc.start()
        usage = (await _run(engine, session, script)).usage
        host_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        figures.append([median(r.usage.wall_ms for r in results), usage.fuel, usage.peak_memory, host_peak])
    return figures


async def main(folder: str) -> None:
    rows = []
    async with Engine(tools=TOOLS, mcp=SERVERS, limits=_LIMITS) as engine:
        for name, workload in load_workloads().items():
            if workload.size:
                larger = workload.script.replace(f" {workload.size}", f" {10 * workload.size}", 1)
                small, large = await measure(engine, await engine.session(folder, id=name), [workload.script, larger])
                rows.append([name, *(f"{figure(b / a)}x" for a, b in zip(small, large, strict=True))])
    print(f"{describe_machine()}\n")
    print_table(["workload", "time", "fuel", "VM memory", "host memory"], rows)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        asyncio.run(main(scratch))
