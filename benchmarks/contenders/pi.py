"""Pi's codemode library and its MCP client, in one Node process that times its own runs."""

import asyncio
import json
import shutil
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from acceptance import BARE_SERVER
from contenders.base import MEMORY_BYTES, TIMEOUT_SECONDS, Contender
from workloads import Workload

_PACKAGE, _MCP_PACKAGE = "@earendil-works/pi-codemode", "@earendil-works/pi-mcp"
_BENCHMARKS = Path(__file__).parent.parent
_INSTALLED = _BENCHMARKS / "node_modules" / _PACKAGE / "package.json"
_LONGEST_REPLY = 64 * 2**20


def program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise RuntimeError(f"{name} is not on the PATH")
    return path


def _read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def install(package: str = _PACKAGE) -> None:
    wanted = _read_json(_BENCHMARKS / "package.json")["dependencies"][package]
    installed = _BENCHMARKS / "node_modules" / package / "package.json"
    if installed.exists() and _read_json(installed)["version"] == wanted:
        return
    command = [program("npm"), "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--loglevel=error"]
    npm = subprocess.run(command, cwd=_BENCHMARKS, capture_output=True, text=True, timeout=300)
    if npm.returncode:
        raise RuntimeError(f"npm could not install {package}: {npm.stderr.strip()[:500]}")


@asynccontextmanager
async def start() -> AsyncIterator[Contender]:
    install()
    install(_MCP_PACKAGE)
    node = await asyncio.create_subprocess_exec(
        program("node"),
        Path(__file__).with_name("pi_runner.mjs"),
        json.dumps({"timeoutMs": TIMEOUT_SECONDS * 1000, "memoryLimitBytes": MEMORY_BYTES}),
        BARE_SERVER,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        limit=_LONGEST_REPLY,
    )
    assert node.stdin and node.stdout
    requests, replies = node.stdin, node.stdout

    async def receive() -> Any:
        if not (line := await replies.readline()):
            raise RuntimeError(f"Node ended with status {await node.wait()}")
        return json.loads(line)

    async def run(workload: Workload) -> tuple[float, object]:
        requests.write(json.dumps(workload.script).encode() + b"\n")
        reply = await receive()
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["ms"] / 1000, reply.get("value")

    try:
        package, node_version = _read_json(_INSTALLED), await receive()
        yield Contender(f"{package['version']} on Node {node_version} (it asks for {package['engines']['node']})", run)
    finally:
        requests.close()
        await node.wait()
