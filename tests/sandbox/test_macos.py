"""The sandbox's branches for macOS, run against an imitation of it."""

from pathlib import Path

from sandbox.processes import workers
from toolweave import Engine
from toolweave_sandbox.host import launching


async def test_workers_run_within_rlimits_and_hold_none_of_each_others_descriptors(gate, monkeypatch):
    folders = f"sys.path += [*sys.argv[3:], {str(Path(__file__).parent)!r}]"
    monkeypatch.setattr(launching, "_PROGRAM", f"import sys; {folders}; import like_macos; like_macos.main()")
    async with Engine(tools=gate.tools) as engine:
        assert engine.walls == {"rlimits"}
        assert (await engine.run("return 1 + 1")).value == 2
        runs = await gate.hold(engine, 4)
        assert len({worker.num_fds() for worker in workers(engine)}) == 1
        gate.open()
        assert [(await run).value for run in runs] == [0, 1, 2, 3]
