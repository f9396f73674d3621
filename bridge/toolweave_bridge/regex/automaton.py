"""A search that can pause and be stopped, for work too long to give to native code.

The pattern becomes states with choices (Thompson's construction). The search follows all of them at once, and
remembers where each character led from each set of states, so most characters cost one lookup.
"""

import string
from collections.abc import Callable
from functools import lru_cache, reduce
from operator import getitem

from toolweave_bridge.regex import syntax
from toolweave_bridge.regex.native import compiled
from toolweave_bridge.regex.syntax import Node

_PIECE_LENGTH, _STATES_BETWEEN_PAUSES = 1 << 14, 4096
# How many states and steps are remembered. A pattern can have exponentially many sets of states.
_MAX_REMEMBERED = 200_000
# And how many are kept for the next text.
_MAX_KEPT = 50_000
_MATCH = 0
_WORD = frozenset(string.ascii_letters + string.digits + "_")

# By its spelling, whether a place lies between two characters. Before the text and after it, there is "".
_PLACES: dict[str, Callable[[str, str], bool]] = {
    syntax.TEXT_START: lambda before, after: not before,
    syntax.TEXT_END: lambda before, after: not after,
    syntax.LINE_START: lambda before, after: before in ("", "\n"),
    syntax.LINE_END: lambda before, after: after in ("", "\n"),
    syntax.WORD_EDGE: lambda before, after: (before in _WORD) != (after in _WORD),
    syntax.NO_WORD_EDGE: lambda before, after: (before in _WORD) == (after in _WORD),
}

_class_of = lru_cache(maxsize=256)(compiled)


class _Position(dict[str, "_Position"]):
    """The states that a search is in, and by each next character, those that it would be in then."""

    __slots__ = ("before", "states", "step")

    def __init__(self, states: frozenset[int], before: str, step: Callable[["_Position", str], "_Position"]) -> None:
        self.states, self.before, self.step = states, before, step

    def __missing__(self, character: str) -> "_Position":
        following = self[character] = self.step(self, character)
        return following


class Search:
    """Searches for a pattern, in one text at a time. It calls `pause` every few milliseconds, which may raise."""

    def __init__(self, pattern: Node, pause: Callable[[], None]) -> None:
        self.pause = pause
        # For each state, the character or place that it needs, if any, and the states that follow.
        self._states: list[tuple[Node | None, list[int]]] = [(None, [])]
        self._start = self._build(pattern, _MATCH)
        self._positions: dict[tuple[frozenset[int], str], _Position] = {}
        self._remembered = 0
        self._matched = _Position(frozenset(), "", lambda position, character: position)

    def finds_in(self, text: str) -> bool:
        position = self._position(frozenset(), "")
        try:
            for start in range(0, len(text), _PIECE_LENGTH):
                self.pause()
                position = reduce(getitem, text[start : start + _PIECE_LENGTH], position)
                if position is self._matched:
                    return True
            return self._reach(position, "") is None
        finally:
            if self._remembered > _MAX_KEPT:
                self._forget()

    def _add(self, needs: Node | None, *following: int) -> int:
        self._states.append((needs, list(following)))
        if not len(self._states) % _STATES_BETWEEN_PAUSES:
            self.pause()
        return len(self._states) - 1

    def _build(self, node: Node, then: int) -> int:
        """Add the states that match a node and go on to `then`, and give the first."""
        if node.kind in ("character", "place"):
            return self._add(node, then)
        if node.kind == "choice":
            return self._add(None, *[self._build(part, then) for part in node.parts])
        if node.kind == "sequence":
            for part in reversed(node.parts):
                then = self._build(part, then)
            return then
        (part,), first, required = node.parts, then, node.least
        if node.most is None:
            loop = self._add(None, then)
            self._states[loop][1].append(once := self._build(part, loop))
            first, required = (once, required - 1) if required else (loop, 0)
        else:
            for _ in range(node.most - required):
                first = self._add(None, then, self._build(part, first))
        for _ in range(required):
            first = self._build(part, first)
        return first

    def _reach(self, position: _Position, after: str) -> list[tuple[str, int]] | None:
        """Follow the states that read no character. Give the class that each of the others reads, and what follows it.

        Give None if the pattern has matched.
        """
        # A match may begin anywhere.
        waiting, seen, reading = [self._start, *position.states], set(), []
        while waiting:
            if (state := waiting.pop()) == _MATCH:
                return None
            if state not in seen:
                seen.add(state)
                if not len(seen) % _STATES_BETWEEN_PAUSES:
                    self.pause()
                needs, following = self._states[state]
                if needs and needs.kind == "character":
                    reading.append((needs.spelling, following[0]))
                elif not needs or _PLACES[needs.spelling](position.before, after):
                    waiting += following
        return reading

    def _step(self, position: _Position, character: str) -> _Position:
        self.pause()
        if (reading := self._reach(position, character)) is None:
            return self._matched
        taking = {spelling for spelling in dict(reading) if self._takes(spelling, character)}
        states = frozenset(following for spelling, following in reading if spelling in taking)
        if self._remembered > _MAX_REMEMBERED:
            self._forget()
        self._remembered += 1
        # Places tell only these kinds of character apart.
        return self._position(states, "a" if character in _WORD else character if character == "\n" else " ")

    def _position(self, states: frozenset[int], before: str) -> _Position:
        if (key := (states, before)) not in self._positions:
            self._positions[key] = _Position(*key, self._step)
            self._remembered += len(states) + 8
        return self._positions[key]

    def _takes(self, spelling: str, character: str) -> bool:
        self.pause()
        search = _class_of(spelling)
        assert search
        return search(character)

    def _forget(self) -> None:
        for position in self._positions.values():
            position.clear()
        self._positions, self._remembered = {}, 0
