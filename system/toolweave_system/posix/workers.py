"""The host's handle on the supervisor process."""

import asyncio
import os
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from toolweave_system.forking import withhold
from toolweave_system.interfaces import START, STOP, SUPERVISOR_COMMAND, Launched, Wall
from toolweave_system.posix.channel import CallbackChannel

assert sys.platform != "win32"


class ForkedWorkers:
    """The `WorkerGroup` of Linux and macOS. It starts a supervisor process, and has that fork and stop workers."""

    def __init__(self, launch: Callable[[], Launched]) -> None:
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[tuple[bytes, socket.socket | None]] = deque()
        self._scratch = CallbackChannel.new_scratch()
        self._supervisor = launch()
        self._process, self._control = self._supervisor.process, self._supervisor.socket
        self._owner = os.getpid()

    async def wait_until_ready(self) -> Wall:
        assert self._process.stderr
        with self._process.stderr:
            if not (walls := await self._loop.sock_recv(self._control, 1)):
                raise self._supervisor.failure()
        # It sends nothing more, so the socket turns readable only when it dies.
        self._loop.add_reader(self._control, self._on_death)
        return Wall(walls[0])

    @property
    def alive(self) -> bool:
        # Asked of the socket, since reaping the process would free its group's id while workers may remain.
        try:
            return bool(self._control.recv(1))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def start_worker(self, number: int) -> CallbackChannel:
        ours, theirs = map(withhold, socket.socketpair())
        self._send_command(SUPERVISOR_COMMAND.pack(START, number), theirs)
        return CallbackChannel(ours, self._scratch)

    def stop_worker(self, number: int) -> None:
        self._send_command(SUPERVISOR_COMMAND.pack(STOP, number), None)

    async def close(self) -> None:
        if self._control.fileno() < 0:
            return
        self._loop.remove_reader(self._control)
        self._loop.remove_writer(self._control)
        self._control.close()
        self._send_queued()
        # The thread reaps it even if this is cancelled.
        await asyncio.shield(asyncio.to_thread(self._wait_or_kill))

    def kill(self) -> None:
        """Kill the supervisor's process group, which has its workers too. In a forked child, do nothing."""
        if self._process.returncode is None and os.getpid() == self._owner:
            with suppress(OSError):
                self._supervisor.kill()

    def _on_death(self) -> None:
        self._loop.remove_reader(self._control)
        self.kill()
        self._process.wait()

    def _wait_or_kill(self) -> None:
        """Wait for the process to end, and kill it after 2 s. `wait` with a timeout would poll, and so be late."""
        overdue = threading.Timer(2, self.kill)
        overdue.start()
        self._process.wait()
        overdue.cancel()

    def _send_command(self, command: bytes, channel: socket.socket | None) -> None:
        self._unsent.append((command, channel))
        if len(self._unsent) == 1 and not self._send_queued():
            self._loop.add_writer(self._control, self._send_more)

    def _send_more(self) -> None:
        if self._send_queued():
            self._loop.remove_writer(self._control)

    def _send_queued(self) -> bool:
        """Send the queued commands that the socket takes, and say whether none is left."""
        while self._unsent:
            command, channel = self._unsent[0]
            try:
                socket.send_fds(self._control, [command], [channel.fileno()] if channel else [])
            except BlockingIOError:
                return False
            except OSError:
                pass  # The supervisor is gone. Closing the channel tells the run that waits on it.
            self._unsent.popleft()
            if channel:
                channel.close()
        return True
