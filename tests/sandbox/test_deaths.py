"""Killing a worker, the supervisor or the host leaves no process behind."""

import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from sandbox.processes import supervisor, until, until_dead, until_reaped, workers
from toolweave import Engine
from toolweave_sandbox.host import pool

HOST = """
import asyncio, os, time
from toolweave import Engine, tool

@tool
async def ready() -> None:
    # A forked child keeps the host's sockets open.
    child = os.fork() if {forks} else -1
    if not child:
        time.sleep(60)
        os._exit(0)
    asyncio.get_running_loop().call_later(0.05, lambda: print(child, flush=True))

async def main():
    async with Engine(tools=[ready]) as engine:
        await asyncio.gather(engine.run("return 1"), engine.run("await tools.ready(); for (;;);"))

asyncio.run(main())
"""


@pytest.fixture
async def engine(gate):
    async with Engine(tools=gate.tools) as opened:
        await opened.run("return 1")
        yield opened


@pytest.fixture
def started(monkeypatch):
    """The supervisors that are started from here on."""
    supervisors, start = [], pool.start_workers
    monkeypatch.setattr(pool, "start_workers", lambda launch: supervisors.append(start(launch)) or supervisors[-1])
    return supervisors


@pytest.mark.parametrize("noticed", [False, True])
async def test_killing_an_idle_worker_fails_no_run(engine, noticed):
    (worker,) = workers(engine)
    worker.kill()
    if noticed:
        await until_reaped(worker)
    assert (await engine.run("return 1")).ok
    await until_reaped(worker)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("computing", [False, True])
async def test_killing_a_busy_worker_fails_only_its_run(engine, gate, computing, number):
    victim = await gate.spin(engine) if computing else (await gate.hold(engine, 1))[0]
    (worker,) = workers(engine)
    (bystander,) = await gate.hold(engine, 1)
    worker.send_signal(number)
    assert (await victim).error.kind == "sandbox"
    await until_reaped(worker)
    gate.open()
    assert (await bystander).ok
    assert (await engine.run("return 1")).ok
    assert len(gate.arrivals) == 2


async def test_a_frozen_worker_is_killed_after_its_grace(engine, gate):
    run = await gate.spin(engine)
    (worker,) = workers(engine)
    worker.suspend()
    run.cancel()
    await until_reaped(worker)
    assert (await engine.run("return 1")).ok


async def test_the_supervisor_forgets_workers_that_died(engine):
    # Just after a fork it still has the new worker's socket.
    await until(lambda: supervisor(engine).status() == psutil.STATUS_SLEEPING)
    # Each worker that it remembers holds two of its descriptors.
    before = supervisor(engine).num_fds()
    for _ in range(5):
        workers(engine)[0].kill()
        await until(lambda: not workers(engine))
        assert (await engine.run("return 1")).ok
    await until(lambda: supervisor(engine).num_fds() == before)


async def test_a_killed_idle_supervisor_is_reaped_and_replaced(engine):
    old, orphans = supervisor(engine), workers(engine)
    old.kill()
    await until_dead(*orphans)
    await until_reaped(old)
    assert (await engine.run("return 1")).ok


async def test_killing_a_busy_supervisor_fails_its_runs_and_repeats_no_call(engine, gate):
    runs = [*await gate.hold(engine, 1), await gate.spin(engine)]
    old, orphans = supervisor(engine), workers(engine)
    old.kill()
    assert [result.error.kind for result in await asyncio.gather(*runs)] == ["sandbox"] * 2
    await until_dead(*orphans)
    await until_reaped(old)
    assert (await engine.run("return 1")).ok
    assert len(gate.arrivals) == 2


async def test_one_new_supervisor_serves_all_waiters(engine, started):
    supervisor(engine).kill()
    results = await asyncio.gather(*(engine.run(f"return {n}") for n in range(20)))
    assert [result.value for result in results] == list(range(20))
    assert len(started) == 1


@pytest.mark.parametrize("turns", [1, 2, 10])
async def test_closing_while_the_supervisor_is_replaced(turns):
    before = psutil.Process().children()
    async with Engine() as engine:
        await engine.run("return 1")
        processes = [supervisor(engine), *workers(engine)]
        processes[0].kill()
        await until_dead(*processes)
        await asyncio.sleep(0.01)
        run = asyncio.create_task(engine.run("return 1"))
        for _ in range(turns):
            await asyncio.sleep(0)
    assert (await run).error.kind == "aborted"
    assert psutil.Process().children() == before


@pytest.mark.parametrize("forks", [False, True])
async def test_killing_the_host_ends_everything(forks):
    with subprocess.Popen([sys.executable, "-c", HOST.format(forks=forks)], stdout=subprocess.PIPE) as host:
        try:
            child = int(host.stdout.readline())
            processes = [
                process for process in psutil.Process(host.pid).children(recursive=True) if process.pid != child
            ]
        finally:
            host.kill()
    try:
        assert len(processes) == 3
        await until_dead(*processes)
    finally:
        if forks:
            psutil.Process(child).kill()
