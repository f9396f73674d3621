"""`toolweave agent`, in processes of its own."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from agent.scripted import calls, fails, says, sent
from agent.test_images import encoded, noise
from cli.conftest import cli as cli
from ports import wait_until

FIX = """
const test = () => tools.bash({command: `${python} -B -m pytest -q -p no:cacheprovider`});
const before = await test();
await tools.edit({path: "mean.py", edits: [{oldText: "len(numbers) + 1", newText: "len(numbers)"}]});
return [before.exit_code, (await test()).exit_code];"""
TOOLS = """
import os, time
from pathlib import Path
from toolweave import tool

@tool
def append(text: str) -> None:
    with open("ledger", "a") as ledger:
        print(text, file=ledger)
    while text == "slow" and Path("hold").exists():
        time.sleep(0.02)

@tool(read_only=True)
def wait() -> None:
    Path("waiting").touch()
    while Path("hold").exists():
        time.sleep(0.02)
"""
COMMAND = [sys.executable, "-m", "toolweave", "agent", "--tools", "tools.py"]


@pytest.fixture
def ledger(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "hold").touch()
    (file := tmp_path / "ledger").touch()
    return lambda: file.read_text().split()


@pytest.mark.slow
def test_it_fixes_a_failing_test_in_one_call(cli, service, tmp_path):
    (tmp_path / "mean.py").write_text("def mean(numbers):\n    return sum(numbers) / (len(numbers) + 1)\n")
    (tmp_path / "test_mean.py").write_text("from mean import mean\n\ndef test_it():\n    assert mean([1, 3]) == 2\n")
    (tmp_path / "AGENTS.md").write_bytes(b"\xef\xbb\xbfRun the tests first.\r\nThen fix.\r\n")
    for command in ("init -q", "add ."):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    service.will_answer(calls(f"const python = {json.dumps(sys.executable)};{FIX}"), says("Fixed \x1b[2J it."))

    done = cli("agent", "Fix the test", "--workspace", ".", "--shell")
    assert (done.returncode, done.stdout) == (0, "Fixed \\u001b[2J it.\n"), done.stderr
    assert sent(service)[-1] == ("tool", "Script completed\n[1,0]")
    assert "| const before = await test();" in done.stderr and "  ok edit" in done.stderr
    assert subprocess.check_output(["git", "diff", "--name-only"], cwd=tmp_path) == b"mean.py\n"
    assert "AGENTS.md\nRun the tests first.\nThen fix." in service.seen[0].body["messages"][0]["content"]


@pytest.mark.parametrize(
    ("middle", "written", "told"),
    [
        ("tools.wait()", ["first", "last"], "Script completed"),
        ('tools.append({text: "slow"})', ["first", "slow"], "may or may not have happened"),
    ],
)
@pytest.mark.slow
def test_after_a_kill_mid_tool_no_write_repeats(cli, service, ledger, tmp_path, middle, written, told):
    script = f'await tools.append({{text: "first"}}); await {middle}; await tools.append({{text: "last"}})'
    service.will_answer(calls(script), says("Done"))
    with subprocess.Popen([*COMMAND, "Go", "--model", "llama.cpp:chosen"], cwd=tmp_path) as process:
        wait_until(lambda: (tmp_path / "waiting").exists() or "slow" in ledger())
        process.kill()
    (tmp_path / "hold").unlink()
    done = cli("agent", "--continue", "--tools", "tools.py")
    assert (done.returncode, done.stdout, ledger()) == (0, "Done\n", written), done.stderr
    assert told in sent(service)[-1][1] and service.seen[-1].body["model"] == "chosen"


def test_the_json_stream(cli, service):
    service.will_answer(calls("return tools.nothing()"), says("Done"))
    done = cli("agent", "--json", "--session", "s.jsonl", stdin="From a pipe\n")
    events = [json.loads(line) for line in done.stdout.splitlines()]
    turns = ["request", "message", "call", "call", "message", "request", "text", "text", "message"]
    assert [event["type"] for event in events] == ["session", "message", *turns, "settled"]
    assert (events[1]["message"]["content"], events[-1]["text"], done.stderr) == ("From a pipe", "Done", "")
    assert cli("session", "verify", "s.jsonl").returncode == 0


@pytest.mark.slow
def test_continuing_takes_a_piped_prompt_and_keeps_the_window(cli, service):
    service.will_answer(says("Done", tokens=100_000))
    cli("agent", "x" * 80_000, "--context-window", "200000")
    assert "No reply is due" in cli("agent", "--continue").stderr
    cli("agent", "--continue", stdin="Piped")
    assert (len(service.seen), sent(service)[1:]) == (2, [("assistant", "Done"), ("user", "Piped")])


@pytest.mark.slow
def test_a_conversation_on_a_terminal(service, ledger, tmp_path):
    (tmp_path / "policy.toml").write_text('[[rule]]\ntools = "append"\naction = "ask"')
    asked = calls('await tools.append({text: "a"}); await tools.wait()')
    service.will_answer(asked, says("One"), says("Two"), calls("await tools.wait()"))
    keyboard, terminal = pty.openpty()
    screen, command = bytearray(), [*COMMAND, "--policy", "policy.toml", "--session", "s.jsonl"]

    def type_after(shown, text):
        while shown.encode() not in screen:
            screen.extend(os.read(keyboard, 1 << 16))
        del screen[: screen.index(shown.encode()) + len(shown)]
        os.write(keyboard, text.encode())

    with subprocess.Popen(command, cwd=tmp_path, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        try:
            type_after("> ", "Go\n")
            type_after("Approve?", "y\n")
            for count, line in enumerate(["/later Then this\n", "Steered\n"], 1):
                wait_until((tmp_path / "waiting").exists)
                type_after("", line)
                wait_until(lambda: (tmp_path / "s.jsonl").read_text().count("toolweave-queued") == count)  # noqa: B023
            (tmp_path / "waiting").unlink()
            (tmp_path / "hold").unlink()
            type_after("Two", "")
            (tmp_path / "hold").touch()
            type_after("> ", "Again\n")
            wait_until((tmp_path / "waiting").exists)
            process.send_signal(signal.SIGINT)
            type_after("aborted", "\x04")
            assert process.wait(30) == 0
        finally:
            process.kill()
    assert (ledger(), [text for _, text in sent(service)[3:]]) == (
        ["a"],
        ["Steered", "One", "Then this", "Two", "Again"],
    )


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["Go"], 1, "refused the key"),
        (["Go", "--model", "anthropic:claude-sonnet-5-5"], 2, "ANTHROPIC_API_KEY"),
        (["Go", "--model", "nonsense"], 2, "Unknown model"),
        (["Go", "--models", "typesafe"], 2, "TYPESAFE_API_KEY"),
        (["--continue"], 2, "none to continue"),
        ([], 2, "prompt is empty"),
    ],
)
@pytest.mark.slow
def test_what_goes_wrong_is_named(cli, service, arguments, status, cause):
    service.will_answer(fails(401, "Bad key"))
    done = cli("agent", *arguments)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (status, True, False), done.stderr


@pytest.mark.slow
def test_agents_files_come_from_the_repository_alone(cli, service, tmp_path):
    for folder in ("", "repository", "repository/part"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "AGENTS.md").write_text(f"Rules of <{folder}>")
    (tmp_path / "repository" / ".git").mkdir()
    service.will_answer(says("Done"))
    cli("agent", "Go", "--workspace", "repository/part")
    prompt = service.seen[0].body["messages"][0]["content"]
    assert prompt.index("<repository>") < prompt.index("<repository/part>") and "<>" not in prompt

    (file := tmp_path / "repository" / "AGENTS.md").write_text("Rules", encoding="utf-16")
    assert "Save it as UTF-8" in cli("agent", "Go", "--workspace", "repository").stderr
    file.unlink()
    file.symlink_to(tmp_path / "AGENTS.md")
    assert "leads out of" in cli("agent", "Go", "--workspace", "repository").stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--hide-keys"]])
def test_an_option_keeps_the_providers_key_from_bash(cli, service, monkeypatch, options):
    monkeypatch.setenv("MY_HEADER", "Bearer sk-very-secret")
    monkeypatch.setenv("MY_SETTING", "kept")
    command = "{ env; cat /proc/$PPID/environ; } | tr '\\\\0' '\\\\n' | grep -e very-secret -e MY_SETTING"
    service.will_answer(calls(f'return (await tools.bash({{command: "{command}"}})).output'), says("Done"))
    assert cli("agent", "Go", "--workspace", ".", "--shell", *options).returncode == 0
    printed = sent(service)[-1][1]
    assert (printed.count("sk-very-secret"), printed.count("MY_SETTING=kept")) == (0 if options else 4, 2)
    assert service.seen[-1].headers["Authorization"] == "Bearer sk-very-secret"


@pytest.mark.slow
def test_the_printed_command_goes_on_with_a_subagent_that_waits(cli, service, ledger, tmp_path):
    (tmp_path / "policy.toml").write_text('[[rule]]\ntools = "append"\naction = "ask"')
    delegate = calls('return tools.subagent({task: "Append", tools: ["append"]})')
    service.will_answer(delegate, calls('await tools.append({text: "a"})'), says("Appended"), says("Done"))
    options = ["--tools", "tools.py", "--policy", "policy.toml", "--subagents"]
    paused = cli("agent", "Go", *options)
    (command,) = [line.split()[1:] for line in paused.stderr.split("\n") if line.startswith("  toolweave resume")]
    assert (paused.returncode, ledger()) == (3, [])
    assert (cli(*command).stdout, ledger()) == ("Appended\n", ["a"])
    assert ".runs/subagent." in cli("session", "show", command[3], command[1]).stdout
    assert cli("agent", "--continue", *options).stdout == "Done\n"
    (own,) = re.findall(r"works in (\S+)", paused.stderr)
    assert "Name its parent" in cli("diagnose", "--session", own, "--export", "--include-session").stdout


@pytest.mark.slow
def test_the_session_remembers_that_its_model_sees_no_images(cli, service):
    service.will_answer(calls(f'image("data:image/png;base64,{encoded(noise(2, 2))}")'), says("Done"))
    cli("agent", "Go", "--no-images")
    cli("agent", "Again", "--continue")
    assert len(service.seen) == 3 and "image_url" not in str(service.seen)
    cli("agent", "Again", "--continue", "--images")
    assert "image_url" in str(service.seen[-1])


@pytest.mark.slow
def test_a_dry_run_shows_a_person_what_its_subagent_planned(cli, service, ledger):
    service.will_answer(calls('await tools.append({text: "a"})'), says("Appended"))
    code = 'await tools.subagent({task: "Append", tools: ["append"]})'
    done = cli("run", "--tools", "tools.py", "--subagents", "--dry-run", "-e", code)
    assert 'By a subagent, planned: append {"text":"a"}' in done.stderr and not ledger()
