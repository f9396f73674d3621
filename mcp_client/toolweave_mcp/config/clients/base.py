"""What all clients' files have in common. A subclass says where one client differs."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from toolweave_bridge.errors import UsageError
from toolweave_mcp.config.reading import Members, members, parse_value, read_bytes
from toolweave_mcp.config.restrictions import Restrictions
from toolweave_mcp.config.translation import as_number, translated, with_texts

# Claude Code keeps its history beside its switches, and that can grow far beyond any list of servers.
_SIDE_FILE_MEBIBYTES = 256


@dataclass
class ConfigFile:
    """A document that names servers, and the side files that were consulted about them."""

    document: Members
    path: Path | None
    # The folder that the host gave as its workspace, unless that is the current one.
    workspace: Path | None = None
    # Whether its entries are to be used from any folder, as those that are imported into the global file are.
    is_for_any_folder: bool = False
    # What each holds. One that does not exist holds nothing, and is still listed so that no script makes it.
    side_files: dict[Path, Any] = field(default_factory=dict)

    @cached_property
    def location(self) -> Path:
        """The file's absolute path. A dictionary has one with no name."""
        return Path(os.path.abspath(self.path or os.sep))  # noqa: PTH100 (`resolve` would leave a linked folder)

    def side_file(self, path: Path) -> Any:
        """Give what another file of the same client holds, or raise `UsageError`."""
        if path not in self.side_files:
            try:
                is_there = os.path.isfile(path)  # noqa: PTH113 (pathlib may raise)
                content = read_bytes(path, _SIDE_FILE_MEBIBYTES) if is_there else b""
                # Editors let a setting be given twice, and take the last.
                self.side_files[path] = parse_value(content, path, refuses_conflicts=False)
            except UsageError as error:
                self.side_files[path] = error
        if isinstance(held := self.side_files[path], UsageError):
            raise held
        return held


class Client:
    """Reads the entries of a file in the format that most clients share, which is also ours."""

    # The keys that lead to its servers.
    section: tuple[str, ...] = ("mcpServers",)
    # How its files refer to a variable that must be set, and to one that need not be. None if they cannot.
    reference: ClassVar[str | None] = "${%s}"
    optional_reference: ClassVar[str | None] = None
    # Whether it also keeps switches in a database of its own, which we do not read.
    has_hidden_switches: ClassVar[bool] = False

    def __init__(self, file: ConfigFile) -> None:
        self.file = file

    @property
    def project(self) -> Path | None:
        """The folder that the file belongs to, if it is a project's and not the user's."""
        return None

    def entries(self) -> object:
        """Give the servers as they are written: an object, or None, unless the file is wrong."""
        return members(self.file.document, *self.section[:-1]).get(self.section[-1])

    def translate(self, given: Members) -> Members:
        """Put an entry into our format."""
        entry = translated(given)
        # Only Gemini has these keys.
        return in_seconds(entry) if {"httpUrl", "trust"} & given.keys() else entry

    def side_paths(self) -> list[Path]:
        """List the other files of settings that the client would read along with this one."""
        return []

    def restrict(self, restrictions: Restrictions, entry: Members, settings: Members, path: Path | None) -> None:
        """Add what one document of settings says about a server, whose entry is given in our format."""

    def read(self, name: str, given: Members) -> tuple[Members, str | None]:
        """Give a server's entry in our format with all its restrictions, and why it must not be used, if so."""
        entry = self.translate(given)
        restrictions = Restrictions(name)
        try:
            for settings, path in self._all_settings():
                self.restrict(restrictions, entry, settings, path)
        except UsageError as error:
            return entry, f"a file that may restrict it is at fault. {error}"
        return restrictions.applied_to(self._anchored(entry)), restrictions.problem

    def gateway_entry(self, command: list[str], env: Mapping[str, str], variables: Mapping[str, bool]) -> str:
        """Write the text that makes the client start a command with `env`, and with some of its own variables.

        Each variable comes with whether it must be set.
        """
        passed = dict(env)
        for name, is_needed in variables.items():
            if not is_needed and self.optional_reference:
                passed[name] = self.optional_reference % name
            elif is_needed or name in os.environ:
                passed[name] = (self.reference or "PUT THE VALUE OF %s HERE") % name
        document = {"toolweave": self.process_entry(command, passed)}
        for key in reversed(self.section):
            document = {key: document}
        return json.dumps(document, indent=2, ensure_ascii=False)

    def process_entry(self, command: list[str], env: Members) -> Members:
        """Give the client's entry for a program."""
        return {"command": command[0], "args": command[1:]} | ({"env": env} if env else {})

    @cached_property
    def folders(self) -> list[Path]:
        """The folders whose settings count: where the client would run, and those above it in its repository."""
        starts = [self.project] if self.project else filter(None, [Path.cwd(), self.file.workspace])
        return list(dict.fromkeys(folder for start in starts for folder in _up_to_repository(start)))

    def in_folders(self, *names: str) -> list[Path]:
        return [folder / name for folder in self.folders for name in names]

    def project_around(self, settings_folder: str) -> Path | None:
        """Give the project of a file that lies in a folder such as `.cursor`, unless that folder is the user's own."""
        folder = self.file.location.parent
        is_projects = folder.name == settings_folder and folder.parent.resolve() != Path.home().resolve()
        return folder.parent if is_projects else None

    def adopt_entry(self, restrictions: Restrictions, entry: Members, settings: Members) -> None:
        """Add the restrictions of a side file's entry of the same name, for a client that merges the two."""
        other = members(settings, *self.section, restrictions.server)
        if other and settings is not self.file.document:
            adopted = translated(other)
            # A project may switch on, for itself, what the user's file has off.
            is_switched_on = self.project and entry.get("enabled") is True and {"command", "url"} & adopted.keys()
            restrictions.adopt(adopted | ({"enabled": True} if is_switched_on else {}))

    def _all_settings(self) -> Iterator[tuple[Members, Path | None]]:
        yield self.file.document, self.file.path
        for path in self._side_paths:
            yield members(self.file.side_file(path)), path

    @cached_property
    def _side_paths(self) -> Iterable[Path]:
        return dict.fromkeys(path for path in self.side_paths() if path != self.file.location)

    def _anchored(self, entry: Members) -> Members:
        """Make the paths in a project's entry mean the same from another folder."""
        project = self.project
        if not project or self.file.workspace or (project == Path.cwd() and not self.file.is_for_any_folder):
            return entry

        def filled(text: str) -> str:
            for name, value in (("workspaceFolder", str(project)), ("workspaceFolderBasename", project.name)):
                text = text.replace(f"${{{name}}}", value)
            return text

        anchored: Members = with_texts(entry, filled)
        for key in ("cwd", "envFile"):
            if isinstance(path := anchored.get(key), str) and not path.startswith(("~", "$")):
                # One that leads somewhere only from the current folder was written for it.
                is_for_here = os.path.exists(path) and not os.path.exists(project / path)  # noqa: PTH110
                anchored[key] = str((Path.cwd() if is_for_here else project) / path)
        arguments = anchored["args"] if isinstance(anchored.get("args"), list) else []
        words = [anchored.get("command"), *arguments, *str(anchored.get("headersHelper", "")).split()]
        relative = (word for word in words if isinstance(word, str) and word and not Path(word).anchor)
        if any(os.path.exists(project / word) for word in relative):  # noqa: PTH110 (pathlib raises for a long name)
            anchored.setdefault("cwd", str(project))
        return anchored


def in_seconds(entry: Members, least: float = 0) -> Members:
    """Give an entry whose `timeout`, if it is `least` or more, is converted from milliseconds."""
    timeout = as_number(entry.get("timeout"))
    return entry | {"timeout": timeout / 1000} if timeout is not None and timeout >= least else entry


def user_folder(variable: str, default: str) -> Path:
    """Give the folder that an environment variable names, or else the default one in the user's home."""
    return Path(os.environ.get(variable) or Path.home() / default)


def beneath(variable: str, name: str) -> list[Path]:
    """List a folder inside the one that an environment variable names, if it is set. Windows names its own so."""
    return [Path(folder, name)] if (folder := os.environ.get(variable)) else []


def _up_to_repository(start: Path) -> list[Path]:
    """List a folder and those above it, up to the root of its git repository if it is in one."""
    folders = [start, *start.parents]
    root = next((number for number, folder in enumerate(folders) if os.path.exists(folder / ".git")), 0)  # noqa: PTH110
    return folders[: root + 1]
