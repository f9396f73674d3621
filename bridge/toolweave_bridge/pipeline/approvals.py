"""Taking a run's calls to its approver, in batches."""

import asyncio
import contextvars
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from toolweave_bridge.callbacks import call_back
from toolweave_bridge.decisions import ACTIONS, ApprovalRequest, Approver, Decision, Decisions, PendingCall
from toolweave_bridge.errors import describe

# A batch is complete once no call has joined it in so many ticks. One longer wait could pass in a single stall.
_QUIET_TICKS, _TICK_SECONDS = 5, 0.005

_Waiter = tuple[PendingCall, "asyncio.Future[Decision | None]"]


class ApprovalBatcher:
    """Collects the calls of a run that need approval, and asks the approver about those made together at once."""

    def __init__(self, approver: Approver, about: ApprovalRequest, variables: contextvars.Context) -> None:
        """`about` tells of the run, and has no calls."""
        self._approver, self._about = approver, about
        self._variables = variables
        self._waiting: list[_Waiter] = []
        self._task: asyncio.Task[None] | None = None
        self._callers = self._expected = 0

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Keep the next batch open while a call's evidence is gathered."""
        self._expected += 1
        try:
            yield
        finally:
            self._expected -= 1

    async def decide(self, call: PendingCall) -> Decision | None:
        """Wait for the approver's decision on a call. Give None if it leaves the call undecided."""
        decided: asyncio.Future[Decision | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((call, decided))
        if not self._task or self._task.done() or self._task.cancelling():
            self._task = asyncio.Task(self._send_batches(), context=self._variables.copy())
        self._callers += 1
        try:
            return await decided
        finally:
            self._callers -= 1
            if not self._callers:
                self._task.cancel()

    async def _send_batches(self) -> None:
        """Take one batch after another to the approver, until no call waits."""
        while self._waiting:
            count = 0
            while count < len(self._waiting) or self._expected:
                count = len(self._waiting)
                for _ in range(_QUIET_TICKS):
                    await asyncio.sleep(_TICK_SECONDS)
            batch = [(call, decided) for call, decided in self._waiting if not decided.done()]
            self._waiting = []
            decisions = await self._ask_approver([call for call, _ in batch]) if batch else {}
            for call, decided in batch:
                if not decided.done():
                    decided.set_result(decisions.get(call.id))

    async def _ask_approver(self, calls: list[PendingCall]) -> Mapping[str, Decision]:
        """Give the approver's decisions by call id. If it fails, every call is denied."""
        ids = [call.id for call in calls]
        try:
            decisions: Decisions = await call_back(self._approver, replace(self._about, calls=calls))
            if decisions is None:
                return {}
            if isinstance(decisions, Decision):
                decisions = dict.fromkeys(ids, decisions)
            if not (isinstance(decisions, Mapping) and all(map(_is_approve_or_deny, decisions.values()))):
                raise TypeError('an approver returns Decision("approve"), Decision("deny"), those by id, or None')
            return decisions
        except Exception as error:
            logging.getLogger("toolweave").warning("The approver failed: %s", describe(error))
            return dict.fromkeys(ids, Decision("deny", reason="the approver failed"))


def _is_approve_or_deny(decision: object) -> bool:
    return isinstance(decision, Decision) and decision.action in ACTIONS["approval"]
