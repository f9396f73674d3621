"""The tool with which a model loads the declarations of deferred tools."""

from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.pipeline.calls import call_state_of
from toolweave_bridge.search.ranking import rank
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.tool import Tool


async def _search(query: str, ctx: Context, limit: int = 5) -> str:
    """Declare the best matches, and load those that are not direct tools yet into the branch."""
    pipeline = call_state_of(ctx).pipeline
    toolbox = pipeline.toolbox
    await toolbox.wait_for_tools()
    found = await rank(toolbox.catalog, toolbox.embedder, query, int(limit))
    await pipeline.policy.branch.load_tools([name for name, tool in found.items() if tool.exposure != "direct"])
    problems = [source.problem for source in toolbox.sources if source.problem and source.state != "disabled"]
    declared = await sliced(declare_tools, found, ranked=True) if found else "No tool matches. Try other words."
    return "\n".join([declared, *problems])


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
