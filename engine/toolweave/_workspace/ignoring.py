"""The rules of .gitignore files, which a script can write and which are therefore untrusted too."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from toolweave._workspace.access import Access, Refusal
from toolweave._workspace.globs import subject, translate
from toolweave._workspace.regex import RegexSet

# Compiling the rules holds the GIL.
_MAX_FILE_BYTES = 2**16


class _RuleFile:
    def __init__(self, folder: str, text: str) -> None:
        self._folder = folder
        self._patterns = RegexSet()
        self._ignores: list[bool] = []
        for line in _rule_lines(text):
            # Git passes over a malformed pattern too.
            with suppress(ValueError):
                self._patterns.add(translate(line.removeprefix("!"), braces=False))
                self._ignores.append(not line.startswith("!"))
        self._patterns.compile()

    def verdict(self, path: str) -> bool | None:
        matching = self._patterns.matching(path.removeprefix(self._folder))
        return self._ignores[max(matching)] if matching else None


@dataclass(frozen=True)
class IgnoreRules:
    """The rules in force in one folder, the strongest first. Paths are relative to the workspace."""

    _files: tuple[_RuleFile, ...] = ()

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        verdicts = (file.verdict(subject(path, is_folder=is_folder)) for file in self._files)
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def within(self, access: Access, folder: int, prefix: str, names: set[str]) -> "IgnoreRules":
        """Add the rules of a folder that holds these names. Raise `ValueError` if they are too many."""
        files = self._files
        if ".git" in names:
            # Another repository begins here, and the outer one's rules end.
            files = ()
            with suppress(OSError, Refusal), access.subfolder(folder, ".git") as git:  # noqa: SIM117
                with access.subfolder(git, "info") as info:
                    files = (_load(access, info, "exclude", prefix),)
        for name in (".gitignore", ".ignore"):
            if name in names:
                with suppress(OSError, Refusal):
                    files = (_load(access, folder, name, prefix), *files)
        return IgnoreRules(files)


def _load(access: Access, folder: int, name: str, prefix: str) -> _RuleFile:
    with access.file_in(folder, name) as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError("too many patterns")
    return _RuleFile(prefix, data.decode("utf-8-sig", "replace"))


def _rule_lines(text: str) -> Iterator[str]:
    for line in text.replace("\r\n", "\n").split("\n"):
        rule = line.rstrip(" ")
        if rule and not rule.startswith("#"):
            yield f"{rule} " if rule.endswith("\\") and rule != line else rule
