"""The public surface, the blocking form, and the caller's mistakes."""

import pkgutil
import subprocess
import sys

import pytest

import toolweave
from cases.fixtures import TOOLS as TOOLS
from toolweave import Engine, Limits, UsageError


def test_all_lists_exactly_the_public_names():
    modules = {module.name for module in pkgutil.iter_modules(toolweave.__path__) if not module.name.startswith("_")}
    assert modules == {"agent", "console", "gateway", "langchain", "models", "openai_agents", "pydantic_ai", "temporal"}
    assert all(getattr(toolweave, name) for name in toolweave.__all__)
    assert sorted(toolweave.__all__) == sorted(name for name in vars(toolweave).keys() - modules if name[0] != "_")


def test_importing_loads_neither_wasmtime_nor_mcp():
    code = "import sys; from toolweave import *; print({'wasmtime', 'mcp'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_run_blocks_for_one_script():
    code = "return [await tools.add(inputs), (await remaining()).calls]"
    assert toolweave.run(code, tools=TOOLS, inputs={"a": 1, "b": 2}, limits=Limits(calls=5)).value == [3, 4]


async def test_run_works_inside_an_event_loop():
    assert toolweave.run("return 1").value == 1


async def test_an_engine_grants_nothing_and_runs_only_while_open():
    async with Engine() as engine:
        assert (await engine.run("return ALL_TOOLS")).value == []
    with pytest.raises(UsageError, match="not open"):
        await engine.run("return 1")


async def report(progress): ...


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda engine: engine.run(b"1"), "str"),
        (lambda engine: engine.run("1", run_id="../a"), "run_id"),
        (lambda engine: engine.run("1", limits={"calls": 1}), "Limits"),
        (lambda engine: engine.run("1", inputs=[1]), "JSON object"),
        (lambda engine: engine.run("1", session="chat"), "session"),
        (lambda engine: engine.run("1", progress=report), "plain function"),
        (lambda engine: engine.call(None), "name"),
        (lambda engine: Engine(workspace=3), "workspace"),
        (lambda engine: engine.session(tools="echo"), "list"),
        (lambda engine: engine.session(principal="ada"), "principal"),
        (lambda engine: Engine(max_workers=0), "max_workers"),
        (lambda engine: Engine(shell=True), "workspace"),
        (lambda engine: Engine(hooks=[print]), "Hooks"),
    ],
)
async def test_the_callers_mistakes_raise(engine, mistake, cause):
    with pytest.raises(UsageError, match=cause):
        await mistake(engine)
