"""Letting calls that wait at the same time share one write."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Batcher(Generic[_Item, _Result]):
    """Handles one batch of items at a time. Those that arrive meanwhile form the next."""

    def __init__(self) -> None:
        self._waiting: list[tuple[_Item, asyncio.Future[_Result]]] = []
        self._task: asyncio.Task[None] | None = None

    async def submit(self, item: _Item, handle: Callable[[list[_Item]], Awaitable[Sequence[_Result]]]) -> _Result:
        """Give an item's result. `handle` gives one for each item of a batch, and finishes even if callers leave.

        It is passed each time, since keeping a method of the batcher's owner would make a reference cycle.
        """
        result: asyncio.Future[_Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, result))
        if not self._task or self._task.done():
            self._task = asyncio.Task(self._handle_all(handle))
        return await result

    async def _handle_all(self, handle: Callable[[list[_Item]], Awaitable[Sequence[_Result]]]) -> None:
        while batch := [(item, future) for item, future in self._waiting if not future.done()]:
            self._waiting = []
            try:
                results = await handle([item for item, _ in batch])
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
