"""How the console words things for a reviewer: what came of an action, principals, times and amounts."""

import logging
import time
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from toolweave._storage.interface import RunKey
from toolweave_bridge.errors import UsageError, describe
from toolweave_bridge.values.encoding import encode

NO_SUCH_RUN = "There is no such run, or it is not yours to see"

# Each with its seconds, and the least count that is worded in it.
_UNITS = (("day", 86400, 2), ("hour", 3600, 2), ("minute", 60, 1))


class Notice(NamedTuple):
    """Tells a reviewer what came of an action, and may link to its run."""

    kind: Literal["done", "warning", "refused"]
    text: str
    key: RunKey | None = None


def cause_of(error: Exception) -> str:
    """Word an error. Any but a caller's mistake may name the host's files, and so goes only to the log."""
    if isinstance(error, UsageError):
        return f"{error}."
    logging.getLogger("toolweave.console").error("%s", describe(error))
    return "The console's log has the cause."


def calls_were(count: int) -> str:
    return "1 call was" if count == 1 else f"{count:,} calls were"


def who(principal: Mapping[str, Any] | None) -> str:
    """Write a principal as the filter takes it."""
    members = (principal or {}).items()
    return ", ".join(f"{name}={one if isinstance(one, str) else encode(one).decode()}" for name, one in members)


def since(milliseconds: int) -> str:
    """Say how long ago a time was, or in how long it will be."""
    seconds = time.time() - milliseconds / 1000
    length = "under a minute"
    for name, size, least in _UNITS:
        if abs(seconds) >= least * size:
            count = round(abs(seconds) / size)
            length = f"{count:,} {name}{'s' * (count != 1)}"
            break
    return f"{length} ago" if seconds >= 0 else f"in {length}"
