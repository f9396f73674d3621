"""A supervisor whose workers act as if each script had got out of wasm, and answer with what they could then do."""

import ctypes
import json
import mmap
import os
import resource
import socket
import threading

from toolweave_sandbox.process import worker
from toolweave_sandbox.wire import Notice, frame
from toolweave_system.interfaces import Wall
from toolweave_system.posix import walls


def _fork():
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


def _trace():
    # A request that fails with EPERM only where it is filtered.
    if _libc.ptrace(3, 0, 0, 0) and ctypes.get_errno() == 1:
        raise PermissionError


_libc = ctypes.CDLL(None, use_errno=True)
_ATTEMPTS = {
    "read a file": lambda: os.close(os.open(__file__, os.O_RDONLY)),
    "list a folder": lambda: os.scandir("/").close(),
    "look at a file": lambda: os.stat(__file__),  # noqa: PTH116
    "make a socket": lambda: socket.socket().close(),
    "make a local socket": lambda: socket.socket(socket.AF_UNIX).close(),
    "start a process": _fork,
    "run a program": lambda: os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0),
    "start a thread": lambda: threading.Thread().start(),
    "signal its supervisor": lambda: os.kill(_supervisor, 0),
    "map new code": lambda: mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_EXEC),
    "take 4 GiB": lambda: mmap.mmap(-1, 4 << 30, flags=mmap.MAP_PRIVATE),
    "trace": _trace,
    "read its limits": lambda: resource.getrlimit(resource.RLIMIT_CORE),
}
_supervisor = os.getpid()


def _succeeds(attempt):
    try:
        attempt()
    except (OSError, RuntimeError):
        return False
    return True


def main(only):
    """`only` names the walls to raise, so that each can be seen alone."""
    describe, find = worker.WorkerProcess._describe_step, walls.find_walls

    def escape(self, state):
        possible = [name for name, attempt in _ATTEMPTS.items() if _succeeds(attempt)]
        return [describe(self, state)[0], frame(Notice.VALUE, 0, json.dumps(possible).encode()), frame(Notice.DONE)]

    worker.WorkerProcess._describe_step = escape
    walls.find_walls = lambda: find() & sum(Wall[name.upper()] for name in only)
    worker.main()
