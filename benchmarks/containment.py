"""Measure what hostile scripts do to their host, each in a fresh process with 10,000 tools.

Exits with 1 if a goal is missed. A script that ends before its deadline runs three more times, under deadlines
that fall within it.
"""

import argparse
import sys
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby

from acceptance import SCRIPTS
from hazards.catalog import Hazard, load_hazards
from hazards.findings import MOST_DELAY_MS, Goals
from hazards.fresh_host import HostError, in_fresh_host
from hazards.harm import measure_harm
from hazards.neighbour import measure_neighbour
from reporting import describe_machine, figure, print_table

NEIGHBOUR = "spinning_neighbour"


def read_arguments(known: list[str]) -> tuple[set[str], bool]:
    """Give the chosen cases, and whether to freeze."""
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"cases: {', '.join(known)}")
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="CASE", help="names or globs (default: all)")
    parser.add_argument("--freeze", action="store_true", help="call gc.freeze() once the engine is open")
    arguments = parser.parse_args()
    chosen: set[str] = set()
    for pattern in arguments.patterns:
        if not (matches := {name for name in known if fnmatchcase(name, pattern)}):
            parser.error(f"no case matches {pattern!r}; choose from {', '.join(known)}")
        chosen |= matches
    return chosen, arguments.freeze


def report_hazards(hazards: list[Hazard], goals: Goals, *, is_frozen: bool) -> list[str]:
    """Print a row for each hazard, and return the problems."""
    header = ["case", "ending", "calls", "seconds", "growth MB", "overshoot ms", "longest stall ms", "longest GC ms"]
    rows, problems = [], []
    for hazard in hazards:
        print(f"Measuring {hazard.name}", file=sys.stderr)
        try:
            harm = in_fresh_host(partial(measure_harm, hazard, is_frozen=is_frozen))
        except HostError as error:
            rows.append([hazard.name, *["-"] * (len(header) - 1)])
            problems.append(f"{hazard.name}: {error}")
            continue
        figures = map(figure, (harm.seconds, harm.growth_mb, harm.overshoot_ms, harm.stall_ms, harm.collection_ms))
        rows.append([hazard.name, ", ".join(harm.endings), ", ".join(harm.call_statuses) or "-", *figures])
        surprises = [f"unexpected ending: {end}" for end in harm.endings if end not in hazard.acceptable_endings]
        if hazard.call_statuses not in (None, harm.call_statuses):
            surprises.append(f"its calls were {harm.call_statuses}, not {hazard.call_statuses}")
        problems += [f"{hazard.name}: {problem}" for problem in (*surprises, *harm.missed_goals(goals))]
    print(
        f"\nGoals: the host grows by at most {goals.growth_mb} MB, its loop stalls for at most {goals.stall_ms} ms, "
        f"and it overshoots by at most {goals.overshoot_ms} ms.\n"
    )
    print_table(header, rows)
    return problems


def report_neighbour() -> list[str]:
    """Print how a spinning script affects the others, and return the problems."""
    print(f"Measuring {NEIGHBOUR}", file=sys.stderr)
    try:
        alone, beside_spinner = in_fresh_host(measure_neighbour)
    except HostError as error:
        return [f"{NEIGHBOUR}: {error}"]
    print(f"\nGoal: a spinning script delays neither another script nor the event loop by over {MOST_DELAY_MS} ms.\n")
    print_table(
        ["a short script", "median ms", "slowest ms", "longest stall ms"],
        [
            [label, *map(figure, (found.median_ms, found.slowest_ms, found.stall_ms))]
            for label, found in (("alone", alone), ("beside a spinning one", beside_spinner))
        ],
    )
    return [f"{NEIGHBOUR}: {miss}" for miss in beside_spinner.missed_goals(alone)]


def main() -> int:
    hazards = load_hazards(SCRIPTS)
    chosen, is_frozen = read_arguments([*(hazard.name for hazard in hazards), NEIGHBOUR])
    print(describe_machine())
    problems = []
    for goals, alike in groupby((hazard for hazard in hazards if hazard.name in chosen), lambda hazard: hazard.goals):
        problems += report_hazards(list(alike), goals, is_frozen=is_frozen)
    if NEIGHBOUR in chosen:
        problems += report_neighbour()
    print("", *(problems or ["Every goal is met."]), sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
