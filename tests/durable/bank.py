"""Tools whose writes leave a mark in a file, and a host for them that dies at a chosen disk write."""

import asyncio
import json
import os
import sys
from pathlib import Path

from toolweave import Context, Engine, Limits, tool
from toolweave._storage import disk

SCRIPT = """
const rate = await tools.rate();
const first = await Promise.all([1, 2, 3].map(n => tools.pay({to: `first ${n}`, ms: n * 4})));
const [second] = await Promise.all([tools.pay({to: `lucky ${Math.random()}`}), tools.label({name: "paid"})]);
store("first", first.length * rate);
store("second", typeof second);
return "done";
"""
STORED = {"first": 6, "second": "string"}


def marks(folder):
    path = Path(folder, "marks")
    return path.read_text().splitlines() if path.exists() else []


def _mark(folder, text):
    with Path(folder, "marks").open("a") as file:
        file.write(f"{text}\n")


@tool(read_only=True)
async def rate() -> int:
    return 2


@tool
async def pay(to: str, ctx: Context, ms: int = 0) -> str:
    await asyncio.sleep(ms / 1000)
    _mark(ctx.deps, to)
    await asyncio.sleep(ms / 1000)
    return f"paid {to}"


@tool(idempotent=True)
async def label(name: str, ctx: Context) -> None:
    Path(ctx.deps, "label").write_text(name)


@tool
async def pay_all(names: list[str], ctx: Context) -> list[str]:
    return [await ctx.call("pay", {"to": name}) if name != "crash" else await crash.handler(ctx) for name in names]


@tool
async def crash(ctx: Context) -> str:
    """Kill the host, the first time only."""
    _mark(ctx.deps, "crash")
    if marks(ctx.deps).count("crash") == 1:
        os.kill(os.getpid(), 9)
    return "survived"


@tool(read_only=True)
async def gate(ctx: Context) -> None:
    """Wait until the test lets it pass."""
    print("at the gate", flush=True)
    while not Path(ctx.deps, "open").exists():
        await asyncio.sleep(0.005)


TOOLS = [rate, pay, label, pay_all, crash, gate]


def _die_at(number, share):
    """Die at this write, once this share of it is on disk."""
    write_all, left = disk.write_all, number

    def dying(file, data):
        nonlocal left
        left -= 1
        write_all(file, data if left else data[: int(len(data) * share)])
        if not left:
            os.kill(os.getpid(), 9)

    disk.write_all = dying


def with_subagents(engine, session, folder):
    """Give the engine with subagents that run their task as a script, and then another. Each request leaves a line."""
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    from toolweave.agent import Agent, ChatModel
    from toolweave.models import Price

    async def answer(messages, info):
        with Path(folder, "requests").open("a") as file:
            file.write("request\n")
        scripts = [messages[0].parts[0].content, 'return [load("first"), await tools.pay({to: "later"})]']
        if left := scripts[len(messages) // 2 :]:
            yield {0: DeltaToolCall("codemode", json.dumps({"code": left[0]}), tool_call_id="c")}
        else:
            yield messages[-1].parts[-1].content

    model = ChatModel(FunctionModel(stream_function=answer), price=Price(input=1))
    return Agent(engine, session, model=model, subagents=True).engine


async def _host(folder, code=None, die_at=None, limits=None, subagents=False):
    scripts = Path(folder, "scripts")
    async with Engine(tools=TOOLS, scripts=scripts if scripts.is_dir() else None) as engine:
        session = await engine.session(folder, id="s")
        if subagents:
            engine = with_subagents(engine, session, folder)
        if die_at:
            _die_at(*die_at)
        if code:
            result = await engine.run(code, session=session, run_id="run", deps=folder)
        else:
            result = await engine.resume("run", session=session, deps=folder, limits=Limits(**limits or {}))
        print(result.model_dump_json())


async def start_host(folder, env=None, **options):
    """Run `code`, or resume it, in a process of its own."""
    command = [sys.executable, __file__, folder, json.dumps(options)]
    return await asyncio.create_subprocess_exec(*command, env=env, stdout=-1, stderr=-1)


async def was_killed(folder, **options):
    host = await start_host(folder, **options)
    _, errors = await host.communicate()
    assert host.returncode in (0, 9, -9), errors.decode()
    return bool(host.returncode)


if __name__ == "__main__":
    asyncio.run(_host(sys.argv[1], **json.loads(sys.argv[2])))
