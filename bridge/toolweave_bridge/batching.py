"""Letting calls that wait at the same time share one write."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# It gets a function that lists the items whose callers still wait, since some may leave while it waits for a lock.
# It gives a result for each item of the last such list.
_Handler = Callable[[Callable[[], list[_Item]]], Awaitable[Sequence[_Result]]]


class Batcher(Generic[_Item, _Result]):
    """Handles one batch of items at a time. Those that arrive meanwhile form the next."""

    def __init__(self) -> None:
        self._waiting: list[tuple[_Item, asyncio.Future[_Result]]] = []
        self._task: asyncio.Task[None] | None = None

    async def submit(self, item: _Item, handle: _Handler[_Item, _Result]) -> _Result:
        """Give an item's result. `handle` finishes even if callers leave.

        It is passed each time, since keeping a method of the batcher's owner would make a reference cycle.
        """
        result: asyncio.Future[_Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, result))
        if not self._task or self._task.done():
            self._task = asyncio.Task(self._handle_all(handle))
        return await result

    async def _handle_all(self, handle: _Handler[_Item, _Result]) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            await self._handle_batch(batch, handle)

    async def _handle_batch(
        self, batch: list[tuple[_Item, asyncio.Future[_Result]]], handle: _Handler[_Item, _Result]
    ) -> None:
        def still_wanted() -> list[_Item]:
            batch[:] = [(item, future) for item, future in batch if not future.done()]
            return [item for item, _ in batch]

        try:
            results = await handle(still_wanted) if still_wanted() else ()
        except Exception as error:
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
