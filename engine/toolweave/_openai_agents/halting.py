"""Errors with which the SDK ends an agent's run, such as a guardrail's tripwire. No script may catch one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from toolweave_bridge.errors import ToolError

_current: ContextVar["Halt | None"] = ContextVar("halt", default=None)


class Halt:
    """Stops a block of `haltable`, and keeps the error that was the reason."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.deadline: asyncio.Timeout | None = None


@asynccontextmanager
async def haltable() -> AsyncIterator[Halt]:
    """Run a block that ends early if a tool beneath it calls `halt`."""
    state = Halt()
    token = _current.set(state)
    try:
        async with asyncio.timeout(None) as state.deadline:
            yield state
    except TimeoutError:
        if not state.error:
            raise
    finally:
        state.deadline = None
        _current.reset(token)


def halt(error: Exception) -> Exception:
    """Stop the script that made this call, if an agent runs it. Give the error that the call itself should raise."""
    if not (state := _current.get()):
        return error
    if state.deadline and not state.error:
        state.error = error
        state.deadline.reschedule(0)
    return ToolError("The agent's run was stopped")
