"""`toolweave mcp`: adding, importing, listing and trusting servers, and signing in to them."""

import asyncio
import os
import re
import sys
import threading
import webbrowser
from pathlib import Path
from typing import Any

import click

from toolweave._cli.parameters import EXISTING_FILE, split_pairs
from toolweave._cli.prompting import read_line
from toolweave._cli.server_log import log_servers_to_file
from toolweave._cli.terminal import ExitCode, json_option, one_line, say, warn
from toolweave_bridge.errors import UsageError
from toolweave_bridge.sources import ServerStatus, status_of
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.config import trust as project_trust
from toolweave_mcp.config.clients.base import ConfigFile
from toolweave_mcp.config.dialects import servers_in
from toolweave_mcp.config.editing import editing
from toolweave_mcp.config.entries import check_entry, is_url
from toolweave_mcp.config.places import PROJECT_FILE, global_file
from toolweave_mcp.config.reading import parse, read_bytes
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_mcp.naming import namespace_of
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.sdk import require_sdk
from toolweave_mcp.secrets import Secrets

_MOST_LISTED_OPERATIONS = 100

mcp_files = click.option(
    "--mcp",
    "files",
    type=EXISTING_FILE,
    multiple=True,
    help="A configuration, in place of the usual ones.",
)
file_to_change = click.option(
    "--local",
    "-l",
    "path",
    is_flag=True,
    callback=lambda _, __, is_local: PROJECT_FILE if is_local else global_file(),
    help="Change the project's file, and not the global one.",
)


@click.group()
def mcp() -> None:
    """Manage MCP servers and HTTP APIs."""
    log_servers_to_file()


@mcp.command()
@click.argument("name")
@click.argument("command", metavar="[-- COMMAND [ARGUMENT]...]", nargs=-1)
@click.option("--url", help="The address of an HTTP server, or the one beneath which an API's requests go.")
@click.option("--openapi", metavar="DOCUMENT", help="The file or URL of an HTTP API's OpenAPI document.")
@click.option(
    "--security", multiple=True, metavar="SCHEME=VALUE", help="A credential for a security scheme of that document."
)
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
    security: tuple[str, ...],
    token_variable: str | None,
    read_only: tuple[str, ...],
    path: Path,
    **plain: str | None,
) -> None:
    """Add a server that COMMAND starts or one at --url, or with --openapi an HTTP API at --url."""
    if plain["openapi"] is not None:
        plain["openapi"] = _document_to_save(plain["openapi"], path)
    elif security:
        raise UsageError("--security needs --openapi")
    else:
        require_sdk()
    headers = dict(map(_split_header, header))
    if len(command) == 1 and command[0].startswith(("http://", "https://")) and not plain["url"]:
        plain["url"], command = command[0], ()
    if plain["url"] and not plain["url"].startswith(("http://", "https://", "${")):
        raise UsageError("--url must be like https://host/path")
    # A global entry is used from any folder.
    if path != PROJECT_FILE and any(part[:1] != "/" and len(part) < 255 and Path(part).exists() for part in command):
        plain["cwd"] = str(Path.cwd())
    if plain["openapi"] and not plain["url"]:
        raise UsageError("--openapi needs --url, such as https://api.example.com/v1. Requests go only there")
    if token_variable:
        headers["Authorization"] = f"Bearer ${{{token_variable}}}"
    given: dict[str, Any] = {"command": command and command[0], "args": list(command[1:]), **plain}
    given |= {"env": split_pairs(env, "--env", "NAME=VALUE"), "headers": headers, "readOnly": list(read_only)}
    given["security"] = split_pairs(security, "--security", "SCHEME=VALUE")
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


def _document_to_save(location: str, config_file: Path) -> str:
    """Spell a document's location so that it means the same in a file of servers, where paths begin at that file."""
    if is_url(location) or "${" in location:
        return location
    if not os.path.isfile(file := os.path.expanduser(location)):  # noqa: PTH111, PTH113 (pathlib raises for a long name)
        raise UsageError(f"--openapi takes a file or an HTTP URL, and there is no file {location!r}")
    is_shared = config_file == PROJECT_FILE and not Path(file).is_absolute()
    return os.path.relpath(file, config_file.parent) if is_shared else str(Path(file).absolute())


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
@json_option
def list_servers(files: tuple[Path, ...], as_json: bool) -> None:
    """Connect to each server and show how it stands. Exit with 1 if one that is enabled cannot be used."""
    server_pool = ServerPool(files or True)
    if not any(one.is_api for one in server_pool.configured):
        require_sdk()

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
            **({"api": True, "skipped": status.skipped} if configured.is_api else {}),
        }
        for configured, status in zip(server_pool.configured, asyncio.run(work()), strict=True)
    ]
    if as_json:
        say(encode(rows).decode())
    elif rows:
        say("\n".join(map(_describe, rows)))
    else:
        warn("There are no servers. Add one with `toolweave mcp add` or `toolweave mcp import`.")
    sys.exit(ExitCode.COMPLETED if all(row["state"] in ("connected", "disabled") for row in rows) else ExitCode.FAILED)


def _describe(row: dict[str, Any]) -> str:
    def marked(tool: dict[str, Any]) -> str:
        marks = ["read-only"] if tool["read_only"] else []
        if tool["exposure"] != "codemode":
            marks.append(tool["exposure"])
        return str(tool["name"].split("__", 2)[2]) + (f" ({', '.join(marks)})" if marks else "")

    detail = "" if row["state"] == "disabled" else row["problem"] or ", ".join(map(marked, row["tools"]))
    heading = f"{row['name']}: {row['state']}, tools: {len(row['tools'])} ({row['file']})"
    lines = detail.splitlines()
    if row.get("api"):
        # Nothing was sent to the API itself.
        state = "loaded" if row["state"] == "connected" else row["state"]
        heading = f"{row['name']}: API, {state}, operations: {len(row['tools'])} ({row['file']})"
        if len(row["tools"]) > _MOST_LISTED_OPERATIONS:
            lines = ["`toolweave tools QUERY` searches them, and --json lists them."]
        lines += [f"Skipped {skipped}" for skipped in row["skipped"]]
    return "\n".join(map(one_line, [heading, *(f"  {line}" for line in lines)]))


@mcp.command()
@click.option("--revoke", is_flag=True, help="Stop trusting it.")
def trust(revoke: bool) -> None:
    """Use this project's .toolweave/mcp.json as it is now. It can start any program, so read it first."""
    if revoke:
        project_trust.revoke(PROJECT_FILE)
        say(f"{PROJECT_FILE} is not trusted")
        return
    content = read_bytes(PROJECT_FILE)
    names = servers_in(ConfigFile(parse(content, PROJECT_FILE), PROJECT_FILE)).entries
    project_trust.trust(PROJECT_FILE, content)
    say(one_line(f"{PROJECT_FILE} is trusted until it changes. Its servers: {', '.join(names) or 'none'}"))


@mcp.command("import")
@click.argument("file", type=EXISTING_FILE)
@click.option("--accept-read-only", "accept", is_flag=True, help="Save the proposed readOnly patterns without asking.")
@click.option("--no-connect", is_flag=True, help="Start no server, and so propose nothing.")
@file_to_change
def import_servers(file: Path, accept: bool, no_connect: bool, path: Path) -> None:
    """Copy the servers of another client's FILE, with what it forbids or asks about.

    It proposes which of their tools are read-only, and prints the entry that starts the gateway in that client.
    """
    # It ends with the entry that starts the gateway.
    require_sdk()
    from toolweave._cli.mcp_import import import_file

    skipped = import_file(file, path, accept=accept, connect=not no_connect)
    sys.exit(ExitCode.FAILED if skipped else ExitCode.COMPLETED)


@mcp.command()
@click.argument("name")
@mcp_files
@click.option("--no-browser", is_flag=True, help="Only print the address, for a browser on another machine.")
def login(name: str, files: tuple[Path, ...], no_browser: bool) -> None:
    """Sign in to a server with OAuth."""
    config = _connection_config_of(name, files)
    from toolweave_mcp.client.sign_in import sign_in

    async def visit(url: str) -> str | None:
        warn(f"Sign in at:\n{one_line(url)}")
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        return await read_line("If the browser ends on a page that does not load, paste its address here:")

    asyncio.run(sign_in(config, visit))
    say(one_line(f"Signed in to {name}"))


@mcp.command()
@click.argument("name")
@mcp_files
def logout(name: str, files: tuple[Path, ...]) -> None:
    """Revoke and delete a server's tokens."""
    config = _connection_config_of(name, files)
    from toolweave_mcp.client.sign_in import sign_out

    asyncio.run(sign_out(config))
    say(one_line(f"Signed out of {name}"))


def _connection_config_of(name: str, files: tuple[Path, ...]) -> ConnectionConfig:
    server_pool = ServerPool(files or True)
    configured = next((one for one in server_pool.configured if one.name == name), None)
    if configured and configured.is_api:
        raise UsageError(f"{configured.label} has no sign-in. Give it credentials with `headers` or `security`")
    require_sdk()
    if not configured:
        raise UsageError(f"There is no MCP server {name!r}")
    if not configured.entry:
        raise UsageError(configured.problem or f"The MCP server {name!r} is disabled")
    return server_pool.connection_config(configured, None, Secrets())
