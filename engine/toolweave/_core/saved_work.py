"""What a run's saved scripts add to it beside their calls: output, stored values and fuel.

A subagent's script adds only its files and fuel. It gathers the text and stored values of the saved scripts beneath it.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from pathlib import PurePosixPath

import msgspec

from toolweave._journal import lines
from toolweave._journal.history import History
from toolweave._journal.past import PastScript
from toolweave._results import RunEnd
from toolweave._sessions.store import Placements, Store
from toolweave_sandbox.host.messages import OutputItem
from toolweave_sandbox.host.output import MAX_FILE_BYTES, MAX_OUTPUT_CHARACTERS, MAX_OUTPUT_ITEMS, folded_name


class SavedWork:
    """Gathers the output, stored values and fuel of a run's saved scripts, and joins them to its own script's."""

    def __init__(self) -> None:
        # The scripts that the run has called, by name.
        self.scripts: dict[str, lines.SavedData] = {}
        # In the order in which their scripts ended.
        self.stored: list[lines.Stored] = []
        self.fuel = 0
        # The output of the run's own script, as last seen, and how much of it has been joined.
        self.own_output: list[OutputItem] = []
        self.joined_count = 0
        self._joined: list[OutputItem] = []
        # Saved scripts' items that wait for so many of the run's own.
        self._waiting: deque[tuple[int, Sequence[OutputItem]]] = deque()
        self._file_names: set[str] = set()
        self._items = self._characters = self._file_bytes = 0
        # What `store_after` last gave, and for which count.
        self._last_store: tuple[int, Store] | None = None

    @classmethod
    async def of(cls, history: History) -> "SavedWork":
        """Read what earlier attempts left."""
        work = await cls.beneath(history.script, history)
        work.scripts = {name: await history.saved_data(name) for name in history.saved}
        work.fuel = sum(call.fuel for call in history.calls.values())
        return work

    @classmethod
    async def beneath(cls, script: PastScript, history: History) -> "SavedWork":
        """Read what the saved scripts beneath one script printed and stored."""
        work = cls()
        with history.decoding():
            work.stored = [msgspec.json.decode(await one.load(), type=lines.Stored) for one in script.stored_beneath]
            for line, data in script.printed_beneath:
                work.add_output(msgspec.json.decode(await data.load(), type=list[OutputItem]), line.after)
        return work

    @property
    def has_output(self) -> bool:
        return bool(self._items)

    def add_output(self, items: Sequence[OutputItem], after: int) -> bool:
        """Take items that follow so many of the run's own. Give False, and take none, if they are too much."""
        characters = self._characters + sum(len(one.text or one.data or "") for one in items if one.type != "file")
        file_bytes = self._file_bytes + sum(len(one.data or "") // 4 * 3 - 2 for one in items if one.type == "file")
        total = self._items + len(items)
        if total > MAX_OUTPUT_ITEMS or characters > MAX_OUTPUT_CHARACTERS or file_bytes > MAX_FILE_BYTES:
            return False
        self._items, self._characters, self._file_bytes = total, characters, file_bytes
        self._waiting.append((after, items))
        return True

    def output_with(self, own: list[OutputItem]) -> list[OutputItem]:
        """Give the run's whole output so far, from that of its own script. It only ever grows at its end."""
        self.own_output = own
        while True:
            if self._waiting and self._waiting[0][0] <= self.joined_count:
                self._joined += map(self._with_free_name, self._waiting.popleft()[1])
            elif self.joined_count < len(own):
                self._joined.append(self._with_free_name(own[self.joined_count]))
                self.joined_count += 1
            else:
                return self._joined

    def _with_free_name(self, item: OutputItem) -> OutputItem:
        """Rename a file whose name another script of the run has used, as a script's second one of a name is."""
        if item.name is None:
            return item
        path = PurePosixPath(item.name)
        names = (f"{path.stem} ({number}){path.suffix}" if number > 1 else item.name for number in count(1))
        name = next(name for name in names if folded_name(name) not in self._file_names)
        self._file_names.add(folded_name(name))
        return replace(item, name=name)

    def store_after(self, first: Store, count: int | None) -> Store:
        """Give the store that began as `first`, once so many saved scripts, or all so far, have stored."""
        count = len(self.stored) if count is None else count
        done, store = self._last_store if self._last_store and self._last_store[0] <= count else (0, first)
        for stored in self.stored[done:count]:
            store = store.changed(stored.changes, stored.outside)
        self._last_store = count, store
        return store

    def with_stored(self, end: RunEnd, tainted_by: Collection[str]) -> RunEnd:
        """Add what saved scripts stored to the end of a run that has completed. Its own script has the last word."""
        if not self.stored or end.status != "completed":
            return end
        changes: dict[str, str | None] = {}
        outside = Placements()
        for stored in (*self.stored, lines.Stored(end.store_changes, end.stored_outside)):
            changes |= stored.changes
            for key in stored.changes:
                outside.pop(key, None)
            outside |= stored.outside
        return replace(end, store_changes=changes, stored_outside=outside, tainted_by=sorted(tainted_by))
