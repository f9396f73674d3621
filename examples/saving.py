"""Saving the files that a script hands over, for the loops beside this file."""

import base64
from pathlib import Path
from tempfile import mkdtemp

from toolweave import RunResult


def save_files(result: RunResult) -> None:
    """Save a run's files in a new folder, since the script chose their names."""
    if files := [item for item in result.output if item.type == "file"]:
        folder = Path(mkdtemp(prefix="toolweave-"))
        for file in files:
            path = folder / str(file.name)
            path.write_bytes(base64.b64decode(file.data or ""))
            print("Saved", path)
