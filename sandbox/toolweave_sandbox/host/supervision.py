"""The host's handle on the supervisor process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import anyio.to_thread
import platformdirs

from toolweave_sandbox.wire import ORDER, START, STOP, Wall

# Isolated mode ignores the working directory, where a script may have written a module. The supervisor has no site
# folders either, and is told where the host found its packages, so that both use the same guest.
_PACKAGES = ("toolweave_sandbox", "wasmtime", "multiprocess", "dill", "pyseccomp", "py_landlock")
_PROGRAM = "import sys; sys.path += sys.argv[3:]; from toolweave_sandbox.process.supervisor import main; main()"


class SandboxUnavailable(Exception):
    """No worker can be started."""


def cache_folder() -> Path:
    return platformdirs.user_cache_path("toolweave") / "compiled"


def _package_folders() -> list[str]:
    specs = (find_spec(name) for name in _PACKAGES)
    origins = ((Path(spec.origin), bool(spec.submodule_search_locations)) for spec in specs if spec and spec.origin)
    return list(dict.fromkeys(str(origin.parents[is_package]) for origin, is_package in origins))


class Supervision:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[tuple[bytes, socket.socket | None]] = deque()
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-IS", "-c", _PROGRAM, str(theirs.fileno()), cache_folder(), *_package_folders()],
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

    async def wait_until_ready(self) -> Wall:
        assert self._process.stderr
        with self._process.stderr as stderr:
            if not (walls := await self._loop.sock_recv(self._control, 1)):
                lines = stderr.read().decode(errors="replace").strip().splitlines()
                raise SandboxUnavailable(lines[-1] if lines else "its supervisor was killed")
        # It sends nothing more, so the socket turns readable only when it dies.
        self._loop.add_reader(self._control, self._bury)
        return Wall(walls[0])

    @property
    def alive(self) -> bool:
        # Asked of the socket, since reaping the process would free its group's id while workers may remain.
        try:
            return bool(self._control.recv(1))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def start_worker(self, number: int) -> socket.socket:
        """Give the socket of a new worker. What is sent before the worker exists waits for it."""
        ours, theirs = socket.socketpair()
        self._order(ORDER.pack(START, number), theirs)
        return ours

    def stop_worker(self, number: int) -> None:
        self._order(ORDER.pack(STOP, number), None)

    async def close(self) -> None:
        """End the supervisor and its workers."""
        if self._control.fileno() < 0:
            return
        self._loop.remove_reader(self._control)
        self._loop.remove_writer(self._control)
        self._control.close()
        self._send_orders()
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._wait_or_kill)

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _bury(self) -> None:
        self._loop.remove_reader(self._control)
        self.kill()
        self._process.wait()

    def _wait_or_kill(self) -> None:
        try:
            self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self.kill()
            self._process.wait()

    def _order(self, order: bytes, channel: socket.socket | None) -> None:
        self._unsent.append((order, channel))
        if len(self._unsent) == 1 and not self._send_orders():
            self._loop.add_writer(
                self._control, lambda: self._send_orders() and self._loop.remove_writer(self._control)
            )

    def _send_orders(self) -> bool:
        while self._unsent:
            order, channel = self._unsent[0]
            try:
                socket.send_fds(self._control, [order], [channel.fileno()] if channel else [])
            except BlockingIOError:
                return False
            except OSError:
                pass  # The supervisor is gone. Closing the channel tells the run that waits on it.
            self._unsent.popleft()
            if channel:
                channel.close()
        return True
