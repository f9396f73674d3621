"""Another program in a job object, which Windows kills if this process dies. It may be a batch file, as npx is."""

import asyncio
import errno
import os
import re
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from toolweave_system.windows import kernel
from toolweave_system.windows.sockets import as_socket

assert sys.platform == "win32"

_BUFFER_BYTES = 1 << 20
_BATCH_SUFFIXES = (".bat", ".cmd")
_SUFFIXES = (".com", ".exe", *_BATCH_SUFFIXES)


@dataclass
class _JobProgram:
    """The `Program` of a job object."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    exited: asyncio.Event
    process: "subprocess.Popen[bytes]"
    job: kernel.Job

    @property
    def returncode(self) -> int | None:
        return self.process.returncode

    def terminate(self) -> None:
        self.job.kill()

    def kill(self) -> None:
        self.job.kill()


class _Errors(asyncio.Protocol):
    """Passes on a program's standard error."""

    def __init__(self, on_stderr: Callable[[bytes], None]) -> None:
        self._on_stderr = on_stderr

    def data_received(self, data: bytes) -> None:
        self._on_stderr(data)


@asynccontextmanager
async def running(
    command: Sequence[str], env: dict[str, str], cwd: str | None, on_stderr: Callable[[bytes], None]
) -> AsyncIterator[_JobProgram]:
    env = _environment(env)
    loop, job, exited = asyncio.get_running_loop(), kernel.Job(), asyncio.Event()
    line = _command_line(_find(command[0], env.get("PATH", ""), cwd), command[1:])
    # A hidden console of its own keeps it from our Ctrl-C, and keeps what it starts from opening windows.
    process = job.start(line, subprocess.CREATE_NO_WINDOW, env=env, cwd=cwd)

    def note_exit() -> None:
        exited.set()
        # What it started may hold its pipes open.
        loop.call_later(0.1, job.kill)

    def wait() -> None:
        process.wait()
        # The loop may have closed.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(note_exit)

    # The loop's own subprocesses are not used, since the kind of loop that Jupyter and Uvicorn choose has none.
    with ExitStack() as stack:
        stack.callback(job.kill)
        threading.Thread(target=wait, name="toolweave program", daemon=True).start()
        assert process.stdin and process.stdout and process.stderr
        to_it, from_it, errors = map(as_socket, (process.stdin, process.stdout, process.stderr))
        _, stdin = await asyncio.open_connection(sock=to_it)
        stack.callback(stdin.transport.abort)
        stdout, unused = await asyncio.open_connection(sock=from_it, limit=_BUFFER_BYTES)
        stack.callback(unused.close)
        transport, _ = await loop.create_connection(lambda: _Errors(on_stderr), sock=errors)
        stack.callback(transport.close)
        yield _JobProgram(stdin, stdout, exited, process, job)


def run_in_shell(command: str, env: dict[str, str], cwd: str | None, seconds: float) -> tuple[int, bytes]:
    # What it leaves running, such as a password manager's agent, may stay.
    job = kernel.Job(ends_with_host=False)
    with job.start(_in_cmd(command), subprocess.CREATE_NO_WINDOW, env=_environment(env), cwd=cwd) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except BaseException:
            job.kill()
            raise
    return process.returncode, output


def _environment(env: dict[str, str]) -> dict[str, str]:
    """Give each name one spelling, since Windows would take either. Keep cmd from looking in the current folder."""
    return {"NODEFAULTCURRENTDIRECTORYINEXEPATH": "1"} | {name.upper(): value for name, value in env.items()}


def _in_cmd(command: str) -> str:
    return f'"{Path(os.environ["SYSTEMROOT"], "System32", "cmd.exe")}" /d /v:off /s /c "{command}"'


def _find(program: str, search_path: str, cwd: str | None) -> Path:
    """Find a program's file. Windows itself would try only `.exe`, and would look in the current folder first."""
    folders = [cwd or "."] if re.search(r"[\\/]", program) else filter(None, search_path.replace('"', "").split(";"))
    suffixes = ("",) if program.lower().endswith(_SUFFIXES) else _SUFFIXES
    for folder in folders:
        for suffix in suffixes:
            if os.path.isfile(path := Path(folder, program + suffix)):  # noqa: PTH113 (pathlib's raises for an odd name)
                return path.absolute()
    raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))


def _command_line(program: Path, arguments: Sequence[str]) -> str:
    """Spell a command so that the program gets each argument as it is."""
    words = [str(program), *arguments]
    if program.suffix.lower() not in _BATCH_SUFFIXES:
        return subprocess.list2cmdline(words)
    # Only cmd runs a batch file, and quotes stop it from reading anything but these.
    if any(re.search("[%\r\n]", word) for word in words):
        cause = f"cmd would change an argument of {program.name} that has a % or a line break"
        raise OSError(errno.EINVAL, f"{cause}. Pass that value in `env`, or run the .exe that the file starts")
    return _in_cmd(" ".join(map(_quoted_for_batch, words)))


def _quoted_for_batch(word: str) -> str:
    if re.fullmatch(r"[\w@+./:\\-]+", word):
        return word
    # A doubled quote is one to the program, and leaves cmd inside the quotes. Backslashes before a quote are halved.
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word) + '"'
