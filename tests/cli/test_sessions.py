import json
import os
import shutil
from pathlib import Path

import pytest

from durable import bank

TOOLS = """
import os, signal
from pathlib import Path
from toolweave import Context, tool

@tool
def pay(to: str, ctx: Context) -> object:
    with open("marks", "a") as file:
        file.write(to + "\\n")
    if to == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return ctx.principal
"""
GRANT = ("--tools", "tools.py", "--session", "s.jsonl")

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def tools_file(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)


@pytest.fixture
def crashed(cli):
    code = 'await tools.pay({to: "a"}); return [await tools.pay({to: "crash"}), await tools.pay({to: "b"})]'
    assert cli("run", "-e", code, *GRANT, "--principal", '{"user": "ann"}').returncode == -9
    return json.loads(cli("session", "pending", "s.jsonl", "--json").stdout)[0]["run_id"]


def test_a_crash_is_found_decided_and_replayed(cli, crashed, tmp_path):
    assert f'{crashed}/2  uncertain  pay {{"to":"crash"}}' in cli("session", "pending", "s.jsonl").stdout
    paused = cli("resume", crashed, *GRANT)
    assert (paused.returncode, f"toolweave resume {crashed} --session s.jsonl" in paused.stderr) == (3, True)
    assert "not granted now: pay" in cli("resume", crashed, "--session", "s.jsonl", "--deny", f"{crashed}/2").stderr
    done = cli("resume", crashed, *GRANT, "--resolve", f'{crashed}/2="a=b"', "--strict")
    assert (done.returncode, done.stdout) == (0, '["a=b",{"user":"ann"}]\n')
    assert cli("replay", crashed, "--session", "s.jsonl").stdout == done.stdout
    assert bank.marks(tmp_path) == ["a", "crash", "b"]
    shown = cli("session", "show", "s.jsonl", crashed).stdout
    assert '1  await tools.pay({to: "a"})' in shown
    assert f'{crashed}/3 ok pay {{"to":"b"}}' in shown


def test_unfinished_runs_hold_up_a_delete_until_cancelled(cli, crashed, tmp_path):
    assert crashed in cli("session", "delete", "s.jsonl").stderr
    assert cli("cancel", crashed, "--session", "s.jsonl").returncode == 0
    assert cli("session", "delete", "s.jsonl").returncode == 0
    assert list(tmp_path.glob("s.jsonl*")) == []


def test_a_limit_is_raised_and_a_failure_reused(cli, tmp_path):
    code = 'for (const to of "abc") await tools.pay({to});'
    run = json.loads(cli("run", "-e", code + "throw 1", *GRANT, "--limit", "calls=1", "--json").stdout)["run_id"]
    assert cli("resume", run, *GRANT, "--limit", "calls=5").returncode == 1
    assert cli("run", "-e", code, *GRANT, "--reuse", run, "--strict").returncode == 0
    assert bank.marks(tmp_path) == list("abc")


def test_branches_are_drawn_and_forked(cli):
    cli("run", "-e", 'store("n", 1)', "--session", "chats#one")
    middle = json.loads(cli("session", "show", "chats#one", "--json").stdout)[-1]["id"]
    cli("run", "-e", 'store("\\x1b[2J\\n", 2)', "--session", "chats/one.jsonl")
    cli("run", "-e", 'store("n", undefined)', "--session", "chats#one", "--at", middle)
    lines = cli("session", "show", "chats#one").stdout.splitlines()
    assert [line[:3] for line in lines[3:]] == ["├─ ", "│  ", "└─ ", "   "]
    assert lines[3].endswith("store +\\u001b[2J\\u000a")
    assert lines[-1].endswith("completed, calls: 0 ← leaf")
    assert cli("session", "fork", "chats#one", "chats#two", "--at", middle).returncode == 0
    assert cli("run", "-e", 'return load("n")', "--session", "chats#two").stdout == "1\n"


def test_verify_exits_with_1_on_a_fault(cli, tmp_path):
    cli("run", "-e", 'await tools.pay({to: "ann"})', *GRANT)
    assert cli("session", "verify", "s.jsonl").returncode == 0
    (journal,) = (tmp_path / "s.jsonl.runs").iterdir()
    journal.write_text(journal.read_text().replace('{"to":"ann"}', '{"to":"bob"}'))
    checked = cli("session", "verify", "s.jsonl")
    assert (checked.returncode, "is damaged: line 3" in checked.stdout) == (1, True)


def test_list_reads_a_file_again_only_when_it_has_changed(cli, tmp_path):
    def listed():
        return {one["file"]: one for one in json.loads(cli("session", "list", "--json").stdout)}

    path = tmp_path / "pi.jsonl"
    shutil.copyfile(Path(__file__).parent.parent / "formats" / "pi-history" / "branches.jsonl", path)
    (tmp_path / "broken.jsonl").write_bytes(path.read_bytes() + b"}{\n")
    (tmp_path / "data.jsonl").write_text('{"a": 1}\n')
    first, status = listed(), path.stat()
    assert (set(first), "is damaged" in first["broken.jsonl"]["error"]) == ({"pi.jsonl", "broken.jsonl"}, True)
    path.write_bytes(path.read_bytes().replace(first["pi.jsonl"]["id"][:8].encode(), b"xxxxxxxx"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert listed() == first
    path.touch()
    assert listed()["pi.jsonl"]["id"].startswith("xxxxxxxx")
    assert "pi.jsonl" in cli("session", "list", tmp_path).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("run", "-e", "1", "--reuse", "r"), "need a --session"),
        (("run", "-e", "1", "--session", "."), "needs an id"),
        (("run", "-e", "1", "--session", "s.jsonl", "--at", "e"), "no session at"),
        (("run", "-e", "1", "--session", "tools.py"), "is not a session"),
        (("resume", "r", "--session", "s.jsonl"), "no session at"),
        (("session", "show", "s.jsonl"), "no session at"),
    ],
)
def test_a_mistake_makes_no_file(cli, tmp_path, arguments, cause):
    done = cli(*arguments)
    assert (done.returncode, cause in done.stderr) == (2, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("tools.py", TOOLS)]
