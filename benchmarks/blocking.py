"""Measure what `BlockingEngine` adds to a run, against `Engine` in the same process. A missed goal is only marked."""

import asyncio
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from reporting import describe_machine, figure, print_table
from toolweave import BlockingEngine, Engine, RunResult, tool

_ROUNDS, _RUNS, _GOAL_MS = 15, 40, 1.0


@tool(read_only=True)
def plain(n: int) -> int:
    return n


@tool(read_only=True)
async def awaited(n: int) -> int:
    return n


# Each returns 10.
_SCRIPTS = {
    "no call": "return 10",
    "one call of a plain tool": "return tools.plain({n: 10})",
    "one call of an async tool": "return tools.awaited({n: 10})",
    "ten plain calls in turn": "let sum = 0; while (sum < 10) sum += await tools.plain({n: 1}); return sum",
    "ten plain calls at once": "return (await Promise.all(Array(10).fill({n: 1}).map(tools.plain))).length",
}


def stopwatch() -> Callable[[RunResult], float]:
    """Give a function that checks a result, and tells the milliseconds since now."""
    began = perf_counter()

    def stop(result: RunResult) -> float:
        if result.value != 10:
            raise RuntimeError(result.text)
        return 1000 * (perf_counter() - began)

    return stop


async def main() -> None:
    rows, worst = [], 0.0
    with TemporaryDirectory() as folder, BlockingEngine(tools=[plain, awaited]) as blocking:
        async with Engine(tools=[plain, awaited]) as engine:
            session, its_session = await engine.session(folder, id="a"), blocking.session(folder, id="b")
            for name, code in _SCRIPTS.items():
                direct: list[float] = []
                blocked: list[float] = []
                # They take turns, so that a change in the machine's speed reaches both.
                for _ in range(_ROUNDS + 1):
                    direct += [stopwatch()(await engine.run(code, session=session)) for _ in range(_RUNS)]
                    await asyncio.sleep(0.03)
                    blocked += [stopwatch()(blocking.run(code, session=its_session)) for _ in range(_RUNS)]
                    await asyncio.sleep(0.03)
                # The first round only warms up.
                base, ours = median(direct[_RUNS:]), median(blocked[_RUNS:])
                rows.append([name, figure(base), figure(ours), f"{ours / base:.2f}x", f"{ours - base:+.2f}"])
                worst = max(worst, ours - base)
    print(f"{describe_machine()}; median milliseconds, with a journal on disk\n")
    print_table(["script", "Engine", "BlockingEngine", "ratio", "added"], rows)
    print(f"\nGoal: at most {_GOAL_MS:.0f} ms added, {'met' if worst <= _GOAL_MS else 'MISSED'}")


if __name__ == "__main__":
    asyncio.run(main())
