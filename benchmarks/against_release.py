"""Compare the cost of the gateway, of MCP calls over HTTP and of many waiting scripts with an earlier commit's.

The two take turns. A missed goal is only marked.
"""

import argparse
import asyncio
import json
import secrets
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from mcp import Client, StdioServerParameters

from load import ORDINARY, TOOLS, connected, gateway
from reporting import describe_machine, figure, print_table

_HERE = Path(__file__).resolve().parent
_RUNS, _WARM_UP_RUNS, _CLIENTS = 640, 5, 32
_BUSY, _STARTING = f"HTTP, {_CLIENTS} clients at once", "1,000 waiting scripts: seconds to start"
_WITH_WORKERS = ": ms of CPU a run, with its workers"
_GOALS = {_BUSY + _WITH_WORKERS: 0.5, _STARTING: 0.5}

Figures = dict[str, float]


def install(commit: str, folder: Path) -> str:
    """Install a commit in an environment of its own, and give that one's Python."""
    source, python = folder / "source", folder / "environment" / "bin" / "python"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", _HERE.parent, source], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=source, check=True)
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    pip = [python, "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt"]
    subprocess.run([*pip, ".", "psutil"], cwd=source, check=True)
    return str(python)


def _cpu_seconds(host: psutil.Process) -> tuple[float, float]:
    """Give what the gateway's own process has used, and what it and its workers have."""
    own, *others = (sum(process.cpu_times()[:4]) for process in (host, *host.children(recursive=True)))
    return own, own + sum(others)


async def _cpu_of_runs(name: str, host: psutil.Process, clients: Sequence[Client], **arguments: str) -> Figures:
    async def make_runs(client: Client, count: int) -> None:
        for _ in range(count):
            if (answer := await client.call_tool("codemode", {"code": ORDINARY, **arguments})).is_error:
                raise RuntimeError(answer.content)

    await asyncio.gather(*(make_runs(client, _WARM_UP_RUNS) for client in clients))
    before = _cpu_seconds(host)
    await asyncio.gather(*(make_runs(client, _RUNS // len(clients)) for client in clients))
    own, whole = (1000 * (after - then) / _RUNS for then, after in zip(before, _cpu_seconds(host), strict=True))
    return {name + _WITH_WORKERS: whole, f"{name}: its own process alone": own}


async def _over_http(name: str, python: str, numbers: range) -> Figures:
    tokens = [secrets.token_hex(16) for _ in numbers]
    with gateway(tokens, "--rate=100000", python=python) as (url, host):
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(connected(url, n, tokens[n])) for n in numbers]
            return await _cpu_of_runs(name, host, clients, session="chat")


async def _over_stdio(python: str) -> Figures:
    with TemporaryDirectory() as folder:
        Path(folder, "tools.py").write_text(TOOLS)
        arguments = ["-m", "toolweave", "serve", "--tools=tools.py", "--sessions=sessions", '--principal={"client": 0}']
        began = time.perf_counter()
        async with Client(StdioServerParameters(command=python, args=arguments, cwd=folder), mode="legacy") as client:
            await client.list_tools()
            listed = {"stdio: ms from its start to the first list of tools": 1000 * (time.perf_counter() - began)}
            return await _cpu_of_runs("stdio", psutil.Process().children()[0], [client]) | listed


def measure(python: str) -> Figures:
    figures = asyncio.run(_over_http(_BUSY, python, range(_CLIENTS)))
    figures |= asyncio.run(_over_http("HTTP, one client", python, range(1)))
    figures |= asyncio.run(_over_stdio(python))
    seconds, megabytes = map(float, subprocess.check_output([python, _HERE / "waiting_scripts.py"]).split())
    figures |= json.loads(subprocess.check_output([python, _HERE / "http_calls.py"]))
    return figures | {_STARTING: seconds, "1,000 waiting scripts: MB for each": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="0de46b7", help="default: %(default)s")
    parser.add_argument("--python", help="a Python that has that commit and psutil, so that nothing need be installed")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    samples: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with TemporaryDirectory() as folder:
        pythons = options.python or install(options.commit, Path(folder)), sys.executable
        for _ in range(options.rounds):
            for column, python in enumerate(pythons):
                for name, value in measure(python).items():
                    samples[name][column].append(value)
    rows = []
    for name, (earlier, now) in samples.items():
        ratio, goal = median(now) / median(earlier), _GOALS.get(name)
        verdict = f"{goal}x {'met' if ratio <= goal else 'MISSED'}" if goal else "-"
        rows.append([name, figure(median(earlier)), figure(median(now)), f"{ratio:.2f}x", verdict])
    print(f"{describe_machine()}; medians of {options.rounds} rounds\n")
    print_table(["measure", options.commit, "now", "ratio", "goal"], rows)


if __name__ == "__main__":
    main()
