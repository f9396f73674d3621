"""One request in flight. The SDK carries a caller's context into its middleware, hooks and some callbacks."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import Any

from toolweave_bridge.tools.context import RunningCall
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.client.tracing import keep_exporters_off_the_loop

current: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)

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
    def __init__(self, seconds: float, call: RunningCall | None) -> None:
        keep_exporters_off_the_loop()
        self.call, self.deadline = call, asyncio.timeout(seconds)
        # The caller's, for the host's answer to a question.
        self.variables = copy_context()
        self.result: dict[str, Any] = {}
        # Of the last HTTP response to it, which the SDK's errors leave out.
        self.status: int | None = None
        self.was_too_large = self.is_over = False
        self._seconds, self._open_questions = seconds, 0

    def extend(self) -> None:
        if not (self.is_over or self.deadline.expired()):
            self.deadline.reschedule(
                None if self._open_questions else asyncio.get_running_loop().time() + self._seconds
            )

    @contextmanager
    def waiting_for_user(self) -> Iterator[None]:
        self._open_questions += 1
        self.extend()
        try:
            with self.call.waiting_for_person() if self.call else nullcontext():
                yield
        finally:
            self._open_questions -= 1
            self.extend()


async def keep_raw_results(message: Any, call_next: Any) -> dict[str, Any]:
    """The SDK would fail a whole result over one odd block or tool, and would copy a large one twice."""
    result: dict[str, Any] = await call_next(message)
    exchange = current.get()
    if not exchange or message.method not in _EMPTY or result.get("resultType", "complete") != "complete":
        return result
    exchange.result = result
    stand_in = _REQUIRED_SINCE_2026 | _EMPTY[message.method]
    if message.method == "tools/list":
        cursor = result.get("nextCursor")
        stand_in |= {"tools": [_for_sdk(tool) for tool in named_tools(result)]}
        stand_in |= {"nextCursor": cursor} if cursor and isinstance(cursor, str) else {}
    return stand_in


def named_tools(page: dict[str, Any]) -> list[dict[str, Any]]:
    tools = page["tools"] if isinstance(page.get("tools"), list) else ()
    return [tool for tool in tools if isinstance(tool, dict) and isinstance(tool.get("name"), str) and tool["name"]]


def _for_sdk(tool: dict[str, Any]) -> dict[str, Any]:
    """It needs a schema only to learn which arguments go into HTTP headers."""
    schema = tool.get("inputSchema")
    is_needed = isinstance(schema, dict) and b'"x-mcp-header"' in encode(schema)
    return {"name": tool["name"], "inputSchema": {**(tool["inputSchema"] if is_needed else {}), "type": "object"}}
