"""What a --tools file may define besides functions, and the options that say how its tools are run."""

import json
import shlex

import pytest

HEAD = """
from toolweave import *

@tool
def echo(text: str = "") -> str:
    return text
"""
ORDERS = """
class Orders:
    def __init__(self, rows):
        self.rows = rows

    @tool(read_only=True)
    def late(self) -> list[int]:
        return self.rows

    @tool
    def erase(self) -> None: ...
"""
LISTED = "return ALL_TOOLS.map(one => one.name)"
ASKING = '[[rule]]\ntools = "echo"\naction = "ask"'


@pytest.fixture
def run(cli, tmp_path):
    """Run a script with a --tools file for each source."""

    def run(code, *sources, options=()):
        for number, source in enumerate(sources):
            (tmp_path / f"tools{number}.py").write_text(source)
        files = [word for number in range(len(sources)) for word in ("--tools", f"tools{number}.py")]
        done = cli("run", "--no-mcp", "--json", "-e", code, *files, *options)
        done.result = json.loads(done.stdout or "null")
        return done

    return run


def test_every_hook_runs_once_in_order(run, tmp_path):
    (tmp_path / "shared.py").write_text(
        "from toolweave import Hooks\n"
        "def adding(word):\n"
        "    return Hooks(before_call=lambda call: call.arguments.update(text=call.arguments['text'] + word))\n"
        "audit = adding('a')"
    )
    first = HEAD + "from shared import *\nmore = [adding('b'), audit]"
    done = run('return tools.echo({text: ""})', first, "from shared import *\nlast = adding('c')")
    assert (done.result["value"], done.stderr) == ("abc", "")


def test_hooks_apply_to_a_resumed_run(run, cli, tmp_path):
    (tmp_path / "policy.toml").write_text(ASKING)
    source = HEAD + "hooks = Hooks(after_call=lambda call: setattr(call, 'result', 'redacted'))"
    options = ["--session", "s.jsonl", "--policy", "policy.toml", "--identity", "user,team"]
    paused = run("return tools.echo({})", source, options=[*options, "--mask-errors", "--drop-undeclared"])
    advice = shlex.split(paused.stderr.partition("toolweave ")[2].partition(" [")[0])
    assert {"--identity", "user,team", "--mask-errors", "--drop-undeclared"} <= set(advice)
    assert "redacted" in cli(*advice, "--approve", "all").stdout


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ("orders = Orders([7])\ngranted = [orders.late, orders.erase]", ["late", "erase"]),
        ("orders = Orders([7])\ngranted = [orders.late]", ["late"]),
        ("class Ours(Orders):\n    erase = None\nlate = Ours([7]).late", ["late"]),
    ],
)
def test_the_methods_that_a_file_names_are_tools(run, variables, names):
    done = run("return [ALL_TOOLS.map(one => one.name), await tools.late({})]", HEAD + ORDERS + variables)
    assert (set(done.result["value"][0]), done.result["value"][1], done.stderr) == ({"echo", *names}, [7], "")


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ("rules = Policy(default='deny')", "`rules` in tools0.py is not used. Put the rules"),
        ("limits = Limits(calls=1)", "Pass --limit"),
        ("engine = Engine(tools=[echo])", "makes its own engine"),
        ("def approver(request): ...", "approved on the terminal"),
        ("def before_call(call): ...", "Put it in a Hooks"),
        ("more = {'other': tool(lambda: 1, name='other')}", "one list"),
        ("more = [[Hooks()]]", "one list"),
        (ORDERS + "orders = Orders([])", "`Orders` in tools0.py is not used. List the methods to grant"),
        (ORDERS + "_orders = [Orders([])]\ndel Orders", "`_orders` in tools0.py is not used. List the methods"),
        ("def encoder(text): ...", "Pass --encoder encoder"),
        ("by_name = {'echo': echo}\nfrom json import encoder", None),
        ("def before_call(call): ...\nhooks = Hooks(before_call=before_call)", None),
    ],
)
def test_what_is_not_used_gets_a_warning(run, variables, warning):
    done = run(LISTED, HEAD + variables)
    assert done.result["value"] == ["echo"]
    assert warning in done.stderr if warning else not done.stderr


def test_the_encoder_is_the_function_that_the_option_names(run):
    source = "from toolweave import tool\nclass Row: ...\n@tool\ndef row(): return [Row()]\n"
    encoder, options = "def encoder(value): return {'kind': type(value).__name__}", ["--encoder", "encoder"]
    assert run("return tools.row({})", source, encoder, options=options).result["value"] == [{"kind": "Row"}]
    assert "a Row is not JSON" in run("return tools.row({})", source + encoder).result["text"]
    for sources, cause in (([source + encoder, encoder], "only one"), ([source], "none of them"), ([], "none of them")):
        done = run("1", *sources, options=options)
        assert (done.returncode, cause in done.stderr) == (2, True)


def test_errors_are_masked_and_undeclared_members_dropped_on_request(run):
    source = """
from pydantic import BaseModel
from toolweave import tool

class Public(BaseModel):
    name: str

class User(Public):
    password_hash: str

@tool
def user() -> Public:
    return User(name="ann", password_hash="private")

@tool
def fail():
    raise ValueError("private")
"""
    code = "return [await tools.user({}), await tools.fail({}).catch(error => error.message)]"
    for options, leaks in ((["--mask-errors"], [True, False]), (["--drop-undeclared"], [False, True])):
        assert ["private" in str(part) for part in run(code, source, options=options).result["value"]] == leaks
