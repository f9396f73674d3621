"""`toolweave script`, and `toolweave run` with a saved script's name or a run's id."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from toolweave._core.recordings import parse_recording

TOOLS = """
from pathlib import Path
from typing import Annotated, TypedDict

from pydantic import Field

from toolweave import tool


class Order(TypedDict):
    id: int
    amount: int


@tool(read_only=True)
def orders(since: str) -> list[Order]:
    Path("executed").touch()
    return [{"id": 2**60, "amount": 20}, {"id": 2, "amount": 30}]


@tool
def refund(order: int, amount: int, why: str = "") -> str:
    with Path("paid").open("a") as file:
        file.write(f"{order}\\n")
    return "paid"


@tool(secret=["token"])
def sign_in(token: str) -> str:
    return f"welcome, {token}"
"""
CODE = """\
// Refund what is late
const since = new Date(Date.now() - inputs.days * 864e5).toISOString(), uuid = () => crypto.randomUUID();
const late = await tools.orders({since});
const paid = await Promise.all(late.map(one => tools.refund({order: one.id, amount: one.amount, why: uuid()})));
if (!late.length) await tools.sign_in({token: "none"});
return {paid, at: Date.now(), last: load("last")};
"""
GRANTS = ["--tools", "tools.py", "--no-mcp"]


@pytest.fixture
def save(cli, tmp_path):
    """Run a script, and save it as `job` with its test."""
    (tmp_path / "tools.py").write_text(TOOLS)

    def run_and_save(code=CODE, *inputs):
        assert (
            cli("run", "-e", "store('last', 7); store('private', 'unrelated')", "--session", "s.jsonl").returncode == 0
        )
        inputs = [word for one in inputs or ["days:=3"] for word in ("--input", one)]
        ran = cli("run", "-e", code, "--session", "s.jsonl", "--run-id", "first", *GRANTS, *inputs)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        saved = cli("script", "save", "job", "--session", "s.jsonl", "first", "--test")
        assert saved.returncode == 0, saved.stderr
        for name in ("paid", "executed"):
            (tmp_path / name).unlink(missing_ok=True)
        return saved.stdout

    return run_and_save


@pytest.fixture
def folder(tmp_path):
    return tmp_path / ".toolweave" / "scripts"


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def test_a_run_is_saved_listed_tested_and_run_again(cli, save, folder, tmp_path):
    told = save()
    assert "holds real data" in told and "It names sign_in, which this run did not use" in told
    header, code = (folder / "job.js").read_text().split("\n", 1)
    assert code == CODE
    assert json.loads(header.removeprefix("// @tool:")) == {
        "description": "Refund what is late",
        "inputs": {
            "type": "object",
            "properties": {"days": {"type": "integer"}},
            "required": ["days"],
            "additionalProperties": False,
        },
        "tools": ["orders", "refund"],
    }
    assert "unrelated" not in (folder / "job.test.json").read_text()
    assert (
        cli("script", "list").stdout == "job (tested): Refund what is late\n  inputs: days\n  tools: orders, refund\n"
    )

    assert cli("script", "test", *GRANTS).stdout == "job: passed, calls: 3\n"
    assert "schemas were not checked: orders, refund" in cli("script", "test", "job", "--no-mcp").stdout
    assert not ((tmp_path / "paid").exists() or (tmp_path / "executed").exists())

    nightly = ["run", "job", "--session", "s.jsonl", "--run-id", "monday", "--input"]
    assert "cannot take these inputs: days" in cli(*nightly, "days=3", *GRANTS).stderr
    assert "not granted: orders, refund" in cli(*nightly, "days:=3", "--no-mcp").stderr
    assert json.loads(cli(*nightly, "days:=3", *GRANTS).stdout)["paid"] == ["paid", "paid"]
    assert (tmp_path / "paid").read_text().split() in ([str(2**60), "2"], ["2", str(2**60)])


@pytest.mark.parametrize(
    ("file", "old", "new", "told"),
    [
        (
            "job.js",
            "amount: one.amount",
            "amount: one.amount + 1",
            'Call 2 (line 5) differs.\n  recorded: refund({"order":1152',
        ),
        ("job.js", "late.map(", "late.slice(0, 1).map(", "Call 3 is missing: refund("),
        ("job.js", "!late.length", "late.length", "Call 4 (line 6) is one more than the run made: sign_in("),
        ("job.js", "{paid,", "{paid: 1,", "Its value differs"),
        ("job.js", "return {", "return oops + {", "It fails: ReferenceError"),
        ("job.js", '"orders", "refund"', '"orders"', "Call 2 (line 5) is of refund, which the script's `tools` do not"),
        ("job.js", '"integer"', '"string"', "Its `inputs` no longer fit: days"),
        ("tools.py", 'why: str = ""', "why: int", "The schema of refund no longer fits call 2: why"),
        (
            "tools.py",
            "    amount: int\n\n",
            "    total: int\n\n",
            "The schema of orders no longer fits call 1: its result",
        ),
        ("tools.py", "def refund", "def pay_back", "Call 2 is of a tool that is gone"),
        ("job.test.json", '"version": 1', '"version": 2', "format version 2, not 1. Upgrade"),
        ("job.test.json", '"steps": [', '"steps": [[', "Cannot read"),
    ],
)
def test_a_test_names_what_differs(cli, save, folder, tmp_path, file, old, new, told):
    save()
    edit(tmp_path / file if file == "tools.py" else folder / file, old, new)
    tested = cli("script", "test", *GRANTS)
    assert tested.returncode == 1 and told in tested.stdout


def test_check_holds_a_saved_script_to_its_own_tools(cli, save, folder):
    save()
    edit(folder / "job.js", "amount: one.amount", "amount: 'all'")
    checked = cli("check", "job", *GRANTS)
    assert checked.returncode == 1
    assert "Line 5: Invalid arguments for refund: amount" in checked.stdout
    assert "sign_in (line 6): There is no tool named" in checked.stdout


def test_a_test_passes_a_harmless_edit_and_files_from_windows(cli, save, folder):
    save()
    edit(folder / "job.js", "{order: one.id, amount: one.amount,", "{amount: one.amount, order: one.id,")
    edit(folder / "job.js", "const late", "text('looking');\nconst late")
    for path in folder.iterdir():
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert cli("script", "test", *GRANTS).returncode == 0


def test_a_run_of_the_edited_script_becomes_its_test(cli, save, folder):
    save()
    edit(folder / "job.js", "one.amount,", "one.amount + 1,")
    edited = (folder / "job.js").read_text()
    cli("run", "job", "--input", "days:=1", "--session", "s.jsonl", "--run-id", "second", *GRANTS)
    assert "saved already" in cli("script", "save", "job", "--session", "s.jsonl", "second", "--force").stderr
    assert cli("script", "save", "job", "--session", "s.jsonl", "second", "--test").returncode == 0
    assert (folder / "job.js").read_text() == edited
    assert "one.amount + 1" in cli("session", "show", "s.jsonl", "second").stdout
    assert cli("script", "test", *GRANTS).returncode == 0


def test_a_test_holds_no_secret(cli, save, folder):
    told = save(
        "return [await tools.sign_in({token: inputs.key}), await tools.sign_in({token: 'in-the-code'})]", "key=hunter2"
    )
    assert "Its code holds the value of a secret argument" in told
    assert '"writeOnly": true' in (folder / "job.js").read_text()
    recorded = (folder / "job.test.json").read_text()
    assert "hunter2" not in recorded and "in-the-code" not in recorded
    assert cli("script", "test", *GRANTS).returncode == 0


def test_a_models_wrapping_is_not_saved(cli, save, folder):
    save("```js\nreturn tools.orders({since: 'ever'})\n```", 'rows:=[{"a": 1, "b": null}, {"a": 1.5}]')
    header, code = (folder / "job.js").read_text().split("\n", 1)
    assert code == "return tools.orders({since: 'ever'})\n"
    header = json.loads(header.removeprefix("// @tool:"))
    assert header["readOnly"] and header["inputs"]["properties"]["rows"]["items"] == {
        "type": "object",
        "properties": {"a": {"type": "number"}, "b": {}},
        "required": ["a"],
    }
    corrected = '// @options: {"reuse": "first", "timeout_ms": 9000}\nreturn 1'
    cli("run", "-e", corrected, "--session", "s.jsonl", "--run-id", "second")
    cli("script", "save", "fixed", "--session", "s.jsonl", "second", "--test")
    assert (folder / "fixed.js").read_text().endswith('\n// @options: {"timeout_ms": 9000}\nreturn 1\n')
    assert cli("script", "test", *GRANTS).returncode == 0


def test_what_cannot_be_saved_or_run(cli, save, folder):
    save()
    before = (folder / "job.js").read_text()
    cli("run", "-e", "throw 1", "--session", "s.jsonl", "--run-id", "failed")
    (folder / "broken.js").write_text("return 1")
    for arguments, cause in [
        (["job", "first"], "is there already. --force"),
        (["Job", "first", "--force"], "has that name"),
        (["../job", "first"], "name is a letter"),
        (["other", "failed"], "run failed has failed"),
        (["other", "missing"], "missing"),
        (["other", "first", "--limit", "session_cost=1"], "no limit 'session_cost'"),
    ]:
        refused = cli("script", "save", "--session", "s.jsonl", *arguments)
        assert refused.returncode == 2 and cause in refused.stderr
    assert sorted(path.name for path in folder.iterdir()) == ["broken.js", "job.js", "job.test.json"]
    assert (folder / "job.js").read_text() == before
    assert "has no saved script 'jbo'. It has job" in cli("run", "jbo").stderr
    assert "broken.js cannot be used" in cli("run", "broken").stderr
    edit(folder / "job.js", "const late", 'import {x} from "left-out"; const late')
    assert "Grant it with --module" in cli("run", "job", "--input", "days:=1", *GRANTS).stderr
    assert "Grant it with --module" in cli("script", "test", "job", *GRANTS).stdout
    assert cli("script", "list").returncode == cli("script", "test", "--no-mcp").returncode == 1


def test_a_run_with_an_id_happens_once(cli, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    job = ["run", "-e", "return tools.refund({order: 1, amount: 2})", *GRANTS]
    command = [sys.executable, "-m", "toolweave", *job, "--session", "s.jsonl", "--run-id", "monday"]
    together = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [(one.communicate()[0], one.returncode) for one in together] == [("paid\n", 0)] * 3
    assert "was not started again" in cli(*command[3:]).stderr
    assert (tmp_path / "paid").read_text() == "1\n"
    assert "another script" in cli("run", "-e", "1", *command[-4:]).stderr
    assert "needs a --session" in cli(*job, "--run-id", "monday").stderr
    assert "A run_id is" in cli(*job, "--session", "other.jsonl", "--run-id", "a/b").stderr
    assert not (tmp_path / "other.jsonl").exists()


@pytest.mark.slow
def test_the_nightly_example():
    demo = Path(__file__).parents[2] / "examples" / "nightly" / "demo.py"
    printed = subprocess.run([sys.executable, demo], capture_output=True, text=True, check=True).stdout
    assert "refund_late: passed" in printed and "2030-01-31/1/3  approval (large refunds)" in printed
    assert "it limits args.amount to 400 a principal in 24h" in printed
    assert printed.endswith("The orders that were paid: [1, 2, 3, 4]\n")


def test_what_a_secret_was_made_of_is_secret_too(cli, save, folder):
    code = "await tools.sign_in({token: inputs.bank.key}); await tools.sign_in({token: `Bearer ${inputs.pass}`})"
    save(code, 'bank:={"key": "first-key", "name": "Acme"}', "pass=second-key")
    header = json.loads((folder / "job.js").read_text().split("\n")[0].removeprefix("// @tool:"))
    assert header["inputs"]["properties"]["pass"]["writeOnly"]
    assert header["inputs"]["properties"]["bank"]["properties"] == {
        "key": {"type": "string", "writeOnly": True},
        "name": {"type": "string"},
    }
    assert "-key" not in (folder / "job.test.json").read_text()
    assert cli("script", "test", *GRANTS).returncode == 0


def test_a_script_with_a_tools_name_is_never_taken_for_that_tool(cli, save, folder, tmp_path):
    save()
    assert "choose another name" in cli("script", "save", "refund", "--session", "s.jsonl", "first").stderr
    (folder / "refund.js").write_text("// @tool: {}\nreturn 1")
    refused = cli("run", "refund", "--input", "order:=1", "--input", "amount:=1", *GRANTS)
    assert refused.returncode == 2 and "another tool has its name" in refused.stderr
    assert not (tmp_path / "paid").exists()
    assert cli("run", "job", "--input", "days:=1", *GRANTS).returncode == 0


def test_a_recording_that_is_too_deep_to_decode_is_refused():
    with pytest.raises(ValueError, match=r"depth|Stack overflow"):
        parse_recording("[" * 100_000)
