"""A run's part in learned shapes: its calls teach them, and being shown one counts as receiving from its tool."""

from collections.abc import Mapping
from itertools import islice

from toolweave_bridge.learning.memory import Learner, SharedDocuments
from toolweave_bridge.learning.names import Withheld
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
    memory, learner = pipeline.toolbox.shapes, _learner_of(pipeline)
    if not memory.wants(learner, backend, json) or not pipeline.toolbox.catalog.has_exact_name(backend.tool.name):
        return
    sources = {*backend.names_for(call.validated), *pipeline.called_beneath.get(call.id, ())}
    sources.difference_update(backend.names_for({}))
    if len(sources) <= MAX_SOURCES:
        withheld = Withheld(_short_texts(call.arguments), (*pipeline.secrets, *islice(call.secrets, _COMPARED)))
        memory.take(learner, backend, json, Sample(backend.sample_of(json, _SAMPLE_BYTES), withheld, sources))


def _short_texts(arguments: Mapping[str, object]) -> set[str]:
    given = islice(arguments.values(), _COMPARED)
    values = (item for value in given for item in (value[:_COMPARED] if isinstance(value, list) else [value]))
    return {value for value in values if isinstance(value, str) and len(value) <= _COMPARED}


async def show_shapes(pipeline: PipelineState, tools: Mapping[str, Tool]) -> dict[str, str]:
    """Give the observed result types of those tools that have one, and record that the branch receives from them."""
    shown = await _recall(pipeline, _learner_of(pipeline), tools)
    if sources := sorted({name for _, names in shown.values() for name in names}):
        await pipeline.policy.taint(sources)
        if pipeline.recorder:
            pipeline.recorder.shown(sources)
    return {identifier: declared for identifier, (declared, _) in shown.items()}


async def show_harmless_shapes(
    pipeline: PipelineState, documents: SharedDocuments, tools: Mapping[str, Tool]
) -> dict[str, str]:
    """Do as `show_shapes` for a reader whose branch is not known, and so leave out what would taint it."""
    shown, rule_sets = (
        await _recall(pipeline, Learner.of(pipeline.principal, documents), tools),
        pipeline.policy.rule_sets,
    )
    return {name: declared for name, (declared, sources) in shown.items() if not tainting_tools(rule_sets, sources)}


async def _recall(
    pipeline: PipelineState, learner: Learner, tools: Mapping[str, Tool]
) -> dict[str, tuple[str, list[str]]]:
    """Give each observed result type, with the names of the tools whose data it came from."""
    backends = {name: backend_of(tool) for name, tool in tools.items() if backend_of(tool).has_unknown_result}
    found, room = {}, _SHOWN_CHARACTERS
    for name, observed in (await pipeline.toolbox.shapes.recall(learner, backends) if backends else {}).items():
        backend = backends[name]
        if (declared := declared_result(backend, observed)) and len(declared) <= room:
            found[name], room = (declared, [*backend.names_for({}), *observed.sources]), room - len(declared)
    return found


def _learner_of(pipeline: PipelineState) -> Learner:
    pipeline.learner = pipeline.learner or Learner.of(pipeline.principal, pipeline.documents)
    return pipeline.learner
