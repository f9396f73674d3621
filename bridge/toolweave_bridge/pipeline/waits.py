"""Which calls of a run only wait. The run's clock stops while a person is asked and nothing else goes on."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Waits:
    """The calls that wait for a person or for their turn, by id."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.open_questions = 0
        self._on_change = on_change
        self._waiting: Counter[str] | None = None

    def __contains__(self, call_id: str) -> bool:
        return bool(self._waiting and self._waiting[call_id])

    def note_change(self) -> None:
        """Tell the run that some of its work began or ended, if that could stop or start its clock."""
        if self.open_questions:
            self._on_change()

    @contextmanager
    def for_turn(self, call_id: str) -> Iterator[None]:
        """Mark a call as queued, perhaps behind one that waits for a person."""
        waiting = self._waiting = self._waiting or Counter()
        waiting[call_id] += 1
        self.note_change()
        try:
            yield
        finally:
            waiting[call_id] -= 1
            self.note_change()

    @contextmanager
    def for_person(self, call_id: str) -> Iterator[None]:
        """Mark a call as waiting for an approval, or for the answer to its server's question."""
        self.open_questions += 1
        try:
            with self.for_turn(call_id):
                yield
        finally:
            self.open_questions -= 1
            self._on_change()
