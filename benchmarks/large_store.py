"""Measure what a large store costs a run that loads nothing, and one that loads 6 MB."""

import asyncio
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from acceptance import TOOLS
from contenders.base import Contender
from contenders.ours import contender
from reporting import describe_machine, figure, print_table
from rounds import measure
from toolweave import Engine, Session
from workloads import Workload, load_workloads

_ROUNDS = 15
_ROWS = "(await tools.rows({n: 50000}))"
_FILL = 'for (let n = 0; n < 10; n++) store(`${inputs.part}.${n}`, `${inputs.part}.${n}`.padEnd(5e6, "x"))'


def _with_script(engine: Engine, session: Session, script: str) -> Contender:
    """Give a contender that runs this script in place of the workload's."""
    ours = contender(engine, session)
    return replace(ours, run=lambda workload: ours.run(replace(workload, script=script)))


async def _row(name: str, workload: Workload, contenders: dict[str, Contender]) -> list[str]:
    timings = await measure(workload, contenders, _ROUNDS)
    if errors := [timing.error for timing in timings.values() if timing.error]:
        raise RuntimeError(errors[0])
    without, with_store = (timing.median_ms for timing in timings.values())
    return [name, figure(without), figure(with_store), f"{with_store / without:.2f}"]


async def main(folder: str) -> None:
    workloads = load_workloads()
    start, reduce = workloads["start"], workloads["reduce_6mb"]
    async with Engine(tools=TOOLS) as engine:
        empty, full = [await engine.session(folder, id=name) for name in ("empty", "full")]
        results = [await engine.run(_FILL, session=full, inputs={"part": part}) for part in range(4)]
        results.append(await engine.run(f'store("rows", {_ROWS})', session=full))
        assert all(result.ok for result in results) and _ROWS in reduce.script
        loading = _with_script(engine, full, reduce.script.replace(_ROWS, 'load("rows")'))
        plain = contender(engine, empty)
        rows = [
            await _row("start, with 206 MB unread", start, {"without": plain, "with": contender(engine, full)}),
            await _row("reduce_6mb, from the store", reduce, {"without": plain, "with": loading}),
        ]
    print(f"{describe_machine()}\n")
    print_table(["workload", "without the store, ms", "with it, ms", "ratio"], rows)


if __name__ == "__main__":
    # Beside the checkout, since the system's temporary folder may be in memory.
    with TemporaryDirectory(dir=Path(__file__).parents[1], prefix=".sessions-") as scratch:
        asyncio.run(main(scratch))
