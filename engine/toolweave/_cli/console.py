"""`toolweave console`, and the options with which `serve` has one too."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from toolweave._cli.foreground import exit_soon, stop_on_signal
from toolweave._cli.loading import importing
from toolweave._cli.parameters import POSITIVE, read_tokens
from toolweave._cli.reloading import WatchedFile, policy_files, watching
from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import ExitCode, TerminalLogHandler, one_line, warn
from toolweave._cli.worker import connect_to_temporal
from toolweave._engine import Engine, engine_state
from toolweave._extras import require_extra
from toolweave._run_files import is_among_saved_files
from toolweave._storage.locations import StrPath, default_location
from toolweave._storage.urls import is_url
from toolweave._tokens import TokenTable
from toolweave_bridge.errors import UsageError

if TYPE_CHECKING:
    from toolweave._console.console import Console

CONSOLE_OPTIONS = ("reviewers_file", "notify", "public_url")


def with_console_options(command: Callable[..., None]) -> Callable[..., None]:
    path = click.Path(path_type=Path)
    for option in (
        click.option("--public-url", metavar="URL", help="Where reviewers reach the console, if behind a proxy."),
        click.option("--notify", metavar="URL", help="Post to this webhook when calls begin to wait."),
        click.option("--reviewers", "reviewers_file", type=path, help="A JSON file of reviewers' tokens."),
    ):
        command = option(command)
    return command


def make_console(
    engine: Engine,
    sessions: StrPath,
    reviewers_file: Path | None,
    requesters: TokenTable | None = None,
    **options: Any,
) -> tuple["Console", list[WatchedFile]]:
    """Build the console that the options describe, and list the files that it reloads."""
    with importing():
        from toolweave._console import access
        from toolweave._console.console import Console

    if not reviewers_file:
        return Console(engine, sessions, None, **options), []
    identity = engine_state(engine).identity
    table = access.reviewers_table(read_tokens(reviewers_file), identity)
    made = Console(engine, sessions, access.by_table(table, identity, requesters), **options)
    return made, [WatchedFile(reviewers_file, lambda path: table.replace(read_tokens(path)))]


def any_given(names: Sequence[str]) -> bool:
    """Say whether the command line has any of these parameters."""
    source_of = click.get_current_context().get_parameter_source
    return any(source_of(name) is ParameterSource.COMMANDLINE for name in names)


@click.command()
@with_setup
@click.option("--sessions", "--session", metavar="LOCATION", help="A folder or database. The default is the gateway's.")
@click.option("--host", default="127.0.0.1", help="Any but a loopback address needs --reviewers.")
@click.option("--port", type=click.IntRange(0, 65535), default=8001, help="The default is 8001.")
@with_console_options
@click.option("--temporal", "address", metavar="HOST:PORT", help="Have this server's workers go on with runs.")
@click.option("--namespace", help="In place of TEMPORAL_NAMESPACE or default.")
@click.option("--task-queue", default="toolweave", show_default=True, help="That of the workers.")
@click.option("--drain", type=POSITIVE, default=25.0, help="Seconds that runs get to finish at shutdown (25).")
def console(
    setup: Setup,
    sessions: str | None,
    host: str,
    port: int,
    reviewers_file: Path | None,
    address: str | None,
    namespace: str | None,
    task_queue: str,
    **options: Any,
) -> None:
    """Serve a web page on which reviewers decide calls. Grant it the tools and policy that the runs had."""
    if setup.principal is not None:
        raise click.UsageError("Each run has its session's principal, so leave out --principal.")
    if not address and any_given(("namespace", "task_queue")):
        raise click.UsageError("--namespace and --task-queue need --temporal.")
    location = default_location() if sessions is None else sessions
    if not is_url(location) and is_among_saved_files(location):
        raise UsageError(f"A script made what is in {location}, so it is not taken for sessions")
    engine = setup.unattended_engine(protect=[reviewers_file] if reviewers_file else [])
    made, files = make_console(engine, location, reviewers_file, **options)
    logging.getLogger("toolweave").addHandler(TerminalLogHandler())

    async def work() -> None:
        stop, temporal = stop_on_signal(), None
        if address:
            require_extra("temporal")
            from toolweave.temporal import Runs

            client, _ = await connect_to_temporal(address, namespace)
            temporal = Runs(client, sessions=location, task_queue=task_queue)
        watched = [*files, *policy_files(engine, setup.policy_file)]
        async with watching(watched), engine, made.serving(host, port, temporal=temporal) as link:
            warn(one_line(f"The console is at {link}"))
            await stop.wait()
        exit_soon(ExitCode.COMPLETED)

    asyncio.run(work())
