"""The text that `grep`, `find` and `ls` give: lines, then a notice of whatever is missing from them."""

# A raised limit would otherwise let the lines grow with the workspace. At six bytes each, they still fit a result.
_MAX_CHARACTERS = 8 * 2**20
_MAX_NAMED_PATHS = 3


class LineOutput:
    """Collects a tool's lines up to its limits. `counting` names its results in a notice, such as "matches"."""

    def __init__(self, *, limit: int, counting: str, when_empty: str) -> None:
        self.is_full = False
        self._limit = max(1, limit)
        self._counting = counting
        self._when_empty = when_empty
        self._lines: list[str] = []
        self._count = self._characters = 0
        self._notices: dict[str, list[str]] = {}

    def admit(self) -> bool:
        """Count one more result if there is room. Only a result that does not fit proves that the list was cut."""
        if self._count == self._limit:
            self.is_full = True
            self.add_notice(f"{self._limit} {self._counting} limit reached; a higher limit gives the rest")
        else:
            self._count += 1
        return not self.is_full

    def add(self, line: str) -> None:
        """Add a line, if the limit on characters leaves room."""
        self._characters += len(line) + 1
        if self._characters > _MAX_CHARACTERS:
            self.is_full = True
            self.add_notice(f"Output limit of {_MAX_CHARACTERS:,} characters reached. Narrow the search")
        else:
            self._lines.append(line)

    def add_notice(self, notice: str, path: str | None = None) -> None:
        """Add a notice, once however often it is given, with the first few paths that it applies to."""
        paths = self._notices.setdefault(notice, [])
        if path is not None and path not in paths and len(paths) <= _MAX_NAMED_PATHS:
            paths.append(path)

    def text(self) -> str:
        body = "\n".join(self._lines) or self._when_empty
        notices = [f"{notice}: {_name_some(paths)}" if paths else notice for notice, paths in self._notices.items()]
        return f"{body}\n\n[{'. '.join(notices)}]" if notices else body


def _name_some(paths: list[str]) -> str:
    return ", ".join(paths[:_MAX_NAMED_PATHS]) + (" and more" if len(paths) > _MAX_NAMED_PATHS else "")
