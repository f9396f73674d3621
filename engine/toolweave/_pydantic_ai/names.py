"""The names of a toolset's tools, including those that it hides in this step."""

from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FilteredToolset,
    FunctionToolset,
    PrefixedToolset,
    PreparedToolset,
    RenamedToolset,
    WrapperToolset,
)


async def possible_names(
    toolset: AbstractToolset[Any], ctx: RunContext[Any], *, may_be_hidden: bool = False
) -> set[str]:
    """List the names that may be missing from this step's tools. A toolset that is made for each step cannot tell."""
    if isinstance(toolset, FunctionToolset):
        return set(toolset.tools)
    if isinstance(toolset, CombinedToolset):
        parts = [await possible_names(part, ctx, may_be_hidden=may_be_hidden) for part in toolset.toolsets]
        return set[str]().union(*parts)
    if not isinstance(toolset, WrapperToolset):
        return set(await toolset.get_tools(ctx)) if may_be_hidden else set()
    may_be_hidden = may_be_hidden or isinstance(toolset, FilteredToolset | PreparedToolset)
    names = await possible_names(toolset.wrapped, ctx, may_be_hidden=may_be_hidden)
    if isinstance(toolset, PrefixedToolset):
        return {f"{toolset.prefix}_{name}" for name in names}
    if isinstance(toolset, RenamedToolset):
        new_names = {old: new for new, old in toolset.name_map.items()}
        return {new_names.get(name, name) for name in names}
    return names
