"""The folders of skills and of prompt templates: where they usually are, what they hold, and which are trusted.

Whoever wrote a project chose what its skills tell a model. So its folders count only while they hold the very files
that the user has trusted.
"""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from hashlib import file_digest
from heapq import heappop, heappush
from pathlib import Path
from typing import Any, Literal, NamedTuple

from toolweave._run_files import is_among_saved_files
from toolweave._storage.locations import StrPath
from toolweave_bridge.errors import UsageError
from toolweave_mcp.config import trust
from toolweave_mcp.config.places import PROJECT_FILE, global_file

Kind = Literal["skills", "prompts"]
# True stands for the usual ones.
Folders = bool | StrPath | Iterable[StrPath]

SKILL_FILE = "SKILL.md"

# Where other agents look too.
_SHARED_SKILLS = Path(".agents", "skills")
# Running a skill's programs makes these.
_SKIPPED = ("node_modules", "venv", "__pycache__")
_MAX_ENTRIES, _MAX_TRUSTED_BYTES = 20_000, 256 << 20


class Listing(NamedTuple):
    """A folder, with its files at any depth, in order. Hidden ones are left out."""

    folder: Path
    files: list[Path]


def up_to_root(folder: Path) -> list[Path]:
    """List a folder and those above it, up to its repository's root. Outside a repository it is its own root."""
    folder = folder.resolve()
    ancestors = [folder, *folder.parents]
    root = next((above for above in ancestors if (above / ".git").exists()), folder)
    return ancestors[: ancestors.index(root) + 1]


def user_folders(kind: Kind) -> list[Path]:
    return [global_file().with_name(kind), *([Path.home() / _SHARED_SKILLS] if kind == "skills" else [])]


def project_folders(kind: Kind, project: Path) -> list[Path]:
    """List the folders of this kind that a project has, nearest first."""
    folders = up_to_root(project)
    found = [folders[0] / PROJECT_FILE.with_name(kind), *(one / _SHARED_SKILLS for one in folders if kind == "skills")]
    own = set(map(os.path.realpath, user_folders(kind)))
    return [folder for folder in found if os.path.isdir(folder) and os.path.realpath(folder) not in own]  # noqa: PTH112


def listings_of(kind: Kind, given: Literal[True] | list[Path], project: Path) -> Iterator[Listing]:
    """List the folders that were given, or with True the project's trusted ones and then the user's."""
    if given is not True:
        for folder in given:
            try:
                yield list_folder(folder)
            except ValueError as error:
                raise UsageError(f"Cannot read the {kind} in {folder}: {error}") from None
        return
    own = list(filter(os.path.isdir, user_folders(kind)))
    for folder in [*project_folders(kind, project), *own]:
        try:
            listing = list_folder(folder, None if folder in own else project)
            if folder in own or not listing.files or trust.is_trusted(folder, manifest_of(listing)):
                yield listing
            else:
                command = "toolweave trust" + ("" if project.resolve() == Path.cwd() else f" {project}")
                warnings.warn(f"{folder} is ignored until you read it and run `{command}`", stacklevel=1)
        except ValueError as error:
            warnings.warn(f"Cannot read the {kind} in {folder}: {error}", stacklevel=1)


def named_folders(kind: Kind, given: Any) -> Literal[True] | list[Path]:
    """Check the argument that names folders of a kind, which may be True."""
    if given is True:
        return True
    paths = [given] if isinstance(given, str | os.PathLike) else [] if given in (None, False) else given
    paths = list(paths) if isinstance(paths, Iterable) else [paths]
    if not all(isinstance(one, str | os.PathLike) for one in paths):
        raise UsageError(f"`{kind}` takes True, the path of a folder, or a list of those")
    return [Path(os.path.expanduser(path)).absolute() for path in paths]  # noqa: PTH111 (pathlib's raises for a user)


def list_folder(folder: Path, project: Path | None = None) -> Listing:
    """Find a folder's files, or raise `ValueError`. If it is a `project`'s, no link may lead out of that.

    The skill that has had the least room so far goes next, so one with too many files spoils no other.
    """
    root, files, left_out = project and up_to_root(project)[-1], list[Path](), list[Path]()
    # Many links may lead to one folder.
    names_in, room = cache(_names_in), _MAX_ENTRIES
    is_skill = cache(lambda real: SKILL_FILE.upper() in map(str.upper, names_in(real)))

    def leads_to_other_skill(path: Path, real: str, way: Iterable[str]) -> bool:
        """Tell a link that is not worth following. Skills may all link to each other."""
        return path.is_symlink() and is_skill(real) and any(map(is_skill, way))

    _check_place(folder, root)
    if len(names_in(real := os.path.realpath(folder))) > room:
        raise ValueError(f"it holds more than {_MAX_ENTRIES:,} files and folders")
    # By skill, or outside any by topmost folder.
    entries = Counter[str]()
    # For each folder: its skill's entries up to its own, its path, and the real paths on the way, with its own last.
    queue: list[tuple[int, Path, tuple[str, ...]]] = [(0, folder, (real,))]
    while queue:
        _, inner, way = heappop(queue)
        if len(names := names_in(way[-1])) > room:
            left_out.append(inner)
            continue
        room -= len(names)
        for path in map(inner.joinpath, names):
            try:
                _check_place(path, root)
                if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises where a folder cannot be read)
                    files.append(path)
                elif (real := os.path.realpath(path)) not in way and not leads_to_other_skill(path, real, way):
                    longer = (*way, real)
                    entries[owner := next(filter(is_skill, longer), longer[1])] += len(names_in(real))
                    heappush(queue, (entries[owner], path, longer))
            except ValueError as error:
                warnings.warn(f"Cannot read {path}: {error}", stacklevel=1)
    if left_out:
        which = f"{left_out[0]}{' and others' if left_out[1:] else ''}"
        warnings.warn(f"Cannot read {which}: {folder} holds more than {_MAX_ENTRIES:,} files", stacklevel=1)
    return Listing(folder, sorted(files))


def check_inside(path: Path, root: Path) -> None:
    """Raise `ValueError` if a project's path leads out of it."""
    # A cloned repository could otherwise have any file of the user's sent to the provider.
    if not Path(os.path.realpath(path)).is_relative_to(root):
        raise ValueError(f"it is a link that leads out of {root}")


def _check_place(path: Path, root: Path | None) -> None:
    """Raise `ValueError` if a path must not be read."""
    if root:
        check_inside(path, root)
    if is_among_saved_files(path):
        raise ValueError("a script made it")


def _names_in(folder: str) -> list[str]:
    """Name what a folder directly holds, or raise `ValueError`."""
    try:
        names = (one.name for one in Path(folder).iterdir())
        return sorted(name for name in names if not name.startswith(".") and name not in _SKIPPED)
    except NotADirectoryError:
        raise ValueError("it is no folder") from None
    except OSError as error:
        raise ValueError(error.strerror) from None


def protected_folders(kind: Kind, given: Literal[True] | list[Path], workspace: StrPath | None) -> list[Path]:
    """List the folders that count without being trusted, and so must be out of a script's reach.

    One that holds the workspace is left out, since the user means to work on it.
    """
    folders = user_folders(kind) if given is True else given
    return [
        one for one in folders if not (workspace and Path(workspace).resolve().is_relative_to(os.path.realpath(one)))
    ]


def manifest_of(listing: Listing) -> bytes:
    """Give bytes that change if any of a folder's files does. Raise `ValueError` if one cannot be read."""
    parts: list[bytes] = []
    try:
        if sum(file.stat().st_size for file in listing.files) > _MAX_TRUSTED_BYTES:
            raise ValueError("its files take more than 256 MiB")
        for file in listing.files:
            with file.open("rb") as stream:
                parts += bytes(file), file_digest(stream, "sha256").hexdigest().encode()
    except OSError as error:
        raise ValueError(f"{error.filename}: {error.strerror}") from None
    return b"\0".join(parts)
