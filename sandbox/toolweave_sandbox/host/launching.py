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
_PACKAGES = ("toolweave_sandbox", "wasmtime", "multiprocess", "dill", "pyseccomp", "py_landlock")
_PROGRAM = "import sys; sys.path += sys.argv[3:]; from toolweave_sandbox.process.supervisor import main; main()"


Launched = tuple["subprocess.Popen[bytes]", socket.socket]

_ahead: list[Launched] = []
os.register_at_fork(after_in_child=_ahead.clear)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("toolweave") / "compiled"


def _package_folders() -> list[str]:
    specs = (find_spec(name) for name in _PACKAGES)
    origins = ((Path(spec.origin), bool(spec.submodule_search_locations)) for spec in specs if spec and spec.origin)
    return list(dict.fromkeys(str(origin.parents[is_package]) for origin, is_package in origins))


def launch_ahead() -> None:
    """For the next engine. If none takes it, it ends once it has loaded the guest and this process is gone."""
    with suppress(OSError):
        _ahead.append(launch())


def launch() -> Launched:
    if _ahead:
        return _ahead.pop()
    control, theirs = map(withhold, socket.socketpair())
    control.setblocking(False)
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
