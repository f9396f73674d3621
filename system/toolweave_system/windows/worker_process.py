"""A worker's process on Windows. The host has put it into a job object, and closes its input to stop it."""

import _thread
import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from toolweave_system.interfaces import WORKER_MEMORY, PrepareWorker, Wall
from toolweave_system.windows import kernel

assert sys.platform == "win32"

# What a job answers to one process too many.
_OVER_QUOTA = 1816


class _Link:
    """The `HostLink` of a spawned worker."""

    def __init__(self, host: socket.socket) -> None:
        self.socket, self.incoming = host, host.makefile("rb")

    def has_input(self, *, wait: bool) -> bool:
        return bool(select.select([self.socket], [], [], None if wait else 0)[0])

    def run(self, serve: Callable[[], None], on_stop: Callable[[], None], stack_size: int) -> NoReturn:
        def serve_and_exit() -> None:
            try:
                serve()
            finally:
                os._exit(0)

        _thread.stack_size(stack_size)
        _thread.start_new_thread(serve_and_exit, ())
        os.read(0, 1)
        on_stop()
        self.exit()

    def exit(self) -> NoReturn:
        # The end of a process resets its sockets, which drops what the host has not read. So the host closes first.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
            while self.socket.recv(1 << 16):
                pass
        os._exit(0)


def be_worker(host: socket.socket, prepare: PrepareWorker) -> NoReturn:
    host.setblocking(True)
    run = prepare(_Link(host))
    # The host reads stderr only to explain a failed start.
    with open(os.devnull, "wb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), sys.stderr.fileno())
    host.sendall(bytes([Wall.JOB if _is_bounded() else 0]))
    run()


def _is_bounded() -> bool:
    """Say whether the job's limits hold, by trying to pass each. Wine accepts them, and does not enforce them."""
    if kernel.can_commit(WORKER_MEMORY):
        return False
    try:
        child = subprocess.Popen([sys.executable], creationflags=kernel.CREATE_SUSPENDED | subprocess.DETACHED_PROCESS)
    except OSError as error:
        return error.winerror == _OVER_QUOTA
    with child:
        child.kill()
    return False
