"""`toolweave mcp login` and `logout`."""

import asyncio
import threading
import webbrowser
from pathlib import Path

import click

from toolweave._cli.prompting import read_line
from toolweave._cli.server_options import mcp_files
from toolweave._cli.terminal import one_line, say, warn
from toolweave_bridge.errors import UsageError
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.secrets import Secrets


@click.command()
@click.argument("name")
@mcp_files
@click.option("--no-browser", is_flag=True, help="Only print the address, for a browser on another machine.")
def login(name: str, files: tuple[Path, ...], no_browser: bool) -> None:
    """Sign in to a server with OAuth."""
    from toolweave_mcp.client.sign_in import sign_in

    async def visit(url: str) -> str | None:
        warn(f"Sign in at:\n{one_line(url)}")
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        return await read_line("If the browser ends on a page that does not load, paste its address here:")

    asyncio.run(sign_in(_launch_of(name, files), visit))
    say(one_line(f"Signed in to {name}"))


@click.command()
@click.argument("name")
@mcp_files
def logout(name: str, files: tuple[Path, ...]) -> None:
    """Revoke and delete a server's tokens."""
    from toolweave_mcp.client.sign_in import sign_out

    asyncio.run(sign_out(_launch_of(name, files)))
    say(one_line(f"Signed out of {name}"))


def _launch_of(name: str, files: tuple[Path, ...]) -> ConnectionConfig:
    server_pool = ServerPool(files or True)
    if not (configured := next((one for one in server_pool.configured if one.name == name), None)):
        raise UsageError(f"There is no MCP server {name!r}")
    if not configured.entry:
        raise UsageError(configured.problem or f"The MCP server {name!r} is disabled")
    return server_pool.connection_config(configured, None, Secrets())
