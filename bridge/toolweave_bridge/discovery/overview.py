"""The list of namespaces that a model is shown."""

from collections import Counter

from toolweave_bridge.declarations.text import one_line
from toolweave_bridge.toolbox import Toolbox

_SUMMARY_CHARACTERS = 200


def overview(toolbox: Toolbox) -> list[str]:
    """Give a line for each namespace: its name, its count of tools or its server's state, and its description."""
    namespaces = [tool.namespace for tool in toolbox.catalog.tools.values() if tool.namespace]
    counts = Counter(namespace.name for namespace in namespaces)
    described = {one.name: (f"tools: {counts[one.name]}", one.description) for one in namespaces}
    for source in toolbox.sources:
        if not source.tools and source.state not in ("connected", "disabled"):
            described[source.namespace.name] = source.state, source.namespace.description
    return [
        f"{one_line(name)} ({state}): {one_line(about[:_SUMMARY_CHARACTERS])}".removesuffix(": ")
        for name, (state, about) in sorted(described.items())
    ]
