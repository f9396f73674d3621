"""`toolweave worker`."""

import asyncio
import atexit
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from toolweave._cli.foreground import exit_soon, stop_on_signal
from toolweave._cli.parameters import DAY_SECONDS, POSITIVE
from toolweave._cli.reloading import WatchedFile, policy_files, watching
from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import ExitCode, TerminalLogHandler, one_line, warn
from toolweave._engine import Engine
from toolweave._extras import require_extra
from toolweave_bridge.errors import UsageError

if TYPE_CHECKING:
    from temporalio.client import Client

_SECONDS_BEFORE_EXIT = 0.05


def with_temporal_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `connect_to_temporal` takes, which the command gets as `host` and `namespace`."""
    for option in (
        click.option("--namespace", help="In place of TEMPORAL_NAMESPACE or default."),
        click.option("--temporal", "host", metavar="HOST:PORT", help="In place of TEMPORAL_ADDRESS or localhost:7233."),
    ):
        command = option(command)
    return command


@click.command()
@with_setup
@click.option("--sessions", "--session", metavar="LOCATION", required=True, help="The database that workers share.")
@with_temporal_options
@click.option("--task-queue", default="toolweave", show_default=True, help="Workers of one queue need the same tools.")
@click.option("--max-runs", type=click.IntRange(1), default=64, show_default=True, help="Runs at once.")
@click.option("--drain", type=POSITIVE, default=25.0, help="Seconds that runs get to finish at shutdown (25).")
@click.option("--retain", type=POSITIVE, metavar="DAYS", help="Remove the journals of runs that ended before that.")
def worker(setup: Setup, host: str | None, namespace: str | None, retain: float | None, **options: Any) -> None:
    """Run the scripts that are submitted through Temporal."""
    require_extra("temporal")
    if setup.principal is not None:
        raise click.UsageError("Each run has its session's principal, so leave out --principal.")
    engine = setup.unattended_engine(retain=retain and retain * DAY_SECONDS)
    for name in ("toolweave", "temporalio"):
        logging.getLogger(name).addHandler(TerminalLogHandler())
    asyncio.run(_work(engine, policy_files(engine, setup.policy_file), host, namespace, options))


async def _work(
    engine: Engine, files: list[WatchedFile], address: str | None, namespace: str | None, options: dict[str, Any]
) -> None:
    from toolweave.temporal import working

    stop = stop_on_signal()
    client, host = await connect_to_temporal(address, namespace)
    with _as_usage_error(host):
        async with watching(files), engine, working(engine, client, **options):
            warn(one_line(f"Working on {options['task_queue']} at {host}"))
            await stop.wait()
    exit_soon(ExitCode.COMPLETED)


async def connect_to_temporal(address: str | None, namespace: str | None) -> tuple["Client", str]:
    """Connect as Temporal's own variables and profiles say, unless these override them. Also give the address."""
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    # The SDK's thread that gave the last answer may still want the GIL. If Python is shutting down by then, the process
    # aborts, and its exit code is lost (temporalio/sdk-python#300). The SDK has no way to wait for that thread.
    atexit.register(time.sleep, _SECONDS_BEFORE_EXIT)
    config = ClientConfig.load_client_connect_config()
    host = config["target_host"] = address or config.get("target_host") or "localhost:7233"
    config["namespace"] = namespace or config.get("namespace") or "default"
    with _as_usage_error(host):
        return await Client.connect(**config), host


@contextmanager
def _as_usage_error(host: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        quoted = re.search(r'message: "([^"]+)"', str(error))
        raise UsageError(f"Cannot use Temporal at {host}: {quoted[1] if quoted else error}") from error
