"""The tools that a script would call, found without running it. It is advice: the pipeline enforces."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from toolweave._core.engine_state import EngineState
from toolweave._core.manager import RunManager
from toolweave._core.spec import script_job
from toolweave._results import RunError
from toolweave_bridge.policy.review import possible_verdicts
from toolweave_bridge.tools.tool import Tool

_FUNCTION_METHODS = ("call", "apply", "bind")


@dataclass(slots=True, kw_only=True)
class NamedTool:
    """A tool that a script names, with the policy's possible verdicts or the problem with its name."""

    name: str
    lines: list[int]
    writes: bool | None = None
    verdicts: list[dict[str, str | None]] = field(default_factory=list)
    problem: str | None = None


@dataclass(slots=True, kw_only=True)
class Inspection:
    """What `toolweave check` finds in a script. Its fields, and those of `NamedTool`, are the `--json` output."""

    error: RunError | None = None
    tools: list[NamedTool] = field(default_factory=list)
    # Where it computes a name, passes `tools` on or loads a module, and so may call any.
    computed: list[int] = field(default_factory=list)


async def inspect_script(engine: EngineState, code: str) -> Inspection:
    """Find the tools that a script names, and the verdicts that the policy could give on each."""
    job = script_job(code)
    if job.fault:
        return Inspection(error=job.fault)
    result = await RunManager(engine).inspect(job)
    uses: list[list[Any]] = result.value or []
    lines: dict[str, set[int]] = defaultdict(set)
    for line, *path in sorted(uses):
        if len(path) > 1 and path[-1] in _FUNCTION_METHODS:
            path.pop()
        lines[".".join(path)].add(line)
    inspection = Inspection(error=result.error, computed=sorted(lines.pop("", ())))
    named: dict[str, NamedTool] = {}
    for spelling, places in lines.items():
        tool = await engine.toolbox_for(None).find(spelling)
        found = NamedTool(name=spelling, lines=[], problem=str(tool))
        if isinstance(tool, Tool):
            verdicts = list(possible_verdicts(engine.rules, tool)) if engine.rules else []
            found = NamedTool(name=tool.name, lines=[], writes=not tool.read_only, verdicts=verdicts)
        found = named.setdefault(found.name, found)
        found.lines = sorted({*found.lines, *places})
    inspection.tools = list(named.values())
    return inspection
