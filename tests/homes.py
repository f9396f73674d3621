"""A fixture for the tests that start the agent or the stdio gateway, which read skills in the user's home."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def home_without_skills(tmp_path_factory):
    """Hide `~/.agents`. The rest of the home stays, since it has the compiled VM and the settings of npm and pip."""
    with pytest.MonkeyPatch.context() as patch:
        if (Path.home() / ".agents").exists():
            home = tmp_path_factory.mktemp("home")
            # Windows finds its caches by other variables, and may not allow links.
            for path in Path.home().iterdir() if os.name == "posix" else ():
                if path.name != ".agents":
                    (home / path.name).symlink_to(path)
            patch.setenv("HOME" if os.name == "posix" else "USERPROFILE", str(home))
        yield
