"""The side of a process that `launching.launch_python` started."""

import os
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from toolweave_system.interfaces import PrepareWorker


def serve(prepare: PrepareWorker) -> NoReturn:
    """Prepare a worker, and tell the host that it is ready. Then fork a copy for each that it wants, or be the one."""
    if sys.platform == "win32":
        from toolweave_system.windows.worker_process import be_worker

        be_worker(socket.fromshare(os.read(0, 1 << 12)), prepare)
    else:
        from toolweave_system.posix.supervisor import supervise

        supervise(socket.socket(fileno=int(sys.argv[1])), prepare)


def run_apart(work: Callable[[], None]) -> int:
    """Do work that starts threads, and give an exit status. A process that forks must have none, so a child does it."""
    if sys.platform == "win32":
        work()
        return 0
    else:
        import multiprocessing

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        status = child.exitcode or 0
        child.close()
        return status
