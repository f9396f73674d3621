"""Today's code offers all that each release did, and the comparison notices when it does not."""

import json
import os
import subprocess
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import click
import pytest

import toolweave
from release import surface

HERE = Path(__file__).parent
# What each module's extra installs.
NEEDS = {
    "toolweave.agent": "pydantic_ai",
    "toolweave.langchain": "langgraph",
    "toolweave.pydantic_ai": "pydantic_ai",
    "toolweave.temporal": "temporalio",
}


@pytest.mark.filterwarnings("ignore:The shell is granted")
@pytest.mark.parametrize(
    "snapshot", sorted(HERE.glob("samples/*/surface/*.json")), ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)
def test_a_release_is_still_offered(snapshot):
    if snapshot.stem in NEEDS:
        pytest.importorskip(NEEDS[snapshot.stem])
    now = surface.describe(snapshot.stem, HERE.parent.parent)
    assert surface.breaks(json.loads(snapshot.read_text()), now) == []


def test_a_tool_with_no_options_keeps_its_defaults():
    @toolweave.tool
    def ship():
        """Send it."""

    defaults = {"name": "ship", "description": "Send it.", "read_only": False, "idempotent": False}
    defaults |= {"exposure": "codemode", "timeout": None, "namespace": None, "cost": 0}
    assert ({name: getattr(ship, name) for name in defaults}, list(ship.secret)) == (defaults, [])


def test_the_agent_takes_its_model_from_the_environment(tmp_path):
    pytest.importorskip("pydantic_ai")
    command, env = (
        [sys.executable, "-m", "toolweave", "agent", "hello"],
        os.environ | {"TOOLWEAVE_MODEL": "nobody:none"},
    )
    done = subprocess.run(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, "nobody" in done.stderr) == (2, True), done.stderr


MODULE = """
from dataclasses import dataclass, field
from typing import Literal, TypedDict, Unpack

__all__ = ["Fault", "Job", "Shop", "make"]

class Fault(ValueError): ...

@dataclass
class Job:
    status: Literal["new", "done"]
    tags: list = field(default_factory=list)

class Shop:
    def __init__(self, name): self.title = name
    async def __aenter__(self): ...
    async def sell(self, item, count=1, *, note=None): ...
    @property
    def stock(self): ...
    @classmethod
    def load(cls): ...

class _Options(TypedDict, total=False):
    cost: float

def make(function, /, **options: Unpack[_Options]): ...
"""


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        (', "make"]', "]", "make is gone"),
        ("def sell", "def vend", "Shop.sell is gone"),
        ("def stock", "def _stock", "Shop.stock is gone"),
        ("self.title", "self._title", "Shop.title is gone"),
        ("__aenter__", "_open", "Shop.__aenter__ is gone"),
        ("tags:", "labels:", "Job.tags is gone"),
        ("note=", "remark=", "Shop.sell note is gone"),
        ("cost:", "price:", "make cost is gone"),
        ("item, count=1", "count=1, item=None", "Shop.sell item: position was 0, and is 1"),
        ("item, count=1", "item, size=0, count=1", "Shop.sell count: position was 1, and is 2"),
        ("count=1, *", "*, count=1", "Shop.sell count: position was 1, and is gone"),
        ("item, count", "item, /, count", "Shop.sell item: by_name was True, and is gone"),
        ("count=1", "count=2", "Shop.sell count: default was 1, and is 2"),
        ("factory=list", "factory=dict", "Job() tags: default was [], and is {}"),
        ("note=None", "note", "Shop.sell note: required was False, and is True"),
        ("note=None", "note=None, till", "Shop.sell till is new and required"),
        ("(self, name)", "(self, name, town)", "Shop() town is new and required"),
        ("(self, name)", "(self, name, _town)", "Shop() is gone"),
        ("async def sell", "def sell", "Shop.sell: is was 'async function', and is 'function'"),
        ("@property", "", "Shop.stock: is was 'attribute', and is 'function'"),
        ("@classmethod", "", "Shop.load: on_class was True, and is gone"),
        ("(ValueError)", "(KeyError)", "Fault: bases was ['ValueError'], and is ['KeyError']"),
        ('"new", "done"', '"new"', "Job.status: choices was ['done', 'new'], and is ['new']"),
        ('"new", "done"', '"new", "done", "lost"', None),
        ("note=None", "till=0, note=None", None),
        ("count=1, *, note=None", "count=1, note=None", None),
        ("item, count", "item=None, count", None),
        ("make(function, /,", "make(function,", None),
        ("**options: Unpack[_Options]", "*, cost=0.0", None),
        ("(ValueError)", "(ValueError, KeyError)", None),
        ("    @property", "    def buy(self, item): ...\n    @property", None),
        ("@property\n    def stock(self): ...", "stock: int", None),
    ],
)
def test_changes_to_a_module(old, new, broken, tmp_path, monkeypatch):
    def described(name, source):
        (path := tmp_path / f"{name}.py").write_text(source)
        spec = spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, module := module_from_spec(spec))
        spec.loader.exec_module(module)
        return surface.of_module(module)

    assert MODULE.count(old) == 1
    found = surface.breaks(described("before", MODULE), described("after", MODULE.replace(old, new)))
    assert broken in found if broken else found == []


def _command(name="sell", arguments=("item", "buyer"), flags=("-n", "--count"), more=(), **changes):
    count = {"default": 1, "envvar": "COUNT", "type": click.IntRange(1, 9)} | changes
    parameters = [*(click.Argument([one]) for one in arguments), click.Option(flags, **count), *more]
    return surface.of_command("shop", click.Group("shop", [click.Command(name, params=parameters)]))


@pytest.mark.parametrize(
    ("changes", "broken"),
    [
        ({"name": "vend"}, "shop sell is gone"),
        ({"flags": ["--count"]}, "shop sell -n is gone"),
        ({"flags": ["-n", "--number"]}, "shop sell --count is gone"),
        ({"arguments": ["buyer", "item"]}, "shop sell $1: shown_as was ['ITEM'], and is ['BUYER']"),
        ({"arguments": ["item", "buyer", "till"]}, "shop sell $3 is new and required"),
        ({"more": [click.Option(["--till"], required=True)]}, "shop sell --till is new and required"),
        ({"default": 2}, "shop sell -n: default was 1, and is 2"),
        ({"envvar": None}, "shop sell -n: envvars was ['COUNT'], and is gone"),
        ({"type": click.IntRange(1, 8)}, "shop sell -n: maximum was 9, and is 8"),
        ({"type": click.IntRange(0)}, None),
        ({"flags": ["-n", "--count", "--number"]}, None),
        ({"more": [click.Option(["--till"]), click.Argument(["note"], required=False)]}, None),
    ],
)
def test_changes_to_a_command(changes, broken):
    found = surface.breaks(_command(), _command(**changes))
    assert broken in found if broken else found == []


def test_a_choice_may_be_added_and_not_removed():
    one, two = _command(type=click.Choice(["a"]), default="a"), _command(type=click.Choice(["a", "b"]), default="a")
    assert surface.breaks(one, two) == []
    assert "shop sell -n: choices was ['a', 'b'], and is ['a']" in surface.breaks(two, one)


def test_a_limit_may_rise_and_not_fall():
    now, name = surface.of_module(toolweave), "Limits() calls"
    calls = toolweave.Limits().calls
    assert surface.breaks(now | {name: now[name] | {"limit": calls - 1}}, now) == []
    higher = now | {name: now[name] | {"limit": calls + 1}}
    assert surface.breaks(higher, now) == [f"{name}: limit was {calls + 1}, and is {calls}"]


def test_a_tool_may_gain_only_optional_arguments():
    old = surface.of_tool("find", {"properties": {"query": {}}})
    wider = {"properties": {"query": {}, "limit": {}}}
    assert surface.breaks(old, surface.of_tool("find", wider)) == []
    assert surface.breaks(old, surface.of_tool("find", wider | {"required": ["limit"]})) == [
        "find limit is new and required"
    ]
