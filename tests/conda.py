"""Programs from conda-forge, installed into the Python environment on first use."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from slow_tests import report_missing
from toolweave_system.files import locked_folder


@contextmanager
def install_lock(name):
    """Let one process at a time look for `name` and install it, since tests run in parallel."""
    (folder := Path(sys.prefix) / "locks" / name).mkdir(parents=True, exist_ok=True)
    with locked_folder(folder):
        yield


def folder_of(name):
    return Path(sys.prefix) / name / "bin"


def program(name, package):
    """The path of the program `name`, which `package` holds."""
    with install_lock(name):
        return shutil.which(name, path=folder_of(name)) or shutil.which(name) or install(name, package)


def install(name, package):
    if not shutil.which("micromamba"):
        report_missing(f"{package}, or micromamba to install it")
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", folder_of(name).parent, "-c", "conda-forge", package], check=True
    )
    return str(folder_of(name) / name)
