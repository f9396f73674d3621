"""Read a file of workloads."""

import json
import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

BUNDLED = Path(__file__).with_name("workloads.toml")


@dataclass(frozen=True)
class Workload:
    """A script to time, with its expected value and its goal as a ratio to Pi."""

    name: str
    script: str
    expected: object
    goal: float | None
    python: str | None
    size: int | None = None

    @property
    def calls_tools(self) -> bool:
        return re.search(r"\btools\s*[.\[]", self.script) is not None


def load_workloads(path: Path = BUNDLED) -> dict[str, Workload]:
    """A workload with no Python twin borrows that of a bundled one with the very same script."""
    twins = {workload.script: workload.python for workload in _read(BUNDLED)}
    return {
        workload.name: replace(workload, python=workload.python or twins.get(workload.script))
        for workload in _read(path)
    }


def _read(path: Path) -> list[Workload]:
    workloads = []
    for name, entry in tomllib.loads(path.read_text("utf-8")).items():
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("script", "value")):
            raise ValueError(f"the workload {name} needs a `script`, and a `value` as JSON text")
        expected = json.loads(entry["value"])
        workloads.append(
            Workload(name, entry["script"], expected, entry.get("goal"), entry.get("python"), entry.get("size"))
        )
    return workloads
