"""Many clients on one HTTP gateway, a tenth of them sending runaway scripts. It fails on a lost or crossed result.

python benchmarks/load.py [--clients 200] [--seconds 300] [--pause 1] [--runaway 0.1]
"""

import argparse
import asyncio
import itertools
import json
import random
import secrets
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from reporting import describe_machine, figure, print_table

TOOLS = """
from toolweave import Context, tool

@tool(read_only=True)
async def echo(word: str, ctx: Context) -> str:
    return f"{ctx.principal['client']} {word}"
"""
# Its answer shows whose tool call and whose store it had, and that no earlier run was lost or repeated.
ORDINARY = 'store("n", (load("n") ?? 0) + 1); return `${await tools.echo({word: "WORD"})} ${load("n")}`'
RUNAWAYS = [
    "while (true);",
    "const kept = []; while (true) kept.push('x'.repeat(1e5) + kept.length);",
    "while (true) await tools.echo({word: ''});",
    "while (true) text('x'.repeat(1000));",
    "/(a+)+$/.test('a'.repeat(60) + '!');",
]
TIMEOUT_SECONDS = 10
FLAT = 1.10
# Shared, since each takes long to make.
_TLS = ssl.create_default_context()


@contextmanager
def gateway(tokens: Sequence[str], *options: str, python: str = sys.executable) -> Iterator[tuple[str, psutil.Process]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tools.py").write_text(TOOLS)
        Path(folder, "tokens.json").write_text(json.dumps({token: {"client": n} for n, token in enumerate(tokens)}))
        command = [python, "-m", "toolweave", "serve", "--http", "--port=0", "--tokens=tokens.json", *options]
        command += ["--tools=tools.py", "--sessions=sessions", f"--limit=timeout={TIMEOUT_SECONDS}"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            try:
                yield process.stderr.readline().removeprefix("Serving ").strip(), psutil.Process(process.pid)
            finally:
                process.terminate()
                print(process.stderr.read(), end="", file=sys.stderr)


@asynccontextmanager
async def connected(url: str, number: int, token: str) -> AsyncIterator[Client]:
    """Connect a client of the Python SDK. Every other one speaks the stateless protocol."""
    headers = {"Authorization": f"Bearer {token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False, verify=_TLS) as http,
        Client(streamable_http_client(url, http_client=http), mode="legacy" if number % 2 else "2026-07-28") as client,
    ):
        await client.list_tools()
        yield client


class Load:
    """Many clients of one gateway, and what they measured."""

    def __init__(self, url: str, options: argparse.Namespace) -> None:
        self.latencies: list[float] = []
        self.outcomes: Counter[str] = Counter()
        self.all_connected = asyncio.Barrier(options.clients + 1)
        self.is_over = False
        self._url, self._options = url, options

    async def be_client(self, number: int, token: str) -> None:
        is_runaway, chance = number < self._options.runaway * self._options.clients, random.Random(number)
        async with connected(self._url, number, token) as client:
            await self.all_connected.wait()
            for turn in itertools.count(1):
                await asyncio.sleep(chance.uniform(0, 2 * self._options.pause))
                if self.is_over:
                    return
                word, began = secrets.token_hex(8), time.perf_counter()
                code = chance.choice(RUNAWAYS) if is_runaway else ORDINARY.replace("WORD", word)
                answer = await client.call_tool("codemode", {"code": code, "session": "chat"})
                said = answer.content[0]
                assert isinstance(said, types.TextContent)
                if is_runaway:
                    self.outcomes["stopped" if answer.is_error else "wrong"] += 1
                else:
                    self.latencies.append(1000 * (time.perf_counter() - began))
                    self.outcomes["right" if said.text.endswith(f"\n{number} {word} {turn}") else "wrong"] += 1


def megabytes(host: psutil.Process) -> tuple[float, float]:
    """The gateway's own, and that of its workers."""
    workers = 0
    for child in host.children(recursive=True):
        with suppress(psutil.Error):
            workers += child.memory_full_info().uss
    return host.memory_info().rss / 1e6, workers / 1e6


async def measure(options: argparse.Namespace) -> bool:
    tokens, samples = [secrets.token_hex(16) for _ in range(options.clients)], []
    with gateway(tokens) as (url, host):
        load = Load(url, options)
        async with asyncio.TaskGroup() as clients:
            for number, token in enumerate(tokens):
                clients.create_task(load.be_client(number, token))
            await load.all_connected.wait()
            began = time.monotonic()
            while (seconds := time.monotonic() - began) < options.seconds:
                samples.append(await asyncio.to_thread(megabytes, host))
                await asyncio.sleep(2)
            load.is_over, completed = True, load.outcomes["right"]
    fifths = [samples[len(samples) * n // 5 : len(samples) * (n + 1) // 5] for n in range(5)]
    own, workers = ([statistics.median(sample[column] for sample in part) for part in fifths] for column in (0, 1))
    percentiles = statistics.quantiles(load.latencies, n=100)
    rows = [
        ["Right, and lost or crossed", f"{load.outcomes['right']:,} and {load.outcomes['wrong']}"],
        ["Runaways stopped", f"{load.outcomes['stopped']:,}"],
        ["Ordinary runs a second", figure(completed / seconds)],
        ["Their p50 and p99, ms", f"{figure(percentiles[49])} and {figure(percentiles[98])}"],
        ["Gateway's MB, by fifth of the time", ", ".join(map(figure, own))],
        ["Workers' MB, likewise", ", ".join(map(figure, workers))],
        [f"Gateway's last fifth over its third (goal {FLAT:.2f})", figure(own[4] / own[2])],
    ]
    print(describe_machine())
    print_table(["Measure", "Result"], rows)
    return not load.outcomes["wrong"] and own[4] / own[2] <= FLAT


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--pause", type=float, default=1, help="mean seconds between a client's calls")
    parser.add_argument("--runaway", type=float, default=0.1, help="the share of clients that send runaways")
    sys.exit(not asyncio.run(measure(parser.parse_args())))
