"""What a connection is given, and how it fails."""

import logging
from collections.abc import Mapping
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


class NeedsSignIn(ToolError):
    """The server wants credentials that we do not have."""


class Transient(ToolError):
    """The same request may succeed in a moment."""

    # The seconds that the server asked us to wait.
    retry_after: float | None = None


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
