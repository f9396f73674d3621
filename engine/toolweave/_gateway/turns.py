"""Turns to run, shared fairly between principals."""

import asyncio
from collections import Counter, deque

from toolweave_bridge.errors import ToolError

# One principal may have this part of the running places, and so many times that waiting.
_SHARE, _QUEUE_FACTOR = 4, 8

Turn = asyncio.Future[None]


class Turns:
    """A free place goes to whichever waiting principal has the fewest, and among equals to each in turn."""

    def __init__(self, places: int) -> None:
        self._free, self.share = places, max(1, places // _SHARE)
        self._room = places * _QUEUE_FACTOR * _SHARE
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[Turn]] = {}

    def take(self, owner: str) -> Turn:
        """Await it, and then `give_back`, even if it never came. Raise `ToolError` if the queue is full."""
        if len(self._waiting.get(owner, ())) >= self.share * _QUEUE_FACTOR or not self._room:
            raise ToolError("Too many runs are waiting, and this one was not started. Try again shortly.")
        turn: Turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append(turn)
        self._room -= 1
        self._admit()
        return turn

    def give_back(self, owner: str, turn: Turn) -> None:
        self._room += 1
        if turn in (queue := self._waiting.get(owner, deque())):
            queue.remove(turn)
            if not queue:
                del self._waiting[owner]
            return
        self._free += 1
        self._running -= Counter([owner])
        self._admit()

    def _admit(self) -> None:
        while self._free and self._waiting:
            owner = min(self._waiting, key=self._running.__getitem__)
            if self._running[owner] >= self.share:
                return
            queue = self._waiting.pop(owner)
            if not (turn := queue.popleft()).done():
                turn.set_result(None)
            if queue:
                self._waiting[owner] = queue
            self._free -= 1
            self._running[owner] += 1
