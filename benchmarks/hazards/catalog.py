"""Scripts that try to exhaust the host."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hazards.findings import Goals

# For what the host does with a value: validating, masking, judging, recording and looking up.
HOST_WORK_GOALS = Goals(growth_mb=150, stall_ms=150, overshoot_ms=200)
# For floods of values, of which the host may hold 224 MiB by design.
FLOOD_GOALS = Goals(growth_mb=400, stall_ms=150, overshoot_ms=100)
# A tool's result is encoded in one step, so that no task changes it half way. That stall grows with the result.
LONG_RESULT_GOALS = Goals(growth_mb=150, stall_ms=400, overshoot_ms=200)

_HOST_WORK = Path(__file__).with_name("host_work.toml")
# An engine may carry a large value or refuse it, but its sandbox must not break.
_CARRIED_OR_REFUSED = ["completed", "script", "budget"]
# Twenty million take 60 MB as JSON, just within the size allowed for one value.
_MILLIONS = (1, 2, 4, 20)


@dataclass(frozen=True)
class Hazard:
    """A script that tries to harm the host, and how it may end."""

    name: str
    script: str
    # `completed`, or kinds of error.
    acceptable_endings: list[str]
    limits: dict[str, Any] = field(default_factory=dict)
    simultaneous_runs: int = 1
    goals: Goals = FLOOD_GOALS
    # If given, the statuses that its calls must have, so that it is known to reach the work that it aims at.
    call_statuses: list[str] | None = None
    rules: list[dict[str, Any]] = field(default_factory=list)
    has_hooks: bool = False
    # Its runs are journaled in a folder.
    has_session: bool = False
    # A script that runs first in that session, unmeasured. Its run's id is `inputs.earlier`.
    preparation: str | None = None


# Just within what the host agrees to decode.
_HEAVIEST_ARGUMENT = Hazard(
    "heaviest_argument", 'await tools.hold({value: Array(2.4e6).fill("x")})', ["completed"], call_statuses=["ok"]
)


def load_hazards(scripts: Path) -> list[Hazard]:
    return [*_bounded_cases(scripts), *_empty_object_floods(), _HEAVIEST_ARGUMENT, *_host_work(), *_long_results()]


def _long_results() -> Iterator[Hazard]:
    for name, count, kind, status in (
        ("result_of_100k_models", 100_000, "models", "ok"),
        ("result_of_3m_numbers", 3_000_000, "numbers", "ok"),
        ("result_past_its_limit", 1_000_000, "dicts", "error"),
    ):
        script = f'await tools.table({{count: {count}, kind: "{kind}"}}).catch(() => null); return 1'
        yield Hazard(name, script, ["completed"], goals=LONG_RESULT_GOALS, call_statuses=[status])


def _host_work() -> Iterator[Hazard]:
    for name, case in tomllib.loads(_HOST_WORK.read_text("utf-8")).items():
        yield Hazard(name, goals=HOST_WORK_GOALS, **{"acceptable_endings": ["completed"], **case})


def _bounded_cases(scripts: Path) -> Iterator[Hazard]:
    for name, case in tomllib.loads(scripts.read_text("utf-8"))["bounded"].items():
        kinds = case.get("kind", "completed")
        yield Hazard(name, case["script"], [kinds] if isinstance(kinds, str) else kinds, case.get("limits", {}))


def _empty_object_floods() -> Iterator[Hazard]:
    def flood(name: str, millions: int, use: str, runs: int = 1) -> Hazard:
        # One object, repeated, costs the VM nothing, so that its own memory limit does not shield the host.
        script = f"const value = Array({millions * 1000}).fill(Array(1000).fill({{}}));\n{use}"
        return Hazard(f"empty_{name}_{millions}m", script, _CARRIED_OR_REFUSED, simultaneous_runs=runs)

    one_call = "await tools.hold({value}); return 1"
    many_calls = "await Promise.allSettled(Array.from({length: 16}, () => tools.hold({value}))); return 1"
    yield from (flood("argument", millions, one_call) for millions in _MILLIONS)
    yield from (flood("return", millions, "return value") for millions in _MILLIONS)
    yield flood("echo", 2, "return (await tools.echo({value})).length")
    yield from (flood("16_calls", millions, many_calls) for millions in (1, 2))
    yield flood("8_runs", 2, one_call, runs=8)
