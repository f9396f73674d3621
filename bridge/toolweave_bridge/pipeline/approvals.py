"""Taking a run's calls to its approver, in batches."""

import asyncio
import contextvars
import logging
from collections.abc import Mapping
from typing import Any

from toolweave_bridge.callbacks import ask
from toolweave_bridge.decisions import ACTIONS, ApprovalRequest, Approver, Decision, Decisions, PendingCall
from toolweave_bridge.errors import describe

# A batch is complete once no call has joined it in so many ticks. One longer wait could pass in a single stall.
_QUIET_TICKS, _TICK_SECONDS = 5, 0.005

_Waiter = tuple[PendingCall, "asyncio.Future[Decision | None]"]


class ApprovalBatcher:
    def __init__(
        self,
        approver: Approver,
        run_id: str,
        principal: Mapping[str, Any] | None,
        variables: contextvars.Context,
    ) -> None:
        self._approver, self._run_id, self._principal, self._variables = approver, run_id, principal, variables
        self._waiting: list[_Waiter] = []
        self._task: asyncio.Task[None] | None = None
        self._callers = 0

    async def decide(self, call: PendingCall) -> Decision | None:
        """Give None if the approver leaves it undecided."""
        decided: asyncio.Future[Decision | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((call, decided))
        if not self._task or self._task.done() or self._task.cancelling():
            self._task = asyncio.create_task(self._work(), context=self._variables.copy())
        self._callers += 1
        try:
            return await decided
        finally:
            self._callers -= 1
            if not self._callers:
                self._task.cancel()

    async def _work(self) -> None:
        while self._waiting:
            count = 0
            while count < (count := len(self._waiting)):
                for _ in range(_QUIET_TICKS):
                    await asyncio.sleep(_TICK_SECONDS)
            batch, self._waiting = [waiter for waiter in self._waiting if not waiter[1].done()], []
            decisions = await self._consult([call for call, _ in batch]) if batch else {}
            for call, decided in batch:
                if not decided.done():
                    decided.set_result(decisions.get(call.id))

    async def _consult(self, calls: list[PendingCall]) -> Mapping[str, Decision]:
        ids = [call.id for call in calls]
        try:
            request = ApprovalRequest(run_id=self._run_id, principal=self._principal, calls=calls)
            given: Decisions = await ask(self._approver, request)
            decisions = dict.fromkeys(ids, given) if isinstance(given, Decision) else {} if given is None else given
            if not (isinstance(decisions, Mapping) and all(map(_is_fitting, decisions.values()))):
                raise TypeError('an approver returns Decision("approve"), Decision("deny"), those by id, or None')
            return decisions
        except Exception as error:
            logging.getLogger("toolweave").warning("The approver failed: %s", describe(error))
            return dict.fromkeys(ids, Decision("deny", reason="the approver failed"))


def _is_fitting(decision: object) -> bool:
    return isinstance(decision, Decision) and decision.action in ACTIONS["approval"]
