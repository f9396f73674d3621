"""The exceptions that reach a user's program.

ToolweaveError
├── UsageError    the calling program made a mistake
├── ToolError     a tool call failed
├── StorageError  a session or journal is damaged, or cannot be read or written
└── StartError    the sandbox could not start
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails, ValidationError

MAX_LISTED_FAULTS = 5


class ToolweaveError(Exception):
    """The base of every Toolweave exception."""


class UsageError(ToolweaveError, ValueError):
    """The calling program made a mistake."""


class ToolError(ToolweaveError):
    """A tool call failed. Raised by a tool, its message reaches the script as it is."""


class StorageError(ToolweaveError):
    """A session or journal is damaged, or cannot be read or written."""


class StartError(ToolweaveError):
    """The sandbox could not start on this machine."""


def ungrouped(error: BaseException) -> BaseException:
    """Take an exception out of any groups that hold nothing else."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """Word an exception for a script or a model."""
    error = ungrouped(error)
    if isinstance(error, ToolError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def describe_invalid(error: "ValidationError") -> str:
    """List pydantic's first faults by path."""
    return list_faults([at_path(fault["loc"], fault["msg"]) for fault in first_faults(error)])


def first_faults(error: "ValidationError") -> list["ErrorDetails"]:
    """Give pydantic's first faults, without their values, which may be huge.

    There is one more than a message lists, so that it can say "and more".
    """
    return error.errors(include_url=False, include_input=False, include_context=False)[: MAX_LISTED_FAULTS + 1]


def at_path(path: tuple[int | str, ...], message: str) -> str:
    """Put a path such as `rows[2].id` before a message."""
    written = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:200]}" for part in path).removeprefix(".")
    return f"{written[:200]}: {message}" if written else message


def list_faults(faults: list[str]) -> str:
    """Join the first few faults into one line."""
    return "; ".join(faults[:MAX_LISTED_FAULTS]) + ("; and more" if len(faults) > MAX_LISTED_FAULTS else "")
