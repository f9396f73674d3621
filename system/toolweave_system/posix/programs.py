"""Another program in a process group of its own, which a watchdog kills if this process dies."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from toolweave_system.forking import withhold

assert sys.platform != "win32"

_BUFFER_BYTES = 1 << 20
# A shell that kills the program's group. It is told the group, and then waits for its input to close,
# which the host's death does too.
_WATCHDOG = 'read group || exit; read _; kill -s TERM -- "-$group" && sleep 1 && kill -s KILL -- "-$group"'


class _Group(asyncio.subprocess.SubprocessStreamProtocol):
    """The `Program` of a process group."""

    transport: asyncio.SubprocessTransport
    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader

    def __init__(self, on_stderr: Callable[[bytes], None]) -> None:
        super().__init__(_BUFFER_BYTES, asyncio.get_running_loop())
        self.exited = asyncio.Event()
        self._on_stderr, self._owner = on_stderr, os.getpid()

    @property
    def returncode(self) -> int | None:
        return self.transport.get_returncode()

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        super().connection_made(transport)
        self.transport = transport
        for pipe in filter(None, map(transport.get_pipe_transport, range(3))):
            if file := pipe.get_extra_info("pipe"):
                withhold(file)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self._on_stderr(data)
        else:
            super().pipe_data_received(fd, data)

    def process_exited(self) -> None:
        super().process_exited()
        self.exited.set()
        # What it started may hold its pipes open.
        asyncio.get_running_loop().call_later(0.1, self.transport.close)

    def _signal(self, number: int) -> None:
        # A forked child that exits unwinds its copy of the block.
        if os.getpid() == self._owner:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.transport.get_pid(), number)


@asynccontextmanager
async def running(
    command: Sequence[str], env: dict[str, str], cwd: str | None, on_stderr: Callable[[bytes], None]
) -> AsyncIterator[_Group]:
    quiet, group = subprocess.DEVNULL, _Group(on_stderr)
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={}, start_new_session=True
    ) as watchdog:
        assert watchdog.stdin
        withhold(watchdog.stdin)
        try:
            loop = asyncio.get_running_loop()
            await loop.subprocess_exec(lambda: group, *command, env=env, cwd=cwd, start_new_session=True)
            try:
                os.write(watchdog.stdin.fileno(), b"%d\n" % group.transport.get_pid())
                yield group
            finally:
                group.kill()
                group.transport.close()
        finally:
            watchdog.kill()


def run_in_shell(command: str, env: dict[str, str], cwd: str | None, seconds: float) -> tuple[int, bytes]:
    done = subprocess.run(
        command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds, env=env, cwd=cwd
    )
    return done.returncode, done.stdout
