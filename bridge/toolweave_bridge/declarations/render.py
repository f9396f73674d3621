"""Declare the `tools` object of a script."""

from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from toolweave_bridge.declarations.aliases import Aliases
from toolweave_bridge.declarations.expression import TsType
from toolweave_bridge.declarations.hidden_rules import hidden_rules
from toolweave_bridge.declarations.text import comment, indent, member_name, one_line
from toolweave_bridge.tools.schema_graph import SchemaGraph
from toolweave_bridge.tools.tool import Tool, backend_of


class Entry(NamedTuple):
    """What is declared of one tool."""

    tool: Tool
    description: str
    # The schemas.
    arguments: Mapping[str, Any]
    result: Mapping[str, Any] | None
    # TypeScript for what its calls were seen to give. It takes the place of `result`.
    observed: str | None = None
    is_outlined: bool = False


def entry_of(tool: Tool) -> Entry:
    """Give the entry that declares all that a tool says of itself."""
    description = tool.description if isinstance(tool.description, str) else ""
    return Entry(tool, description, backend_of(tool).input_schema, tool.output_schema)


def declare_tools(tools: Mapping[str, Tool], *, ranked: bool = False) -> str:
    """Give the TypeScript for these tools, which are keyed by the identifiers that a script calls them by.

    The mapping's order is kept only if it is `ranked`. A part of a schema that cannot be understood becomes `unknown`.
    """
    identifiers = list(tools)
    if not ranked:
        identifiers.sort(key=lambda identifier: (_heading(tools[identifier]), identifier))
    entries = {identifier: entry_of(tools[identifier]) for identifier in identifiers}
    return "\n".join([*shared_types_of(tools.values()), declare(entries)])


def shared_types_of(tools: Iterable[Tool]) -> list[str]:
    """Give the TypeScript that the declarations of these tools refer to, each piece once."""
    return list(filter(None, dict.fromkeys(backend_of(tool).shared_types for tool in tools)))


def declare(entries: Mapping[str, Entry], said: Collection[str] = ()) -> str:
    """Give the TypeScript for these entries in their order, without the shared types.

    A namespace's description is left out if it has been `said`.
    """
    inputs = {identifier: SchemaGraph(entry.arguments) for identifier, entry in entries.items()}
    outputs = {name: SchemaGraph(None if entry.observed else entry.result) for name, entry in entries.items()}
    aliases = Aliases([*inputs.values(), *outputs.values()])

    members: list[str] = []
    for heading, group in groupby(entries, key=lambda identifier: _heading(entries[identifier].tool, said)):
        if heading:
            members.append(heading)
        for identifier in group:
            entry, document = entries[identifier], inputs[identifier]
            arguments = aliases.translate(
                document, hidden_rules(document) if _is_checked_as_written(entry.tool) else {}
            )
            result = backend_of(entry.tool).result_type(aliases.translate(outputs[identifier], {}).commented())
            members += _description(entry.description)
            members.append(_signature(identifier, arguments, entry.observed or result))
    body = "{\n" + indent("\n".join(members)) + "\n}" if members else "{}"
    return "\n".join([*aliases.declarations(), f"declare const tools: {body};"])


def _is_checked_as_written(tool: Tool) -> bool:
    backend = backend_of(tool)
    return not (backend.has_foreign_schema or backend.typed_validator)


def _heading(tool: Tool, said: Collection[str] = ()) -> str:
    if tool.namespace is None:
        return ""
    name, description = one_line(tool.namespace.name), one_line(tool.namespace.description)
    return f"// {name}: {description}" if description and tool.namespace.description not in said else f"// {name}"


def _description(description: str) -> list[str]:
    # Line breaks are kept, since descriptions hold lists and examples.
    filled = [text for line in description.splitlines() if (text := one_line(line))]
    return [comment(*filled)] if filled else []


def _signature(identifier: str, arguments: TsType, result: str) -> str:
    parameter = arguments.commented(f"args{'' if arguments.needs_members else '?'}: {arguments.text}")
    return f"{member_name(identifier)}({parameter}): Promise<{result}>;"
