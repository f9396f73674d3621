"""One request in flight. The SDK carries a caller's context into its middleware, hooks and some callbacks."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import Any

from toolweave_bridge.tools.context import RunningCall
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.client.tracing import keep_exporters_off_the_loop

current_exchange: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)

# What the SDK is given to check in place of the result.
_EMPTY: dict[str, dict[str, Any]] = {
    "tools/call": {"content": []},
    "tools/list": {"tools": []},
    "resources/list": {"resources": []},
    "resources/templates/list": {"resourceTemplates": []},
    "resources/read": {"contents": []},
}
_REQUIRED_SINCE_2026 = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


class Exchange:
    """One request's deadline, and what the SDK's hooks learn of it. They find it in `current_exchange`."""

    def __init__(self, seconds: float, call: RunningCall | None) -> None:
        keep_exporters_off_the_loop()
        self.call = call
        self.deadline = asyncio.timeout(seconds)
        # The caller's context variables, for the host's answer to a question.
        self.variables = copy_context()
        self.result: dict[str, Any] = {}
        # The status of the last HTTP response to it, which the SDK's errors leave out.
        self.status: int | None = None
        self.was_too_large = self.is_over = False
        self._seconds = seconds
        self._open_questions = 0

    def extend(self) -> None:
        """Start the deadline afresh, or lift it while a question is open."""
        if not (self.is_over or self.deadline.expired()):
            self.deadline.reschedule(
                None if self._open_questions else asyncio.get_running_loop().time() + self._seconds
            )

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


async def keep_raw_results(message: Any, call_next: Any) -> dict[str, Any]:
    """Keep a result as it came in its `Exchange`, and give the SDK a stand-in to check. This is SDK middleware.

    The SDK would fail a whole result over one odd block or tool, and would copy a large one twice.
    """
    result: dict[str, Any] = await call_next(message)
    exchange = current_exchange.get()
    if not exchange or message.method not in _EMPTY or result.get("resultType", "complete") != "complete":
        return result
    exchange.result = result
    stand_in = _REQUIRED_SINCE_2026 | _EMPTY[message.method]
    if message.method == "tools/list":
        cursor = result.get("nextCursor")
        stand_in["tools"] = [_for_sdk(tool) for tool in named_tools(result)]
        if cursor and isinstance(cursor, str):
            stand_in["nextCursor"] = cursor
    return stand_in


def named_tools(page: dict[str, Any]) -> list[dict[str, Any]]:
    """Give the tools on a page of a list, without any that has no name."""
    tools = page["tools"] if isinstance(page.get("tools"), list) else ()
    return [tool for tool in tools if isinstance(tool, dict) and isinstance(tool.get("name"), str) and tool["name"]]


def _for_sdk(tool: dict[str, Any]) -> dict[str, Any]:
    """Cut a tool down to what the SDK needs: its name, and its schema if some argument goes into an HTTP header."""
    schema = tool.get("inputSchema")
    is_needed = isinstance(schema, dict) and b'"x-mcp-header"' in encode(schema)
    return {"name": tool["name"], "inputSchema": {**(tool["inputSchema"] if is_needed else {}), "type": "object"}}
