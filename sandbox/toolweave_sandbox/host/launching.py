"""Starting the supervisor. This imports little, so that a short-lived host can do it before all else."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from toolweave_sandbox.host.forking import withhold

# Isolated mode ignores the working directory, where a script may have written a module. The supervisor has no site
# folders either, and is told where the host found its packages, so that both use the same guest.
_PACKAGES = ("toolweave_sandbox", "wasmtime", "pyseccomp", "py_landlock")
_PROGRAM = "import sys; sys.path += sys.argv[3:]; from toolweave_sandbox.process.supervisor import main; main()"


# A supervisor's process, and the socket on which it takes commands.
Launched = tuple["subprocess.Popen[bytes]", socket.socket]

# Those that were started early, and that no engine has taken yet.
_launched_ahead: list[Launched] = []
os.register_at_fork(after_in_child=_launched_ahead.clear)


def user_cache() -> Path:
    """Give our folder in the user's cache. For a user with no home, give one that cannot be made."""
    # By its version, platformdirs then raises or leaves the `~` in the path.
    with suppress(RuntimeError):
        if not str(folder := platformdirs.user_cache_path("toolweave")).startswith("~"):
            return folder
    return Path(os.devnull, "toolweave")


def cache_folder() -> Path:
    """Give the folder that holds the guest, compiled for this machine."""
    return user_cache() / "compiled"


def _package_folders() -> list[str]:
    """List the folders that the supervisor needs on its `sys.path`."""
    folders = []
    for spec in map(find_spec, _PACKAGES):
        if spec and spec.origin:
            folder = Path(spec.origin).parent
            is_package = bool(spec.submodule_search_locations)
            folders.append(str(folder.parent if is_package else folder))
    return list(dict.fromkeys(folders))


def launch_ahead() -> None:
    """Start a supervisor early, for the next engine.

    If none takes it, it ends once it has loaded the guest and this process is gone.
    """
    with suppress(OSError):
        _launched_ahead.append(launch())


def launch() -> Launched:
    """Start a supervisor, or give one that was started early. It may not be ready yet."""
    if _launched_ahead:
        return _launched_ahead.pop()
    control, theirs = socket.socketpair()
    # Only our end, since gevent starts a program by an ordinary fork.
    withhold(control).setblocking(False)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-IS", "-c", _PROGRAM, str(theirs.fileno()), cache_folder(), *_package_folders()],
            # Some builds of Python cannot start without their library path.
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            # Out of reach of the terminal's Ctrl-C, and a group that one signal ends.
            start_new_session=True,
        )
    return process, control
