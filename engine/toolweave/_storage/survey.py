"""Finding which journals of a folder or database have changed, without reading any and with no help from writers."""

import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from toolweave._extras import require_extra
from toolweave._storage.disk import AsStorageError
from toolweave._storage.files import RUNS_SUFFIX, SUFFIX, FileStorage, journals_in
from toolweave._storage.interface import RunKey, Storage, Survey, is_run
from toolweave._storage.locations import StrPath, folder_at
from toolweave._storage.urls import is_url, read_url
from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.encoding import to_valid_unicode
from toolweave_system.files import changed_at

# A file system's clock is coarse, so a folder that changed this lately may change again and keep its time.
_RECENT_NANOSECONDS = 2_000_000_000


def survey_of(location: StrPath) -> Survey:
    """Give the survey of a folder or a database."""
    if not is_url(location):
        if (folder := folder_at(location)).is_file():
            raise UsageError(f"{folder} is a file. Give the folder that holds the sessions, such as {folder.parent}")
        return FolderSurvey(folder)
    require_extra("postgres")
    from toolweave._storage.postgres.survey import DatabaseSurvey

    return DatabaseSurvey(read_url(location))


class FolderSurvey:
    """The `Survey` of a folder. A group is a session."""

    def __init__(self, folder: Path) -> None:
        self.location = os.path.realpath(folder)
        self.shared = FileStorage(Path(self.location, SUFFIX))

    async def stamps(self, open_runs: Mapping[str, Sequence[str]]) -> dict[str, str]:
        return await asyncio.to_thread(self._stamps, open_runs)

    async def versions(self, group: str) -> dict[RunKey, str]:
        journals = await asyncio.to_thread(journals_in, self._storage(group).journal_folder)
        return {
            RunKey(group, name): f"{extent.size} {extent.modified}"
            for name, extent in journals.items()
            if is_run(name) and name == to_valid_unicode(name)
        }

    async def storage_of(self, session: str) -> Storage:
        return self._storage(session)

    def _storage(self, session: str) -> FileStorage:
        if "/" in session or os.sep in session or "\0" in session:
            raise UsageError(f"There is no session {session[:200]!r}")
        return FileStorage(Path(self.location, session + SUFFIX))

    def _stamps(self, open_runs: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """Stamp each session. A new journal changes the folder of journals, and only an open run's can grow."""
        found, now = [], time.time_ns()
        with AsStorageError("list", self.location), suppress(FileNotFoundError), os.scandir(self.location) as entries:
            for entry in entries:
                if not entry.name.endswith(SUFFIX) or entry.name != to_valid_unicode(entry.name):
                    continue
                session = entry.name.removesuffix(SUFFIX)
                journals = (os.path.realpath(entry.path) if entry.is_symlink() else entry.path) + RUNS_SUFFIX
                if changed := _changed_at(journals):
                    grown = [_changed_at(f"{journals}/{run}{SUFFIX}") for run in open_runs.get(session, ())]
                    latest = max([changed, *grown])
                    is_recent = abs(now - latest) < _RECENT_NANOSECONDS
                    found.append((latest, session, f"at {now}" if is_recent else f"{changed} {sum(grown)}"))
        return {session: stamp for _, session, stamp in sorted(found, reverse=True)}


def _changed_at(path: str) -> int:
    """Give the time of a file's last change, or 0 if there is no such file."""
    try:
        return changed_at(os.stat(path))  # noqa: PTH116 (a Path costs more than the call)
    except OSError:
        return 0
