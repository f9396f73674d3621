"""Find an engine's processes, and hold its scripts at a known point."""

import asyncio

import psutil

from toolweave import Tool
from toolweave._engine import engine_state


class Gate:
    """`tools.arrive({name})` notes that a script got there. `tools.wait({name})` also holds it until `open`."""

    def __init__(self):
        self.arrivals = []
        self._opened = asyncio.Event()
        self.tools = [
            Tool(name=name, description=name, input_schema={"type": "object"}, handler=handler, read_only=True)
            for name, handler in (("arrive", self._arrive), ("wait", self._wait))
        ]

    def open(self):
        self._opened.set()

    async def hold(self, engine, count):
        """Start scripts that each occupy a worker, and return their number once let through."""
        target = len(self.arrivals) + count
        runs = [asyncio.create_task(engine.run(f"await tools.wait(); return {n}")) for n in range(count)]
        await until(lambda: len(self.arrivals) == target)
        return runs

    async def spin(self, engine):
        """Start a script that prints and then computes for good. Give its task once it is in the loop."""
        target = len(self.arrivals) + 1
        run = asyncio.create_task(engine.run("await tools.arrive(); text('spinning'); for (;;);"))
        await until(lambda: len(self.arrivals) == target)
        spent = {worker: worker.cpu_times().user for worker in workers(engine)}
        await until(lambda: any(worker.cpu_times().user > before + 0.03 for worker, before in spent.items()))
        return run

    async def _arrive(self, name=None):
        self.arrivals.append(name)

    async def _wait(self, name=None):
        self.arrivals.append(name)
        await self._opened.wait()


async def until(condition):
    async with asyncio.timeout(6):
        while not condition():
            await asyncio.sleep(0.005)


def supervisor(engine):
    return psutil.Process(engine_state(engine).runtime.pool._group._process.pid)


def workers(engine):
    return supervisor(engine).children()


async def until_reaped(*processes):
    """A zombie still counts as running."""
    await until(lambda: not any(process.is_running() for process in processes))


async def until_dead(*processes):
    """For orphans, which only the system's init can reap."""

    def is_dead(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(lambda: all(map(is_dead, processes)))
