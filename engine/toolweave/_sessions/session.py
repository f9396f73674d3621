"""A session: whose it is, what it reaches, and its store."""

from collections.abc import Mapping
from typing import Any

from toolweave._sessions.store import EMPTY_STORE, Writes
from toolweave_bridge.limits import Limits


class Session:
    """Made by `Engine.session`."""

    def __init__(
        self,
        *,
        principal: Mapping[str, Any] | None = None,
        tools: tuple[str, ...] | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.principal = principal
        self._tools, self._limits = tools, limits
        self._store = EMPTY_STORE

    async def store(self) -> dict[str, Any]:
        """Give a copy of the values that scripts have stored."""
        return self._store.values()

    def _commit(self, writes: Writes) -> None:
        if writes:
            self._store = self._store.updated(writes)
