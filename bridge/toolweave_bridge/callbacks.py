"""Calling a host's function that may be plain or async."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

_Argument = TypeVar("_Argument")
_Answer = TypeVar("_Answer")


async def call_back(callback: Callable[[_Argument], _Answer | Awaitable[_Answer]], argument: _Argument) -> _Answer:
    """Call one of the host's callbacks, and give what it returns.

    A plain function runs in a thread, since it may wait for a person or a vault.
    """
    if inspect.iscoroutinefunction(callback):
        answer: Any = callback(argument)
    else:
        import anyio.to_thread

        answer = await anyio.to_thread.run_sync(callback, argument, abandon_on_cancel=True)
    result: _Answer = await answer if inspect.isawaitable(answer) else answer
    return result
