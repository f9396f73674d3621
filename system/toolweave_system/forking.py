"""Keeping the host's locks, pipes and sockets from a process that a tool forks.

Such a child may outlive the host. With a copy of a descriptor, it would keep a run claimed or a server alive.
"""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


_File = TypeVar("_File", bound=_HasDescriptor)

_withheld: weakref.WeakSet[_HasDescriptor] = weakref.WeakSet()


def after_fork(callback: Callable[[], object]) -> None:
    """Have a function called in each child that this process forks. Windows has no such children."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def withhold(file: _File) -> _File:
    """Keep a file or socket from forked children, for as long as it is open."""
    _withheld.add(file)
    return file


def _replace_descriptors() -> None:
    """In a forked child, put /dev/null in the place of each file that is withheld."""
    # Replaced and not closed, since the child's objects still own the numbers and may close them later.
    nothing = os.open(os.devnull, os.O_RDONLY)
    for file in _withheld:
        with suppress(OSError, ValueError):
            os.dup2(nothing, file.fileno(), inheritable=False)
    os.close(nothing)
    _withheld.clear()


after_fork(_replace_descriptors)
