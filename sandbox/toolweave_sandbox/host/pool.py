"""The pool of worker processes.

At most `max_workers` are lent at once, and callers beyond that are served in arrival order. Only a caller that holds a
worker and needs another may pass the limit, since all of them could be waiting for that. The worker lent is the one
that was idle for the shortest time: its pages are the warmest, and the rest can then age and be trimmed.
"""

import asyncio
import itertools
import time
from dataclasses import dataclass

from toolweave_sandbox.host.launching import launch
from toolweave_system.interfaces import Channel, SandboxUnavailable, Wall, WorkerGroup
from toolweave_system.workers import start_workers

IDLE_SECONDS = 30.0


@dataclass(eq=False, slots=True)
class Worker:
    """The host's handle on one worker process."""

    number: int
    channel: Channel
    group: WorkerGroup
    # The first of `Program.data`, which it loads into each new VM.
    preloaded: bytes | None = None
    idle_since: float = 0.0
    # Whether it is lent beyond the pool's limit.
    is_extra: bool = False

    def stop(self) -> None:
        """Have the process ended. If it is inside a step, it first sends the output so far."""
        self.group.stop_worker(self.number)


class WorkerPool:
    """Lends workers to runs, and starts them as they are needed."""

    def __init__(self, max_workers: int, required: Wall) -> None:
        # Those that the workers have, known once their group is ready.
        self.walls = Wall(0)
        self._required = required
        self._capacity = asyncio.Semaphore(max_workers)
        self._numbers = itertools.count()
        self._idle: list[Worker] = []
        self._next_idle: asyncio.Future[None] | None = None
        self._group: WorkerGroup | None = None
        self._starting: asyncio.Task[WorkerGroup] | None = None
        self._trimmer: asyncio.TimerHandle | None = None
        self.is_closed = False

    @property
    def is_full(self) -> bool:
        """Whether the next borrower has to queue."""
        return self._capacity.locked()

    async def start(self) -> None:
        """Start one worker, and begin to trim idle workers."""
        self.give_back(await self.borrow(), reusable=True)
        self._trim()

    async def borrow(self, *, holds_one: bool = False) -> Worker:
        """Wait until a worker may be lent, and give an idle one or a new one. Raise `SandboxUnavailable`."""
        if not (is_extra := holds_one and self.is_full):
            await self._capacity.acquire()
        try:
            worker = self._take_idle() or await self._take_new()
            worker.is_extra = is_extra
            return worker
        except BaseException as error:
            if not is_extra:
                self._capacity.release()
            if isinstance(error, OSError):
                raise SandboxUnavailable(str(error)) from error
            raise

    def give_back(self, worker: Worker, *, reusable: bool) -> None:
        """Keep a borrowed worker for the next script, or stop it if it is not `reusable`."""
        if not worker.is_extra:
            self._capacity.release()
        if not reusable or self.is_closed or worker.channel.closed:
            self._retire(worker)
            return
        # An idle worker has nothing to say, so any sign from it ends it.
        worker.channel.on_data = lambda data: self._retire(worker)
        worker.channel.on_lost = lambda unread: self._retire(worker)
        worker.idle_since = time.monotonic()
        self._idle.append(worker)
        if self._next_idle:
            self._next_idle.set_result(None)
            self._next_idle = None

    async def close(self) -> None:
        self.is_closed = True
        if self._trimmer:
            self._trimmer.cancel()
        while self._idle:
            self._idle.pop().channel.close()
        if self._starting and self._group:
            self._starting.cancel()
            self._group.kill()
        if self._group:
            await self._group.close()

    def _take_idle(self) -> Worker | None:
        while self._idle:
            if not (worker := self._idle.pop()).channel.closed:
                return worker
        return None

    async def _take_new(self) -> Worker:
        """Start a worker. Where that takes long, take one that is given back meanwhile."""
        while True:
            group, number = await self._live_group(), next(self._numbers)
            if not isinstance(started := group.start_worker(number), asyncio.Future):
                return Worker(number, started, group)
            self._next_idle = self._next_idle or asyncio.get_running_loop().create_future()
            await asyncio.wait([started, self._next_idle], return_when="FIRST_COMPLETED")
            if worker := self._take_idle():
                return worker
            if started.done():
                started.result()

    async def _live_group(self) -> WorkerGroup:
        """Give the group of workers, first starting one if there is none or its supervisor has died."""
        if self.is_closed:
            raise SandboxUnavailable("the engine is closed")
        if not self._starting:
            if self._group and self._group.alive:
                return self._group
            self._starting = asyncio.Task(self._replace_group())
        # One replacement serves every waiter, and outlives any that gives up.
        starting = self._starting
        await asyncio.wait([starting])
        if starting.cancelled():
            raise SandboxUnavailable("the engine is closed")
        return starting.result()

    async def _replace_group(self) -> WorkerGroup:
        try:
            if self._group:
                self._group.kill()
                await self._group.close()
            if self.is_closed:
                raise SandboxUnavailable("the engine is closed")
            self._group = start_workers(launch)
            self.walls = await self._group.wait_until_ready()
            if missing := self._required & ~self.walls:
                await self._group.close()
                raise SandboxUnavailable(f"this machine cannot raise these walls: {', '.join(missing.names())}")
            return self._group
        finally:
            self._starting = None

    def _retire(self, worker: Worker) -> None:
        worker.channel.close()
        worker.stop()

    def _trim(self) -> None:
        """Stop all but one of the workers that have long been idle, and do so again later."""
        while len(self._idle) > 1 and time.monotonic() - self._idle[0].idle_since > IDLE_SECONDS:
            self._retire(self._idle.pop(0))
        self._trimmer = asyncio.get_running_loop().call_later(IDLE_SECONDS / 3, self._trim)
