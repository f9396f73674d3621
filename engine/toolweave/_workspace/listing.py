"""`ls` and `find`: the names in a folder, and the paths beneath one that match a glob."""

import os
from contextlib import closing
from pathlib import Path

from toolweave._workspace.access import Access, printable
from toolweave._workspace.output import LineOutput
from toolweave._workspace.patterns import Glob, with_folder_slash
from toolweave._workspace.walking import Walk, entries_of
from toolweave_bridge.errors import ToolError


def list_folder(access: Access, path: str, limit: int) -> str:
    output = LineOutput(limit=limit, counting="entries", when_empty="(empty directory)")
    with access.locate(path, "list") as real, access.folder(real) as folder:
        for entry in entries_of(access, folder, real):
            access.stop_if_cancelled()
            if not output.admit():
                break
            output.add(with_folder_slash(printable(entry.name), is_folder=_opens_as_folder(access, entry, real)))
    return output.text()


def _opens_as_folder(access: Access, entry: os.DirEntry[str], parent: Path) -> bool:
    """Say whether to list an entry as a folder.

    A link counts only where `ls` could follow it, so that nothing is learned of what lies outside.
    """
    if not entry.is_symlink():
        return entry.is_dir(follow_symlinks=False)
    try:
        with access.locate(str(parent / entry.name), "list") as real, access.folder(real):
            return True
    except ToolError:
        return False


def find_paths(access: Access, pattern: str, path: str, limit: int) -> str:
    output = LineOutput(limit=limit, counting="results", when_empty="No files found matching pattern")
    with access.locate(path, "search") as real:
        relative = pattern.removeprefix(str(real)) if pattern.startswith(f"{real}/") else pattern
        glob = Glob(relative or "*", access.stop_if_cancelled, ignore_case=relative == relative.lower())
        with closing(Walk(access, real, output).entries()) as entries:
            for entry in entries:
                if glob.matches(entry.path, is_folder=entry.is_folder):
                    if not output.admit():
                        break
                    output.add(with_folder_slash(entry.path, is_folder=entry.is_folder))
    return output.text()
