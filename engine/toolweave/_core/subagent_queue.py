"""The order in which an engine's subagents get to work."""

import asyncio

from toolweave_bridge.pipeline.semaphore import FastSemaphore

WORKING, _ADMITTED = 4, 8


class SubagentQueue:
    """Admits an engine's subagents in order of arrival, and lets only some of those work.

    The others that are admitted wait for a slot, for the workspace or for a person. So one that waits for either of the
    last two holds up nobody, until all the places are taken.
    """

    def __init__(self) -> None:
        self.places, self.slots, self.workspace = FastSemaphore(_ADMITTED), FastSemaphore(WORKING), FastSemaphore(1)


class Ticket:
    """What one subagent holds of the queue."""

    def __init__(self, queue: SubagentQueue) -> None:
        self._queue = queue
        self._held: set[FastSemaphore] = set()
        self._taking_slot = asyncio.Lock()
        self._is_given_back = False

    async def enter(self, *, writes_workspace: bool) -> None:
        """Wait until it may work. A writer has the workspace to its end, so that what it read stays true."""
        await self._take(self._queue.places)
        if writes_workspace:
            await self._take(self._queue.workspace)
        await self.take_slot()

    async def take_slot(self) -> None:
        """Wait for a slot, unless it has one."""
        if self._queue.slots not in self._held:
            async with self._taking_slot:
                if self._queue.slots not in self._held:
                    await self._take(self._queue.slots)

    def release_slot(self) -> None:
        if self._queue.slots in self._held:
            self._held.remove(self._queue.slots)
            self._queue.slots.release()

    def give_back(self) -> None:
        self._is_given_back = True
        # The slot first, so that it goes to one that is already admitted.
        for semaphore in (self._queue.slots, self._queue.workspace, self._queue.places):
            if semaphore in self._held:
                self._held.remove(semaphore)
                semaphore.release()

    async def _take(self, semaphore: FastSemaphore) -> None:
        await semaphore.acquire()
        self._held.add(semaphore)
        # A call of its script may outlive it.
        if self._is_given_back:
            self.give_back()
