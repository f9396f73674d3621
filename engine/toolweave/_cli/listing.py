"""`toolweave tools`."""

import click

from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import say, warn
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.values.encoding import encode


@click.command()
@click.argument("query", nargs=-1)
@with_setup
@click.option("--json", "as_json", is_flag=True, help="Print names, descriptions and schemas as JSON.")
def tools(setup: Setup, query: tuple[str, ...], as_json: bool) -> None:
    """Show the tools that a script can call, or those that match QUERY."""
    words = " ".join(query).casefold().split()
    found = {
        name: tool
        for name, tool in setup.engine()._catalog.tools.items()
        if all(word in f"{name} {tool.description}".casefold() for word in words)
    }
    if as_json:
        fields = ("description", "read_only", "input_schema", "output_schema")
        say(encode([{"name": name} | {f: getattr(tool, f) for f in fields} for name, tool in found.items()]).decode())
    elif found:
        say(declare_tools(found))
    else:
        warn("No tool matches." if words else "No tools are granted. Pass --tools FILE.py or --workspace DIR.")
