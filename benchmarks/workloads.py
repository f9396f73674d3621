"""Read a file of workloads."""

import json
import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

BUNDLED = Path(__file__).with_name("workloads.toml")


@dataclass(frozen=True)
class Workload:
    """A script to time, with its expected value and its goals as ratios to Pi and to Monty."""

    name: str
    script: str
    expected: object
    goal: float | None = None
    python: str | None = None
    size: int | None = None
    monty_goal: float = 1

    @property
    def calls_servers(self) -> bool:
        return "tools.mcp__" in self.script

    @property
    def calls_tools(self) -> bool:
        return re.search(r"\btools\s*[.\[]", self.script) is not None


def load_workloads(path: Path = BUNDLED) -> dict[str, Workload]:
    """A workload with no Python twin borrows that of a bundled one with the very same script."""
    bundled, workloads = {workload.script: workload for workload in _read(BUNDLED)}, {}
    for workload in _read(path):
        twin = workload if workload.python else bundled.get(workload.script, workload)
        workloads[workload.name] = replace(workload, python=twin.python, monty_goal=twin.monty_goal)
    return workloads


def _read(path: Path) -> list[Workload]:
    workloads = []
    for name, entry in tomllib.loads(path.read_text("utf-8")).items():
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("script", "value")):
            raise ValueError(f"the workload {name} needs a `script`, and a `value` as JSON text")
        optional = {key: entry[key] for key in ("goal", "monty_goal", "python", "size") if key in entry}
        workloads.append(Workload(name, entry["script"], json.loads(entry["value"]), **optional))
    return workloads
