"""Lending, queueing and trimming workers, and stopping scripts."""

import asyncio

import pytest

from sandbox.processes import supervisor, until, until_reaped, workers
from toolweave import Engine, Limits
from toolweave_bridge.values import memory
from toolweave_sandbox.host import pool


async def test_a_worker_is_reused_after_an_ordinary_ending():
    async with Engine() as engine:
        await engine.run("return 1")
        first = workers(engine)
        for code in ("throw 1", "exit()", "for (;;);", "return ("):
            await engine.run(code, limits=Limits(fuel=10**7))
        assert workers(engine) == first


async def test_runs_beyond_max_workers_wait_in_arrival_order(gate):
    async with Engine(tools=gate.tools, max_workers=1) as engine:
        held = await gate.hold(engine, 1)
        queued = [asyncio.create_task(engine.run(f"await tools.arrive({{name: {n}}})")) for n in range(8)]
        late = await engine.run("await tools.arrive({name: 'late'})", limits=Limits(timeout=0.05))
        assert late.error.kind == "timeout"
        assert len(workers(engine)) == 1
        queued.pop(3).cancel()
        gate.open()
        assert all(result.ok for result in await asyncio.gather(*held, *queued))
        assert gate.arrivals[1:] == [0, 1, 2, 4, 5, 6, 7]


async def test_idle_workers_are_trimmed_to_one(gate, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.05)
    async with Engine(tools=gate.tools) as engine:
        runs = await gate.hold(engine, 5)
        assert len(workers(engine)) == 5
        gate.open()
        await asyncio.gather(*runs)
        await until(lambda: len(workers(engine)) == 1)
        assert (await engine.run("return 1")).ok


@pytest.mark.parametrize("work", ["for (;;);", "/(a+)+b/.test('a'.repeat(60))", "await tools.wait()"])
async def test_output_so_far_survives_the_deadline(gate, monkeypatch, work):
    # On a loaded machine the worker may not be scheduled within the usual wait.
    monkeypatch.setattr("toolweave_sandbox.host.execution._SALVAGE_SECONDS", 10)
    async with Engine(tools=gate.tools) as engine:
        await engine.run("return 1")
        result = await engine.run(f"text('a'); await tools.arrive(); text('b'); {work}", limits=Limits(timeout=0.3))
        assert result.error.kind == "timeout"
        assert [item.text for item in result.output] == ["a", "b"]
        assert (await engine.run("return 1")).ok


async def test_cancellation_kills_a_computing_worker(gate):
    async with Engine(tools=gate.tools, max_workers=1) as engine:
        run = await gate.spin(engine)
        (worker,) = workers(engine)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        await until_reaped(worker)
        assert (await engine.run("return 1")).ok


async def test_a_spinning_script_blocks_neither_the_loop_nor_another_script(gate):
    async with Engine(tools=gate.tools) as engine:
        spinning = await gate.spin(engine)
        assert (await engine.run("await tools.arrive(); return 1")).value == 1
        assert not spinning.done()
    assert (await spinning).error.kind == "aborted"


async def test_closing_aborts_computing_waiting_and_queued_runs(gate):
    async with Engine(tools=gate.tools, max_workers=2) as engine:
        runs = [*await gate.hold(engine, 1), await gate.spin(engine), asyncio.create_task(engine.run("return 1"))]
        await asyncio.sleep(0)
        processes = [supervisor(engine), *workers(engine)]
    assert not any(process.is_running() for process in processes)
    assert [result.error.kind for result in await asyncio.gather(*runs)] == ["aborted"] * 3


async def test_runs_that_outweigh_the_hosts_allowance_take_turns(gate, monkeypatch):
    monkeypatch.setattr(memory, "_QUEUED_BYTES", 1 << 20)
    code = "await tools.wait(); store('a', 'x'.repeat(100000)); return 'x'.repeat(1 << 20)"
    async with Engine(tools=gate.tools, limits=Limits(timeout=5)) as engine:
        gate.open()
        results = await asyncio.gather(*(engine.run(code) for _ in range(4)))
    assert [result.error for result in results] == [None] * 4
