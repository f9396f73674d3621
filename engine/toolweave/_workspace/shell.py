"""`bash`: run a command in its own process group, and keep a bounded part of what it prints."""

import asyncio
import os
import signal
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import anyio

from toolweave._workspace.access import describe_failure
from toolweave._workspace.keys import environment_without_keys
from toolweave_bridge.errors import ToolError
from toolweave_system.forking import withhold

# Kept from each end of the output, which would otherwise grow for as long as the command prints.
_KEPT_BYTES = 2**19
_QUOTED_CHARACTERS = 4000
_POLL_SECONDS = 0.05
# A background process may hold the pipe open for good, so the shell's exit ends the wait soon after.
_LINGER_SECONDS = 0.2
_REAP_SECONDS = 2


class _Output:
    """Collects the start and the end of what comes through a pipe."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe
        self._kept = bytearray()
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.omitted = 0
        self._loop.add_reader(pipe, self._read)

    def _read(self) -> None:
        data = os.read(self._pipe, _KEPT_BYTES)
        if not data:
            self.close()
            self.ended.set_result(None)
        self._kept += data
        if (excess := len(self._kept) - 2 * _KEPT_BYTES) > 0:
            del self._kept[_KEPT_BYTES : _KEPT_BYTES + excess]
            self.omitted += excess

    def close(self) -> None:
        self._loop.remove_reader(self._pipe)

    def text(self) -> str:
        gap = f"\n\n[... {self.omitted} bytes omitted ...]\n\n".encode() if self.omitted else b""
        return (self._kept[:_KEPT_BYTES] + gap + self._kept[_KEPT_BYTES:]).decode(errors="replace")


async def run_command(folder: Path, command: str, timeout: float | None, *, hide_keys: bool = False) -> dict[str, Any]:
    """Run a command and give the result of `bash`. A timeout or a cancellation kills its whole process group."""
    started = time.monotonic()
    owner = os.getpid()
    process = _start(folder, command, environment_without_keys() if hide_keys else None)
    assert process.stdout
    with withhold(process.stdout) as pipe, closing(_Output(pipe.fileno())) as output:
        try:
            # asyncio's timeout, because anyio's swallows a `Task.cancel()` that lands as it expires.
            async with asyncio.timeout(timeout):
                status = await _exit_status(process)
            await asyncio.wait([output.ended], timeout=_LINGER_SECONDS)
        except TimeoutError:
            await _kill_group(process)
            printed = output.text()[-_QUOTED_CHARACTERS:].rstrip()
            raise ToolError(f"{printed}\n\nbash timed out after {timeout:g} s and was killed".lstrip()) from None
        except BaseException:
            # A forked child that exits unwinds its copy of this call.
            if os.getpid() == owner:
                await _kill_group(process)
            raise
    return {
        "output": output.text(),
        "truncated": output.omitted > 0,
        "exit_code": status if status >= 0 else 128 - status,
        "wall_time_seconds": round(time.monotonic() - started, 3),
    }


def _start(folder: Path, command: str, environment: dict[bytes, bytes] | None) -> subprocess.Popen[bytes]:
    if "\0" in command:
        raise ToolError("Cannot run a command that has a NUL character")
    try:
        # Not awaited: a cancellation during an asynchronous start would kill the shell and miss its children.
        return subprocess.Popen(
            ["bash", "-c", command],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise ToolError(f"Cannot start bash in the workspace: {describe_failure(error)}") from error


async def _exit_status(process: subprocess.Popen[bytes]) -> int:
    delay = 0.001
    while (status := process.poll()) is None:
        await asyncio.sleep(delay)
        delay = min(2 * delay, _POLL_SECONDS)
    return status


async def _kill_group(process: subprocess.Popen[bytes]) -> None:
    # macOS answers EPERM for a group of which only zombies remain.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with anyio.move_on_after(_REAP_SECONDS, shield=True):
        await _exit_status(process)
