import json
import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A home with nothing in it. Only the cache is shared, so that the VM is compiled once."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
    monkeypatch.setenv("HOME", str(folder := tmp_path / "home"))
    folder.mkdir()
    for kind in ("CONFIG", "DATA", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(folder / kind.lower()))
    return folder


@pytest.fixture
def diagnose(cli):
    """Run the command, and give its exit code and its checks by name. Of several with one name, the worst counts."""

    def run(*arguments):
        done = cli("diagnose", "--json", *arguments)
        assert done.stderr == ""
        checks = sorted(json.loads(done.stdout)["checks"], key=lambda c: ["ok", "warning", "failed"].index(c["status"]))
        assert all(check["remedy"] for check in checks if check["status"] != "ok")
        return done.returncode, {check["name"]: check for check in checks}

    return run
