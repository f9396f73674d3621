"""Measure what PostgreSQL costs a run against files, and how runs on Temporal scale with workers."""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any

import psutil
from temporalio.client import Client

from acceptance import TOOLS
from contenders.ours import contender
from durability import medians
from reporting import describe_machine, figure, print_table
from toolweave import Engine
from toolweave.temporal import Runs
from workloads import Workload, load_workloads

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from scale import servers
from scale.fleet import Fleet

_EMPTY = Workload("no call", "return 1", 1, None, None)
_WRITING = Workload(
    "three writes in turn", 'for (const text of "abc") await tools.note({text}); return 1', 1, None, None
)
# Half of the wait is in a read, and half in a write.
_WAITING = 'await tools.wait({ms: inputs.ms / 2}); await tools.pay({to: "ann", ms: inputs.ms / 4}); store("k", 1)'
_PLACES, _SECONDS = 8, 32
_COUNTERS = "SELECT pg_current_wal_lsn() - '0/0', txid_current(), pg_database_size(current_database())"


async def against_files(folder: Path, url: str) -> None:
    rows = []
    async with Engine(tools=TOOLS) as engine:
        for number, workload in enumerate((_EMPTY, load_workloads()["typical_turn"], _WRITING)):
            pair = {str(at): contender(engine, await engine.session(at, id=f"s{number}")) for at in (url, folder)}
            database, files = await medians(workload, pair)
            rows.append([workload.name, figure(database), figure(files), f"{figure(database / files)}x"])
    print_table(["run", "PostgreSQL ms", "files ms", "ratio"], rows)


def cpu_seconds(*roots: int) -> float:
    """With their descendants, living or ended."""
    processes = [one for root in map(psutil.Process, roots) for one in (root, *root.children(recursive=True))]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


async def throughput(folder: Path, postgres: servers.Postgres, temporal: Any, wait: int, count: int) -> list[str]:
    address, queue = temporal.address, f"queue-{wait}-{count}"
    url, client = postgres.new_database(), await Client.connect(address)
    runs, total = Runs(client, sessions=url, task_queue=queue), count * _PLACES * _SECONDS // wait
    # Twice the places, so that no worker waits for a submission.
    turns = asyncio.Semaphore(2 * count * _PLACES)

    async def one(session: str) -> None:
        async with turns:
            run_id = await runs.submit(_WAITING, session=session, inputs={"ms": 1000 * wait})
            state = await client.get_workflow_handle(f"toolweave/{session}/{run_id}").result()
            if state["status"] != "completed":
                raise RuntimeError(state)

    with Fleet(folder, url, address, queue) as fleet:
        workers = [fleet.start("--max-runs", str(_PLACES)).pid for _ in range(count)]
        await asyncio.gather(*(one(f"warm{n}") for n in range(2 * count * _PLACES)))

        def read_meters() -> list[float]:
            used = [cpu_seconds(*workers), cpu_seconds(postgres.pid), cpu_seconds(temporal.pid), process_time()]
            return [perf_counter(), *used, *map(float, postgres.query(url, _COUNTERS).split("|"))]

        before = read_meters()
        await asyncio.gather(*(one(f"s{n // 4}") for n in range(total)))
        seconds, *cpu, wal, commits, stored = (
            (end - start) / total for start, end in zip(before, read_meters(), strict=True)
        )
    figures = [1 / seconds, *(1000 * part for part in cpu), commits, wal / 1000, stored / 1000]
    return [str(wait), str(count), str(count * _PLACES // wait), *map(figure, figures)]


async def main(folder: Path) -> None:
    with servers.postgres() as postgres, servers.temporal() as temporal:
        url = postgres.new_database()
        print(f"{describe_machine()}, PostgreSQL {postgres.query(url, 'SHOW server_version')}\n")
        await against_files(folder, url)
        rows = [await throughput(folder, postgres, temporal, wait, count) for wait in (4, 1) for count in (1, 2, 4)]
    print("\nCPU milliseconds, commits and kilobytes are for one run\n")
    meters = ["worker CPU", "PostgreSQL CPU", "Temporal CPU", "client CPU", "commits", "WAL", "stored"]
    print_table(["wait s", "workers", "most possible", "runs a second", *meters], rows)


if __name__ == "__main__":
    # Beside the checkout, since the system's temporary folder may be in memory.
    with TemporaryDirectory(dir=Path(__file__).parent, prefix=".sessions-") as scratch:
        asyncio.run(main(Path(scratch)))
