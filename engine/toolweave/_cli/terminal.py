"""Writing to the user. Text from scripts and tools must never act on the terminal."""

import logging
import os
import re
import sys
from enum import IntEnum
from functools import cache
from typing import BinaryIO

import click

_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")
# In a label, a line break or a change of direction could also forge its neighbours, and some characters hide.
_CONTROLS_IN_LABELS = re.compile(
    r"[\x00-\x1f\x7f-\x9f\xad\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff\ufeff]"
)
_TOOL_LOGGER = "toolweave.tools"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class ExitCode(IntEnum):
    """The statuses with which the command exits."""

    COMPLETED = 0
    FAILED = 1
    USAGE = 2
    PAUSED = 3
    INTERRUPTED = 130


def _escape(control: re.Match[str]) -> str:
    # JSON's own form, so that printed JSON keeps its meaning.
    return f"\\u{ord(control[0]):04x}"


def one_line(text: str) -> str:
    """Escape control characters and line breaks, for text that must stay on its own line."""
    return _CONTROLS_IN_LABELS.sub(_escape, text)


@cache
def reserve_stdout() -> BinaryIO:
    """Keep standard output for results. What tools and their child processes print goes to standard error."""
    reserved = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reserved


def say(text: str, end: str = "\n") -> None:
    """Write a result to standard output, with control characters escaped."""
    stdout = reserve_stdout()
    stdout.write((_CONTROLS.sub(_escape, text) + end).encode())
    stdout.flush()


def warn(text: str) -> None:
    """Write a line to standard error, with control characters escaped."""
    print(_CONTROLS.sub(_escape, text), file=sys.stderr)


class TerminalLogHandler(logging.Handler):
    """Writes each log message to standard error as one line, with no traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != _TOOL_LOGGER:
            warn(_as_line(record))


class _ToolLogHandler(logging.Handler):
    """Writes the exceptions of tools to standard error. A script may cause thousands, so repeats get one line each."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[tuple[object, object]] = set()

    def emit(self, record: logging.LogRecord) -> None:
        tool = record.args[0] if isinstance(record.args, tuple) and record.args else None
        if (kind := (tool, record.exc_info and record.exc_info[0])) in self._seen:
            warn(_as_line(record))
            return
        self._seen.add(kind)
        # Indented, so that an exception's text cannot pass for a line of ours.
        warn("\n  ".join(map(one_line, self.format(record).split("\n"))))


@cache
def log_tools_to_terminal() -> None:
    """Write what tools raise to standard error, with control characters escaped."""
    logging.getLogger(_TOOL_LOGGER).addHandler(_ToolLogHandler())


def _as_line(record: logging.LogRecord) -> str:
    return one_line(record.getMessage() + (f": {record.exc_info[1]}" if record.exc_info else ""))
