"""Node, and the real programs of package.json, installed on first use."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import conda

FOLDER = Path(__file__).parent
MODULES = FOLDER / "node_modules"


@cache
@conda.install_lock("node")
def node():
    """The path of Node 22 or later, with the packages in place."""
    found = _find_node() or conda.install("node", "nodejs=24")
    wanted, installed = (FOLDER / "package.json").read_text(), MODULES / "installed.json"
    if not (installed.exists() and installed.read_text() == wanted):
        path = f"{Path(found).parent}{os.pathsep}{os.environ['PATH']}"
        command = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--loglevel=error"]
        subprocess.run(command, cwd=FOLDER, env=os.environ | {"PATH": path}, check=True)
        installed.write_text(wanted)
    return found


def _find_node():
    for path in filter(None, (shutil.which("node", path=conda.folder_of("node")), shutil.which("node"))):
        if int(subprocess.check_output([path, "--version"], text=True)[1:].partition(".")[0]) >= 22:
            return path
    return None
