"""One request in flight. The SDK carries a caller's context into its middleware, hooks and some callbacks."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import Any

from toolweave_bridge.tools.context import RunningCall
from toolweave_mcp.client.tracing import keep_exporters_off_the_loop
from toolweave_mcp.results import LongResult

current_exchange: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


class Exchange:
    """One request's deadline, and what the SDK's hooks learn of it. They find it in `current_exchange`."""

    def __init__(self, seconds: float | None, call: RunningCall | None) -> None:
        keep_exporters_off_the_loop()
        self.call = call
        # It does not run until `set_timer`.
        self.deadline = asyncio.Timeout(None)
        self.due = asyncio.get_running_loop().time() + seconds if seconds else None
        # The caller's context variables, for the host's answer to a question.
        self.variables = copy_context()
        # Parameters to add to the request, which the SDK's own methods would refuse.
        self.extra_params: dict[str, Any] = {}
        self.result: dict[str, Any] = {}
        # A tool's result that is left as its server wrote it. `result` then only stands in for it.
        self.long_result: LongResult | None = None
        # The answer to a request that was sent without the SDK, and that the SDK is now to go on from.
        self.first_answer: dict[str, Any] | None = None
        # The `_meta` that the SDK gave the request.
        self.meta: dict[str, Any] = {}
        # The server has begun a task for it, so no later failure shows that it had no effect.
        self.has_task = False
        # Of the last HTTP response to it, what the SDK's errors leave out.
        self.status = 0
        self.words = ""
        self.retry_after: float | None = None
        self.has_session = self.was_too_large = False
        self.is_over = False
        self._seconds = seconds
        self._open_questions = 0

    def extend(self) -> None:
        """Start the deadline afresh, or lift it while a question is open."""
        if self._seconds:
            self.due = None if self._open_questions else asyncio.get_running_loop().time() + self._seconds
            self.set_timer()

    def expire(self) -> None:
        """End the wait now, since no answer can come."""
        self.due = 0
        self.set_timer()

    def set_timer(self) -> None:
        """Have the deadline end the wait when that is due."""
        if not (self.is_over or self.deadline.expired() or self.deadline.when() == self.due):
            self.deadline.reschedule(self.due)

    @contextmanager
    def waiting_for_user(self) -> Iterator[None]:
        """Lift the deadline during the block, in which a person answers a question."""
        self._open_questions += 1
        self.extend()
        try:
            with self.call.waiting_for_person() if self.call else nullcontext():
                yield
        finally:
            self._open_questions -= 1
            self.extend()
