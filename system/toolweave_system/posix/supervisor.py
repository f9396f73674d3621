"""The supervisor: it loads the guest once, then forks and stops workers on the host's commands.

It has no threads, so forking is safe, and it was started with an empty environment, so workers hold no secrets.
"""

import _thread
import gc
import os
import select
import signal
import socket
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from toolweave_system.interfaces import START, STOP_SECONDS, SUPERVISOR_COMMAND, PrepareWorker
from toolweave_system.posix import walls

assert sys.platform != "win32"

_TICK_SECONDS = 1.0


class _Link:
    """The `HostLink` of a forked worker. It is made before the fork, so that a worker has little to do."""

    # The end of a pipe to which nothing is ever written. A read returns when the supervisor dies.
    lifeline: int

    def __init__(self, ready: walls.Walls) -> None:
        self._walls = ready
        # It only keeps a descriptor's number, for the host's socket.
        self.socket = socket.socket(socket.AF_UNIX)
        self.incoming = self.socket.makefile("rb")
        self._arrivals = select.poll()
        self._arrivals.register(self.socket, select.POLLIN)

    def has_input(self, *, wait: bool) -> bool:
        return bool(self._arrivals.poll(None if wait else 0))

    def run(self, serve: Callable[[], None], on_stop: Callable[[], None], stack_size: int) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: on_stop())
        _thread.stack_size(stack_size)
        self._walls.apply_to_thread()
        # `threading` would touch some fifty pages more.
        _thread.start_new_thread(self._serve, (serve,))
        os.read(self.lifeline, 1)
        self.exit()

    def exit(self) -> NoReturn:
        os._exit(0)

    def _serve(self, serve: Callable[[], None]) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            self._walls.apply_to_process()
            serve()
        finally:
            self.exit()


class Supervisor:
    """The supervisor's main loop, and the workers that it has forked."""

    def __init__(self, control: socket.socket, prepare: PrepareWorker) -> None:
        self._control = control
        self._host = os.getppid()
        self.walls = walls.find_walls()
        self._link = _Link(walls.Walls(self.walls))
        self._run_worker = prepare(self._link)
        # The socket of each worker that is still to be forked, by its number.
        self._to_fork: OrderedDict[int, int] = OrderedDict()
        # The process id of each worker, by its number. None is reaped before it is stopped, so no id is ever another's.
        self._workers: dict[int, int] = {}
        # When each process that was told to stop is to be killed.
        self._stopping: dict[int, float] = {}
        self._commands = select.poll()
        self._commands.register(control, select.POLLIN)
        self._link.lifeline, _ = os.pipe()

    def run(self) -> None:
        """Follow the host's commands until the host is gone, and then kill every worker."""
        try:
            # A process that the host forked may keep the socket open after the host's death.
            while self._take_commands() and os.getppid() == self._host:
                # One at a time, so that a command to stop never waits behind many forks.
                if self._to_fork:
                    self._fork(*self._to_fork.popitem(last=False))
                self._reap()
        finally:
            workers = [*self._workers.values(), *self._stopping]
            for worker in workers:
                os.kill(worker, signal.SIGKILL)
            for worker in workers:
                os.waitpid(worker, 0)

    def _take_commands(self) -> bool:
        """Take the commands that have arrived, and say whether the host's socket is still open."""
        if self._to_fork:
            wait = 0.0
        elif self._stopping:
            wait = STOP_SECONDS / 4
        else:
            wait = _TICK_SECONDS
        while self._commands.poll(wait * 1000):
            command, descriptors, _, _ = socket.recv_fds(self._control, SUPERVISOR_COMMAND.size, 1)
            if not command:
                return False
            verb, number = SUPERVISOR_COMMAND.unpack(command)
            if verb == START:
                self._to_fork[number] = descriptors[0]
            elif number in self._to_fork:
                os.close(self._to_fork.pop(number))
            elif worker := self._workers.pop(number, None):
                os.kill(worker, signal.SIGTERM)
                self._stopping[worker] = time.monotonic() + STOP_SECONDS
            wait = 0
        return True

    def _fork(self, number: int, channel: int) -> None:
        try:
            self._workers[number] = os.fork() or self._become_worker(channel)
        except OSError:
            pass  # The host sees the channel close, and fails that run alone.
        finally:
            os.close(channel)

    def _become_worker(self, channel: int) -> NoReturn:
        try:
            os.close(self._control.fileno())
            os.dup2(channel, self._link.socket.fileno())
            # Below the lifeline are the socket and the compiled module. Above it are other workers' descriptors.
            os.closerange(self._link.lifeline + 1, _find_descriptor_bound())
            self._run_worker()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        """Collect the stopped workers that have ended, and kill those that are overdue."""
        for worker, deadline in list(self._stopping.items()):
            if os.waitpid(worker, os.WNOHANG)[0]:
                del self._stopping[worker]
            elif time.monotonic() > deadline:
                os.kill(worker, signal.SIGKILL)


def _find_descriptor_bound() -> int:
    """Give a number above every open descriptor."""
    if sys.platform == "darwin":
        # The limit may be 2**63 - 1 there, and `closerange` tries each number in turn.
        return max(int(entry.name) for entry in Path("/dev/fd").iterdir()) + 1
    return os.sysconf("SC_OPEN_MAX")


def supervise(control: socket.socket, prepare: PrepareWorker) -> NoReturn:
    """Be the supervisor of the host whose socket this is."""
    supervisor = Supervisor(control, prepare)
    # The host reads stderr only to explain a failed start.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    # Collecting in a worker would otherwise copy the pages that it shares with this process.
    gc.freeze()
    control.sendall(bytes([supervisor.walls]))
    supervisor.run()
    # The host waits for this, and there is nothing to clean up.
    os._exit(0)
