"""`toolweave worker`."""

import asyncio
import logging
import re
from typing import Any

import click

from toolweave._cli.foreground import exit_soon, stop_on_signal
from toolweave._cli.parameters import DAY_SECONDS, POSITIVE
from toolweave._cli.reloading import WatchedFile, policy_files, watching
from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import ExitCode, TerminalLogHandler, one_line, warn
from toolweave._engine import Engine
from toolweave._extras import require_extra
from toolweave_bridge.errors import UsageError


@click.command()
@with_setup
@click.option("--sessions", "--session", metavar="LOCATION", required=True, help="The database that workers share.")
@click.option("--temporal", "address", metavar="HOST:PORT", help="In place of TEMPORAL_ADDRESS or localhost:7233.")
@click.option("--namespace", help="In place of TEMPORAL_NAMESPACE or default.")
@click.option("--task-queue", default="toolweave", show_default=True, help="Workers of one queue need the same tools.")
@click.option("--max-runs", type=click.IntRange(1), default=64, show_default=True, help="Runs at once.")
@click.option("--drain", type=POSITIVE, default=25.0, help="Seconds that runs get to finish at shutdown (25).")
@click.option("--retain", type=POSITIVE, metavar="DAYS", help="Remove the journals of runs that ended before that.")
def worker(setup: Setup, address: str | None, namespace: str | None, retain: float | None, **options: Any) -> None:
    """Run the scripts that are submitted through Temporal."""
    require_extra("temporal")
    if setup.principal is not None:
        raise click.UsageError("Each run has its session's principal, so leave out --principal.")
    engine = setup.unattended_engine(retain=retain and retain * DAY_SECONDS)
    for name in ("toolweave", "temporalio"):
        logging.getLogger(name).addHandler(TerminalLogHandler())
    asyncio.run(_work(engine, policy_files(engine, setup.policy_file), address, namespace, options))


async def _work(
    engine: Engine, files: list[WatchedFile], address: str | None, namespace: str | None, options: dict[str, Any]
) -> None:
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    from toolweave.temporal import working

    stop = stop_on_signal()
    config = ClientConfig.load_client_connect_config()
    config["target_host"] = address or config.get("target_host") or "localhost:7233"
    config["namespace"] = namespace or config.get("namespace") or "default"
    try:
        async with watching(files), engine, working(engine, await Client.connect(**config), **options):
            warn(one_line(f"Working on {options['task_queue']} at {config['target_host']}"))
            await stop.wait()
    except RuntimeError as error:
        quoted = re.search(r'message: "([^"]+)"', str(error))
        cause = quoted[1] if quoted else error
        raise UsageError(f"Cannot use Temporal at {config['target_host']}: {cause}") from error
    exit_soon(ExitCode.COMPLETED)
