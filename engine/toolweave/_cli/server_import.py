"""`toolweave mcp import`."""

import asyncio
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from toolweave._cli.server_options import file_to_change
from toolweave._cli.terminal import Exit, one_line, say, warn
from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.config.dialects import servers_in
from toolweave_mcp.config.editing import editing
from toolweave_mcp.config.entries import check_entry
from toolweave_mcp.config.reading import parse, read_bytes
from toolweave_mcp.naming import namespace_of
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.read_only_guess import read_only_patterns


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--accept-read-only", "accept", is_flag=True, help="Also save the proposed readOnly patterns.")
@click.option("--no-connect", is_flag=True, help="Start no server, and so propose nothing.")
@file_to_change
def import_servers(file: Path, accept: bool, no_connect: bool, path: Path) -> None:
    """Copy the servers of another client's FILE, and propose which of their tools are read-only."""
    found = servers_in(parse(read_bytes(file), file), file)
    entries = {name: entry for name, written in found.items() if (entry := _usable(name, written))}
    proposals = {} if no_connect else asyncio.run(_propose(entries))
    skipped = len(found) - len(entries)
    with editing(path) as servers:
        for name, entry in entries.items():
            rivals = [other for other in servers if namespace_of(other) == namespace_of(name)]
            if rivals and not (rivals == [name] and servers[name] in (entry, entry | proposals.get(name, {}))):
                warn(one_line(f"Skipped {name}: {path} has another {rivals[0]!r}"))
                skipped += 1
                continue
            servers[name] = servers.get(name, entry) | (proposals.get(name, {}) if accept else {})
            say(one_line(f"Imported {name}"))
            if name in proposals:
                say(one_line(f"  {'Saved' if accept else 'Proposed'}: {encode(proposals[name]).decode()[1:-1]}"))
    say(one_line(f"Servers imported into {path}: {len(found) - skipped} of {len(found)}"))
    if proposals and not accept:
        say("If the proposed tools change nothing, run this again with --accept-read-only.")
    sys.exit(Exit.FAILED if skipped else Exit.COMPLETED)


def _usable(name: str, written: object) -> dict[str, Any] | None:
    """Variables stay as they are written, so no secret is copied out of the environment."""
    try:
        entry = check_entry(written)
        if entry.auth:
            raise UsageError("`auth` would send it a provider's token. Add that by hand, if you mean it")
        if _is_gateway(entry.model_dump()):
            raise UsageError("it is Toolweave's gateway, which would start itself without end")
    except UsageError as error:
        warn(one_line(f"Skipped {name}: {error}"))
        return None
    return entry.model_dump(by_alias=True, exclude_defaults=True)


def _is_gateway(entry: dict[str, Any]) -> bool:
    words = [Path(word).name for word in (entry["command"] or "", *entry["args"])]
    return ("toolweave", "serve") in pairwise(words) and not {"--mcp", "--no-mcp"} & set(words)


async def _propose(entries: dict[str, Any]) -> dict[str, dict[str, list[str]]]:
    server_pool = ServerPool(
        {"mcpServers": {name: entry for name, entry in entries.items() if "readOnly" not in entry}}
    )
    async with server_pool.opened():
        servers = server_pool.servers_of(None)
        await asyncio.gather(*(server.ready() for server in servers))
        for server in servers:
            if server.problem and server.state != "disabled":
                warn(f"Warning: {server.problem}")
        proposed = {server.name: read_only_patterns(server.listed) for server in servers}
    return {name: {"readOnly": patterns} for name, patterns in proposed.items() if patterns}
