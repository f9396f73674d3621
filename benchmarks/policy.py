"""Measure what a policy costs, as ratios in one run. A missed goal is only marked."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from acceptance import TOOLS
from contenders.ours import contender
from reporting import describe_machine, figure, print_table
from rounds import measure
from toolweave import Engine, Policy, tool
from workloads import load_workloads

_ROUNDS, _RULES_GOAL, _TRUST_GOAL = 21, 1.10, 1.5
_OTHERS = [tool(lambda: None, name=f"other_{number}") for number in range(100)]
_RULES = {
    "no policy": None,
    "100 rules on other tools": Policy(
        rules=[{"tools": other.name, "when": "args.n > 1", "action": "deny"} for other in _OTHERS]
    ),
    "one condition on each call": Policy(rules=[{"when": "has(args.value) && args.value == -1", "action": "deny"}]),
}


def _trusting(values: str) -> Policy:
    """Make a policy under which typical_turn completes only if its trust has taken the login that it picks."""
    return Policy(
        trust=[{"name": "logins", "tools": "rows", "values": values}],
        rules=[{"tools": "echo", "when": '!known(args.value, ["logins"])', "action": "deny"}],
    )


_TRUSTS = {
    "no policy": None,
    "a trust in a member of each row": _trusting("result.map(row, row.user.login)"),
    "the same, with a filter": _trusting("result.filter(row, row.score >= 0).map(row, row.user.login)"),
    "three members, 250 values": _trusting("result.map(row, [row.id, row.title, row.user.login])"),
}


async def _compare(name: str, policies: Mapping[str, Policy | None], folder: str | None = None) -> list[float]:
    """Print a workload's time under each policy, and give the ratios to the first. A `folder` holds the sessions."""
    workload = load_workloads()[name]
    async with AsyncExitStack() as stack:
        contenders = {}
        for number, (label, policy) in enumerate(policies.items()):
            engine = await stack.enter_async_context(Engine(tools=TOOLS + _OTHERS, policy=policy))
            contenders[label] = contender(engine, await engine.session(folder, id=f"s{number}") if folder else None)
            calls = (await engine.run(workload.script)).usage.calls
        timings = await measure(workload, contenders, _ROUNDS)
    if errors := [timing.error for timing in timings.values() if timing.error]:
        raise RuntimeError(errors[0])
    medians = {label: timing.median_ms or 0 for label, timing in timings.items()}
    bare = medians["no policy"]
    print(f"\n{name}, {calls:,} calls, {'with a journal on disk' if folder else 'with no session'}\n")
    print_table(
        ["policy", "median ms", "ratio", "added µs a call"],
        [[label, figure(ms), f"{ms / bare:.2f}x", figure(1000 * (ms - bare) / calls)] for label, ms in medians.items()],
    )
    return [ms / bare for ms in medians.values()]


async def main() -> None:
    print(describe_machine())
    rules = (await _compare("parallel_calls", _RULES))[1]
    # Beside the checkout, since the system's temporary folder may be in memory.
    with TemporaryDirectory(dir=Path(__file__).parents[1], prefix=".sessions-") as folder:
        tables = [await _compare("typical_turn", _TRUSTS, place) for place in (folder, None)]
    print(f"\nGoal for the 100 rules: {_RULES_GOAL:.2f}x, {'met' if rules <= _RULES_GOAL else 'MISSED'}")
    for label, *ratios in list(zip(_TRUSTS, *tables, strict=True))[1:]:
        print(f"Goal for {label}: {_TRUST_GOAL:.2f}x, {'met' if max(ratios) <= _TRUST_GOAL else 'MISSED'}")


if __name__ == "__main__":
    asyncio.run(main())
