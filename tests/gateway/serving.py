"""Gateways and their clients."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from toolweave import Engine, Policy, tool
from toolweave.gateway import Gateway

SERVE = [sys.executable, "-m", "toolweave", "serve"]
ERAS = ["legacy", "2026-07-28"]
ANN, BOB = "a" * 20, "b" * 20
TOKENS = {ANN: {"user": "ann"}, BOB: {"user": "bob"}}


class Shop:
    """Payments over 100 need approval, and `hold` waits until the test opens the gate."""

    def __init__(self, folder):
        self.paid, self.held, self.gate = [], [], asyncio.Event()
        self.folder, self.sessions = folder, folder / "sessions"
        (folder / "policy.toml").write_text('[[rule]]\ntools = "pay"\nwhen = "args.amount > 100"\naction = "ask"')

    def engine(self, **options):
        @tool
        async def pay(amount: int, note: str = "") -> str:
            self.paid.append(amount)
            return "paid"

        @tool(read_only=True)
        async def hold(name: str = "") -> str:
            self.held.append(name)
            try:
                await self.gate.wait()
            finally:
                self.held.remove(name)
            return "released"

        return Engine(tools=[pay, hold], policy=Policy.load(self.folder / "policy.toml"), **options)

    def serving(self, engine=None, http=(), **options):
        gateway = Gateway(engine or self.engine(), **{"sessions": self.sessions, "drain": 0.1, **options})
        return gateway.serving_http(port=0, **dict(http))


@contextmanager
def command_over_http(folder, *arguments):
    command = [*SERVE, "--http", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving "), line + process.stderr.read()
            process.url = line.split()[1]
            yield process
        finally:
            process.terminate()


@asynccontextmanager
async def connected(url, era="2026-07-28", token=None, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=era, **options) as client,
    ):
        yield client


class User:
    """Answers every form alike, and keeps the questions."""

    def __init__(self, action="accept", tick=True):
        self.questions, self._action, self._tick = [], action, tick

    async def __call__(self, context, params):
        self.questions.append(params.message)
        fields = params.requested_schema["properties"]
        content = {"name": "Ann"} if "name" in fields else dict.fromkeys(fields, self._tick)
        return types.ElicitResult(action=self._action, content=content if self._action == "accept" else None)


async def script(client, code, **more):
    return await client.call_tool("codemode", {"code": code, **more})


async def collect(client, earlier):
    return await client.call_tool("collect", {"run_id": run_id(earlier)})


def text(result):
    return result.content[0].text


def status(result):
    return result.meta["toolweave/status"]


def run_id(result):
    return result.meta["toolweave/run_id"]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
