"""Programs from conda-forge, installed into the Python environment on first use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def folder_of(name):
    return Path(sys.prefix) / name / "bin"


def program(name, package):
    """The path of the program `name`, which `package` holds."""
    if found := shutil.which(name, path=folder_of(name)) or shutil.which(name):
        return found
    return install(name, package)


def install(name, package):
    if not shutil.which("micromamba"):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"This test needs {package}, or micromamba to install it")
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", folder_of(name).parent, "-c", "conda-forge", package], check=True
    )
    return str(folder_of(name) / name)
