"""The parts of a call that run other people's code: validators, hooks and the tool."""

import asyncio
import inspect
import math
from contextlib import suppress
from typing import Any

from toolweave_bridge.errors import ToolError, describe
from toolweave_bridge.pipeline.decisions import inside_tool
from toolweave_bridge.pipeline.hooks import Call, Hooks, run_hooks
from toolweave_bridge.pipeline.records import CallStatus
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.remote import AnswerLost, Send
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_bridge.values.encoding import NotJson, encode, encode_in_slices
from toolweave_bridge.values.nesting import check_depth


class Refusal(Exception):
    """The call ends without a result."""

    def __init__(self, status: CallStatus, message: str) -> None:
        self.status, self.message = status, message


class Held(Exception):
    """The call can go no further until someone decides."""


async def validate(tool: Tool, arguments: Any, *, is_large: bool, may_be_rounded: bool = False) -> dict[str, Any]:
    try:
        if not isinstance(arguments, dict):
            raise InvalidArguments("pass one object of named arguments, such as { name: value }")
        keywords = await tool._validator.validate(arguments, is_large=is_large)
        if may_be_rounded:
            await tool._validator.refuse_rounded(arguments, is_large=is_large)
        return keywords
    except InvalidArguments as error:
        raise Refusal("invalid", f"Invalid arguments for {tool.name}: {error}") from None


async def before_call(hooks: Hooks, call: Call) -> bytes:
    """Give the arguments as the hooks leave them."""
    try:
        await run_hooks(hooks.before_call, call)
        return encode(call.arguments)
    except Exception as error:
        raise Refusal("denied", f"{call.tool.name} was denied: {describe(error)}") from None


async def after_call(hooks: Hooks, call: Call) -> None:
    try:
        await run_hooks(hooks.after_call, call)
    except Exception as error:
        raise Refusal("denied", f"{call.tool.name} ran, but its result was withheld: {describe(error)}") from None


async def call_handler(tool: Tool, keywords: dict[str, Any]) -> Any:
    token = inside_tool.set(True)
    try:
        return await (tool.handler(**keywords) if tool._is_async else _call_in_thread(tool, keywords))
    except (Refusal, asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        raise Refusal("error", describe(error)) from None
    finally:
        # A coroutine that is collected unfinished ends in another context.
        with suppress(ValueError):
            inside_tool.reset(token)


async def send(tool: Tool, sender: Send, arguments: dict[str, Any], context: Context) -> Any:
    try:
        return await sender(arguments, context)
    except AnswerLost as lost:
        if tool.read_only:
            raise Refusal("error", str(lost)) from None
        raise Refusal("uncertain", f"{lost}, so {tool.name} may have taken effect") from None
    except ToolError as error:
        raise Refusal("error", str(error)) from None


async def encode_result(tool: Tool, result: Any, *, for_script: bool) -> bytes:
    try:
        json = await encode_in_slices(result)
        if not for_script:
            # Not sliced, since a write that is stopped here counts as uncertain.
            check_depth(json)
    except Exception as error:
        cause = str(error) if isinstance(error, NotJson) else describe(error)
        raise Refusal("error", f"{tool.name} ran, but its result cannot be sent: {cause}") from None
    return json


async def _call_in_thread(tool: Tool, keywords: dict[str, Any]) -> Any:
    import anyio.to_thread

    # `concurrent_calls` bounds these threads. A shared limiter would let one run's slow tools stall all others.
    limiter = anyio.CapacityLimiter(math.inf)
    thread = asyncio.create_task(
        anyio.to_thread.run_sync(_outcome_of, tool, keywords, abandon_on_cancel=True, limiter=limiter)
    )
    try:
        result, error = await asyncio.shield(thread)
    except asyncio.CancelledError:
        # The call has settled, but its thread cannot be stopped, so it keeps its turn.
        await asyncio.wait([thread])
        raise
    if error:
        raise error
    return await result if inspect.isawaitable(result) else result


def _outcome_of(tool: Tool, keywords: dict[str, Any]) -> tuple[Any, BaseException | None]:
    """A task that ended with SystemExit would stop the event loop."""
    try:
        return tool.handler(**keywords), None
    except BaseException as error:
        return None, error
