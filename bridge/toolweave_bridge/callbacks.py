"""Calling a host's function that may be plain or async."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

_Asked = TypeVar("_Asked")
_Answer = TypeVar("_Answer")


async def ask(callback: Callable[[_Asked], _Answer | Awaitable[_Answer]], asked: _Asked) -> _Answer:
    """A plain function runs in a thread, since it may wait for a person or a vault."""
    if inspect.iscoroutinefunction(callback):
        answer: Any = callback(asked)
    else:
        import anyio.to_thread

        answer = await anyio.to_thread.run_sync(callback, asked, abandon_on_cancel=True)
    settled: _Answer = await answer if inspect.isawaitable(answer) else answer
    return settled
