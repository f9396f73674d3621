"""A journal read for its outcomes alone, in memory that does not grow with its calls."""

from toolweave._journal import records
from toolweave._journal.history import ANSWERED, History
from toolweave._journal.reading import Link
from toolweave._storage.interface import Storage


class Outline(History):
    """A history with no calls or requests. It knows how the run began and ended, and which tools answered it."""

    def __init__(self, storage: Storage, name: str) -> None:
        super().__init__(storage, name)
        # By call, for those that may still get a result.
        self._open_tools: dict[str, str] = {}
        self._answered: set[str] = set()

    def answered_tools(self) -> set[str]:
        return self._answered

    def _apply(self, link: Link) -> None:
        match line := link.line:
            case records.Call() | records.Bound():
                self._open_tools[line.call] = line.tool
            case records.Result():
                if (tool := self._open_tools.get(line.call)) and (line.ran or line.status in ANSWERED):
                    self._answered.add(tool)
                if line.status not in ("cancelled", "uncertain"):
                    self._open_tools.pop(line.call, None)
            case records.Outcome() | records.Reuse() | records.Start():
                super()._apply(link)
