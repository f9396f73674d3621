"""The files that a script hands to the user: finding them in a run's output, and saving them in a folder.

A script chooses each file's name and content. So the files of a run get a folder of their own, whose name tells the
command line and the agent to take nothing in it for a session or for instructions.
"""

import base64
import itertools
import os
import stat
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from toolweave._storage.locations import StrPath
from toolweave_bridge.values.encoding import base64_size, to_valid_unicode
from toolweave_sandbox.host.messages import OutputItem
from toolweave_system.files import PRIVATE_FOLDER, open_folder, permissions_of
from toolweave_system.paths import local_name, user_folders

_FOLDER_SUFFIX = ".run-files"
_LISTED_PATHS = 10
# Two requests may collect one run at once, and the second must not find a file half written.
_saving = threading.Lock()


@dataclass(frozen=True, slots=True)
class HandedFile:
    """One file of a run's output. `data` is base64."""

    name: str
    mime_type: str
    data: str = field(repr=False)

    @property
    def size(self) -> int:
        return base64_size(self.data)


def files_in(output: Iterable[OutputItem]) -> list[HandedFile]:
    return [
        HandedFile(item.name or "", item.mime_type or "", item.data or "") for item in output if item.type == "file"
    ]


def is_among_saved_files(path: StrPath) -> bool:
    """Tell whether a path leads to a folder of a run's files, or into one."""
    return any(name.casefold().endswith(_FOLDER_SUFFIX) for name in Path(os.path.realpath(path)).parts)


@dataclass(slots=True)
class SavedFiles:
    """What became of a run's files."""

    # By each file's name.
    paths: dict[str, Path] = field(default_factory=dict)
    # Why a folder could not take them.
    problems: list[str] = field(default_factory=list)
    is_complete: bool = False

    def path_of(self, name: str) -> str | None:
        """Give a file's path as text that JSON can hold, or None if it was not saved."""
        return to_valid_unicode(str(self.paths[name])) if name in self.paths else None

    def describe(self) -> list[str]:
        """Give a line for each problem, and for each of the first few paths."""
        paths = list(self.paths.values())
        lines = [*self.problems, *(f"Saved {path}" for path in paths[:_LISTED_PATHS])]
        if rest := paths[_LISTED_PATHS:]:
            folders = dict.fromkeys(str(path.parent) for path in rest)
            lines.append(f"Saved {len(rest):,} more in {' and '.join(folders)}")
        return list(map(to_valid_unicode, lines))


def save_files(run_id: str, files: Sequence[HandedFile], output: StrPath | None) -> SavedFiles:
    """Save a run's files in a folder of its own beneath `output`, which by default is in the user's data folder.

    Saving them again writes nothing and gives the same paths. What `output` cannot take goes to the temporary folder,
    since a run with no session has no other copy.
    """
    saved = SavedFiles()
    chosen = user_folders.user_data_path / "output" if output is None else Path(output)
    with _saving:
        for parent in (chosen, None):
            for file in files:
                if file.name in saved.paths:
                    continue
                try:
                    saved.paths[file.name] = _save(file, Path(parent or tempfile.gettempdir()).absolute(), run_id)
                except OSError as error:
                    place = parent or "the temporary folder"
                    saved.problems.append(f"Cannot save {file.name} in {place}: {error.strerror or error}")
                    break
            else:
                saved.is_complete = True
                break
    return saved


def _save(file: HandedFile, parent: Path, run_id: str) -> Path:
    """Save one file in the run's folder. If something else has its place there, take the run's next folder."""
    # A name that begins with a dot is hidden from the user, and other programs take it for their settings.
    name = local_name("_" + file.name[1:] if file.name.startswith(".") else file.name)
    data = base64.b64decode(file.data)
    with suppress(FileExistsError):
        parent.mkdir(parents=True)
    folders = (
        parent / f"{run_id}{f'.{number}' if number > 1 else ''}{_FOLDER_SUFFIX}" for number in itertools.count(1)
    )
    return next(folder / name for folder in folders if _put(folder, name, data))


def _put(folder: Path, name: str, data: bytes) -> bool:
    """Make a file unless its place is taken. Tell whether it now holds this data."""
    try:
        folder.mkdir(PRIVATE_FOLDER)
    except FileExistsError:
        if (found := permissions_of(folder)).is_link or not (found.is_own and folder.is_dir()):
            return False
    with open_folder(folder) as open_inside:
        try:
            descriptor = open_inside(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        except (FileExistsError, PermissionError):
            # Windows denies access if it is a folder that has the name.
            if not os.path.lexists(folder / name):
                raise
            return _holds(folder / name, open_inside, data)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
        except BaseException:
            (folder / name).unlink()
            raise
    return True


def _holds(path: Path, open_inside: Callable[[str, int], int], data: bytes) -> bool:
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_size != len(data):
        return False
    with open(path.name, "rb", opener=open_inside) as file:
        return file.read() == data
