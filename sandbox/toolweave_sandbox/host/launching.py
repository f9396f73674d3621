"""Launching the sandbox's first process. This imports little, so that a short-lived host can do it before all else."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from toolweave_system.forking import after_fork
from toolweave_system.interfaces import Launched
from toolweave_system.launching import launch_python
from toolweave_system.paths import user_cache

# The process has no site folders, and is told where the host found its packages, so that both use the same guest.
_PACKAGES = ("toolweave_sandbox", "toolweave_system", "wasmtime", "pyseccomp", "py_landlock")
_PROGRAM = "import sys; sys.path += sys.argv[3:]; from toolweave_sandbox.process.worker import main; main()"

# Those that were started early, and that no engine has taken yet.
_launched_ahead: list[Launched] = []
after_fork(_launched_ahead.clear)


def cache_folder() -> Path:
    """Give the folder that holds the guest, compiled for this machine."""
    return user_cache() / "compiled"


def _package_folders() -> list[str]:
    """List the folders that the process needs on its `sys.path`."""
    folders = []
    for spec in map(find_spec, _PACKAGES):
        if spec and spec.origin:
            folder = Path(spec.origin).parent
            is_package = bool(spec.submodule_search_locations)
            folders.append(str(folder.parent if is_package else folder))
    return list(dict.fromkeys(folders))


def launch_ahead() -> None:
    """Launch a process early, for the next engine.

    If none takes it, it ends once it has loaded the guest and this process is gone.
    """
    with suppress(OSError):
        _launched_ahead.append(launch())


def launch() -> Launched:
    """Launch a supervisor, or on Windows a worker, or give one that was launched early."""
    if _launched_ahead:
        return _launched_ahead.pop()
    return launch_python(_PROGRAM, [str(cache_folder()), *_package_folders()])
