"""What a connection's past requests say about its next one. Nothing here does any I/O."""

import asyncio
import re
import time

from toolweave_bridge.errors import ToolError
from toolweave_mcp.client.exchange import Exchange
from toolweave_mcp.connection_config import Throttled, TimedOut

# How long a server in doubt has to answer, and how long a session is presumed to last unused.
_PROBE_SECONDS, _SESSION_SECONDS = 10.0, 30.0
_ABOUT_SESSION = re.compile(r"session|initiali[sz]", re.IGNORECASE)
_ABOUT_REQUEST_ALONE = (409, 413, 422)


class Health:
    """A connection is trusted, or in doubt until a check has shown that its server still answers."""

    def __init__(self, timeout: float) -> None:
        """`timeout` is that of a call."""
        self.is_in_doubt = False
        # Until this moment the server has asked for no more requests.
        self.not_before = 0.0
        # Until this moment the server may be at work on a call that was given up.
        self._busy_until = 0.0
        self._timeout, self._has_session, self._answered_at = timeout, False, time.monotonic()

    def needs_check(self, *, before_write: bool) -> bool:
        """Say whether to ask the server first. A write is never sent twice, so it risks no session that lay unused."""
        may_have_expired = self._has_session and time.monotonic() - self._answered_at > _SESSION_SECONDS
        return self.is_in_doubt or (before_write and may_have_expired)

    @property
    def may_be_busy(self) -> bool:
        """Whether silence has an excuse. Many servers do one thing at a time, and ignore a cancellation."""
        return self._busy_until > time.monotonic()

    @property
    def seconds_to_answer(self) -> float:
        return max(self._busy_until - time.monotonic(), 0) + min(self._timeout, _PROBE_SECONDS)

    def answered(self, exchange: Exchange) -> None:
        self._has_session, self._answered_at = exchange.has_session, time.monotonic()

    def checked(self) -> None:
        self.is_in_doubt, self._answered_at = False, time.monotonic()

    def failed(self, failure: ToolError, exchange: Exchange) -> None:
        if exchange.call and casts_doubt(failure, exchange):
            self.is_in_doubt = True
        # A call that would be held for longer than its timeout is better told.
        if exchange.retry_after and exchange.retry_after <= self._timeout:
            self.not_before = max(self.not_before, time.monotonic() + exchange.retry_after)

    def gave_up(self, exchange: Exchange) -> None:
        """Note a cancelled call. If each run ended before its call timed out, a hung server would never be noticed."""
        left = (exchange.due or 0) - asyncio.get_running_loop().time()
        self.is_in_doubt, self._busy_until = True, max(self._busy_until, time.monotonic() + left)

    def progressed(self) -> None:
        """Note a report of progress, which restarts the timeout of a call that was given up too."""
        if self.is_in_doubt:
            self._busy_until = time.monotonic() + self._timeout


def casts_doubt(failure: ToolError, exchange: Exchange) -> bool:
    """Say whether a failure may be the connection's, and not only the request's.

    Servers refuse a session that they have forgotten with almost any status, or with a plain error. And a new
    connection runs the entry's commands again, which may give a fresh token.
    """
    if isinstance(failure, Throttled):
        return False
    may_be_forgotten = exchange.has_session and exchange.status >= 400 and exchange.status not in _ABOUT_REQUEST_ALONE
    is_suspect = may_be_forgotten or exchange.status == 401 or isinstance(failure, TimedOut)
    return is_suspect or bool(_ABOUT_SESSION.search(str(failure)))
