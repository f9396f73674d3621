"""Declare the `tools` object of a script."""

from collections.abc import Mapping
from itertools import groupby

from toolweave_bridge.declarations.aliases import Aliases
from toolweave_bridge.declarations.expression import TsType
from toolweave_bridge.declarations.hidden_rules import hidden_rules
from toolweave_bridge.declarations.text import comment, indent, member_name, one_line
from toolweave_bridge.tools.schema_graph import SchemaGraph
from toolweave_bridge.tools.tool import Tool, backend_of


def declare_tools(tools: Mapping[str, Tool], *, ranked: bool = False) -> str:
    """Give the TypeScript for these tools, which are keyed by the identifiers that a script calls them by.

    The mapping's order is kept only if it is `ranked`. A part of a schema that cannot be understood becomes `unknown`.
    """
    identifiers = list(tools)
    if not ranked:
        identifiers.sort(key=lambda identifier: (_heading(tools[identifier]), identifier))
    inputs = {identifier: SchemaGraph(backend_of(tools[identifier]).input_schema) for identifier in identifiers}
    outputs = {identifier: SchemaGraph(tools[identifier].output_schema) for identifier in identifiers}
    aliases = Aliases([*inputs.values(), *outputs.values()])

    members: list[str] = []
    for heading, group in groupby(identifiers, key=lambda identifier: _heading(tools[identifier])):
        if heading:
            members.append(heading)
        for identifier in group:
            tool, document = tools[identifier], inputs[identifier]
            arguments = aliases.translate(document, hidden_rules(document) if _is_checked_as_written(tool) else {})
            result = aliases.translate(outputs[identifier], {})
            members += _description(tool)
            members.append(_signature(identifier, arguments, backend_of(tool).result_type(result.commented())))
    body = "{\n" + indent("\n".join(members)) + "\n}" if members else "{}"
    shared = filter(None, dict.fromkeys(backend_of(tool).shared_types for tool in tools.values()))
    return "\n".join([*shared, *aliases.declarations(), f"declare const tools: {body};"])


def _is_checked_as_written(tool: Tool) -> bool:
    backend = backend_of(tool)
    return not (backend.has_foreign_schema or backend.typed_validator)


def _heading(tool: Tool) -> str:
    if tool.namespace is None:
        return ""
    name, description = one_line(tool.namespace.name), one_line(tool.namespace.description)
    return f"// {name}: {description}" if description else f"// {name}"


def _description(tool: Tool) -> list[str]:
    # Line breaks are kept, since descriptions hold lists and examples.
    lines = tool.description.splitlines() if isinstance(tool.description, str) else []
    filled = [text for line in lines if (text := one_line(line))]
    return [comment(*filled)] if filled else []


def _signature(identifier: str, arguments: TsType, result: str) -> str:
    parameter = arguments.commented(f"args{'' if arguments.needs_members else '?'}: {arguments.text}")
    return f"{member_name(identifier)}({parameter}): Promise<{result}>;"
