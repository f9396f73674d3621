"""`BackgroundRun`: a run that the gateway has under way."""

import asyncio
import secrets
from collections import deque
from dataclasses import dataclass, field

from mcp import types

from toolweave._results import RunResult
from toolweave_bridge.principals import Principal
from toolweave_bridge.records import Progress

# After so long with no answer, an approval pauses its run and a server's question is declined.
_ANSWER_SECONDS = 600.0
DISMISSED = types.ElicitResult(action="cancel")


@dataclass(eq=False, slots=True)
class Elicitation:
    """A question of a run that waits for an answer from the client's user."""

    params: types.ElicitRequestParams
    answer: "asyncio.Future[types.ElicitResult]"
    # An answer counts only under this key, so it cannot be taken for the answer to a later question.
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    is_shown: bool = False
    is_approval: bool = False

    @property
    def needs_showing(self) -> bool:
        return not (self.answer.done() or self.is_shown)


class BackgroundRun:
    """A run in a task of its own, with its open questions and progress. It outlives the request that began it."""

    task: "asyncio.Task[RunResult]"

    def __init__(self, run_id: str, principal: Principal, modes: frozenset[str]) -> None:
        self.run_id = run_id
        self.principal = principal
        # The kinds of elicitation that its client has.
        self.modes = modes
        self.elicitations: list[Elicitation] = []
        # What servers have reported, and nobody has passed on yet.
        self.reports: deque[Progress] = deque(maxlen=16)
        self.calls_ended = 0
        # The calls under way, each with whether a tool made it.
        self.is_nested: dict[str, bool] = {}
        self.is_cancelled = False
        self.may_ask_approval = True
        self._waiters: set[asyncio.Future[None]] = set()

    def on_progress(self, progress: Progress) -> None:
        """Queue a tool's report of progress, or note that a call has begun or ended."""
        if progress.done is not None:
            self.reports.append(progress)
            self.wake()
        elif progress.call.status == "pending":
            self.is_nested[progress.call.id] = progress.call.parent_id in self.is_nested
        else:
            self.is_nested.pop(progress.call.id, None)
            self.calls_ended += 1

    @property
    def has_open_question(self) -> bool:
        return any(not one.answer.done() for one in self.elicitations)

    def withdraw_approvals(self) -> None:
        """Dismiss the open forms for approval and ask no more, so that the run pauses at such calls."""
        self.may_ask_approval = False
        for one in self.elicitations:
            if one.is_approval and not one.answer.done():
                one.answer.set_result(DISMISSED)

    async def ask(self, params: types.ElicitRequestParams, *, is_approval: bool = False) -> types.ElicitResult:
        """Ask the client's user, through a request that waits for this run. Give `DISMISSED` if no answer comes."""
        if params.mode not in self.modes:
            return DISMISSED
        elicitation = Elicitation(params, asyncio.get_running_loop().create_future(), is_approval=is_approval)
        self.elicitations.append(elicitation)
        self.wake()
        try:
            return await asyncio.wait_for(elicitation.answer, _ANSWER_SECONDS)
        except TimeoutError:
            return DISMISSED
        finally:
            self.elicitations.remove(elicitation)

    def wake(self) -> None:
        """Wake every request that waits for this run."""
        while self._waiters:
            self._waiters.pop().set_result(None)

    async def wait_for_change(self, seconds: float) -> None:
        """Wait until `wake` is called, the run ends, or the time is up."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            await asyncio.wait([waiter, self.task], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._waiters.discard(waiter)
