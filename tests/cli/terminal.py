"""Running the command with a real terminal for its input and its standard error."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest


def run_in_terminal(*arguments, typed=b"", on_shown=lambda shown: None, **options):
    """Give the finished process, with what the terminal showed as its `stderr`."""
    keyboard, terminal = pytest.importorskip("pty").openpty()
    os.write(keyboard, typed)
    command, shown = [sys.executable, "-m", "toolweave", *arguments], b""
    with subprocess.Popen(command, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE, **options) as process:
        os.close(terminal)
        # Read meanwhile, since a terminal holds little. Linux raises at its end.
        with suppress(OSError):
            while chunk := os.read(keyboard, 4096):
                shown += chunk
                on_shown(shown)
        printed = process.stdout.read()
    os.close(keyboard)
    return subprocess.CompletedProcess(command, process.returncode, printed, shown)
