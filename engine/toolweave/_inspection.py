"""What a script would reach, found without running it. It is advice: the pipeline enforces."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from toolweave._lifecycle import starting
from toolweave._runs.jobs import Unfit, script_job
from toolweave._runs.order import Order, Services
from toolweave._runs.result import RunError
from toolweave_bridge.catalog import Catalog
from toolweave_bridge.limits import Limits
from toolweave_bridge.policy.review import possible_verdicts
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import Tool

_FUNCTION_METHODS = ("call", "apply", "bind")


@dataclass(slots=True, kw_only=True)
class NamedTool:
    name: str
    lines: list[int]
    writes: bool | None = None
    verdicts: list[dict[str, str | None]] = field(default_factory=list)
    problem: str | None = None


@dataclass(slots=True, kw_only=True)
class Inspection:
    error: RunError | None = None
    tools: list[NamedTool] = field(default_factory=list)
    # Where it computes a name or passes `tools` on, and so may call any.
    computed: list[int] = field(default_factory=list)


async def inspect_script(services: Services, source: str) -> Inspection:
    try:
        job = script_job(source)
    except Unfit as unfit:
        return Inspection(error=unfit.error)
    job.is_inspection = True
    order = Order(run_id="check", call_id=None, job=job, toolbox=Toolbox(Catalog(())), limits=Limits())
    result = await starting.start(services, order, is_named=False, limits=None)
    uses: list[list[Any]] = result.value or []
    lines: dict[str, set[int]] = defaultdict(set)
    for line, *path in sorted(uses):
        lines[".".join(path[:-1] if len(path) > 1 and path[-1] in _FUNCTION_METHODS else path)].add(line)
    inspection = Inspection(error=result.error, computed=sorted(lines.pop("", ())))
    named: dict[str, NamedTool] = {}
    for spelling, places in lines.items():
        tool = await services.toolbox_of(None).find(spelling)
        found = NamedTool(name=spelling, lines=[], problem=str(tool))
        if isinstance(tool, Tool):
            verdicts = list(possible_verdicts(services.policy, tool)) if services.policy else []
            found = NamedTool(name=tool.name, lines=[], writes=not tool.read_only, verdicts=verdicts)
        found = named.setdefault(found.name, found)
        found.lines = sorted({*found.lines, *places})
    inspection.tools = list(named.values())
    return inspection
