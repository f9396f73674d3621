"""Measure the console's pages and `toolweave audit` over many runs, against a tenth as many."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import httpx
import psutil

from reporting import describe_machine, figure, print_table
from toolweave import Engine, Policy, tool

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from scale import servers

_GOAL = 2
_ROUNDS, _COMMAND_ROUNDS, _IDLE_SECONDS = 41, 5, 10
# One run in so many waits for approval, so the larger inbox holds ten times as many calls too.
_WAITING_SHARE = 101
_SCRIPT = """const order = await tools.order({number: inputs.number});
return tools.refund({order: `ORD-${inputs.number}-EU`, amount: inputs.amount, note: order.complaint});"""
_POLICY = Policy(rules=[{"name": "large", "tools": "refund", "when": "args.amount > 100", "action": "ask"}])
# Each with a text that its answer must hold.
_PAGES = {
    "inbox": ("", "calls wait"),
    "inbox of one principal": ("?principal=user0", "user=user0"),
    "newest runs": ("runs", "Older runs"),
    "search for one order": ("runs?text=ord-777-eu", "ORD-777-EU"),
    "search for a common text": ("runs?text=broken", "Older runs"),
    "search that finds nothing": ("runs?text=ord-777-us", "No run matches"),
    "search for two characters": ("runs?text=zq", "No run matches"),
    "search by a pattern and a time": ("runs?tool=ref*&since=1h", "Older runs"),
    "search by four filters": ("runs?text=broken&tool=refund&status=completed&principal=user7", "user7"),
}


@tool(read_only=True)
async def order(number: int) -> dict[str, str]:
    return {"complaint": ("It arrived broken", "It never arrived", "I was charged twice")[number % 3]}


@tool(cost=0.02)
async def refund(order: str, amount: int, note: str) -> str:
    return "paid"


async def fill(location: str, runs: int, runs_per_session: int) -> None:
    """Run scripts for real, each with a read and a write, for a thousandth as many principals."""
    sessions = iter(range(runs // runs_per_session))

    async def work(engine: Engine) -> None:
        for number in sessions:
            principal = {"user": f"user{number % max(10, runs // 1000)}"}
            session = await engine.session(location, id=f"s{number}", principal=principal)
            for run in range(number * runs_per_session, (number + 1) * runs_per_session):
                inputs = {"number": run, "amount": 50 if run % _WAITING_SHARE else 500}
                assert (await engine.run(_SCRIPT, session=session, inputs=inputs)).status != "failed"

    async with Engine(tools=[order, refund], policy=_POLICY) as engine:
        await asyncio.gather(*(work(engine) for _ in range(8)))


def audit(location: str, *options: str) -> str:
    command = [sys.executable, "-m", "toolweave", "audit", location, *options]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@contextmanager
def console(location: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "toolweave", "console", "--no-mcp", "--port", "0", "--sessions", location]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        url, _, token = process.stderr.readline().split()[-1].partition("?token=")
        try:
            with httpx.Client(base_url=url, headers={"authorization": f"Bearer {token}"}, trust_env=False) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def compared(name: str, fetches: list[Callable[[], str]], expected: str, rounds: int) -> list[str]:
    """Time the smaller and the larger in turn.

    A small location is looked over again before a page is served, unless that has just been done. That would slow only
    the smaller, so each round begins with a fetch that is not timed.
    """
    seconds: list[list[float]] = [[], []]
    for _ in range(rounds):
        for fetch, taken in zip(fetches, seconds, strict=True):
            sleep(0.05)
            if rounds > 1:
                fetch()
            began = perf_counter()
            answer = fetch()
            taken.append(perf_counter() - began)
            assert expected in answer, answer
    small, large = (1000 * median(taken) for taken in seconds)
    return [
        name,
        figure(small),
        figure(large),
        f"{figure(large / small)}x {'met' if large <= _GOAL * small else 'MISSED'}",
    ]


def measure(kind: str, locations: list[str], runs: int) -> None:
    audit(locations[0], "--reindex", "--text", "ord-777-eu")
    began = perf_counter()
    audit(locations[1], "--reindex", "--text", "ord-777-eu")
    built = perf_counter() - began
    size = max(path.stat().st_size for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*.sqlite"))
    commands = [lambda at=at: audit(at, "--text", "ord-777-eu") for at in locations]
    rows = [compared("`toolweave audit --text`", commands, "ORD-777-EU", _COMMAND_ROUNDS)]
    with ExitStack() as stack:
        consoles = [stack.enter_context(console(at)) for at in locations]
        # Only the first view reads the journals of the calls that it shows.
        firsts = [lambda client=client: client.get("").text for client, _ in consoles]
        for client, _ in consoles:
            client.get("?principal=nobody")
        rows.insert(-1, compared("inbox, first view (once)", firsts, "calls wait", 1))
        for name, (path, expected) in _PAGES.items():
            fetches = [lambda client=client, path=path: client.get(path).text for client, _ in consoles]
            rows.insert(-1, compared(name, fetches, expected, _ROUNDS))
        began = perf_counter()
        assert "refund" in consoles[1][0].get("spending").text
        added_up = perf_counter() - began
        idle = consoles[1][1]
        idle.cpu_percent()
        sleep(_IDLE_SECONDS)
        share = idle.cpu_percent()
    print_table([kind, f"{runs // 10:,} runs, ms", f"{runs:,} runs, ms", f"ratio, at most {_GOAL}x"], rows)
    print(f"\nThe index of {runs:,} runs takes {built:.0f} s to build, and {size / 1e6:.0f} MB.")
    print(f"Its page of spending takes {added_up:.2f} s.")
    print(f"With nobody looking, that console uses {share:.0f}% of a core.\n", flush=True)


def main(scratch: Path, database: servers.Postgres) -> None:
    print(f"{describe_machine()}\n")
    # A session for each run is the worst case for a folder, since each must be looked at.
    for kind, locations, runs, runs_per_session in (
        ("folder", [str(scratch / "small"), str(scratch / "large")], 10_000, 1),
        ("PostgreSQL", [database.new_database(), database.new_database()], 100_000, 10),
    ):
        for location, count in zip(locations, (runs // 10, runs), strict=True):
            asyncio.run(fill(location, count, runs_per_session))
        measure(kind, locations, runs)


if __name__ == "__main__":
    with TemporaryDirectory() as folder, servers.postgres() as server:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        main(Path(folder), server)
