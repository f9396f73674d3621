"""The host's side of workers on Windows, which cannot fork. Each is a new Python process in a job of its own."""

import asyncio
import contextvars
import os
import socket
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from toolweave_system.interfaces import STOP_SECONDS, Launched, SandboxUnavailable, Wall

_READ_BYTES = 1 << 18
_JOINED_BYTES = 1 << 20
# More would only slow each other, and the runs that are going on.
_SPAWNS_AT_ONCE = min(os.cpu_count() or 1, 4)


class SpawnedWorkers:
    """The `WorkerGroup` of Windows."""

    def __init__(self, launch: Callable[[], Launched]) -> None:
        self.alive = True
        self._launch, self._loop = launch, asyncio.get_running_loop()
        self._walls: Wall | None = None
        # Every process that is not known to have ended.
        self._launched: set[Launched] = set()
        self._workers: dict[int, Launched] = {}
        # Those that are ready and that nobody has taken yet.
        self._spare: list[Launched] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawning: list[asyncio.Task[None]] = []

    async def wait_until_ready(self) -> Wall:
        await asyncio.wait([spawning := self.prepare_worker()])
        spawning.result()
        assert self._walls is not None
        return self._walls

    def start_worker(self, number: int) -> "TaskChannel | asyncio.Future[None]":
        if not self._spare:
            return self.prepare_worker()
        worker = self._workers[number] = self._spare.pop()
        return TaskChannel(worker.socket)

    def prepare_worker(self) -> "asyncio.Future[None]":
        self._spawning = [task for task in self._spawning if not task.done()]
        if len(self._spawning) < _SPAWNS_AT_ONCE:
            self._spawning.append(task := self._in_background(self._spawn()))
            # Nobody may be left to hear that it failed.
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return self._spawning[0]

    def stop_worker(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            assert worker.process.stdin
            worker.process.stdin.close()
            self._in_background(self._end(worker, STOP_SECONDS))

    def kill(self) -> None:
        self.alive = False
        for worker in self._launched:
            worker.kill()

    async def close(self) -> None:
        self.kill()
        while self._spare:
            self._spare.pop().socket.close()
        self._workers.clear()
        for worker in self._launched:
            self._in_background(self._end(worker, 0))
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.Task(work, context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _spawn(self) -> None:
        self._launched.add(worker := await asyncio.to_thread(self._launch))
        try:
            walls = await self._ready(worker)
            if self._walls not in (None, walls):
                raise SandboxUnavailable("a worker lacks the walls that the first one had")
        except BaseException:
            worker.socket.close()
            await self._end(worker, 0)
            raise
        self._walls = walls
        self._spare.append(worker)

    async def _ready(self, worker: Launched) -> Wall:
        """Wait until a worker has loaded the guest, and give its walls."""
        try:
            said = await self._loop.sock_recv(worker.socket, 1) if self.alive else b""
        except ConnectionError:
            said = b""
        if not self.alive:
            raise SandboxUnavailable("the engine is closed")
        if not said:
            raise await asyncio.to_thread(worker.failure)
        return Wall(said[0])

    async def _end(self, worker: Launched, delay: float) -> None:
        """Kill a worker after a delay, wait for it and close its pipes."""

        def reap() -> None:
            with worker.process:
                pass

        await asyncio.sleep(delay)
        worker.kill()
        await asyncio.to_thread(reap)
        self._launched.discard(worker)


class TaskChannel:
    """A `Channel` that reads and writes in tasks, since Windows' usual event loop cannot say when a socket is ready."""

    def __init__(self, connection: socket.socket) -> None:
        self.on_data: Callable[[memoryview], None] = lambda data: None
        self.on_lost: Callable[[bool], None] = lambda unread: None
        self.closed = False
        self._socket, self._loop = connection, asyncio.get_running_loop()
        self._unsent: deque[bytes | memoryview] = deque()
        self._may_read, self._has_unsent, self._drained = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._may_read.set()
        self._drained.set()
        # A task keeps the context in which it was made, and this worker will serve other callers.
        self._tasks = [asyncio.Task(work, context=contextvars.Context()) for work in (self._read(), self._write())]
        # Only then, since the loop may be waiting on the socket until they have been cancelled.
        asyncio.gather(*self._tasks, return_exceptions=True).add_done_callback(lambda _: connection.close())

    def send(self, parts: Sequence[bytes | memoryview], size: int) -> None:
        if not self.closed:
            self._unsent.extend([b"".join(parts)] if size < _JOINED_BYTES else parts)
            self._drained.clear()
            self._has_unsent.set()

    async def drain(self) -> None:
        await self._drained.wait()

    def pause_reading(self) -> None:
        self._may_read.clear()

    def resume_reading(self) -> None:
        self._may_read.set()

    def close(self) -> None:
        self.closed = True
        self._unsent.clear()
        self._drained.set()
        for task in self._tasks:
            task.cancel()

    async def _read(self) -> None:
        while data := await self._receive():
            while not self._may_read.is_set():
                await self._may_read.wait()
            try:
                self.on_data(memoryview(data))
            except Exception as error:
                # As for any callback that fails, and the channel goes on.
                self._loop.call_exception_handler({"message": "A worker's frame was not handled", "exception": error})
            # Data that is there already is read without a turn for anything else.
            await asyncio.sleep(0)
        self.close()
        # The end of a process resets its socket, whether or not it had read everything.
        self.on_lost(False)

    async def _receive(self) -> bytes:
        try:
            return await self._loop.sock_recv(self._socket, _READ_BYTES)
        except OSError:
            return b""

    async def _write(self) -> None:
        """Send what is queued. If the connection breaks, the reader reports that."""
        while await self._has_unsent.wait():
            while self._unsent:
                part = memoryview(self._unsent.popleft())
                # Windows would copy the whole of a large part into its own buffers.
                for start in range(0, len(part), _JOINED_BYTES):
                    await self._loop.sock_sendall(self._socket, part[start : start + _JOINED_BYTES])
                del part
            self._has_unsent.clear()
            self._drained.set()
