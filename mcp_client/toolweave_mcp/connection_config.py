"""What a connection is given, and how it fails."""

import logging
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from toolweave_bridge.errors import ToolError
from toolweave_bridge.tools.tool import AnswerLost
from toolweave_mcp.callbacks import Answerer, CredentialSource
from toolweave_mcp.config.entries import ServerEntry
from toolweave_mcp.config.objects import ServerObject
from toolweave_mcp.secrets import Secrets

logger = logging.getLogger("toolweave.mcp")
# A server's chatter stays out of a program's standard error, unless the program sets up logging.
logger.addHandler(logging.NullHandler())

_FIRST_RETRY_PAUSE, _MAX_THROTTLED_TRIES = 0.2, 5


class NeedsSignIn(ToolError):
    """The server wants credentials that we do not have."""


class Transient(ToolError):
    """The same request may succeed in a moment."""

    # The seconds that the server asked us to wait.
    retry_after: float | None = None

    def pause_after(self, tries: int, *, longest: float) -> float | None:
        """Give the seconds after which a read that has failed so often is sent again, or None if it is not."""
        is_told_to_wait = isinstance(self, Throttled) or self.retry_after is not None
        pause = max(self.retry_after or 0, _FIRST_RETRY_PAUSE * 2.0 ** (tries - 1))
        has_tries_left = tries < (_MAX_THROTTLED_TRIES if is_told_to_wait else 2)
        return pause if has_tries_left and pause <= longest else None


class Throttled(Transient):
    """The server takes no more requests for now."""


class Dropped(Transient, AnswerLost):
    """The connection or the server failed after the request was sent."""


class TimedOut(AnswerLost):
    """The server did not answer within the timeout."""


@dataclass(frozen=True, kw_only=True)
class ConnectionConfig:
    """All that one connection to a server needs: its settings, its secrets, and the host's callbacks."""

    name: str
    # With its variables expanded.
    entry: ServerEntry
    secrets: Secrets
    server_object: ServerObject | None = None
    principal: Mapping[str, Any] | None = None
    credentials: CredentialSource | None = None
    on_question: Answerer | None = None
    idle_seconds: float | None = None

    def log(self, level: int, text: str) -> None:
        """Log a line under the server's name, with its secrets masked."""
        if logger.isEnabledFor(level):
            logger.log(level, "[%s] %s", self.name, self.secrets.mask(text)[:4000])


def seconds_in(retry_after: str) -> float | None:
    """Read a `Retry-After` header, which holds seconds or a date."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", retry_after):
        return float(retry_after)
    # It takes milliseconds to import, and every engine loads this module.
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return max(mktime_tz(date) - time.time(), 0.0)
    return None
