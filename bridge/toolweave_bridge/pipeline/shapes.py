"""A run's part in learned shapes: its calls teach them, and being shown one counts as receiving from its tool."""

import re
from collections.abc import Collection, Mapping
from itertools import islice

from toolweave_bridge.learning.memory import ShapeOwner
from toolweave_bridge.learning.names import CallInputs
from toolweave_bridge.learning.observed import MAX_SOURCES, Sample, declared_result
from toolweave_bridge.pipeline.calls import CallState
from toolweave_bridge.pipeline.state import PipelineState
from toolweave_bridge.policy.policy import tainting_tools
from toolweave_bridge.tools.tool import Tool, ToolBackend, backend_of

_SAMPLE_BYTES = 1 << 17
# How many arguments, and items of each, are compared with a result's keys. No kept key is longer than this either.
_COMPARED = 64
# The shapes in one answer. A tool whose shape no longer fits is declared without it.
_SHOWN_CHARACTERS = 6000


def leave_sample(call: CallState, backend: ToolBackend, json: bytes) -> None:
    """Have a call's result learned from, as the hooks left it, if it is a real one that a script or the host gets."""
    pipeline = call.pipeline
    if call.group.depth or call.reported_error or pipeline.is_dry_run or not (call.started and call.is_open):
        return
    memory, owner = pipeline.toolbox.shapes, pipeline.shape_owner or _owner_of(pipeline)
    if not memory.wants(owner, backend, json) or not pipeline.toolbox.catalog.has_exact_name(backend.tool.name):
        return
    own = set(backend.names_for({}))
    sources = {*backend.names_for(call.validated), *pipeline.called_beneath.get(call.id, ())} - own
    # Arguments can carry what the branch has received into a result's keys.
    if call.arguments and (received := set(pipeline.policy.branch.tainted_by) - sources - own):
        if not tainting_tools(pipeline.policy.rule_sets, sources | own):
            # A harmless tool's shape is not worth making it taint.
            return
        sources |= received
    if len(sources) <= MAX_SOURCES:
        given = CallInputs(_words_in(call.arguments), (*pipeline.secrets, *islice(call.secrets, _COMPARED)))
        memory.take(owner, backend, json, Sample(backend.sample_of(json, _SAMPLE_BYTES), given, sources))


def _words_in(arguments: Mapping[str, object]) -> set[str]:
    """Give the first short texts among a call's arguments, at any depth, and their words, in lower case."""
    words: set[str] = set()
    waiting: list[object] = [arguments]
    for value in islice(waiting, 4 * _COMPARED):
        if isinstance(value, dict | list):
            waiting += islice(value.values() if isinstance(value, dict) else value, _COMPARED)
        elif isinstance(value, str) and len(value) <= _COMPARED:
            words.update([value.casefold(), *re.split(r"[\s,;|]+", value.casefold())])
    return words


async def show_shapes(pipeline: PipelineState, tools: Mapping[str, Tool], unasked: Collection[str]) -> dict[str, str]:
    """Give the observed result types of those tools that have one, and record that the branch receives from them.

    The shape of a tool in `unasked` is left out if it would taint the branch further.
    """
    policy = pipeline.policy
    shown = {
        name: (declared, sources)
        for name, (declared, sources) in (await _recall(pipeline, tools)).items()
        if name not in unasked or set(tainting_tools(policy.rule_sets, sources)) <= set(policy.branch.tainted_by)
    }
    if sources := sorted({name for _, names in shown.values() for name in names}):
        await policy.taint(sources)
        if pipeline.recorder:
            pipeline.recorder.shown(sources)
    return {identifier: declared for identifier, (declared, _) in shown.items()}


async def _recall(pipeline: PipelineState, tools: Mapping[str, Tool]) -> dict[str, tuple[str, list[str]]]:
    """Give each observed result type, with the names of the tools whose data it came from."""
    backends = {name: backend_of(tool) for name, tool in tools.items() if backend_of(tool).has_unknown_result}
    found, room, owner = {}, _SHOWN_CHARACTERS, _owner_of(pipeline)
    for name, observed in (await pipeline.toolbox.shapes.recall(owner, backends) if backends else {}).items():
        backend = backends[name]
        if (declared := declared_result(backend, observed)) and len(declared) <= room:
            found[name], room = (declared, [*backend.names_for({}), *observed.sources]), room - len(declared)
    return found


def _owner_of(pipeline: PipelineState) -> ShapeOwner:
    if not pipeline.shape_owner:
        who = pipeline.identity.of(pipeline.principal)
        pipeline.shape_owner = ShapeOwner.of(who, pipeline.documents)
    return pipeline.shape_owner
