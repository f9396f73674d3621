"""The folders of skills and of prompt templates: where they usually are, what they hold, and which are trusted.

Whoever wrote a project chose what its skills tell a model. So its folders count only while they hold the very files
that the user has trusted.
"""

import os
import warnings
from collections.abc import Iterable, Iterator
from hashlib import file_digest
from itertools import islice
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
    """Find a folder's files, or raise `ValueError`. If it is a `project`'s, no link may lead out of that."""
    root, files = project and up_to_root(project)[-1], list[Path]()
    for path in _entries_of(folder, root):
        # One skill that is too large spoils no other.
        if len(found := list(islice(_walk(path, root, os.path.realpath(folder)), _MAX_ENTRIES + 1))) > _MAX_ENTRIES:
            warnings.warn(f"Cannot read {path}: it holds more than {_MAX_ENTRIES:,} files and folders", stacklevel=1)
        else:
            files += filter(os.path.isfile, found)
    return Listing(folder, files)


def _walk(top: Path, root: Path | None, parent: str) -> Iterator[Path]:
    """Give a path and all beneath it, in order. Warn of each that cannot be read, and leave it out."""
    # Each with the real paths of the folders above it, to which a link may lead back.
    waiting: list[tuple[Path, tuple[str, ...]]] = [(top, (parent,))]
    while waiting:
        path, above = waiting.pop()
        try:
            if (real := os.path.realpath(path)) not in above:
                waiting += ((one, (*above, real)) for one in reversed(_entries_of(path, root, may_be_file=True)))
                yield path
        except ValueError as error:
            warnings.warn(f"Cannot read {path}: {error}", stacklevel=1)


def _entries_of(path: Path, root: Path | None, *, may_be_file: bool = False) -> list[Path]:
    """List what a folder directly holds. Raise `ValueError` if the path must not or cannot be read."""
    if root and not Path(os.path.realpath(path)).is_relative_to(root):
        raise ValueError(f"it is a link that leads out of {root}")
    if is_among_saved_files(path):
        raise ValueError("a script made it")
    try:
        if may_be_file and path.is_file():
            return []
        return sorted(one for one in path.iterdir() if not one.name.startswith(".") and one.name not in _SKIPPED)
    except NotADirectoryError:
        raise ValueError("it is no ordinary file" if may_be_file else "it is no folder") from None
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
