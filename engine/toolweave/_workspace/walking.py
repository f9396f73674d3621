"""Walking a folder in a stable order, by descriptor, following no link and leaving out what .gitignore files name."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from toolweave._workspace.access import MAX_DEPTH, Access, ProtectedPath, Refusal, describe_failure, printable
from toolweave._workspace.output import LineOutput
from toolweave._workspace.patterns import translate_glob, with_folder_slash
from toolweave_bridge.regex.matching import Regex
from toolweave_bridge.regex.syntax import joined, parse

# Each path is matched against all the rules.
_MAX_IGNORE_FILE_BYTES = 2**16
# More could be too large for native code.
_RULES_AT_ONCE = 100


class _RuleFile:
    """The rules of one ignore file. A script can write such a file, so they are untrusted too."""

    def __init__(self, folder: str, text: str, pause: Callable[[], None]) -> None:
        self._folder, self._pause = folder, pause
        # Neighbouring rules that all ignore, or all keep, are matched as one. The last come first.
        self._groups: list[tuple[Regex, bool]] = []
        for ignores, lines in groupby(_rule_lines(text), lambda line: not line.startswith("!")):
            rules = []
            for line in lines:
                pause()
                # Git passes over a malformed pattern too.
                with suppress(ValueError):
                    rules.append(parse(translate_glob(line.removeprefix("!"), braces=False)))
            for start in range(0, len(rules), _RULES_AT_ONCE):
                self._groups.append((Regex(joined("choice", rules[start : start + _RULES_AT_ONCE])), ignores))
        self._groups.reverse()

    def ignores(self, path: str) -> bool | None:
        """Say whether the last rule that matches ignores a path, or give None if none matches."""
        path = path.removeprefix(self._folder)
        for regex, ignores in self._groups:
            if regex.is_in(path, self._pause):
                return ignores
        return None


@dataclass(frozen=True)
class IgnoreRules:
    """The rules in force in one folder, the strongest first. Paths are relative to the workspace."""

    _files: tuple[_RuleFile, ...] = ()

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        for file in self._files:
            is_ignored = file.ignores(with_folder_slash(path, is_folder=is_folder))
            if is_ignored is not None:
                return is_ignored
        return False

    def within(self, access: Access, folder: int, prefix: str, names: set[str]) -> "IgnoreRules":
        """Add the rules of a folder that holds these names. Raise `ValueError` if they are too many."""
        files = self._files
        if ".git" in names:
            # Another repository begins here, and the outer one's rules end.
            files = ()
            with suppress(OSError, Refusal), access.subfolder(folder, ".git") as git:  # noqa: SIM117
                with access.subfolder(git, "info") as info:
                    files = (_load_rule_file(access, info, "exclude", prefix),)
        for name in (".gitignore", ".ignore"):
            if name in names:
                with suppress(OSError, Refusal):
                    files = (_load_rule_file(access, folder, name, prefix), *files)
        return IgnoreRules(files)


def _load_rule_file(access: Access, folder: int, name: str, prefix: str) -> _RuleFile:
    with access.file_in(folder, name) as file:
        data = file.read(_MAX_IGNORE_FILE_BYTES + 1)
    if len(data) > _MAX_IGNORE_FILE_BYTES:
        raise ValueError("too many patterns")
    return _RuleFile(prefix, data.decode("utf-8-sig", "replace"), access.stop_if_cancelled)


def _rule_lines(text: str) -> Iterator[str]:
    """Give the lines that are rules, without trailing spaces unless a backslash keeps one."""
    for line in text.replace("\r\n", "\n").split("\n"):
        rule = line.rstrip(" ")
        if rule and not rule.startswith("#"):
            yield f"{rule} " if rule.endswith("\\") and rule != line else rule


class WalkEntry(NamedTuple):
    """A file or folder that a walk found.

    `parent` is open until the walk moves on, and `path` is relative to where it started.
    """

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
            if not access.protected.has_path(f"{prefix}/{entry.name}"):
                entries.append(entry)
    return sorted(entries, key=lambda entry: (entry.name.lower(), entry.name))


@dataclass(frozen=True)
class Walk:
    """Everything beneath `start` but .git and what is ignored. `overrule` may keep (True) or drop (False) an entry."""

    access: Access
    start: Path
    output: LineOutput
    overrule: Callable[[WalkEntry], bool | None] = lambda entry: None

    def entries(self) -> Generator[WalkEntry, None, None]:
        """Give the entries depth first, under the ignore rules of `start` and of the folders above it too."""
        rules = IgnoreRules()
        for above in reversed(self.start.parents):
            if above.is_relative_to(self.access.root):
                with self.access.folder(above) as folder:
                    rules = self._rules_within(folder, above, entries_of(self.access, folder, above), rules)
        with self.access.folder(self.start) as folder:
            yield from self._beneath(folder, self.start, rules)

    def _beneath(self, folder: int, real: Path, outer_rules: IgnoreRules) -> Iterator[WalkEntry]:
        listed = entries_of(self.access, folder, real)
        rules = self._rules_within(folder, real, listed, outer_rules)
        from_root, from_start = _prefix(real, self.access.root), _prefix(real, self.start)
        for item in listed:
            self.access.stop_if_cancelled()
            if item.name == ".git":
                continue
            name = printable(item.name)
            is_folder, is_file = item.is_dir(follow_symlinks=False), item.is_file(follow_symlinks=False)
            entry = WalkEntry(folder, item.name, from_start + name, is_folder, is_file)
            keep = self.overrule(entry)
            if keep or (keep is None and not rules.ignores(from_root + name, is_folder=is_folder)):
                yield entry
                if is_folder:
                    yield from self._enter(entry, real / item.name, rules)

    def _enter(self, entry: WalkEntry, real: Path, rules: IgnoreRules) -> Iterator[WalkEntry]:
        if len(real.parts) - len(self.access.root.parts) >= MAX_DEPTH:
            self.output.add_notice(f"Skipped ({MAX_DEPTH} folders deep)", entry.path)
            return
        try:
            with self.access.subfolder(entry.parent, entry.name) as folder:
                yield from self._beneath(folder, real, rules)
        except (OSError, Refusal) as error:
            note_skipped(self.output, entry, error)

    def _rules_within(self, folder: int, real: Path, listed: list[os.DirEntry[str]], outer: IgnoreRules) -> IgnoreRules:
        """Add a folder's own ignore rules to those from above, or note that they are too large."""
        try:
            return outer.within(self.access, folder, _prefix(real, self.access.root), {item.name for item in listed})
        except ValueError:
            self.output.add_notice("Ignore rules too large to apply in", self.access.name_of(real))
            return outer


def note_skipped(output: LineOutput, entry: WalkEntry, error: OSError | Refusal) -> None:
    """Say that an entry could not be opened, unless it is protected or has just been removed."""
    if not isinstance(error, ProtectedPath | FileNotFoundError):
        output.add_notice(f"Skipped ({describe_failure(error)})", entry.path)


def _prefix(folder: Path, base: Path) -> str:
    """Give what goes before a name in `folder` to make its path relative to `base`."""
    return "" if folder == base else printable(f"{folder.relative_to(base)}/")
