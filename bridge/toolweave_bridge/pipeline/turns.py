"""Turns: how the calls of a run share what allows only a few at once, such as a database session."""

import asyncio
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Mapping

from toolweave_bridge.tools.tool import ConcurrencyLimit

# What one call needs: for each limit, who shares it with the call, and how many of those may execute at once.
_Needs = tuple[tuple[tuple[str, str | None], int], ...]


class Turn:
    """One call's turn, from when it is asked for."""

    def __init__(self, turns: "Turns", needs: _Needs, number: int) -> None:
        self.needs, self.number, self._turns = needs, number, turns
        self.begun: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def has_begun(self) -> bool:
        return self.begun.done() and not self.begun.cancelled()

    async def wait(self) -> None:
        try:
            await self.begun
        except asyncio.CancelledError:
            self.end()
            raise

    def end(self) -> None:
        if self.has_begun:
            self._turns.give_back(self)


class Turns:
    """Gives out turns in order of arrival.

    A call under several limits gets its turn under all at once, and holds none while it waits. So two such calls
    never wait for each other.
    """

    def __init__(self) -> None:
        self._taken: Counter[tuple[str, str | None]] = Counter()
        self._queues: dict[_Needs, deque[Turn]] = {}
        self._numbers = itertools.count()

    def ask(self, limits: Iterable[ConcurrencyLimit], holders: Mapping[str, str]) -> Turn:
        """Queue for a turn. `holders` names the calls above that have one under a limit.

        Such a call waits for those beneath it, so they use its turn, one at a time.
        """
        needs = tuple(((name, holders.get(name)), 1 if name in holders else calls) for name, calls in limits)
        turn = Turn(self, needs, next(self._numbers))
        self._queues.setdefault(needs, deque()).append(turn)
        self._give_out()
        return turn

    def give_back(self, turn: Turn) -> None:
        self._taken.subtract(key for key, _ in turn.needs)
        self._give_out()

    def _give_out(self) -> None:
        while ready := [queue for needs, queue in self._queues.items() if self._are_free(needs)]:
            queue = min(ready, key=lambda queue: queue[0].number)
            turn = queue.popleft()
            if not queue:
                del self._queues[turn.needs]
            if not turn.begun.cancelled():
                self._taken.update(key for key, _ in turn.needs)
                turn.begun.set_result(None)

    def _are_free(self, needs: _Needs) -> bool:
        return all(self._taken[key] < calls for key, calls in needs)
