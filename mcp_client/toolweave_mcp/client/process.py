"""A server's process. Its whole group ends with the connection, or with the host however that dies."""

import asyncio
import logging
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from mcp.client.stdio import get_default_environment

from toolweave_bridge.errors import ToolError
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_sandbox.host.forking import withhold

_GRACE_SECONDS = 1.0
_TAIL_BYTES = 1500
_BUFFER_BYTES = 1 << 20
# It is told the group, and then waits for its input to close, which the host's death does too.
_GUARD = 'read group || exit; read _; kill -s TERM -- "-$group" && sleep 1 && kill -s KILL -- "-$group"'


class Child(asyncio.subprocess.SubprocessStreamProtocol):
    transport: asyncio.SubprocessTransport
    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader

    def __init__(self, config: ConnectionConfig) -> None:
        super().__init__(_BUFFER_BYTES, asyncio.get_running_loop())
        self.has_spoken = self._was_stopped = False
        self._launch, self._tail, self._line = config, b"", b""
        self._exited, self._owner = asyncio.Event(), os.getpid()

    @property
    def last_words(self) -> str:
        """How it ended if it has, and the end of its standard error."""
        status, tail = self.transport.get_returncode(), self._launch.secrets.mask(self._tail.decode(errors="replace"))
        ending = ""
        if status is not None and not self._was_stopped:
            ending = f" (signal {-status})" if status < 0 else f" (exit status {status})"
        return ending + (f". Its standard error ends:\n{tail[-_TAIL_BYTES:].strip()}\n" if tail.strip() else "")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        super().connection_made(transport)
        self.transport = transport
        for pipe in filter(None, map(transport.get_pipe_transport, range(3))):
            if file := pipe.get_extra_info("pipe"):
                withhold(file)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd != 2:
            super().pipe_data_received(fd, data)
            return
        # More is kept than shown, so that a secret which is cut in two does not show.
        self._tail = (self._tail + data)[-8 * _TAIL_BYTES :]
        lines, _, rest = (self._line + data).rpartition(b"\n")
        self._line = rest[: 8 * _TAIL_BYTES]
        if lines:
            self._launch.log(logging.INFO, lines.decode(errors="replace"))

    def process_exited(self) -> None:
        super().process_exited()
        self._exited.set()
        # What it started may hold its pipes open.
        asyncio.get_running_loop().call_later(0.1, self.transport.close)

    async def has_exited_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds, shield=True):
            await self._exited.wait()
        return self._exited.is_set()

    async def stop(self) -> None:
        self._was_stopped = not self._exited.is_set()
        self.stdin.close()
        if not await self.has_exited_within(_GRACE_SECONDS if self.has_spoken else 0):
            self.signal_group(signal.SIGTERM)
            await self.has_exited_within(_GRACE_SECONDS)
        self.signal_group(signal.SIGKILL)
        await self.has_exited_within(_GRACE_SECONDS)

    def signal_group(self, number: int) -> None:
        # A forked child that exits unwinds its copy of the connection.
        if os.getpid() == self._owner:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.transport.get_pid(), number)


@asynccontextmanager
async def running(config: ConnectionConfig) -> AsyncIterator[Child]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={}, start_new_session=True
    ) as guard:
        assert guard.stdin
        withhold(guard.stdin)
        try:
            child = await _start(config)
            try:
                os.write(guard.stdin.fileno(), b"%d\n" % child.transport.get_pid())
                yield child
            finally:
                try:
                    await child.stop()
                finally:
                    child.signal_group(signal.SIGKILL)
                    child.transport.close()
        finally:
            guard.kill()


async def _start(config: ConnectionConfig) -> Child:
    entry, child = config.entry, Child(config)
    if entry.cwd and not Path(entry.cwd).is_dir():
        raise ToolError(f"its `cwd`, {entry.cwd}, is not a folder")
    try:
        await asyncio.get_running_loop().subprocess_exec(
            lambda: child,
            entry.command or "",
            *entry.args,
            env=get_default_environment() | entry.env,
            cwd=entry.cwd,
            start_new_session=True,
        )
    except OSError as error:
        hint = ". `command` is one program, and its arguments go in `args`" * (" " in (entry.command or ""))
        raise ToolError(f"cannot start {entry.command}: {error.strerror}{hint}") from None
    return child
