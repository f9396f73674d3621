"""Measure what a journal on disk and a long session cost, as ratios in one run. A missed goal is only marked."""

import asyncio
import gc
import json
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from acceptance import TOOLS
from contenders.base import Contender
from contenders.ours import contender
from reporting import describe_machine, figure, print_table
from rounds import measure
from toolweave import Engine
from workloads import Workload, load_workloads

_ROUNDS = 21
_SHORT, _LONG = 10_000, 100_000
_STORING = Workload("load and store", 'store("n", (load("n") ?? 0) + 1); return 1', 1, None, None)


async def write_history(engine: Engine, path: Path, count: int) -> None:
    """Repeat a real turn of four entries: a question, a run with its store entry, and an answer."""
    session = await engine.session()
    await session.add_message({"role": "user", "content": "A question. " * 10})
    await engine.run('store("n", await tools.add({a: 1, b: 2}))', session=session)
    await session.add_message({"role": "assistant", "content": "An answer. " * 30})
    turn = await session.entries()
    await engine.session(path)
    with path.open("a") as file:
        for number in range(count):
            entry = turn[number % 4] | {"id": f"{number:x}", "parentId": f"{number - 1:x}" if number else None}
            if "runId" in entry.get("data", ()):
                entry["data"] = entry["data"] | {"runId": f"run{number}"}
            print(json.dumps(entry), file=file)


async def opening_ms(engine: Engine, path: Path) -> float:
    """Until its store can be read."""
    samples = []
    for _ in range(5):
        gc.collect()
        started = perf_counter()
        session = await engine.session(path)
        await session.store()
        samples.append(1000 * (perf_counter() - started))
        del session
    return median(samples)


async def medians(workload: Workload, contenders: Mapping[str, Contender]) -> list[float]:
    timings = await measure(workload, contenders, _ROUNDS)
    if errors := [timing.error for timing in timings.values() if timing.error]:
        raise RuntimeError(errors[0])
    return [timing.median_ms or 0 for timing in timings.values()]


def row(label: str, ms: float, baseline_ms: float, goal: float) -> list[str]:
    verdict = "met" if ms / baseline_ms <= goal else "MISSED"
    return [label, figure(ms), figure(baseline_ms), f"{figure(ms / baseline_ms)}x", f"{goal}x {verdict}"]


async def main(folder: Path) -> None:
    turn = load_workloads()["typical_turn"]
    async with Engine(tools=TOOLS) as engine:
        pair = {"disk": contender(engine, await engine.session(folder, id="turns")), "none": contender(engine, None)}
        rows = [row("typical_turn: journal on disk, against none", *await medians(turn, pair), 1.25)]

        per_entry = []
        for count in (_LONG, _SHORT):
            await write_history(engine, folder / f"{count}.jsonl", count)
            per_entry.append(await opening_ms(engine, folder / f"{count}.jsonl") * _LONG / count)
        rows.append(row(f"opening {_LONG:,} entries, against ten times {_SHORT:,}", *per_entry, 1.5))

        for workload in (turn, _STORING):
            sessions = {name: await engine.session(folder, id=name) for name in (f"{_LONG}", f"new{len(rows)}")}
            pair = {name: contender(engine, session) for name, session in sessions.items()}
            label = f"{workload.name}: {_LONG:,} entries, against a new session"
            rows.append(row(label, *await medians(workload, pair), 2))
    print(f"{describe_machine()}; median milliseconds\n")
    print_table(["measure", "ms", "baseline ms", "ratio", "goal"], rows)


if __name__ == "__main__":
    # Beside the checkout, since the system's temporary folder may be in memory.
    with TemporaryDirectory(dir=Path(__file__).parent, prefix=".sessions-") as scratch:
        asyncio.run(main(Path(scratch)))
