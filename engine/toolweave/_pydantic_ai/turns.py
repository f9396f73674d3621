"""When a script's call may start, by the agent's limit on tool calls and by the tools that must run alone."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext
from copy import copy
from typing import Any

from pydantic_ai import RunContext, ToolCallPart, UsageLimitExceeded

from toolweave_bridge.errors import ToolError, describe


class Turns:
    """Admits the calls that scripts make in one step of an agent's run."""

    def __init__(self, step: RunContext[Any]) -> None:
        self._usage, self._limits = step.usage, step.usage_limits
        # It ends the agent's run once the script has ended, even if the script caught it.
        self.exceeded: UsageLimitExceeded | None = None
        self._queue = asyncio.Lock()
        self._one_ended = asyncio.Event()
        self._running, self._is_held_alone = 0, False

    @asynccontextmanager
    async def take(self, name: str, *, alone: bool) -> AsyncIterator[ExitStack]:
        """Wait until a call may run, and give its place under the limit. Close that just before `executing`."""
        async with self._queue:
            # A call that fails leaves its place under the limit. And a refusal now would cut off those that run.
            while self._running and (alone or self._is_held_alone or self._excess()):
                self._one_ended.clear()
                await self._one_ended.wait()
            if excess := self._excess():
                self.exceeded = excess
                raise ToolError(describe(excess))
            self._running, self._is_held_alone = self._running + 1, alone
        try:
            with ExitStack() as place:
                place.enter_context(self._reserved(ToolCallPart(name)))
                yield place
        finally:
            self._running -= 1
            self._one_ended.set()

    @contextmanager
    def executing(self, call: ToolCallPart) -> Iterator[None]:
        """Hold a place under the limit until pydantic-ai counts this very call."""
        try:
            with self._reserved(call):
                yield
        except UsageLimitExceeded as exceeded:
            # From an agent that the tool ran.
            self.exceeded = self.exceeded or exceeded
            raise

    def _excess(self) -> UsageLimitExceeded | None:
        """Give the error that one more call would be."""
        if self.exceeded or not self._limits or self._limits.tool_calls_limit is None:
            return self.exceeded
        # pydantic-ai counts a call once it has succeeded. Only this module knows of those that are under way.
        from pydantic_ai._tool_call_reservations import reserved_tool_calls

        projected = copy(self._usage)
        projected.tool_calls += reserved_tool_calls(self._usage) + 1
        try:
            self._limits.check_before_tool_call(projected)
        except UsageLimitExceeded as exceeded:
            return exceeded
        return None

    def _reserved(self, call: ToolCallPart) -> AbstractContextManager[object]:
        """Hold the call's place under the limit, against every agent that shares the usage."""
        if not self._limits or self._limits.tool_calls_limit is None:
            return nullcontext()
        from pydantic_ai._tool_call_reservations import ToolCallReservation

        reservation = ToolCallReservation(self._usage)
        reservation.hold([call])
        return reservation.running(call)
