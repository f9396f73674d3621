import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cli.terminal import run_in_terminal

pytestmark = pytest.mark.slow

GRANT = ("--tools", "tools.py", "--policy", "policy.toml")
KEPT = (*GRANT, "--session", "s.jsonl")
THREE = "await Promise.allSettled([1, 2, 3].map(order => tools.refund({order, amount: 200})))"


@pytest.fixture(autouse=True)
def paid(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "examples" / "refunds", tmp_path, dirs_exist_ok=True)
    (log := tmp_path / "refunds.log").touch()
    return lambda: sorted(int(line.split()[0]) for line in log.read_text().splitlines())


def pause(cli):
    paused = cli("run", "-e", THREE, *KEPT, "--json")
    assert paused.returncode == 3
    return json.loads(paused.stdout)["run_id"]


def test_separate_processes_approve_deny_and_approve(cli, paid):
    run = pause(cli)
    steps = [("--approve", 1, 3), ("--approve", 1, 3), ("--deny", 2, 3), ("--approve", 3, 0), ("--approve", 3, 0)]
    for option, number, status in steps:
        assert cli("resume", run, *KEPT, option, f"{run}/{number}", "--reason", "checked").returncode == status
    assert paid() == [1, 3]
    shown = cli("session", "show", "s.jsonl", run).stdout
    assert (shown.count("[ask: large refunds]"), shown.count(": checked\n") >= 3, f"{run}/2: deny by " in shown) == (
        3,
        True,
        True,
    )
    assert cli("session", "verify", "s.jsonl").returncode == 0


def test_an_approved_write_that_is_killed_is_uncertain_and_not_approved_again(cli, paid, tmp_path):
    run, tools = pause(cli), (tmp_path / "tools.py").read_text()
    (tmp_path / "dying.py").write_text(tools.replace('return "paid"', "import os; os.kill(os.getpid(), 9)"))
    assert cli("resume", run, "--tools", "dying.py", "--session", "s.jsonl", "--approve", f"{run}/1").returncode == -9
    assert (cli("resume", run, *KEPT, "--approve", f"{run}/1").returncode, paid()) == (3, [1])
    again = json.loads(cli("resume", run, *KEPT, "--approve", "all", "--json").stdout)
    assert ([call["reason"] for call in again["pending"]], paid()) == (["uncertain"], [1, 2, 3])
    assert cli("resume", run, *KEPT, "--resolve", f'{run}/1="paid"').returncode == 0
    assert paid() == [1, 2, 3]


def test_the_terminal_shows_whole_arguments_and_takes_decisions(tmp_path, paid):
    done = run_in_terminal("run", "-e", THREE, *KEPT, typed=b"maybe\ne\ny\nn\nl\n", cwd=tmp_path)
    assert (done.returncode, paid()) == (3, [1])
    assert done.stderr.count(b'"amount": 200') == 3


def test_with_no_terminal_and_no_session_an_ask_denies(cli, paid):
    assert "with --session" in cli("run", "refund.js", *GRANT, "--principal", "{}").stdout
    assert paid() == [1]


def test_a_dry_run(cli, paid):
    done = cli("run", "refund.js", *GRANT, "--dry-run", "--strict")
    assert (done.returncode, paid()) == (0, [])
    assert '- refund {"order":2,"amount":150}: ask (large refunds)' in done.stdout


def test_check_reads_the_code_and_runs_none_of_it(cli, paid):
    code = """// tools.comment()
        await tools.refund({order: 1, amount: "tools.text()"});
        const local = tools => tools.shadowed();
        const later = () => `${tools["Complaints"]()}`;
        tools[name]();
        while (true) tools.refnd();"""
    done = cli("check", "-e", code, *GRANT, "--json")
    found = json.loads(done.stdout)
    assert [(tool["name"], tool["lines"]) for tool in found["tools"]] == [
        ("refund", [2]),
        ("complaints", [4]),
        ("refnd", [6]),
    ]
    assert (done.returncode, found["computed"], paid()) == (1, [5], [])
    told = cli("check", "refund.js", *GRANT)
    assert (told.returncode, "ask when args.amount > 100 (large refunds)" in told.stdout) == (0, True)
    broken = cli("check", "-e", "1;\nconst = 2")
    assert (broken.returncode, "SyntaxError" in broken.stdout, "codemode.js:2" in broken.stdout) == (1, True, True)


def test_check_fails_on_arguments_that_cannot_be_valid(cli, paid):
    code = 'const id = 1;\nawait tools.refund({order: id, amount: "ten"})'
    done, told = cli("check", "-e", code, *GRANT, "--json"), cli("check", "-e", code, *GRANT)
    [call] = json.loads(done.stdout)["invalid"]
    assert (done.returncode, told.returncode, call["tool"], call["line"], paid()) == (1, 1, "refund", 2, [])
    assert call["message"].startswith("Invalid arguments for refund: amount: ")
    assert f"Line 2: {call['message']}\n" in told.stdout


def test_file_tools_reach_nothing_that_governs_them(cli, tmp_path):
    (tmp_path / "policy.toml").write_text('default = "allow"')
    (tmp_path / "mcp.json").write_text("{}")
    code = """
        const paths = ["policy.toml", "tools.py", "mcp.json", "s.jsonl", "s.jsonl.runs/a.jsonl", ".toolweave/mcp.json"];
        const attempts = paths.flatMap(path => [tools.read({path}), tools.write({path, content: ""})]);
        return (await Promise.allSettled(attempts)).filter(one => /protected/.test(one.reason)).length;
    """
    assert cli("run", "-e", code, *KEPT, "--mcp", "mcp.json", "--workspace", ".").stdout == "12\n"


def as_printed(advice, cwd):
    [command] = [line for line in advice.splitlines() if re.search(r"toolweave (resume|apply) ", line)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(command, shell=True, cwd=cwd, env=os.environ | {"PATH": path}, input=b"", capture_output=True)


@pytest.mark.parametrize(("policy", "expected"), [(None, [1, 2, 3]), ('default = "deny"', [])])
def test_what_pending_prints_works_under_the_policy_as_it_is_now(cli, paid, tmp_path, policy, expected):
    pause(cli)
    if policy:
        (tmp_path / "policy.toml").write_text(policy)
    listing = [sys.executable, "-m", "toolweave", "session", "pending", tmp_path.name]
    advice = subprocess.run(listing, cwd=tmp_path.parent, capture_output=True, text=True).stdout
    assert f"--policy {tmp_path / 'policy.toml'}" in advice
    assert (as_printed(advice, tmp_path.parent).returncode, paid()) == (0, expected)


def test_a_resume_that_forgets_the_policy_is_under_its_file_all_the_same(cli, paid, tmp_path):
    run = pause(cli)
    (tmp_path / "policy.toml").write_text('default = "deny"')
    assert cli("resume", run, "--tools", "tools.py", "--session", "s.jsonl", "--approve", "all").returncode == 0
    assert paid() == []


def test_the_requester_is_not_asked_and_the_operator_applies_a_plan_once(cli, paid, tmp_path):
    (tmp_path / "policy.toml").write_text('[[rule]]\ntools = "refund"\naction = "ask"\nreviewers = "false"')
    asked = run_in_terminal("run", "-e", THREE, *KEPT, "--principal", '{"user": "ann"}', typed=b"y\n", cwd=tmp_path)
    assert (asked.returncode, b"Approve" in asked.stderr, paid()) == (3, False, [])
    advice = cli("run", "-e", THREE, *KEPT, "--dry-run", "--input", "why=late").stderr
    assert [as_printed(advice, tmp_path).returncode for _ in range(2)] == [0, 0] and paid() == [1, 2, 3]
    [applied] = (tmp_path / "s.jsonl.runs").glob("applied-*")
    shown = cli("session", "show", "s.jsonl", applied.stem).stdout
    assert 'Principal: {"user":"ann"}\nInputs: {"why":"late"}' in shown and shown.count(": the plan of run ") == 3


def test_the_terminal_shows_evidence_and_can_make_a_value_known(tmp_path, paid):
    rule = 'tools = "refund"\nwhen = \'!known(args.order, "user")\'\naction = "ask"\nreason = "Whose order?"'
    (tmp_path / "policy.toml").write_text(f"[[rule]]\n{rule}")
    code = (
        "const [{order}] = await tools.complaints({}); for (const amount of [1, 2]) await tools.refund({order, amount})"
    )
    done = run_in_terminal("run", "-e", code, *KEPT, typed=b"k\n", cwd=tmp_path)
    assert (done.returncode, paid()) == (0, [1, 1])
    for expected in ("of session ", code, "Reason: Whose order?", "order 1 is not known: in the result of complaints"):
        assert expected.encode() in done.stderr


def test_policy_test_lists_the_verdicts_that_change_and_executes_nothing(cli, paid, tmp_path):
    small = "await tools.complaints({}); for (const order of [1, 7]) await tools.refund({order, amount: 60})"
    for name in ("a", "b"):
        cli("run", "-e", small, *GRANT, "--session", f"all/{name}.jsonl", "--principal", '{"user": "ann"}')
    cli("run", "-e", THREE, *GRANT, "--session", "all/c.jsonl")

    def changes(policy):
        (tmp_path / "new.toml").write_text(policy)
        report = json.loads(cli("policy", "test", "new.toml", "all", "--json").stdout)
        return [
            (Path(one["session"]).stem, one["call"]["arguments"]["order"], one["verdict"]) for one in report["changes"]
        ]

    asking = '[[rule]]\ntools = "refund"\nwhen = "args.amount > 100"\naction = "ask"\n[[rule]]\ntools = "refund"\n'
    trust = '[[trust]]\nname = "late"\ntools = "complaints"\nvalues = "result.map(o, o.order)"\n'
    assert changes((tmp_path / "policy.toml").read_text()) == []
    assert changes(f'{asking}max_calls = 3\nper = "principal"\naction = "allow"') == [("b", 7, "deny")]
    assert len(changes(f'{asking}after = "complaints"\naction = "ask"')) == 4
    unknown = f'{trust}{asking}when = \'!known(args.order, "late")\'\naction = "deny"'
    assert changes(unknown) == [("a", 7, "deny"), ("b", 7, "deny")]
    assert "Calls: 9. Changed: 2, allow -> deny: 2." in cli("policy", "test", "new.toml", "all").stdout
    assert paid() == [1, 1, 7, 7]
