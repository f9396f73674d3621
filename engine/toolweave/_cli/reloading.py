"""Having a server take changes to its policy and tokens files, by itself and on SIGHUP."""

import asyncio
import stat
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from toolweave._cli.terminal import one_line, warn
from toolweave._engine import Engine
from toolweave_bridge.errors import UsageError, describe
from toolweave_bridge.policy.policy import Policy, rules_of
from toolweave_system.signals import on_hangup

_POLL_SECONDS = 0.5

# What changes when a file does. It is None while there is no such file.
_Stamp = tuple[int, ...] | None


class WatchedFile:
    """A file that has been read once, and the function that reads it again and puts it in force."""

    def __init__(self, path: Path, reload: Callable[[Path], bool]) -> None:
        """`reload` says whether anything changed, or raises `UsageError` and changes nothing."""
        self._path, self._reload = path.absolute(), reload
        # It matches no file, so a change since the first reading is not missed.
        self._taken: _Stamp = ()
        self._seen = self._stamp()
        # A pipe can be read only once.
        self.can_change = self._seen is not None

    def poll(self) -> None:
        """Reload the file once it has changed and then stood still. Half of a policy may be valid, and allow more."""
        stamp, earlier = self._stamp(), self._seen
        self._seen = stamp
        if stamp == earlier and stamp != self._taken:
            self.reload()

    def reload(self) -> None:
        self._taken = self._stamp()
        try:
            if self._reload(self._path):
                _log(f"Reloaded {self._path}")
        except Exception as error:
            # Whatever it is, the next change must still be taken.
            cause = str(error) if isinstance(error, UsageError) else describe(error)
            where = "" if str(self._path) in cause else f"{self._path}: "
            _log(f"Error: {where}{cause}. The last good one stays in force")

    def _stamp(self) -> _Stamp:
        try:
            status = self._path.stat()
        except OSError:
            return None
        is_file = stat.S_ISREG(status.st_mode)
        return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if is_file else None


def _log(message: str) -> None:
    # A server may outlive its terminal.
    with suppress(OSError, ValueError):
        warn(one_line(message))


def policy_files(engine: Engine, path: Path | None) -> list[WatchedFile]:
    """List the file of an engine's policy, if it has one."""

    def reload(file: Path) -> bool:
        policy = Policy.load(file)
        if is_new := not engine.policy or rules_of(policy).hash != rules_of(engine.policy).hash:
            engine.policy = policy
        return is_new

    return [WatchedFile(path, reload)] if path else []


@asynccontextmanager
async def watching(files: Sequence[WatchedFile]) -> AsyncIterator[None]:
    """Reload the files while the block lasts. With none, SIGHUP still ends the process."""
    if not (files := [file for file in files if file.can_change]):
        yield
        return

    async def poll() -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for file in files:
                file.poll()

    def reload() -> None:
        for file in files:
            file.reload()

    on_hangup(reload)
    polling = asyncio.Task(poll())
    try:
        yield
    finally:
        polling.cancel()
