"""The tools that a script would call, found without running it. It is advice: the pipeline enforces."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from toolweave._core.engine_state import EngineState
from toolweave._core.manager import RunManager
from toolweave._core.spec import script_job
from toolweave._model_text.code_reading import location_in
from toolweave._results import RunError
from toolweave_bridge.policy.review import possible_verdicts
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import Tool

_FUNCTION_METHODS = ("call", "apply", "bind")
_IMPORT = re.compile(r"""(?:^|;)\s*import\b\s*[\w${*"']""")


@dataclass(slots=True, kw_only=True)
class CheckedTool:
    """A tool that a script names, with the policy's possible verdicts or the problem with its name."""

    name: str
    lines: list[int]
    writes: bool | None = None
    verdicts: list[dict[str, str | None]] = field(default_factory=list)
    problem: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the script can reach the tool, and the policy may let some call of it through."""
        return not self.problem and {verdict["action"] for verdict in self.verdicts} != {"deny"}


@dataclass(slots=True, kw_only=True)
class ScriptCheck:
    """What `toolweave check` finds in a script. Its fields, and those of `CheckedTool`, are the `--json` output."""

    error: RunError | None = None
    tools: list[CheckedTool] = field(default_factory=list)
    # Where it computes a name, passes `tools` on or loads a module, and so may call any.
    computed: list[int] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the script compiles, and names no tool that is unknown or always denied."""
        return not self.error and all(tool.ok for tool in self.tools)


async def check_script(engine: EngineState, code: str, toolbox: Toolbox) -> ScriptCheck:
    """Find the tools that a script names, and the verdicts that the policy could give on each."""
    job = script_job(code)
    if job.fault:
        return ScriptCheck(error=job.fault)
    result = await RunManager(engine).inspect(job)
    uses: list[list[Any]] = result.value or []
    lines: dict[str, set[int]] = defaultdict(set)
    for line, *path in sorted(uses):
        if len(path) > 1 and path[-1] in _FUNCTION_METHODS:
            path.pop()
        lines[".".join(path)].add(line)
    check = ScriptCheck(error=_explained(result.error, code, engine), computed=sorted(lines.pop("", ())))
    named: dict[str, CheckedTool] = {}
    for spelling, places in lines.items():
        tool = await toolbox.find(spelling)
        found = CheckedTool(name=spelling, lines=[], problem=str(tool))
        if isinstance(tool, Tool):
            verdicts = list(possible_verdicts(engine.rules, tool)) if engine.rules else []
            found = CheckedTool(name=tool.name, lines=[], writes=not tool.read_only, verdicts=verdicts)
        found = named.setdefault(found.name, found)
        found.lines = sorted({*found.lines, *places})
    check.tools = list(named.values())
    return check


def _explained(error: RunError | None, code: str, engine: EngineState) -> RunError | None:
    """Add the cause to a syntax error at an `import`, which is a statement only where modules are granted."""
    if not error or engine.module_names or not (place := location_in(error.stack, code)):
        return error
    if not _IMPORT.search(place.before + place.after):
        return error
    cause = "No module is granted, so a script cannot import one. Grant it with --module, or Engine(modules=)"
    return replace(error, message=f"{error.message}. {cause}")
