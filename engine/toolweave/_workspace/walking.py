"""Walk a folder in a stable order, by descriptor, following no link."""

import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from toolweave._workspace.access import MAX_DEPTH, Access, Protected, Refusal, printable, reason
from toolweave._workspace.ignoring import IgnoreRules
from toolweave._workspace.report import Report


class Entry(NamedTuple):
    """`parent` is open until the walk moves on, and `path` is relative to where it started."""

    parent: int
    name: str
    path: str
    is_folder: bool
    is_file: bool


def entries_of(access: Access, folder: int, real: Path) -> list[os.DirEntry[str]]:
    """List a folder in order, without what is protected."""
    entries = []
    prefix = str(real).removesuffix("/")
    with os.scandir(folder) as scan:
        for entry in scan:
            access.stop_if_cancelled()
            if not access.protected.names(f"{prefix}/{entry.name}"):
                entries.append(entry)
    return sorted(entries, key=lambda entry: (entry.name.lower(), entry.name))


@dataclass(frozen=True)
class Walk:
    """Everything beneath `start` but .git and what is ignored. `overrule` may keep (True) or drop (False) an entry."""

    access: Access
    start: Path
    report: Report
    overrule: Callable[[Entry], bool | None] = lambda entry: None

    def entries(self) -> Generator[Entry, None, None]:
        rules = IgnoreRules()
        for above in reversed(self.start.parents):
            if above.is_relative_to(self.access.root):
                with self.access.folder(above) as folder:
                    rules = self._rules_within(folder, above, entries_of(self.access, folder, above), rules)
        with self.access.folder(self.start) as folder:
            yield from self._beneath(folder, self.start, rules)

    def _beneath(self, folder: int, real: Path, outer_rules: IgnoreRules) -> Iterator[Entry]:
        listed = entries_of(self.access, folder, real)
        rules = self._rules_within(folder, real, listed, outer_rules)
        from_root, from_start = _prefix(real, self.access.root), _prefix(real, self.start)
        for item in listed:
            self.access.stop_if_cancelled()
            if item.name == ".git":
                continue
            name = printable(item.name)
            is_folder, is_file = item.is_dir(follow_symlinks=False), item.is_file(follow_symlinks=False)
            entry = Entry(folder, item.name, from_start + name, is_folder, is_file)
            keep = self.overrule(entry)
            if keep or (keep is None and not rules.ignores(from_root + name, is_folder=is_folder)):
                yield entry
                if is_folder:
                    yield from self._enter(entry, real / item.name, rules)

    def _enter(self, entry: Entry, real: Path, rules: IgnoreRules) -> Iterator[Entry]:
        if len(real.parts) - len(self.access.root.parts) >= MAX_DEPTH:
            self.report.note(f"Skipped ({MAX_DEPTH} folders deep)", entry.path)
            return
        try:
            with self.access.subfolder(entry.parent, entry.name) as folder:
                yield from self._beneath(folder, real, rules)
        except (OSError, Refusal) as error:
            note_skipped(self.report, entry, error)

    def _rules_within(self, folder: int, real: Path, listed: list[os.DirEntry[str]], outer: IgnoreRules) -> IgnoreRules:
        try:
            return outer.within(self.access, folder, _prefix(real, self.access.root), {item.name for item in listed})
        except ValueError:
            self.report.note("Ignore rules too large to apply in", self.access.name_of(real))
            return outer


def note_skipped(report: Report, entry: Entry, error: OSError | Refusal) -> None:
    """Say that an entry could not be opened, unless it is protected or has just been removed."""
    if not isinstance(error, Protected | FileNotFoundError):
        report.note(f"Skipped ({reason(error)})", entry.path)


def _prefix(folder: Path, base: Path) -> str:
    return "" if folder == base else printable(f"{folder.relative_to(base)}/")
