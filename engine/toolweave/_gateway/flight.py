"""A run that the gateway has under way. It outlives the request that began it."""

import asyncio
import secrets
from collections import deque
from dataclasses import dataclass, field

from mcp import types

from toolweave._conversations import Principal
from toolweave._results import RunResult
from toolweave_bridge.records import Progress

# After so long with no answer, an approval pauses its run and a server's question is declined.
_PATIENCE_SECONDS = 600.0
DISMISSED = types.ElicitResult(action="cancel")


@dataclass(eq=False, slots=True)
class Ask:
    params: types.ElicitRequestParams
    answer: "asyncio.Future[types.ElicitResult]"
    # An answer counts only under this key, so it cannot be taken for the answer to a later question.
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    is_being_asked: bool = False


class Flight:
    task: "asyncio.Task[RunResult]"

    def __init__(self, run_id: str, principal: Principal, modes: frozenset[str]) -> None:
        """`modes` are the kinds of elicitation that its client has."""
        self.run_id, self.principal, self.modes = run_id, principal, modes
        self.asks: list[Ask] = []
        # What servers have reported, and nobody has passed on yet.
        self.reports: deque[Progress] = deque(maxlen=16)
        self.calls_ended = 0
        # The calls under way, each with whether a tool made it.
        self.is_nested: dict[str, bool] = {}
        self.is_cancelled = False
        self._watchers: set[asyncio.Future[None]] = set()

    def note(self, progress: Progress) -> None:
        if progress.done is not None:
            self.reports.append(progress)
            self.wake()
        elif progress.call.status == "pending":
            self.is_nested[progress.call.id] = progress.call.parent_id in self.is_nested
        else:
            self.is_nested.pop(progress.call.id, None)
            self.calls_ended += 1

    async def ask(self, params: types.ElicitRequestParams) -> types.ElicitResult:
        if params.mode not in self.modes:
            return DISMISSED
        self.asks.append(ask := Ask(params, asyncio.get_running_loop().create_future()))
        self.wake()
        try:
            return await asyncio.wait_for(ask.answer, _PATIENCE_SECONDS)
        except TimeoutError:
            return DISMISSED
        finally:
            self.asks.remove(ask)

    def wake(self) -> None:
        while self._watchers:
            self._watchers.pop().set_result(None)

    async def changed(self, seconds: float) -> None:
        self._watchers.add(watcher := asyncio.get_running_loop().create_future())
        try:
            await asyncio.wait([watcher, self.task], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._watchers.discard(watcher)
