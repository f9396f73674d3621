"""quickjs-rs: QuickJS as wasm in the calling process. Each context is an instance of its own."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from inspect import iscoroutine

import msgspec
from quickjs_rs import Runtime

from acceptance import FUNCTIONS
from contenders.base import MEMORY_BYTES, TIMEOUT_SECONDS, Contender, timed
from workloads import Workload

# Values cross as JSON text, which is faster than this library's own conversion, for small values and large.
_TOOLS = ", ".join(
    f'{name}: async args => JSON.parse(await callTool("{name}", JSON.stringify(args)))' for name in FUNCTIONS
)


async def _call_tool(name: str, arguments: str) -> str:
    result = FUNCTIONS[name](**msgspec.json.decode(arguments))
    return msgspec.json.encode(await result if iscoroutine(result) else result).decode()


@asynccontextmanager
async def start() -> AsyncIterator[Contender]:
    with Runtime(memory_limit=MEMORY_BYTES) as runtime:

        async def evaluate(workload: Workload) -> object:
            with runtime.new_context(timeout=TIMEOUT_SECONDS) as context:
                context.register("callTool", _call_tool)
                source = f"JSON.stringify(await (async tools => {{{workload.script}\n}})({{{_TOOLS}}}) ?? null)"
                return msgspec.json.decode(await context.eval_async(source))

        yield Contender(version("quickjs-rs"), timed(evaluate), lambda workload: not workload.calls_servers)
