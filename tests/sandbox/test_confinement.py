"""A worker inherits nothing of the host's."""

import os
import sys
from pathlib import Path

import pytest

from sandbox.processes import workers
from toolweave import Engine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


async def test_workers_have_no_environment_and_no_stray_descriptors(gate, monkeypatch, tmp_path):
    monkeypatch.setenv("SECRET", "1")
    with (tmp_path / "open").open("w") as file:
        os.set_inheritable(file.fileno(), True)
        async with Engine(tools=gate.tools) as engine:
            await gate.hold(engine, 4)
            assert len(workers(engine)) == 4
            for worker in workers(engine):
                assert worker.environ().keys() <= {"LD_LIBRARY_PATH"}
                assert worker.cwd() == "/"
                targets = [str(link.readlink()) for link in Path(f"/proc/{worker.pid}/fd").iterdir()]
                kinds = [target.partition(":")[0] for target in targets if not target.endswith((".cwasm", os.devnull))]
                # The lifeline from the supervisor, and the channel to the host.
                assert sorted(kinds) == ["pipe", "socket"]


async def test_the_working_directory_is_not_imported_from(monkeypatch, tmp_path):
    (tmp_path / "wasmtime.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(tmp_path)
    async with Engine() as engine:
        assert (await engine.run("return 1")).ok
