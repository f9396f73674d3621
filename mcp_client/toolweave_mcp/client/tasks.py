"""A call that its server runs as a task: it answers at once with the task's id, and we ask until the task has ended.

Protocol 2025-11-25 has tasks built in. Later ones have them as an extension, in a somewhat different form.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp import ClientSession, types
from mcp.client.session import ClientRequestContext
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import TypeAdapter

from toolweave_bridge.errors import ToolError
from toolweave_bridge.tools.tool import AnswerLost
from toolweave_mcp.client.exchange import Exchange
from toolweave_mcp.client.raw_messages import as_error, words_of

EXTENSION = "io.modelcontextprotocol/tasks"

# The pause between two looks doubles up to what the server suggests, so a quick task is not kept waiting.
_FIRST_PAUSE, _USUAL_PAUSE = 0.05, 1.0
_MAX_FAILED_LOOKS = 3
_CANCEL_SECONDS = 2.0
_ANY_RESULT: TypeAdapter[Any] = TypeAdapter(Any)
_INPUT_REQUEST: TypeAdapter[types.InputRequest] = TypeAdapter(types.InputRequest)


class _Request(types.Request[dict[str, Any], str]):
    name_param = "taskId"


def needs_task(tool: dict[str, Any]) -> bool:
    """Say whether a listed tool runs only if its call asks for a task."""
    return isinstance(tool.get("execution"), dict) and tool["execution"].get("taskSupport") == "required"


def are_stateless_only(handshake: dict[str, Any]) -> bool:
    """Say whether a server that answered `initialize` so has tasks only as the extension, which that cannot use."""
    match handshake:
        case {"capabilities": {"extensions": dict(extensions), **others}}:
            return EXTENSION in extensions and "tasks" not in others
    return False


def task_in(result: dict[str, Any], *, was_asked: bool) -> dict[str, Any] | None:
    """Give the task that a server answered with in place of a result, if it did."""
    task = result if result.get("resultType") == "task" else result.get("task") if was_asked else None
    return task if isinstance(task, dict) and isinstance(task.get("taskId"), str) else None


class Task:
    """Follows one task to its result. Each sign of life starts the call's deadline afresh."""

    def __init__(
        self,
        session: ClientSession,
        exchange: Exchange,
        state: dict[str, Any],
        on_status: Callable[[str], Awaitable[None]],
    ) -> None:
        self._session, self._exchange, self._state, self._on_status = session, exchange, state, on_status
        self._id, self._is_extension = state["taskId"], state.get("resultType") == "task"
        self._pause, self._reported = _FIRST_PAUSE, ""
        self._answered: set[str] = set()

    @property
    def has_ended(self) -> bool:
        return self._state.get("status") in ("completed", "failed", "cancelled")

    async def result(self, timeout: float) -> dict[str, Any]:
        """Wait for the task's `CallToolResult`. `timeout` is the call's, within which we must look again."""
        while not self.has_ended:
            if self._state.get("status") == "input_required":
                if not self._is_extension:
                    return await self._result_with_questions(timeout)
                await self._answer_questions()
            await self._look(timeout)
        return await self._outcome()

    async def cancel(self) -> None:
        """Ask the server to stop the task. It need not."""
        with suppress(Exception):
            await asyncio.wait_for(self._send("tasks/cancel"), _CANCEL_SECONDS)

    async def _outcome(self) -> dict[str, Any]:
        status, said = self._state["status"], self._state.get("statusMessage")
        if status == "cancelled":
            raise AnswerLost(f"it cancelled the task{f': {said}' if said else ''}")
        if not self._is_extension:
            try:
                return await self._send("tasks/result")
            except MCPError as error:
                if status == "failed":
                    raise ToolError(f"its task failed: {said or words_of(error.error)}") from None
                raise
        if not self._state.keys() & {"result", "error"}:
            # The first answer says only how a task stands.
            self._state = await self._send("tasks/get")
        if isinstance(result := self._state.get("result"), dict):
            return result
        if status == "failed":
            raise ToolError(words_of(as_error(self._state.get("error") or said or "its task failed")))
        raise AnswerLost("its task ended with no result")

    async def _look(self, timeout: float) -> None:
        """Pause, and ask how the task stands. Asking changes nothing, so a failure that may pass is tried again."""
        for failures in range(1, _MAX_FAILED_LOOKS + 1):
            suggested = self._state.get("pollIntervalMs", self._state.get("pollInterval"))
            longest = max(suggested / 1000, _FIRST_PAUSE) if isinstance(suggested, int | float) else _USUAL_PAUSE
            await asyncio.sleep(max(min(self._pause, timeout / 2), self._exchange.retry_after or 0))
            self._pause = min(2 * self._pause, longest)
            try:
                state = await self._send("tasks/get")
            except MCPError as error:
                may_pass = isinstance(error, ConnectionClosedError) or self._exchange.status in (
                    408,
                    429,
                    502,
                    503,
                    504,
                )
                if not may_pass or failures == _MAX_FAILED_LOOKS:
                    raise
                self._pause = _USUAL_PAUSE
                continue
            if state.get("status"):
                self._exchange.extend()
            if isinstance(said := state.get("statusMessage"), str) and said != self._reported:
                self._reported = said
                await self._on_status(said)
            self._state = state
            return

    async def _result_with_questions(self, timeout: float) -> dict[str, Any]:
        """Ask for the result early, since an older server sends its questions only while that request is open."""

        async def keep_looking() -> None:
            with suppress(MCPError):
                while not self.has_ended:
                    await self._look(timeout)

        looking = asyncio.Task(keep_looking())
        try:
            result = await self._send("tasks/result")
        finally:
            looking.cancel()
        self._state = {"status": "completed"}
        return result

    async def _answer_questions(self) -> None:
        requests, responses = self._state.get("inputRequests"), {}
        for key, request in requests.items() if isinstance(requests, dict) else ():
            # A question stays listed until the server has taken in its answer.
            if key not in self._answered:
                self._answered.add(key)
                context = ClientRequestContext(session=self._session, request_id=key, meta=None)
                response = await self._session.dispatch_input_request(context, _INPUT_REQUEST.validate_python(request))
                if isinstance(response, types.ErrorData):
                    raise AnswerLost(f"its task asked for what this host does not give: {response.message}")
                responses[key] = response.model_dump(by_alias=True, mode="json", exclude_none=True)
        if responses:
            await self._send("tasks/update", inputResponses=responses)

    async def _send(self, method: str, **params: Any) -> dict[str, Any]:
        request = _Request(method=method, params={"taskId": self._id, **params})
        result: dict[str, Any] = await self._session.send_request(request, _ANY_RESULT)
        return result
