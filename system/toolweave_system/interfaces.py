"""What the code for each system has to offer, and the few values that both use."""

import struct
import sys
from collections.abc import Callable, Sequence
from enum import IntFlag, auto
from io import BufferedReader
from socket import socket
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Protocol

# A worker has no use for these.
if TYPE_CHECKING:
    import asyncio
    import subprocess

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
# The largest VM, with room for Python and for what crosses the socket.
WORKER_MEMORY = 3 << 30
# How long a worker that is told to stop has to send its script's output, before it is killed.
STOP_SECONDS = 0.1
# While the other side has been answering within this time, each waits for it without going to sleep.
AWAKE_SECONDS = 0.0004
# What the host sends to a supervisor: START or STOP, and a worker's number.
SUPERVISOR_COMMAND = struct.Struct("<cQ")
START, STOP = b"+", b"-"


class Permissions(NamedTuple):
    """Who can change a file or folder."""

    owner: int | str
    is_own: bool
    # Whether root or an administrator owns it.
    is_systems: bool
    is_link: bool
    others_can_write: bool


class Program(Protocol):
    """Another program's process, with those that it starts. Its output ends soon after it has exited."""

    stdin: "asyncio.StreamWriter"
    stdout: "asyncio.StreamReader"
    exited: "asyncio.Event"

    @property
    def returncode(self) -> int | None: ...

    def terminate(self) -> None:
        """Ask its processes to end. Windows has no way to ask, so there they are killed."""

    def kill(self) -> None: ...


class Wall(IntFlag):
    """The restrictions that the operating system can put on a worker, in the order in which they are applied.

    A process that was launched sends one byte once it is ready: those that workers have.
    """

    NO_NEW_PRIVS = auto()
    LANDLOCK = auto()
    RLIMITS = auto()
    SECCOMP = auto()
    JOB = auto()

    def names(self) -> list[str]:
        return [str(wall.name).lower() for wall in self]


LINUX_WALLS = Wall.NO_NEW_PRIVS | Wall.LANDLOCK | Wall.RLIMITS | Wall.SECCOMP
# Those that this kind of system has at best.
POSSIBLE_WALLS = {"linux": LINUX_WALLS, "win32": Wall.JOB}.get(sys.platform, Wall.RLIMITS)


class SandboxUnavailable(Exception):
    """No worker can be started."""


class Launched(NamedTuple):
    """A process that may not be ready yet: the supervisor, or on Windows a worker."""

    process: "subprocess.Popen[bytes]"
    socket: socket
    # Ends the process, and all that it has started.
    kill: Callable[[], None]

    def failure(self) -> SandboxUnavailable:
        """Tell why it ended before it was ready."""
        assert self.process.stderr
        lines = self.process.stderr.read().decode(errors="replace").strip().splitlines()
        return SandboxUnavailable(lines[-1] if lines else "its first process was killed")


class Channel(Protocol):
    """The host's end of a worker's socket. It never blocks the event loop.

    It calls `on_data` with each chunk, which is valid only during that call. If the connection breaks, it calls
    `on_lost` once, with whether the worker is known to have left our bytes unread.
    """

    on_data: Callable[[memoryview], None]
    on_lost: Callable[[bool], None]
    closed: bool

    def send(self, parts: Sequence[bytes | memoryview], size: int) -> None:
        """Send the parts in order, queueing what the socket cannot take yet. A small `size` joins them first."""

    async def drain(self) -> None:
        """Wait until the socket has taken all that was sent, or is closed."""

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def close(self) -> None: ...


class WorkerGroup(Protocol):
    """The host's handle on an engine's worker processes, all of which end with the host."""

    async def wait_until_ready(self) -> Wall:
        """Wait until workers can be started, and give the walls that they have. Raise `SandboxUnavailable`."""

    @property
    def alive(self) -> bool:
        """Whether it can still start workers."""

    def start_worker(self, number: int) -> "Channel | asyncio.Future[None]":
        """Start a worker and give its channel. If one must first be prepared, give a future after which to ask again.

        The preparing goes on whether or not anyone waits for it.
        """

    def stop_worker(self, number: int) -> None:
        """Tell a worker to end, and kill it if it has not in a moment."""

    def kill(self) -> None:
        """Kill every process of the group."""

    async def close(self) -> None:
        """End every process of the group, and wait for that."""


class HostLink(Protocol):
    """A worker's end of its socket."""

    socket: socket
    incoming: BufferedReader

    def has_input(self, *, wait: bool) -> bool:
        """Say whether the host has sent something."""

    def run(self, serve: Callable[[], None], on_stop: Callable[[], None], stack_size: int) -> NoReturn:
        """Raise the walls, and call `serve` on a new thread. The process ends when that does, or with the host.

        The main thread stays free, and calls `on_stop` when the worker is told to end, whatever `serve` does.
        """

    def exit(self) -> NoReturn:
        """End the process, without losing what it has sent."""


# It does all that can be done ahead of a script, and gives the function that runs the worker.
PrepareWorker = Callable[[HostLink], Callable[[], NoReturn]]
