"""What a run waits for counts against its deadline, and what it holds while it waits stays its own."""

import asyncio
import json
import os
import signal
import sys
import tracemalloc
from pathlib import Path

import psutil
import pytest

from gateway.serving import until
from servers.starting import config, plain
from systems import IS_WINDOWS, not_on_windows
from toolweave import Decision, Engine, Limits, Policy, UsageError, tool
from toolweave._engine import engine_state

SHORT = Limits(timeout=0.3)
NEVER_CONNECTS = {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}

FORKING_HOST = """
import asyncio, json, os, sys, time
from toolweave import Engine, tool

@tool(read_only=True)
async def compute() -> None:
    if not (child := os.fork()):
        time.sleep(120)
        os._exit(0)
    print(child, flush=True)
    await asyncio.sleep(120)

async def main():
    async with Engine(tools=[compute], mcp=json.loads(sys.argv[2])) as engine:
        session = await engine.session(sys.argv[1], id=sys.argv[3])
        await engine.run("await tools.mcp__s__act(); return tools.compute()", session=session, run_id="r")

asyncio.run(main())
"""

QUEUEING_HOST = """
import asyncio, sys
from toolweave import Engine

async def main():
    async with Engine(max_workers=1, timers=True) as engine:
        session = await engine.session(sys.argv[1], id="s")
        first = asyncio.create_task(engine.run("await new Promise(done => setTimeout(done, 1e5))"))
        await asyncio.sleep(0.1)
        await asyncio.gather(first, *(engine.run("return 1", session=session, run_id=name) for name in "bc"))

asyncio.run(main())
"""


class Gate:
    """A tool that keeps its callers until the test lets them go."""

    def __init__(self):
        self.entered, self.opened = 0, asyncio.Event()
        self.tool = tool(self.hold, read_only=True)

    async def hold(self) -> None:
        self.entered += 1
        await self.opened.wait()


@not_on_windows("markers for journals")
async def test_a_run_that_only_queues_holds_no_descriptor(tmp_path):
    gate, process = Gate(), psutil.Process()
    async with Engine(tools=[gate.tool], max_workers=1) as engine:
        session = await engine.session(tmp_path, id="s")
        runs = asyncio.gather(*(engine.run("await tools.hold()", session=session) for _ in range(100)))
        await until(lambda: gate.entered and len(list(tmp_path.glob("s.jsonl.runs/*.jsonl"))) == 100)
        await until(lambda: sum(".runs/" in file.path for file in process.open_files()) < 5)
        gate.opened.set()
        assert {result.status for result in await runs} == {"completed"}


async def test_a_queued_run_keeps_its_claim_and_its_deadline(place):
    gate = Gate()
    async with Engine(tools=[gate.tool], max_workers=1) as engine:
        session = await engine.session(place[0], id=place[1])
        first = asyncio.create_task(engine.run("await tools.hold()", session=session))
        await until(lambda: gate.entered)
        queued = asyncio.create_task(engine.run("return 1", session=session, limits=Limits(timeout=1)))
        await asyncio.sleep(0.3)
        assert await engine.unfinished(session) == []
        assert (await queued).error.kind == "timeout"
        gate.opened.set()
        await first


async def test_other_processes_see_a_queued_runs_claim_for_as_long_as_its_process_lives(tmp_path):
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", QUEUEING_HOST, tmp_path)
    async with Engine() as engine:
        try:
            # On Windows a queued run keeps its journal open, and has no marker.
            claims = "s.jsonl.runs/*.jsonl" if IS_WINDOWS else "s.jsonl.runs/*.waiting"
            await until(lambda: len(list(tmp_path.glob(claims))) == 2)
            session = await engine.session(tmp_path, id="s")
            for run_id in "bc":
                with pytest.raises(UsageError, match="running"):
                    await engine.resume(run_id, session=session)
            with pytest.raises(UsageError):
                await session.delete()
        finally:
            host.kill()
            await host.wait()
        assert (await engine.run("return 2", session=session, run_id="b")).value == 2


@pytest.mark.parametrize(
    "code", ["// tools\nfor (;;);", "await tools.mcp__s__act()", "await api()", "text(ALL_TOOLS); for (;;);"]
)
async def test_waiting_for_a_server_counts_against_the_deadline(code):
    async with Engine(mcp=config(s=NEVER_CONNECTS)) as engine:
        result = await engine.run(code, limits=SHORT)
        assert result.error.kind == "timeout"
        assert engine_state(engine).registry.toolbox_of(None).sources[0].state == "connecting"


@not_on_windows("fork")
async def test_a_forked_child_holds_neither_a_claim_nor_a_server(place, tmp_path):
    servers = config(s=plain(tmp_path))
    # In a database, the killed host's claim lasts until its lease runs out.
    location, lease = (place[0], 0) if isinstance(place[0], Path) else (f"{place[0]}?lease=3", 3)
    arguments = str(location), json.dumps(servers), place[1]
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", FORKING_HOST, *arguments, stdout=-1)
    child = int(await host.stdout.readline())
    try:
        descendants = psutil.Process(host.pid).children(recursive=True)
        others = [process for process in descendants if process.pid != child]
        assert any(Path(part).name == "plain_server.py" for process in others for part in process.cmdline())
        host.kill()
        await until(lambda: all(not one.is_running() or one.status() == "zombie" for one in others))
        await asyncio.sleep(lease)
        async with Engine(tools=[tool(lambda: 7, name="compute", read_only=True)], mcp=servers) as engine:
            assert (await engine.resume("r", session=await engine.session(place[0], id=place[1]))).value == 7
    finally:
        os.kill(child, signal.SIGKILL)
        await host.communicate()


async def test_reading_a_runs_output_does_not_load_its_journal(place):
    async with Engine(tools=[tool(lambda: "x" * 2_000_000, name="page", read_only=True)]) as engine:
        session = await engine.session(place[0], id=place[1])
        await engine.run("for (let i = 0; i < 25; i++) await tools.page(); return 7", session=session, run_id="r")
        tracemalloc.start()
        try:
            assert (await engine.run("return (await readOutput('r')).value", session=session)).value == 7
            assert tracemalloc.get_traced_memory()[1] < 25_000_000
        finally:
            tracemalloc.stop()


async def test_a_run_that_ends_with_many_calls_queued_starts_none_of_them(tmp_path):
    gate, limits = Gate(), Limits(concurrent_calls=4)
    # Each lookup takes turns of the event loop, in which the first four calls begin even if they are paced.
    code = "for (let i = 0; i < 900; i++) tools.hold(); for (let i = 0; i < 50; i++) await api(); return 1"
    async with Engine(tools=[gate.tool]) as engine:
        session = await engine.session(tmp_path, id="s")
        result = await engine.run(code, session=session, limits=limits)
        assert [call.status for call in result.calls] == ["cancelled"] * 900
        assert gate.entered == 4
        assert (await engine.replay(result.run_id, session=session)).calls == result.calls


@pytest.fixture
async def asking():
    """An engine whose approver takes longer than `SHORT` allows."""

    async def approver(request):
        await asyncio.sleep(3 * SHORT.timeout)
        return Decision("approve")

    tools = [tool(lambda: 1, name="mail"), tool(lambda: 1, name="read", read_only=True), Gate().tool]
    policy = Policy(rules=[{"tools": "mail", "action": "ask"}])
    async with Engine(tools=tools, policy=policy, approver=approver, timers=True) as engine:
        await engine.run("await tools.read()")
        yield engine


@pytest.mark.parametrize(
    "code", ["await tools.mail()", "await Promise.all([tools.mail(), tools.mail(), tools.read()])"]
)
async def test_the_clock_stops_while_a_run_only_waits_for_a_person(asking, code):
    assert (await asking.run(code, limits=Limits(timeout=2 * SHORT.timeout))).status == "completed"


@pytest.mark.parametrize(
    "beside",
    [
        "await tools.hold()",
        "for (;;) await tools.read()",
        "await tools.read(); for (;;);",
        "for (;;) await api()",
        "await new Promise(done => setTimeout(done, 1e6))",
    ],
)
async def test_the_clock_runs_while_anything_else_goes_on(asking, beside):
    result = await asking.run(f"tools.mail(); {beside}", limits=Limits(timeout=SHORT.timeout, calls=10**6))
    assert result.error.kind == "timeout"
    assert result.calls[0].status == "cancelled" and not result.calls[0].ran
