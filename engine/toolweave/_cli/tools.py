"""`toolweave tools`."""

import asyncio

import click

from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import say, warn
from toolweave._engine import engine_state
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.encoding import encode


@click.command()
@click.argument("query", nargs=-1)
@with_setup
@click.option("--top", type=click.IntRange(1), default=8, show_default=True, help="How many matches to show.")
@click.option("--json", "as_json", is_flag=True, help="Print names, descriptions and schemas as JSON.")
def tools(setup: Setup, query: tuple[str, ...], top: int, as_json: bool) -> None:
    """Show the tools that a script can call, or those that best match QUERY."""
    engine = setup.engine()

    async def work() -> dict[str, Tool]:
        async with engine:
            for server in await engine.servers():
                if server.state in ("failed", "needs sign-in"):
                    warn(f"Warning: {server.problem}")
                if server.skipped:
                    count = len(server.skipped)
                    warn(f"Warning: operations skipped in {server.name}: {count}. `toolweave mcp list` says why")
            catalog = engine_state(engine).registry.toolbox_of(None).catalog
            chosen = await engine.search(" ".join(query), limit=top) if query else catalog.tools.values()
            return {catalog.identifiers[tool.name]: tool for tool in chosen}

    found = asyncio.run(work())
    if as_json:
        fields = ("description", "read_only", "input_schema", "output_schema")
        rows = [{"name": name} | {field: getattr(tool, field) for field in fields} for name, tool in found.items()]
        say(encode(rows).decode())
    elif found:
        say(declare_tools(found, ranked=bool(query)))
    else:
        warn("No tool matches." if query else "No tools are granted. Pass --tools, --mcp or --workspace.")
