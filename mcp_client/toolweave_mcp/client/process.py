"""A server that runs as a process of ours: its environment, its start and its end.

The SDK's own way leaves the server's children behind.
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
from mcp.client.stdio import get_default_environment

from toolweave_bridge.errors import ToolError
from toolweave_mcp.config.entries import ServerEntry
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_system.interfaces import Program
from toolweave_system.programs import running

_GRACE_SECONDS = 1.0
_TAIL_BYTES = 1500

# Which authorities to trust. They hold no secret, and without them nothing works behind a company's TLS proxy.
CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "NODE_USE_SYSTEM_CA", "NPM_CONFIG_CAFILE", "npm_config_cafile", "DENO_CERT"),
    *("UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
# These are not passed on unasked, since a proxy's address may hold a password.
_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")


class ServerProcess:
    """A server's process, with its pipes. Its standard error goes to the log, and the end of that is kept."""

    program: Program

    def __init__(self, config: ConnectionConfig) -> None:
        self.has_sent_message = self._was_stopped = False
        # What it has written since its last answer that was no message.
        self.unread_output = b""
        self._config = config
        self._stderr_tail = self._stderr_line = b""

    @property
    def exit_details(self) -> str:
        """Text to add to an error: how the process ended if it has, and the end of its standard error."""
        status = self.program.returncode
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

    def note_stderr(self, data: bytes) -> None:
        # More is kept than shown, so that a secret which is cut in two does not show.
        self._stderr_tail = (self._stderr_tail + data)[-8 * _TAIL_BYTES :]
        lines, _, rest = (self._stderr_line + data).rpartition(b"\n")
        self._stderr_line = rest[: 8 * _TAIL_BYTES]
        if lines:
            self._config.log(logging.INFO, lines.decode(errors="replace"))

    async def has_exited_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds, shield=True):
            await self.program.exited.wait()
        return self.program.exited.is_set()

    async def stop(self) -> None:
        """End the process and its children: close its input, then ask them to end if need be, and then kill them."""
        self._was_stopped = not self.program.exited.is_set()
        self.program.stdin.close()
        if not await self.has_exited_within(_GRACE_SECONDS if self.has_sent_message else 0):
            self.program.terminate()
            await self.has_exited_within(_GRACE_SECONDS)
        self.program.kill()
        await self.has_exited_within(_GRACE_SECONDS)


@asynccontextmanager
async def server_process(config: ConnectionConfig) -> AsyncIterator[ServerProcess]:
    """Run a server's process during the block. Its children end after that too, or with the host however that dies."""
    entry, process = config.entry, ServerProcess(config)
    if entry.cwd and not Path(entry.cwd).is_dir():
        raise ToolError(f"its `cwd`, {entry.cwd}, is not a folder")
    certificates = {name: os.environ[name] for name in CERTIFICATE_VARIABLES if name in os.environ}
    command, env = entry.command or "", get_default_environment() | certificates | entry.env
    async with AsyncExitStack() as stack:
        try:
            started = running([command, *entry.args], env, entry.cwd, process.note_stderr)
            process.program = await stack.enter_async_context(started)
        except OSError as error:
            hint = ". `command` is one program, and its arguments go in `args`" if " " in command else ""
            raise ToolError(f"cannot start {command}: {error.strerror}{hint}") from None
        stack.push_async_callback(process.stop)
        yield process


def proxy_advice(entry: ServerEntry) -> str:
    """Give a sentence for a server that did not start, if the host has a proxy and the server was not told of it."""
    proxies = sorted(name for name, value in os.environ.items() if value and name.upper() in _PROXY_VARIABLES)
    if not proxies or any(name.upper() in _PROXY_VARIABLES for name in entry.env):
        return ""
    names = ", ".join(f'"{name}"' for name in [*proxies, *(name for name in os.environ if name.upper() == "NO_PROXY")])
    return f'A proxy is set here, and servers do not inherit it. If this one needs it, add "passEnv": [{names}]'
