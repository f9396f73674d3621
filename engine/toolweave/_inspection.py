"""The calls that a script would make, found without running it. It is advice: the pipeline enforces."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

from toolweave._core.engine_state import EngineState
from toolweave._core.manager import RunManager
from toolweave._core.spec import script_job
from toolweave._model_text.code_reading import location_in
from toolweave._results import RunError
from toolweave_bridge.policy.review import possible_verdicts
from toolweave_bridge.slicing import Pacer, checkpoint, sliced
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import Tool, backend_of
from toolweave_bridge.tools.written.check import WrittenArgumentsCheck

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
    # The `tool`, `line` and `message` of each call whose written arguments can never be valid.
    invalid: list[dict[str, Any]] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the script compiles, names no tool that is unknown or always denied, and has no invalid call."""
        return not self.error and not self.invalid and all(tool.ok for tool in self.tools)


async def check_script(engine: EngineState, code: str, toolbox: Toolbox) -> ScriptCheck:
    """Find the tools that a script names, the policy's possible verdicts on each, and the calls that must fail."""
    job = script_job(code)
    if job.fault:
        return ScriptCheck(error=job.fault)
    result = await RunManager(engine).inspect(job)
    if result.error:
        return ScriptCheck(error=_explained(result.error, code, engine))
    lines = await sliced(_lines_by_spelling, result.value["uses"])
    check = ScriptCheck(computed=sorted(lines.pop("", ())))
    named: dict[str, CheckedTool] = {}
    tools: dict[str, Tool] = {}
    pacer = Pacer()
    for spelling, places in lines.items():
        await pacer.wait()
        tool = await toolbox.find(spelling)
        found = CheckedTool(name=spelling, lines=[], problem=str(tool))
        if isinstance(tool, Tool):
            tools[spelling] = tool
            verdicts = list(possible_verdicts(engine.rules, tool)) if engine.rules else []
            found = CheckedTool(name=tool.name, lines=[], writes=not tool.read_only, verdicts=verdicts)
        found = named.setdefault(found.name, found)
        found.lines = sorted({*found.lines, *places})
    check.tools = list(named.values())
    check.invalid = await _invalid_calls(result.value["calls"], tools)
    return check


def _lines_by_spelling(uses: list[list[Any]]) -> dict[str, set[int]]:
    """Group the uses of `tools` by the name that they spell, which is empty if they spell none."""
    lines: dict[str, set[int]] = defaultdict(set)
    for line, *path in sorted(uses):
        checkpoint()
        if len(path) > 1 and path[-1] in _FUNCTION_METHODS:
            path.pop()
        lines[".".join(path)].add(line)
    return lines


async def _invalid_calls(calls: list[list[Any]], tools: Mapping[str, Tool]) -> list[dict[str, Any]]:
    """List the calls whose arguments can never be valid, by line. `tools` has each tool by the script's spellings."""
    checks = {tool: WrittenArgumentsCheck(backend_of(tool)) for tool in tools.values()}
    invalid, pacer = [], Pacer()
    for (line, *path), sketch in calls:
        await pacer.wait()
        if (tool := tools.get(".".join(path))) and (message := await checks[tool].refusal(sketch)):
            invalid.append({"tool": tool.name, "line": line, "message": message})
    return sorted(invalid, key=itemgetter("line"))


def _explained(error: RunError, code: str, engine: EngineState) -> RunError:
    """Add the cause to a syntax error at an `import`, which is a statement only where modules are granted."""
    if engine.module_names or not (place := location_in(error.stack, code)):
        return error
    if not _IMPORT.search(place.before + place.after):
        return error
    cause = "No module is granted, so a script cannot import one. Grant it with --module, or Engine(modules=)"
    return replace(error, message=f"{error.message}. {cause}")
