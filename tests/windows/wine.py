"""Real Windows Python, with the Windows wheels of our dependencies, under Wine. It runs this checkout's source."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

from conda import install_lock
from slow_tests import report_missing

ROOT = Path(__file__).resolve().parents[2]
_HOME = Path(sys.prefix) / "windows"
_PYTHON = _HOME / "python"
_PACKAGES = _PYTHON / "Lib" / "site-packages"
_FOR_TESTS = ("fastapi", "pillow", "psutil", "pydantic-ai-slim", "pytest", "pytest-timeout", "pytest-xdist")
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    """Runs Windows Python. The user's own folders are in `folder`, which is also where commands run."""

    python = windows_path(_PYTHON / "python.exe")

    def __init__(self, folder):
        self.folder = folder
        self.env = _environment() | {"WIN_PD_OVERRIDE_LOCAL_APPDATA": windows_path(folder / "local")}

    def command(self, *arguments):
        return ["wine", self.python, *map(str, arguments)]

    def start(self, *arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            self.command(*arguments), **{"cwd": self.folder, "env": self.env, "encoding": "utf-8"} | pipes | options
        )

    def run(self, *arguments, **options):
        with self.start(*arguments, **options) as process:
            try:
                output, errors = process.communicate("")
            finally:
                process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)

    def cli(self, *arguments):
        return self.run("-m", "toolweave", *arguments)


@contextmanager
def booted():
    """Keep Wine's own processes running. Those that a command started would hold its pipes open."""
    if not (shutil.which("wine") and shutil.which("micromamba")):
        report_missing("Wine and micromamba")
    with install_lock("windows"):
        _install()
        # The first command makes Wine's folder, which two at once would spoil.
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=_environment(), check=True, **_QUIET)
    with subprocess.Popen(["wine", "cmd"], env=_environment(), stdin=subprocess.PIPE, **_QUIET):
        subprocess.run(["wine", "cmd", "/c", "exit"], env=_environment(), check=True, **_QUIET)
        yield


def _environment():
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
    return inherited | {"WINEPREFIX": str(_HOME / "prefix"), "WINEDEBUG": "-all", "LANG": "C.UTF-8", "LC_ALL": ""}


def _install():
    def run(*command):
        subprocess.run(command, check=True, cwd=ROOT)

    wanted = (ROOT / "pyproject.toml").read_text() + (ROOT / "constraints.txt").read_text() + str(_FOR_TESTS)
    if (inputs := _HOME / "inputs").exists() and inputs.read_text() == wanted:
        return
    if not _PYTHON.exists():
        # Python 3.12 needs a function that Wine 8 lacks.
        run("micromamba", "create", "-qy", "--platform", "win-64", "-p", _PYTHON, "-c", "conda-forge", "python=3.11")
    target = ("--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.11", "--target", _PACKAGES)
    packages = ("--only-binary", ":all:", "-c", "constraints.txt", "-r", "pyproject.toml", *_FOR_TESTS)
    run(sys.executable, "-m", "uv", "pip", "install", "-q", *target, *packages)
    library = (Path(__file__).with_name("prng.c"), "-ladvapi32", "-o", _PYTHON / "bcryptprimitives.dll")
    run(sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-shared", *library)
    # As an editable install is.
    folders = [windows_path(path.parent) for path in ROOT.glob("*/toolweave*") if (path / "__init__.py").exists()]
    (_PACKAGES / "toolweave.pth").write_text("\n".join(folders))
    (_PACKAGES / "toolweave-0.dist-info").mkdir(exist_ok=True)
    (_PACKAGES / "toolweave-0.dist-info" / "METADATA").write_text(distribution("toolweave").read_text("METADATA"))
    inputs.write_text(wanted)
