"""A server that runs as a process of ours, and the transport on its pipes.

The SDK's own transport has no cap on a message, and leaves children behind.
"""

import asyncio
import logging
import os
import re
import signal
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from toolweave_bridge.errors import ToolError
from toolweave_bridge.values.encoding import decode
from toolweave_mcp.client.raw_messages import TOO_LARGE, MessageCap, repaired
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_sandbox.host.forking import withhold

_GRACE_SECONDS = 1.0
_TAIL_BYTES = 1500
_BUFFER_BYTES = 1 << 20
# A shell that kills the server's group. It is told the group, and then waits for its input to close,
# which the host's death does too.
_WATCHDOG = 'read group || exit; read _; kill -s TERM -- "-$group" && sleep 1 && kill -s KILL -- "-$group"'

_EDGE_BYTES = 200
# SDKs put an answer's id before its result or after it.
_ID = re.compile(rb'\A\{(?:"jsonrpc":"2.0",)?"id":(\d{1,18}),"(?!method)|"id":(\d{1,18})(?:,"jsonrpc":"2.0")?\}\Z')


class ServerProcess(asyncio.subprocess.SubprocessStreamProtocol):
    """A server's process, with its pipes. Its standard error goes to the log, and the end of that is kept."""

    transport: asyncio.SubprocessTransport
    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader

    def __init__(self, config: ConnectionConfig) -> None:
        super().__init__(_BUFFER_BYTES, asyncio.get_running_loop())
        self.has_sent_message = self._was_stopped = False
        self._config = config
        self._stderr_tail = self._stderr_line = b""
        self._exited = asyncio.Event()
        self._owner = os.getpid()

    @property
    def exit_details(self) -> str:
        """Text to add to an error: how the process ended if it has, and the end of its standard error."""
        status = self.transport.get_returncode()
        tail = self._config.secrets.mask(self._stderr_tail.decode(errors="replace"))
        ending = ""
        if status is not None and not self._was_stopped:
            ending = f" (signal {-status})" if status < 0 else f" (exit status {status})"
        if tail.strip():
            ending += f". Its standard error ends:\n{tail[-_TAIL_BYTES:].strip()}\n"
        return ending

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
        self._stderr_tail = (self._stderr_tail + data)[-8 * _TAIL_BYTES :]
        lines, _, rest = (self._stderr_line + data).rpartition(b"\n")
        self._stderr_line = rest[: 8 * _TAIL_BYTES]
        if lines:
            self._config.log(logging.INFO, lines.decode(errors="replace"))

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
        """End the process and its group: close its input, then send SIGTERM if need be, and then SIGKILL."""
        self._was_stopped = not self._exited.is_set()
        self.stdin.close()
        if not await self.has_exited_within(_GRACE_SECONDS if self.has_sent_message else 0):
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
async def server_process(config: ConnectionConfig) -> AsyncIterator[ServerProcess]:
    """Run a server's process during the block. Its whole group ends after that, or with the host however that dies."""
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={}, start_new_session=True
    ) as watchdog:
        assert watchdog.stdin
        withhold(watchdog.stdin)
        try:
            process = await _start_process(config)
            try:
                os.write(watchdog.stdin.fileno(), b"%d\n" % process.transport.get_pid())
                yield process
            finally:
                try:
                    await process.stop()
                finally:
                    process.signal_group(signal.SIGKILL)
                    process.transport.close()
        finally:
            watchdog.kill()


async def _start_process(config: ConnectionConfig) -> ServerProcess:
    entry = config.entry
    process = ServerProcess(config)
    if entry.cwd and not Path(entry.cwd).is_dir():
        raise ToolError(f"its `cwd`, {entry.cwd}, is not a folder")
    try:
        await asyncio.get_running_loop().subprocess_exec(
            lambda: process,
            entry.command or "",
            *entry.args,
            env=get_default_environment() | entry.env,
            cwd=entry.cwd,
            start_new_session=True,
        )
    except OSError as error:
        hint = ". `command` is one program, and its arguments go in `args`" if " " in (entry.command or "") else ""
        raise ToolError(f"cannot start {entry.command}: {error.strerror}{hint}") from None
    return process


@asynccontextmanager
async def stdio_transport(
    process: ServerProcess, config: ConnectionConfig, on_closed: Callable[[], None]
) -> AsyncIterator[Any]:
    """Give the pair of streams that the SDK takes as a transport, with one message a line on the process's pipes."""
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
    with deliver, incoming, outgoing, unsent:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_receive, process, config, deliver, on_closed)
            tasks.start_soon(_send, process, unsent)
            try:
                yield incoming, outgoing
            finally:
                tasks.cancel_scope.cancel()


async def _send(process: ServerProcess, unsent: MemoryObjectReceiveStream[SessionMessage]) -> None:
    with unsent, suppress(OSError):
        async for item in unsent:
            process.stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
            await process.stdin.drain()


async def _receive(
    process: ServerProcess,
    config: ConnectionConfig,
    deliver: MemoryObjectSendStream[SessionMessage | Exception],
    on_closed: Callable[[], None],
) -> None:
    with deliver, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        async for line, is_whole in _lines(process):
            message = _parse(line) if is_whole else _error_for(line, TOO_LARGE)
            if message:
                process.has_sent_message = True
                await deliver.send(SessionMessage(message))
            elif line.strip():
                config.log(logging.INFO, f"not a message: {line[:10_000].decode(errors='replace')}")
        on_closed()
        # So that the calls which fail now can say how it ended.
        await process.has_exited_within(0.2)


async def _lines(process: ServerProcess) -> AsyncIterator[tuple[bytes, bool]]:
    """Give each line of the process's output, and whether it is whole.

    Of one that is too large, only the ends are kept.
    """
    pieces: list[bytes] = []
    cap = MessageCap()
    fits = True
    while chunk := await process.stdout.read(1 << 20):
        for number, piece in enumerate(chunk.split(b"\n")):
            if number:
                line, pieces = b"".join(pieces), []
                yield line, fits
                cap = MessageCap()
            pieces.append(piece)
            if not (fits := cap.admits(piece)):
                pieces = [b"".join(pieces[:_EDGE_BYTES])[:_EDGE_BYTES], b"".join(pieces[-2:])[-_EDGE_BYTES:]]


def _parse(line: bytes) -> types.JSONRPCMessage | None:
    """Read a line as a message, repairing its JSON if need be. Give None if it is no message."""
    try:
        try:
            value = decode(line)
        except ValueError:
            value = decode(repaired(line).decode(errors="replace"))
        return types.jsonrpc_message_adapter.validate_python(value, by_name=False)
    except (ValueError, RecursionError):
        return _error_for(line, "its answer could not be read") if b'"jsonrpc"' in line else None


def _error_for(answer: bytes, cause: str) -> types.JSONRPCError | None:
    """Make an error to stand for an answer that cannot be used, if its id can be found. That fails the one call."""
    edges = answer[:_EDGE_BYTES] + answer[-_EDGE_BYTES:]
    without_spaces = b"".join(edges.split())
    if not (found := _ID.search(without_spaces)):
        return None
    error = types.ErrorData(code=types.PARSE_ERROR, message=cause)
    return types.JSONRPCError(jsonrpc="2.0", id=int(found[1] or found[2]), error=error)
