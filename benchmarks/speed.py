"""Compare Toolweave's speed with its peers: warm engines, a fresh VM for each run, and every value checked.

Exits with 1 if an engine could not start or got a workload wrong. A missed goal is only marked.
"""

import argparse
import asyncio
import json
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from chart import draw
from contenders.base import Contender
from reporting import describe_machine, figure, print_table
from rounds import Timing, measure
from workloads import BUNDLED, Workload, load_workloads

OURS, UNRECORDED, PI, MONTY = "toolweave", "no-session", "pi", "monty"
# The function that starts each. It is imported on demand, so that a missing peer costs only its own column.
STARTS = {
    OURS: "ours:start",
    PI: "pi:start",
    "quickjs-rs": "wasm_quickjs:start",
    "native": "native_quickjs:start",
    UNRECORDED: "ours:start_unrecorded",
    MONTY: "monty:start",
}


def parse_arguments() -> tuple[argparse.Namespace, list[Workload]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "choices", nargs="*", metavar="FILE.toml|WORKLOAD", help="another file of workloads, and which of them to run"
    )
    parser.add_argument("--rounds", type=int, default=9, metavar="N", help="turns for each engine (default: 9)")
    parser.add_argument("--engines", default=",".join(STARTS), metavar="A,B", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the ratios")
    options = parser.parse_intermixed_args()
    options.engines = options.engines.split(",")
    files = [Path(choice) for choice in options.choices if choice.endswith(".toml")] or [BUNDLED]
    names = [choice for choice in options.choices if not choice.endswith(".toml")]
    if len(files) > 1:
        parser.error("give at most one file of workloads")
    try:
        workloads = load_workloads(files[0])
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {files[0]}: {error}")
    for kind, chosen, known in (("workload", names, workloads), ("engine", options.engines, STARTS)):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options, [workloads[name] for name in names or workloads]


async def compare(engines: list[str], workloads: list[Workload], rounds: int) -> dict[str, Any]:
    contenders: dict[str, Contender] = {}
    problems: list[str] = []
    results: dict[str, Any] = {}
    async with AsyncExitStack() as stack:
        for name in dict.fromkeys(engines):
            try:
                contenders[name] = await stack.enter_async_context(resolve_name(f"contenders.{STARTS[name]}")())
            except Exception as error:
                problems.append(f"{name} could not start: {type(error).__name__}: {error}")
        for workload in workloads:
            print(f"Timing {workload.name}", file=sys.stderr)
            timings = await measure(workload, contenders, rounds)
            problems += [f"{name} failed {workload.name}: {t.error}" for name, t in timings.items() if t.error]
            results[workload.name] = summarise(workload, timings)
    versions = {name: contender.version for name, contender in contenders.items()}
    return {
        "machine": describe_machine(),
        "rounds": rounds,
        "engines": versions,
        "workloads": results,
        "problems": problems,
    }


def summarise(workload: Workload, timings: dict[str, Timing]) -> dict[str, Any]:
    medians = {name: timing.median_ms for name, timing in timings.items() if timing.median_ms is not None}
    # Monty keeps no record, so it is compared with a run that keeps none.
    baselines = {name: UNRECORDED if name == MONTY else OURS for name in medians if name not in (OURS, UNRECORDED)}
    ratios = {name: medians[name] / medians[ours] for name, ours in baselines.items() if ours in medians}
    goals = {PI: workload.goal, MONTY: workload.monty_goal}
    return {
        "median_ms": medians,
        "runs": {name: len(timings[name].seconds) for name in medians},
        "ratios": ratios,
        "goals": {name: goal for name, goal in goals.items() if goal and name in ratios},
    }


def print_report(report: dict[str, Any]) -> None:
    def time_cell(result: dict[str, Any], engine: str) -> str:
        if engine not in result["median_ms"]:
            return "-"
        ratio = f" ({figure(result['ratios'][engine])}x)" if engine in result["ratios"] else ""
        return figure(result["median_ms"][engine]) + ratio

    def goal_cell(result: dict[str, Any], peer: str) -> str:
        goal = result["goals"].get(peer)
        return f"{goal}x {'met' if result['ratios'][peer] >= goal else 'MISSED'}" if goal else "-"

    print(f"{report['machine']}; {report['rounds']} rounds")
    for engine, version in report["engines"].items():
        print(f"  {engine}: {version}")
    print("\nMedian milliseconds, and in brackets the peer's time over Toolweave's. Monty's is over no-session's.\n")
    print_table(
        ["workload", *report["engines"], "goal against pi", "against monty"],
        [
            [name, *(time_cell(result, engine) for engine in report["engines"])]
            + [goal_cell(result, peer) for peer in (PI, MONTY)]
            for name, result in report["workloads"].items()
        ],
    )
    for problem in report["problems"]:
        print(f"\n{problem}")


def main() -> int:
    options, workloads = parse_arguments()
    report = asyncio.run(compare(options.engines, workloads, options.rounds))
    if options.chart:
        options.chart.write_text(draw(report))
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
