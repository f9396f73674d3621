"""What the test's own Python can do inside a real worker, in the place of a script that has got out of wasm."""

import os
import sys
from pathlib import Path

import pytest

from sandbox import escaped
from sandbox.processes import workers
from toolweave import Engine, StartError, UsageError
from toolweave_sandbox.host import launching

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the walls are Linux's")
ALL = ["no_new_privs", "landlock", "rlimits", "seccomp"]


@pytest.fixture
def with_only(monkeypatch):
    def choose(walls):
        folders = f"sys.path += [*sys.argv[3:], {str(Path(__file__).parent)!r}]"
        monkeypatch.setattr(launching, "_PROGRAM", f"import sys; {folders}; import escaped; escaped.main({walls})")

    return choose


@pytest.fixture
def possible(with_only):
    async def run(walls):
        with_only(walls)
        async with Engine() as engine:
            if missing := set(walls) - engine.walls:
                (pytest.fail if os.environ.get("CI") and missing != {"landlock"} else pytest.skip)(f"No {missing} here")
            return set((await engine.run("1")).value)

    return run


async def test_with_no_wall_every_attempt_succeeds(possible):
    assert await possible([]) == escaped._ATTEMPTS.keys()


async def test_behind_all_of_them_none_does(possible):
    assert await possible(ALL) == set()


@pytest.mark.parametrize(
    ("wall", "stopped"),
    [
        ("seccomp", escaped._ATTEMPTS.keys() - {"take 4 GiB"}),
        ("landlock", {"read a file", "list a folder", "run a program"}),
        ("rlimits", {"take 4 GiB"}),
    ],
)
async def test_each_holds_alone(possible, wall, stopped):
    assert not await possible([wall]) & stopped


async def test_the_kernel_shows_them_on_every_thread_of_an_ordinary_worker():
    async with Engine(require_walls=["seccomp", "no_new_privs", "rlimits"]) as engine:
        await engine.run("1")
        [worker] = workers(engine)
        statuses = [file.read_text() for file in Path(f"/proc/{worker.pid}/task").glob("*/status")]
    assert len(statuses) == 2 and all("Seccomp:\t2" in text and "NoNewPrivs:\t1" in text for text in statuses)


async def test_no_new_privs_is_set_with_no_other_wall(with_only):
    with_only(["no_new_privs"])
    async with Engine() as engine:
        await engine.run("1")
        assert "NoNewPrivs:\t1" in Path(f"/proc/{workers(engine)[0].pid}/status").read_text()


async def test_a_host_can_require_them(with_only):
    with_only(["rlimits"])
    async with Engine(require_walls=["rlimits"]) as engine:
        assert engine.walls == {"rlimits"}
    with pytest.raises(StartError, match="no_new_privs, landlock, seccomp"):
        async with Engine(require_walls=True):
            pass
    with pytest.raises(UsageError, match="seccomp"):
        Engine(require_walls=["moat"])
