"""Measure what a policy costs, as ratios in one run. A missed goal is only marked."""

import asyncio
from contextlib import AsyncExitStack

from acceptance import TOOLS
from contenders.ours import contender
from reporting import describe_machine, figure, print_table
from rounds import measure
from toolweave import Engine, Policy, tool
from workloads import load_workloads

_ROUNDS, _GOAL = 21, 1.10
_OTHERS = [tool(lambda: None, name=f"other_{number}") for number in range(100)]
_POLICIES = {
    "no policy": None,
    "100 rules on other tools": [{"tools": other.name, "when": "args.n > 1", "action": "deny"} for other in _OTHERS],
    "one condition on each call": [{"when": "has(args.value) && args.value == -1", "action": "deny"}],
}


async def main() -> None:
    workload = load_workloads()["parallel_calls"]
    async with AsyncExitStack() as stack:
        engines = {
            name: await stack.enter_async_context(Engine(tools=TOOLS + _OTHERS, policy=rules and Policy(rules=rules)))
            for name, rules in _POLICIES.items()
        }
        calls = (await engines["no policy"].run(workload.script)).usage.calls
        timings = await measure(workload, {name: contender(engine, None) for name, engine in engines.items()}, _ROUNDS)
    if errors := [timing.error for timing in timings.values() if timing.error]:
        raise RuntimeError(errors[0])
    medians = {name: timing.median_ms or 0 for name, timing in timings.items()}
    bare, many, _ = medians.values()
    print(f"{describe_machine()}; parallel_calls, {calls:,} calls\n")
    print_table(
        ["policy", "median ms", "ratio", "added µs a call"],
        [[name, figure(ms), f"{ms / bare:.2f}x", figure(1000 * (ms - bare) / calls)] for name, ms in medians.items()],
    )
    print(f"\nGoal for the 100 rules: {_GOAL:.2f}x, {'met' if many / bare <= _GOAL else 'MISSED'}")


if __name__ == "__main__":
    asyncio.run(main())
