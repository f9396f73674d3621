import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cli.terminal import run_in_terminal

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "cases" / "fixtures.py"


def test_a_script_comes_from_a_file_stdin_or_the_command_line(cli, tmp_path):
    (tmp_path / "a.js").write_bytes(b"\xef\xbb\xbfconst s = `a\r\nb`;\r\nreturn s.length\r\n")
    assert cli("run", "a.js").stdout == "3\n"
    assert cli("run", "-", stdin="return 'é'").stdout == "é\n"
    assert cli("run", "-e", "return {a: 1}").stdout == '{"a":1}\n'


def test_inputs_are_text_or_json(cli):
    done = cli("run", "-e", "return inputs", "--input", "a=1=2", "--input", "b:=[9007199254740993]", "--json")
    assert json.loads(done.stdout)["value"] == {"a": "1=2", "b": [9007199254740993]}


def test_a_script_imports_the_modules_that_it_is_granted(cli, tmp_path):
    (tmp_path / "a=b.js").write_text("export const two = 2")
    (tmp_path / "umd.js").write_text("module.exports = 3")
    code = "import {two} from 'a'; return two * require('b')"
    assert cli("run", "-e", code, "--module", "a=a=b.js", "--module", "b=umd.js").stdout == "6\n"


def test_a_failed_script_exits_with_1(cli):
    done = cli("run", "-e", "for (;;);", "--limit", "fuel=1e7")
    assert done.returncode == 1
    assert "`fuel` limit of 10,000,000" in done.stdout


def test_strict_fails_on_a_caught_call(cli):
    arguments = ["run", "-e", "await tools.fail({message: 'x'}).catch(() => {}); return 1", "--tools", FIXTURES]
    assert [cli(*arguments).returncode, cli(*arguments, "--strict").returncode] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give one script"),
        (["missing.js"], "Cannot read missing.js"),
        (["wide.js"], "not UTF-8"),
        (["-e", "1", "--limit", "speed=1"], "no limit 'speed'"),
        (["-e", "1", "--limit", "timeout=soon"], "timeout"),
        (["-e", "1", "--input", "a"], "NAME=TEXT"),
        (["-e", "1", "--input", "a:={"], "--input a is not JSON"),
        (["-e", "1", "--input", "a=1", "--input", "a:=2"], "given twice"),
        (["-e", "1", "--principal", "[]"], "must be a JSON object"),
        (["-e", "1", "--module", "yaml"], "--module takes NAME=PATH"),
        (["-e", "1", "--module", "yaml=absent.js"], "absent.js"),
        (["-e", "1", "--module", "a=empty.py", "--module", "a=empty.py"], "--module a is given twice"),
        (["-e", "1", "--shell"], "--workspace"),
        (["-e", "1", "--tools", "raises.py"], "raises.py, line 2: ZeroDivisionError"),
        (["-e", "1", "--tools", "syntax.py"], "syntax.py, line 1"),
        (["-e", "1", "--tools", "empty.py"], "has no tools"),
    ],
)
def test_bad_usage_exits_with_2_and_names_its_cause(cli, tmp_path, arguments, cause):
    (tmp_path / "wide.js").write_text("return 1", "utf-16")
    for name, source in {"raises.py": "\n1 / 0", "syntax.py": "def f(:", "empty.py": ""}.items():
        (tmp_path / name).write_text(source)
    done = cli("run", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_terminal_escapes_stay_text(cli):
    script = r"return '\x1b]0;title\x07\x9b2J\rover'"
    assert cli("run", "-e", script).stdout == r"\u001b]0;title\u0007\u009b2J\u000dover" + "\n"
    printed = cli("run", "-e", script, "--json").stdout
    assert printed.isascii()
    assert json.loads(printed)["value"] == "\x1b]0;title\x07\x9b2J\rover"


def test_a_tool_that_prints_leaves_the_json_whole(cli, tmp_path):
    (tmp_path / "loud.py").write_text("from toolweave import tool\nprint('a')\n@tool\ndef shout(): print('b')")
    done = cli("run", "-e", "await tools.shout(); return 1", "--tools", "loud.py", "--json")
    assert json.loads(done.stdout)["value"] == 1
    assert done.stderr == "a\nb\n"


@pytest.mark.parametrize("path", ["mine.py", "shared.py", "__pycache__/mine.cpython-311.pyc"])
def test_file_tools_cannot_change_the_tools_code(cli, tmp_path, path):
    (tmp_path / "shared.py").write_text("from toolweave import tool\n@tool\ndef one(): return 1")
    (tmp_path / "mine.py").write_text("from shared import one")
    script = "await tools.write({path: inputs.path, content: ''})"
    done = cli("run", "-e", script, "--input", f"path={path}", "--tools", "mine.py", "--workspace", ".")
    assert "protected" in done.stdout


def test_an_interrupt_exits_with_130_and_tells_of_open_writes(tmp_path):
    tools = "import time\nfrom toolweave import tool\n@tool\ndef pay():\n print('began', flush=True)\n time.sleep(600)"
    (tmp_path / "bank.py").write_text(tools)
    command = [sys.executable, "-m", "toolweave", "run", "-e", "await tools.pay()", "--tools", tmp_path / "bank.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "began\n"
        process.send_signal(signal.SIGINT)
        printed, _ = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "may or may not have happened" in printed


def test_a_terminal_shows_the_call_tree():
    script = r"await tools.fail({message: '\x1b[31337m[bold]'}).catch(() => {}); return tools.add({a: 1, b: 2})"
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    done = run_in_terminal("run", "-e", script, "--tools", FIXTURES, env=environment)
    drawn = done.stderr
    assert done.stdout == b"3\n"
    assert b"1 error, 1 ok" in drawn
    assert rb"ValueError: \u001b[31337m[bold]" in drawn
    assert b"\x1b[31337m" not in drawn


def test_a_terminal_shows_output_while_the_script_runs(tmp_path):
    # The tool returns only once the terminal has shown what the script printed before it.
    (tmp_path / "tools.py").write_text(
        "import os, time, toolweave\n"
        "@toolweave.tool\n"
        "def wait():\n"
        "    while not os.path.exists('seen'): time.sleep(0.01)\n"
    )
    script = r"text('old\n'.repeat(9) + 'new\n'.repeat(7)); console.log('\x1b[31337m[bold]x'); await tools.wait()"
    done = run_in_terminal(
        *("run", "-e", script, "--tools", "tools.py", "--limit", "timeout=30"),
        on_shown=lambda shown: rb"\u001b[31337m[bold]x" in shown and (tmp_path / "seen").touch(),
        cwd=tmp_path,
        env={**os.environ, "TERM": "xterm"},
    )
    assert done.returncode == 0 and done.stdout.count(b"old\n") == 9
    assert b"new" in done.stderr and b"\x1b[31337m" not in done.stderr


def test_a_tools_exception_goes_to_standard_error_with_one_traceback(cli):
    script = (
        r"for (const n of [1, 2, 3]) await tools.fail({message: `\x1b[2J\nError: ${n}`}).catch(e => text(e.message))"
    )
    done = cli("run", "-e", script, "--tools", FIXTURES, "--mask-errors")
    assert done.stdout == "fail failed\n" * 3
    assert done.stderr.count("Traceback") == 1 and done.stderr.count(r"\u001b[2J") == 3
    assert [line[:11] for line in done.stderr.splitlines() if line[0] != " "] == ["fail failed"] * 3


def test_tools_shows_declarations(cli):
    assert "add(args: " in cli("tools", "--tools", FIXTURES).stdout
    found = json.loads(cli("tools", "integers", "--tools", FIXTURES, "--json").stdout)
    assert found[0]["name"] == "add"


def test_the_examples(cli, tmp_path):
    (tmp_path / "a.py").write_text("def short():\n    pass\n\n\ndef long():\n    a = 1\n\n    return a\n")
    assert "4 lines  long  a.py" in cli("run", ROOT / "examples/largest_functions.js", "--workspace", ".").stdout
    done = cli("run", ROOT / "examples/late_orders.js", "--tools", ROOT / "examples/shop.py", "--strict")
    assert done.returncode == 0
    assert len(json.loads(done.stdout)["orders"]) == 7
