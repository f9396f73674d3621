"""A server that runs as a process of ours: its environment, its start and its end.

The SDK's own way leaves the server's children behind.
"""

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
from toolweave_mcp.config.entries import ServerEntry
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_sandbox.host.forking import withhold

_GRACE_SECONDS = 1.0
_TAIL_BYTES = 1500
_BUFFER_BYTES = 1 << 20
# A shell that kills the server's group. It is told the group, and then waits for its input to close,
# which the host's death does too.
_WATCHDOG = 'read group || exit; read _; kill -s TERM -- "-$group" && sleep 1 && kill -s KILL -- "-$group"'

# Which authorities to trust. They hold no secret, and without them nothing works behind a company's TLS proxy.
CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "NODE_USE_SYSTEM_CA", "NPM_CONFIG_CAFILE", "npm_config_cafile", "DENO_CERT"),
    *("UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
# These are not passed on unasked, since a proxy's address may hold a password.
_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")


class ServerProcess(asyncio.subprocess.SubprocessStreamProtocol):
    """A server's process, with its pipes. Its standard error goes to the log, and the end of that is kept."""

    transport: asyncio.SubprocessTransport
    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader

    def __init__(self, config: ConnectionConfig) -> None:
        super().__init__(_BUFFER_BYTES, asyncio.get_running_loop())
        self.has_sent_message = self._was_stopped = False
        # What it has written since its last answer that was no message.
        self.unread_output = b""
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

    @property
    def output_details(self) -> str:
        """Text to add to the error of a request that got no answer: what the process wrote instead."""
        text = self._config.secrets.mask(self.unread_output[-8 * _TAIL_BYTES :].decode(errors="replace")).strip()
        return text and f". Its output that could not be read as an answer ends: {text[-_TAIL_BYTES // 3 :]}"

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
    certificates = {name: os.environ[name] for name in CERTIFICATE_VARIABLES if name in os.environ}
    try:
        await asyncio.get_running_loop().subprocess_exec(
            lambda: process,
            entry.command or "",
            *entry.args,
            env=get_default_environment() | certificates | entry.env,
            cwd=entry.cwd,
            start_new_session=True,
        )
    except OSError as error:
        hint = ". `command` is one program, and its arguments go in `args`" if " " in (entry.command or "") else ""
        raise ToolError(f"cannot start {entry.command}: {error.strerror}{hint}") from None
    return process


def proxy_advice(entry: ServerEntry) -> str:
    """Give a sentence for a server that did not start, if the host has a proxy and the server was not told of it."""
    proxies = sorted(name for name, value in os.environ.items() if value and name.upper() in _PROXY_VARIABLES)
    if not proxies or any(name.upper() in _PROXY_VARIABLES for name in entry.env):
        return ""
    names = ", ".join(f'"{name}"' for name in [*proxies, *(name for name in os.environ if name.upper() == "NO_PROXY")])
    return f'A proxy is set here, and servers do not inherit it. If this one needs it, add "passEnv": [{names}]'
