"""`toolweave serve`."""

import asyncio
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolweave._cli.console import CONSOLE_OPTIONS, any_given, make_console, with_console_options
from toolweave._cli.foreground import stop_on_signal
from toolweave._cli.loading import importing
from toolweave._cli.parameters import DAY_SECONDS, POSITIVE, read_tokens
from toolweave._cli.reloading import WatchedFile, policy_files, watching
from toolweave._cli.saving import output_option
from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import TerminalLogHandler, one_line, reserve_stdout, warn
from toolweave._tokens import TokenTable, listed_principal
from toolweave_mcp.sdk import require_sdk
from toolweave_system.signals import exit_on_interrupt

if TYPE_CHECKING:
    from toolweave._gateway.gateway import CommandLineGateway

_FOR_HTTP = ("host", "port", "tokens_file", "origins", "rate", "has_console")


@click.command()
@with_setup
@output_option
@click.option("--sessions", "--session", metavar="LOCATION", help="Where conversations are kept.")
@click.option("--wait", type=POSITIVE, default=45.0, help="Seconds until a run answers `running` (45).")
@click.option("--max-runs", type=click.IntRange(1), default=64, help="Runs at once, a quarter for one principal (64).")
@click.option("--drain", type=POSITIVE, default=25.0, help="Seconds that runs get to finish at shutdown (25).")
@click.option("--retain", type=POSITIVE, metavar="DAYS", help="Remove the journals of runs that ended before that.")
@click.option("--http", "over_http", is_flag=True, help="Serve Streamable HTTP, in place of stdio.")
@click.option("--host", default="127.0.0.1", help="Any but a loopback address needs --tokens.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="The default is 8000.")
@click.option("--tokens", "tokens_file", type=click.Path(path_type=Path), help="A JSON file of tokens and principals.")
@click.option("--origin", "origins", multiple=True, help="Also take requests from this web origin.")
@click.option("--rate", type=POSITIVE, default=50.0, help="Requests a second for one principal (50).")
@click.option("--console", "has_console", is_flag=True, help="Also serve the reviewers' console, at /console/.")
@with_console_options
def serve(
    setup: Setup,
    output: Path | None,
    sessions: str | None,
    wait: float,
    max_runs: int,
    drain: float,
    retain: float | None,
    over_http: bool,
    tokens_file: Path | None,
    has_console: bool,
    reviewers_file: Path | None,
    notify: str | None,
    public_url: str | None,
    **for_http: Any,
) -> None:
    """Serve the tools to MCP clients, behind codemode, tool_search and collect."""
    require_sdk()
    with importing():
        from toolweave._gateway.gateway import CommandLineGateway

    if not over_http and any_given(_FOR_HTTP):
        raise click.UsageError("--host, --port, --tokens, --origin, --rate and --console need --http.")
    if not has_console and any_given(CONSOLE_OPTIONS):
        raise click.UsageError("--reviewers, --notify and --public-url need --console.")
    if over_http and output:
        raise click.UsageError("Over HTTP a file is a resource that its client reads, so leave out --output.")
    if tokens_file and setup.principal is not None:
        raise click.UsageError("Tokens give the principals, so leave out --principal.")
    tokens = TokenTable(read_tokens(tokens_file), setup.identity) if tokens_file else None
    # Over HTTP the clients may be other people, and the usual skills are this user's.
    setup = setup if over_http else setup.with_usual_skills()
    engine = setup.unattended_engine(
        protect=list(filter(None, (tokens_file, reviewers_file))), retain=retain and retain * DAY_SECONDS
    )
    gateway = CommandLineGateway(
        engine, sessions=sessions, output=output, principal=setup.principal, wait=wait, max_runs=max_runs, drain=drain
    )
    logging.getLogger("toolweave").addHandler(TerminalLogHandler())
    files = policy_files(engine, setup.policy_file)
    if tokens and tokens_file:
        files.append(WatchedFile(tokens_file, lambda path: tokens.replace(read_tokens(path))))
        for_http |= {"verifier": tokens, "principal_of": listed_principal}
    if has_console:
        gateway.console, reloaded = make_console(
            engine, gateway.sessions, reviewers_file, tokens, notify=notify, public_url=public_url, drain=drain
        )
        files += reloaded

    async def work() -> None:
        async with watching(files):
            await (_over_http(gateway, **for_http) if over_http else _over_stdio(gateway))

    asyncio.run(work())


async def _over_http(gateway: "CommandLineGateway", **options: Any) -> None:
    stop = stop_on_signal()
    async with gateway.serving_http(**options) as url:
        warn(f"Serving {url}")
        if not (console := gateway.console):
            await stop.wait()
            return
        async with console.running(console.url_beside(url)) as link:
            warn(one_line(f"The console is at {link}"))
            await stop.wait()
            await asyncio.gather(gateway.drain(), console.drain())


async def _over_stdio(gateway: "CommandLineGateway") -> None:
    # A client that interrupts it does not wait for runs to drain. Journals hold all that was done.
    exit_on_interrupt()
    # Tools and their child processes must not read the client's messages.
    stdin = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    await gateway.serve_streams(stdin, reserve_stdout())
