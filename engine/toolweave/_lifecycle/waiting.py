"""The waits that come before a run's first step. They count against its timeout, and end when the run is stopped."""

import asyncio
import time
from typing import Any

from toolweave._runs.order import Order, Services
from toolweave._runs.result import ErrorKind, RunError
from toolweave._runs.run import CLOSED, LEAST_WAIT_SECONDS
from toolweave_bridge.limits import LimitPassed


def seconds_left(order: Order) -> float:
    """Give how long the run may still wait for its storage or its tools."""
    return max(order.limits.timeout, LEAST_WAIT_SECONDS) - order.waited


class Wait:
    """Cuts its body short after `seconds`, or when the run is cancelled or its engine closes.

    It raises nothing of its own. `order.stopped` tells why the run must end, and `is_optional` lets it go on when only
    the time ran out.
    """

    def __init__(self, services: Services, order: Order, seconds: float, *, is_optional: bool = False) -> None:
        self.order = order
        self._services, self._is_optional = services, is_optional
        self._began, self._timeout = time.monotonic(), asyncio.timeout(seconds)

    def fail(self, kind: ErrorKind, message: str) -> None:
        self.order.stopped = self.order.stopped or RunError(kind, message)
        if not self._timeout.expired():
            self._timeout.reschedule(0)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._services.runs.add(self)
        if not self._services.is_open:
            self.fail("aborted", CLOSED)

    async def __aexit__(self, *exception: Any) -> bool:
        order = self.order
        self._services.runs.discard(self)
        order.waited += time.monotonic() - self._began
        try:
            await self._timeout.__aexit__(*exception)
        except TimeoutError:
            if not (order.stopped or self._is_optional):
                order.stopped = RunError("timeout", str(LimitPassed(order.limits, "timeout")))
            return True
        return False
