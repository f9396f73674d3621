"""`grep`: the matching lines of a file or of every file beneath a folder, in bounded memory."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from io import BufferedReader, TextIOWrapper
from pathlib import Path

from toolweave._workspace.access import Access, Refusal, printable
from toolweave._workspace.output import LineOutput
from toolweave._workspace.patterns import Glob, LinePattern
from toolweave._workspace.text import BinaryFile, WrongEncoding, require_text
from toolweave._workspace.walking import Walk, WalkEntry, note_skipped

_BLOCK_LENGTH = 2**16
_SHOWN_LINE_LENGTH = 500
_UNDECODED = "\ufffd"


def search(
    access: Access, pattern: str, path: str, *, glob: str, ignore_case: bool, literal: bool, context: int, limit: int
) -> str:
    """Give the lines that match in a file, or in every file beneath a folder."""
    output = LineOutput(limit=limit, counting="matches", when_empty="No matches found")
    searcher = _Searcher(access, LinePattern(pattern, literal=literal, ignore_case=ignore_case), context, output)
    selection = _Selection(glob, access)
    with access.locate(path, "search") as real:
        # This only chooses the way: each opens the path afresh, following no link.
        if real.is_dir():
            searcher.search_folder(real, selection)
        else:
            with access.file(real) as file:
                searcher.search_file(file, printable(Path(path).name))
    return output.text()


class _Selection:
    """The `glob` argument. It picks files, even ignored ones, or after a `!` leaves files and folders out."""

    def __init__(self, pattern: str, access: Access) -> None:
        self._excludes = pattern.startswith("!")
        self._glob = Glob(pattern.removeprefix("!"), access.stop_if_cancelled) if pattern else None

    def overrule(self, entry: WalkEntry) -> bool | None:
        """Say whether the glob keeps an entry or drops it, or give None to leave that to the ignore rules."""
        if self._glob is None:
            return None
        if self._glob.matches(entry.path, is_folder=entry.is_folder):
            return not self._excludes
        return None if self._excludes or entry.is_folder else False


@dataclass(frozen=True)
class _Searcher:
    """One `grep` call's pattern and output, as it goes from file to file."""

    access: Access
    pattern: LinePattern
    context: int
    output: LineOutput

    def search_folder(self, real: Path, selection: _Selection) -> None:
        with closing(Walk(self.access, real, self.output, selection.overrule).entries()) as entries:
            for entry in entries:
                if entry.is_file:
                    self._search_entry(entry)
                if self.output.is_full:
                    return

    def _search_entry(self, entry: WalkEntry) -> None:
        try:
            with self.access.file_in(entry.parent, entry.name) as file:
                self.search_file(file, entry.path)
        except BinaryFile:
            pass
        except WrongEncoding as error:
            self.output.add_notice(f"Skipped ({error.cause})", entry.path)
        except (OSError, Refusal) as error:
            note_skipped(self.output, entry, error)

    def search_file(self, file: BufferedReader, name: str) -> None:
        before: deque[tuple[int, str]] = deque(maxlen=self.context)
        context_until = 0
        require_text(file)
        with TextIOWrapper(file, "utf-8-sig", errors="replace", newline="\n") as stream:
            for number, line, matches in self._lines(stream, name):
                if matches and self.output.admit():
                    while before:
                        self._show(name, *before.popleft(), "-")
                    self._show(name, number, line, ":")
                    context_until = number + self.context
                elif number <= context_until:
                    self._show(name, number, line, "-")
                else:
                    before.append((number, line[: _SHOWN_LINE_LENGTH + 1]))
                if self.output.is_full and number >= context_until:
                    return

    def _lines(self, stream: TextIOWrapper, name: str) -> Iterator[tuple[int, str, bool]]:
        """Yield each line that may be shown, with its number and whether it matches."""
        first = 1
        for block in self._blocks(stream, name):
            if not self.pattern.is_ascii:
                self._note_undecoded(block, name)
            matching = self.pattern.matching_lines(block, self.access.stop_if_cancelled)
            if matching or self.context:
                lines = block.split("\n")
                for index in _near(matching, len(lines), self.context):
                    yield first + index, lines[index], index in matching
            first += block.count("\n") + 1

    def _blocks(self, stream: TextIOWrapper, name: str) -> Iterator[str]:
        """Yield runs of whole lines, joined by LF."""
        longest = self.pattern.longest_line
        while block := stream.read(self.pattern.block_length):
            self.access.stop_if_cancelled()
            if not block.endswith("\n"):
                block += stream.readline(longest)
            if not block.endswith("\n") and self._skip_line(stream):
                self.output.add_notice(f"Lines over {longest:,} characters were searched only in part", name)
            yield block.replace("\r\n", "\n").removesuffix("\n")

    def _skip_line(self, stream: TextIOWrapper) -> bool:
        """Pass over the rest of a line, and say whether it held any text."""
        skipped = False
        while rest := stream.readline(_BLOCK_LENGTH):
            self.access.stop_if_cancelled()
            skipped = skipped or bool(rest.strip("\r\n"))
            if rest.endswith("\n"):
                break
        return skipped

    def _show(self, name: str, number: int, line: str, separator: str) -> None:
        if len(line) > _SHOWN_LINE_LENGTH:
            line = f"{line[:_SHOWN_LINE_LENGTH]}... [truncated]"
            self.output.add_notice(f"Long lines are cut at {_SHOWN_LINE_LENGTH} characters; read gives them whole")
        self._note_undecoded(line, name)
        self.output.add(f"{name}{separator}{number}{separator} {line}")

    def _note_undecoded(self, text: str, name: str) -> None:
        if _UNDECODED in text:
            self.output.add_notice("Bytes that are not UTF-8 count as U+FFFD, which may hide matches in", name)


def _near(matching: set[int], count: int, context: int) -> Iterator[int]:
    """Yield in order the positions within `context` of a match, or of an edge, beyond which there may be one."""
    reached = 0
    for anchor in (-1, *sorted(matching), count):
        end = min(count, anchor + context + 1)
        yield from range(max(reached, anchor - context), end)
        reached = end
