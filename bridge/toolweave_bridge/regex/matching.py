"""Searching a text for a pattern that may be hostile, without holding up the event loop."""

from collections.abc import Callable

from toolweave_bridge.regex.automaton import Search
from toolweave_bridge.regex.native import compiled
from toolweave_bridge.regex.syntax import Node

# Native code takes about 15 ms for so many steps, which only a hostile pattern and text come near.
_NATIVE_STEPS = 1 << 21
# It takes about as long to fold the case of so many characters, when it compiles a pattern.
_NATIVE_FOLDS = 1 << 23


class Regex:
    """A compiled pattern. `quick_length` is the length of the longest text that it searches at native speed."""

    def __init__(self, pattern: Node) -> None:
        self._pattern, self.size = pattern, pattern.size
        self._native = compiled(pattern.spelling) if pattern.folds <= _NATIVE_FOLDS else None
        self.quick_length = _NATIVE_STEPS // self.size if self._native else 0
        # The last search, with what it has learned. Only a dict's `pop` takes it in one step for every thread.
        self._idle: dict[int, Search] = {}

    def is_in(self, text: str, pause: Callable[[], None]) -> bool:
        """Say whether a text has a match. A long search calls `pause` often, which may raise to stop it."""
        if self._native and len(text) <= self.quick_length:
            return self._native(text)
        # Taken out while it is used, since a search that has paused may be overtaken by another.
        search = self._idle.pop(0, None) or Search(self._pattern, pause)
        search.pause = pause
        is_found = search.finds_in(text)
        self._idle[0] = search
        return is_found
