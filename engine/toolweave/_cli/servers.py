"""`toolweave mcp`."""

import asyncio
import re
import sys
from pathlib import Path
from typing import Any

import click

from toolweave._cli import server_accounts, server_import
from toolweave._cli.parameters import split_pairs
from toolweave._cli.server_log import log_servers_to_file
from toolweave._cli.server_options import file_to_change, mcp_files
from toolweave._cli.terminal import Exit, one_line, say, warn
from toolweave_bridge.errors import UsageError
from toolweave_bridge.sources import ServerStatus, status_of
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.config import trust as trusting
from toolweave_mcp.config.dialects import servers_in
from toolweave_mcp.config.editing import editing
from toolweave_mcp.config.entries import check_entry
from toolweave_mcp.config.places import PROJECT_FILE
from toolweave_mcp.config.reading import parse, read_bytes
from toolweave_mcp.naming import namespace_of
from toolweave_mcp.pool import ServerPool


@click.group(commands=[server_import.import_servers, server_accounts.login, server_accounts.logout])
def mcp() -> None:
    """Manage MCP servers."""
    log_servers_to_file()


@mcp.command()
@click.argument("name")
@click.argument("command", metavar="[-- COMMAND [ARGUMENT]...]", nargs=-1)
@click.option("--url", help="The address of an HTTP server.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="For a secret, write NAME='${VARIABLE}'.")
@click.option("--header", multiple=True, metavar="NAME=VALUE", help="For a secret, write NAME='${VARIABLE}'.")
@click.option("--bearer-token-env-var", "token_variable", metavar="VARIABLE", help="Send this variable as a token.")
@click.option("--exposure", type=click.Choice(["direct", "codemode", "deferred", "hidden"]))
@click.option("--read-only", multiple=True, metavar="PATTERN", help="Tools that change nothing.")
@click.option("--description", help="What the server offers, in a sentence.")
@file_to_change
def add(
    name: str,
    command: tuple[str, ...],
    env: tuple[str, ...],
    header: tuple[str, ...],
    token_variable: str | None,
    read_only: tuple[str, ...],
    path: Path,
    **plain: str | None,
) -> None:
    """Add a server that COMMAND starts, or one at --url."""
    headers = dict(map(_split_header, header))
    if len(command) == 1 and command[0].startswith(("http://", "https://")) and not plain["url"]:
        plain["url"], command = command[0], ()
    if plain["url"] and not plain["url"].startswith(("http://", "https://", "${")):
        raise UsageError("--url must be like https://host/path")
    # A global entry is used from any folder.
    if path != PROJECT_FILE and any(part[:1] != "/" and len(part) < 255 and Path(part).exists() for part in command):
        plain["cwd"] = str(Path.cwd())
    headers |= {"Authorization": f"Bearer ${{{token_variable}}}"} if token_variable else {}
    given: dict[str, Any] = {"command": command and command[0], "args": list(command[1:]), **plain}
    given |= {"env": split_pairs(env, "--env", "NAME=VALUE"), "headers": headers, "readOnly": list(read_only)}
    entry = {key: value for key, value in given.items() if value}
    try:
        check_entry(entry)
    except UsageError as error:
        raise UsageError(f"Cannot add {name!r}: {error}") from None
    with editing(path) as servers:
        if taken := [other for other in servers if namespace_of(other) == namespace_of(name)]:
            raise UsageError(f"{path} already has {taken[0]!r}. Remove it first")
        servers[name] = entry
    say(one_line(f"Added {name} to {path}. Check it with: toolweave mcp list"))


def _split_header(header: str) -> tuple[str, str]:
    if not (parts := re.fullmatch(r"([\w-]+) *[:=] *(.*)", header)):
        raise UsageError("--header takes NAME=VALUE or 'NAME: VALUE'")
    return parts[1], parts[2]


@mcp.command()
@click.argument("name")
@file_to_change
def remove(name: str, path: Path) -> None:
    """Remove a server's entry. `logout` removes its credentials."""
    with editing(path) as servers:
        if name not in servers:
            raise UsageError(f"{path} has no server {name!r}")
        del servers[name]
    say(one_line(f"Removed {name} from {path}"))


@mcp.command("list")
@mcp_files
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_servers(files: tuple[Path, ...], as_json: bool) -> None:
    """Connect to each server and show how it stands. Exit with 1 if one that is enabled cannot be used."""
    server_pool = ServerPool(files or True)

    async def work() -> list[ServerStatus]:
        async with server_pool.opened():
            return await asyncio.gather(*map(status_of, server_pool.servers_of(None)))

    rows = [
        {
            "name": status.name,
            "file": str(configured.path),
            "state": status.state,
            "problem": status.problem,
            "tools": [{"name": t.name, "exposure": t.exposure, "read_only": t.read_only} for t in status.tools],
        }
        for configured, status in zip(server_pool.configured, asyncio.run(work()), strict=True)
    ]
    if as_json:
        say(encode(rows).decode())
    elif rows:
        say("\n".join(map(_described, rows)))
    else:
        warn("There are no servers. Add one with `toolweave mcp add` or `toolweave mcp import`.")
    sys.exit(Exit.COMPLETED if all(row["state"] in ("connected", "disabled") for row in rows) else Exit.FAILED)


def _described(row: dict[str, Any]) -> str:
    def marked(tool: dict[str, Any]) -> str:
        marks = ["read-only"] * tool["read_only"] + [tool["exposure"]] * (tool["exposure"] != "codemode")
        return str(tool["name"].split("__", 2)[2]) + (f" ({', '.join(marks)})" if marks else "")

    detail = "" if row["state"] == "disabled" else row["problem"] or ", ".join(map(marked, row["tools"]))
    heading = f"{row['name']}: {row['state']}, tools: {len(row['tools'])} ({row['file']})"
    return "\n".join(map(one_line, [heading, *(f"  {line}" for line in detail.splitlines())]))


@mcp.command()
@click.option("--revoke", is_flag=True, help="Stop trusting it.")
def trust(revoke: bool) -> None:
    """Use this project's .toolweave/mcp.json as it is now. It can start any program, so read it first."""
    if revoke:
        trusting.revoke(PROJECT_FILE)
        say(f"{PROJECT_FILE} is not trusted")
        return
    content = read_bytes(PROJECT_FILE)
    names = servers_in(parse(content, PROJECT_FILE), PROJECT_FILE)
    trusting.trust(PROJECT_FILE, content)
    say(one_line(f"{PROJECT_FILE} is trusted until it changes. Its servers: {', '.join(names) or 'none'}"))
