"""The queue in which the gateway's runs wait to start."""

import asyncio
from collections import Counter, deque

from toolweave_bridge.errors import ToolError

# One principal's share is a quarter of the places.
_SHARES = 4
# It may have this many times its share waiting.
_QUEUE_FACTOR = 8

# Done once its run has a place.
Ticket = asyncio.Future[None]


class FairQueue:
    """Limits how many runs go on at once, and shares those places fairly between principals.

    A free place goes to whichever waiting principal has the fewest, and among equals to each in turn.
    """

    def __init__(self, max_runs: int) -> None:
        self.share = max(1, max_runs // _SHARES)
        self._free_places = max_runs
        self._tickets_left = max_runs * _QUEUE_FACTOR * _SHARES
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[Ticket]] = {}

    def take(self, owner: str) -> Ticket:
        """Join the queue, or raise `ToolError` if it is full.

        Await the ticket, and then `release` it, even if its place never came.
        """
        if len(self._waiting.get(owner, ())) >= self.share * _QUEUE_FACTOR or not self._tickets_left:
            raise ToolError("Too many runs are waiting, and this one was not started. Try again shortly.")
        ticket: Ticket = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append(ticket)
        self._tickets_left -= 1
        self._admit()
        return ticket

    def release(self, owner: str, ticket: Ticket) -> None:
        """Give up a ticket's place, or take it out of the queue if it still waits."""
        self._tickets_left += 1
        queue = self._waiting.get(owner, deque())
        if ticket in queue:
            queue.remove(ticket)
            if not queue:
                del self._waiting[owner]
            return
        self._free_places += 1
        self._running -= Counter([owner])
        self._admit()

    def _admit(self) -> None:
        """Give the free places to waiting tickets."""
        while self._free_places and self._waiting:
            owner = min(self._waiting, key=self._running.__getitem__)
            if self._running[owner] >= self.share:
                return
            queue = self._waiting.pop(owner)
            ticket = queue.popleft()
            if not ticket.done():
                ticket.set_result(None)
            if queue:
                self._waiting[owner] = queue
            self._free_places -= 1
            self._running[owner] += 1
