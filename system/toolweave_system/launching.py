"""Launching the Python process that workers begin with. This imports little, so that a host can do it first of all."""

import os
import signal
import socket
import subprocess
import sys
from functools import partial

from toolweave_system.forking import withhold
from toolweave_system.interfaces import WORKER_MEMORY, Launched


def launch_python(code: str, arguments: list[str]) -> Launched:
    """Run code that calls `worker_process.serve`, with no environment and no site folders.

    Its `sys.argv[1]` is for `serve`, and the arguments follow. Isolated mode ignores the working directory, where a
    script may have written a module.
    """
    if sys.platform == "win32":
        from toolweave_system.windows.kernel import Job
        from toolweave_system.windows.sockets import socket_pair

        # A virtual environment's python.exe would start this one as a second process.
        python, job = getattr(sys, "_base_executable", sys.executable), Job(memory=WORKER_MEMORY)
        # Sockets need to know where Windows is, and wasmtime which processor it has.
        env = {name: os.environ[name] for name in ("SYSTEMROOT", "PROCESSOR_ARCHITECTURE") if name in os.environ}
        command = [python, "-IS", "-X", "utf8", "-c", code, "-", *arguments]
        ours, theirs = socket_pair()
        # With no console, it is out of reach of Ctrl-C.
        process = job.start(command, subprocess.DETACHED_PROCESS, waits=True, env=env, cwd=env.get("SYSTEMROOT"))
        assert process.stdin
        with theirs:
            process.stdin.write(theirs.share(process.pid))
        ours.setblocking(False)
        return Launched(process, ours, job.kill)
    else:
        ours, theirs = socket.socketpair()
        # Only our end, since gevent starts a program by an ordinary fork.
        withhold(ours).setblocking(False)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-IS", "-c", code, str(theirs.fileno()), *arguments],
                # Some builds of Python cannot start without their library path.
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                # Out of reach of the terminal's Ctrl-C, and a group that one signal ends.
                start_new_session=True,
            )
        return Launched(process, ours, partial(os.killpg, process.pid, signal.SIGKILL))
