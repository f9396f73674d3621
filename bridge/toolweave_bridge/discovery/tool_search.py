"""The tool with which a model loads the declarations of deferred tools."""

from contextvars import ContextVar
from functools import partial

from toolweave_bridge.discovery.answer import Answer, Asker, fitting_entries
from toolweave_bridge.discovery.lookups import search
from toolweave_bridge.learning.memory import SharedDocuments
from toolweave_bridge.pipeline.calls import call_state_of
from toolweave_bridge.pipeline.shapes import show_shapes
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.tool import Tool

# The room that each match adds to an answer. Those whose declarations no longer fit get a line each.
_CHARACTERS_A_MATCH = 600

# A front end sets this for a search that runs in no conversation, and so must show nothing that would taint one.
# It leads to the principal's shapes and totals. It is not the run's `deps`, since the host's hooks read those.
outside_conversation: ContextVar[SharedDocuments | None] = ContextVar("outside_conversation", default=None)


async def _search(query: str, ctx: Context, limit: int = 5) -> str:
    """Declare the best matches, and load those that are not direct tools yet into the branch."""
    pipeline = call_state_of(ctx).pipeline
    toolbox, documents = pipeline.toolbox, outside_conversation.get()
    found = [(name, tool) for name, tool, _ in await search(toolbox, query, int(limit))]
    await pipeline.policy.branch.load_tools([name for name, tool in found if tool.exposure != "direct"])
    problems = [source.problem for source in toolbox.sources if source.problem and source.state != "disabled"]
    entries = await sliced(fitting_entries, found, _CHARACTERS_A_MATCH * int(limit))
    answer = Answer(declared=entries, mentioned=dict(found))
    if documents:
        pipeline.documents = documents
    else:
        answer.asked.update(list(entries)[:1])
    declared = await answer.text(Asker(toolbox, partial(show_shapes, pipeline)))
    return "\n".join([declared or "No tool matches. Try other words.", *problems])


TOOL_SEARCH = Tool(
    name="tool_search",
    description="Find tools that are not declared yet. You can then call them directly, or from a script.",
    input_schema={
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "What the tool should do.", "maxLength": 1000},
            "limit": {"type": "integer", "minimum": 1, "maximum": 20, "default": 5},
        },
        "required": ["query"],
        "additionalProperties": False,
    },
    handler=_search,
    read_only=True,
    exposure="direct",
)
