"""A user's type checker finds the mistakes on the lines marked `# wrong`, and nothing else."""

import json
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from npm.programs import MODULES, node
from toolweave import Limits
from toolweave_bridge.policy.rules import RuleKey

pytestmark = pytest.mark.slow

HEAD = """
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypedDict, assert_type

from toolweave import BlockingEngine, Context, Engine, Limits, Policy, tool
"""
PROGRAMS = {
    "limits": f"""
Limits(timout=3)  # wrong
Limits(timeout=3, call=3)  # wrong
Limits(calls="3")  # wrong
Limits(timeout=None)  # wrong
Limits(3)  # wrong
Limits()
Limits({", ".join(f"{name}=1" for name in Limits.model_fields)})
Limits(fuel=1e9, cost=Decimal(2))
assert_type(Limits(calls=3).calls, int)

def unpack(anything: dict[str, Any], objects: Mapping[str, object], texts: dict[str, str]) -> None:
    inferred = {{"timeout": 2.5, "calls": 3}}
    Limits(**inferred)
    Limits(**anything)
    Limits(**objects)
    Limits(timeout=3, **texts)
""",
    "rules": f"""
Policy(rules=[{{"tools": "x", "acton": "ask"}}])  # wrong
Policy(default="deny", rules=({{"action": "ask"}}, {{"action": "allow", "max_call": 3}}))  # wrong
Policy(rules=[{{"tool": name, "action": "ask"}} for name in "ab"])  # wrong
Policy(rules={{"tools": "x", "action": "ask"}})  # wrong
Policy(default="refuse")  # wrong
assert_type(Policy(), Policy)
assert_type(Policy(rules=[{dict.fromkeys(get_args(RuleKey), 1)}]), Policy)
Engine(policy=Policy(rules=[{{"tools": ["a", "b"], "action": "allow", "max_sum": {{"args.amount": 5}}}}]))

class Own(TypedDict):
    action: str

class Named(Policy):
    def __init__(self, name: str) -> None:
        super().__init__(rules=[{{"tools": name, "action": "ask"}}])

def build(rules: list[dict[str, Any]], base: dict[str, Any], texts: Mapping[str, str], own: Own, loaded: Any) -> None:
    inferred = [{{"tools": "x", "action": "ask"}}]
    assert_type(Policy(rules=rules), Policy)
    assert_type(Policy(rules=loaded), Policy)
    assert_type(Named("x"), Named)
    Policy(**base)
    Policy(rules=inferred)
    Policy(rules=[base, texts, own, *rules, {{"action": "deny"}}])
    Policy(rules=rules + [{{"action": "deny"}}])
    Policy(rules=[base | {{"action": "ask"}}, dict(base, action="ask")])
    Policy(rules=({{"tools": name, "action": "ask"}} for name in texts))
""",
    "context": """
@dataclass
class Deps:
    user: str

def typed(ctx: Context[Deps]) -> None:
    assert_type(ctx.deps, Deps)
    print(ctx.deps.usr)  # wrong

def bare(ctx: Context) -> None:
    assert_type(ctx.deps, Any)
""",
    "tools": """
@tool
def add(a: int, b: int) -> int:
    return a + b

@tool(read_only=True)
async def greet(name: str) -> str:
    return name

class Orders:
    @tool(read_only=True)
    def late(self, days: int) -> list[int]:
        return [days]

async def use() -> None:
    print(add(1, b=2), await greet("Ann"), Orders().late(3))
    # With a type for each signature, this would be no list[Tool], and programs that pass it on would stop checking.
    tools = [add]
    tools += [greet, Orders().late]
    Engine(tools=tools)
    Engine(tools=[Orders])  # wrong
    with BlockingEngine(tools=tools) as engine:
        assert_type(engine.run("", session=engine.session()).ok, bool)
        engine.run("", sesion=None)  # wrong
    BlockingEngine(tool=tools)  # wrong
""",
}


def mypy(folder):
    # An empty configuration, so that pydantic's plugin is off.
    (folder / "mypy.ini").write_text("[mypy]\n")
    command = [sys.executable, "-m", "mypy", "--strict", "--output=json", "."]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    found = map(json.loads, done.stdout.splitlines())
    return [(one["file"], one["line"], one["message"]) for one in found if one["severity"] == "error"]


def pyright(folder):
    command = [node(), MODULES / "pyright" / "index.js", "--outputjson", "--pythonpath", sys.executable, "."]
    found = json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)["generalDiagnostics"]
    errors = (one for one in found if one["severity"] == "error")
    return [(one["file"], one["range"]["start"]["line"] + 1, one["message"]) for one in errors]


@pytest.fixture(scope="module", params=[mypy, pyright])
def errors(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name, program in PROGRAMS.items():
        (folder / f"{name}.py").write_text(HEAD + program)
    return request.param(folder)


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_wrong_lines_are_errors(errors, name):
    lines = (HEAD + PROGRAMS[name]).splitlines()
    found = {lines[number - 1]: message for file, number, message in errors if Path(file).stem == name}
    assert found.keys() == {line for line in lines if line.endswith("# wrong")}, found
