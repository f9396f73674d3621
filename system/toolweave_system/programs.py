"""Running another program with pipes, so that it and all that it starts end with this process."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from toolweave_system.interfaces import Program

if sys.platform == "win32":
    from toolweave_system.windows import programs as _system
else:
    from toolweave_system.posix import programs as _system


def running(
    command: Sequence[str], env: dict[str, str], cwd: str | None, on_stderr: Callable[[bytes], None]
) -> AbstractAsyncContextManager[Program]:
    """Run a program during a block, and kill what is left of it afterwards. Raise `OSError` if it cannot start.

    No shell reads the arguments. The program is looked for on the `PATH` of `env`.
    """
    return _system.running(command, env, cwd, on_stderr)


def run_in_shell(command: str, env: dict[str, str], cwd: str | None, seconds: float) -> tuple[int, bytes]:
    """Run a command with no input, and give its status and output. Raise `subprocess.TimeoutExpired` or `OSError`."""
    return _system.run_in_shell(command, env, cwd, seconds)
