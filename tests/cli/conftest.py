import subprocess
import sys

import pytest


@pytest.fixture
def cli(tmp_path):
    """Run the command in a folder of its own."""

    def run(*arguments, stdin=""):
        command = [sys.executable, "-m", "toolweave", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True, encoding="utf-8")

    return run
