"""Toolweave beside packages that hold its dependencies back, above all the MCP SDK."""

import json
import os
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from toolweave_mcp import sdk

ROOT = Path(__file__).parent.parent
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
SERVERS = {"mcpServers": {"one": {"command": "true"}, "two": {"command": "true"}}}
NEED = "Toolweave needs the package `mcp` 2.4.1 or later for MCP servers and the gateway, but"

PYTHON_TOOLS = """
import asyncio, sys
from pydantic import BaseModel
from toolweave import *

class Parcel(BaseModel):
    label: bytes

@tool
def send(parcel: Parcel) -> str:
    return parcel.label.decode()

async def main():
    policy = Policy(rules=[{"tools": "write", "action": "deny"}])
    async with Engine(tools=[send], workspace=".", policy=policy) as engine:
        session = await engine.session("sessions", id="chat")
        await engine.run("store('sent', await tools.send({parcel: {label: 'aGk='}}))", session=session)
        denied = await engine.run("await tools.write({path: 'a', content: ''})")
        print((await engine.run("return load('sent')", session=session)).value, denied.calls[0].status)

asyncio.run(main())
"""


class Environment:
    """A Python, with a folder to run it in and settings of its own."""

    def __init__(self, python, folder, **variables):
        self.python, self.folder = python, folder
        self.variables = os.environ | {"XDG_CONFIG_HOME": str(folder / "config"), **variables}
        (folder / "servers.json").write_text(json.dumps(SERVERS))

    def run(self, *arguments):
        command = [self.python, *arguments]
        return subprocess.run(command, cwd=self.folder, env=self.variables, input="", capture_output=True, text=True)

    def cli(self, *arguments):
        return self.run("-m", "toolweave", *arguments)

    def last_words(self, code):
        return self.run("-c", code).stderr.splitlines()[-1]


def described(folder, name, version, *requirements):
    """Write a package's metadata."""
    (place := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requirements)]
    (place / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines]))


@pytest.fixture
def held(tmp_path):
    """An `mcp` that is too old and must not be imported, and a package that holds it so."""
    described(packages := tmp_path / "packages", "mcp", "1.30.0")
    described(packages, "crew", "1.5", "mcp<2,>=1.30")
    (packages / "mcp.py").write_text("raise ImportError('the SDK was imported')")
    return Environment(sys.executable, tmp_path, PYTHONPATH=str(packages))


def layered(folder, *packages):
    """Have pip install packages with our dependencies, in an environment that sees the present one's too."""
    venv.create(folder / "venv", with_pip=True, symlinks=True)
    (own,) = folder.glob("venv/lib/*/site-packages")
    (own / "present.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    environment = Environment(folder / "venv/bin/python", folder)
    done = environment.run("-m", "pip", "install", "--no-compile", *DEPENDENCIES, *packages)
    assert done.returncode == 0, done.stderr
    return environment


@pytest.fixture
def problem_with(tmp_path, monkeypatch):
    def problem(version, *requirements):
        described(tmp_path, "mcp", version)
        described(tmp_path, "crew", "1.5", *requirements)
        monkeypatch.syspath_prepend(tmp_path)
        return sdk.sdk_problem.__wrapped__()

    return problem


def test_what_a_plain_install_takes_is_what_the_check_asks_for():
    (declared,) = (one.specifier for one in map(Requirement, DEPENDENCIES) if one.name == "mcp")
    assert {one for one in declared if one.operator == "<"} < set(Requirement(sdk.REQUIREMENT).specifier)
    assert sdk.OLDEST in declared
    assert sdk.sdk_problem() is None


@pytest.mark.parametrize("version", ["2.4.1", "2.4.10", "2.10.0", "3.0.0rc1"])
def test_a_version_that_is_new_enough_passes(problem_with, version):
    assert problem_with(version) is None


@pytest.mark.parametrize(("version", "requirement"), [("1.30.0", "mcp<2"), ("2.3.0", "MCP[cli] (<2.4)")])
def test_the_message_names_the_version_and_who_holds_it(problem_with, version, requirement):
    problem = problem_with(version, requirement)
    assert problem.startswith(f"{NEED} {version} is installed, since crew 1.5 requires mcp<2")
    assert "environment of its own" in problem


@pytest.mark.parametrize(
    "requirement", ["mcp>=1.2", "mcp-types<2", "mcp<2; extra == 'tools'", "mcp<2; python_version < '3'", "mcp<<2"]
)
def test_what_nobody_holds_can_be_upgraded(problem_with, requirement):
    assert problem_with("2.4.0", requirement).endswith("To upgrade it, run: pip install 'mcp>=2.4.1,<2.5'")


def test_python_tools_need_no_sdk(held):
    done = held.run("-c", PYTHON_TOOLS)
    assert (done.stdout, done.stderr) == ("hi denied\n", "")
    assert "serve" in held.cli("--help").stdout


@pytest.mark.parametrize("code", ["import toolweave.gateway", "import toolweave; toolweave.Engine(mcp='servers.json')"])
def test_a_program_that_needs_the_sdk_is_told(held, code):
    assert f"UsageError: {NEED} 1.30.0 is installed, since crew 1.5" in held.last_words(code)


@pytest.mark.parametrize(
    "command", ["serve", "mcp list", "mcp import servers.json", "mcp login one", "run --mcp servers.json -e 1"]
)
def test_a_command_that_needs_the_sdk_is_told(held, command):
    done = held.cli(*command.split())
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert done.stderr.startswith(f"Error: {NEED} 1.30.0")


def test_the_usual_servers_cost_one_warning_and_can_be_removed(held):
    (usual := held.folder / "config/toolweave/mcp.json").parent.mkdir(parents=True)
    usual.write_text(json.dumps(SERVERS))
    done = held.cli("run", "--json", "-e", "return tools.mcp__one__act().catch(error => error.message)")
    assert (done.returncode, done.stderr.count(NEED)) == (0, 1)
    assert NEED in json.loads(done.stdout)["value"]
    assert held.cli("mcp", "remove", "one").returncode == 0


@pytest.mark.slow
def test_beside_langchain_mcp_adapters_whose_tools_a_script_can_call(tmp_path):
    environment = layered(tmp_path, "langchain-mcp-adapters==0.3.2")
    assert environment.run("-c", PYTHON_TOOLS).stdout == "hi denied\n"
    assert "since langchain-mcp-adapters 0.3.2 requires mcp<2" in environment.cli("serve").stderr
    own_server = "import toolweave, mcp.server; toolweave.Engine(mcp=mcp.server.FastMCP())"
    assert f"UsageError: {NEED} 1." in environment.last_words(own_server)
    done = environment.run(Path(__file__).parent / "servers/through_langchain.py")
    assert "It is 5." in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="pydantic 2.12 has no wheel there")
def test_beside_the_pydantic_and_json5_that_crewai_holds(tmp_path):
    environment = layered(tmp_path, "pydantic<2.13", "json5~=0.10.0")
    done = environment.run("-c", PYTHON_TOOLS)
    assert done.stdout == "hi denied\n", done.stderr
    (tmp_path / "loose.json").write_text("{mcpServers: {one: {command: 'true', enabled: false,}}} // off")
    assert "one: disabled" in environment.cli("mcp", "list", "--mcp", "loose.json").stdout


@pytest.mark.slow
def test_beside_fastmcp_whose_server_runs_in_this_process(tmp_path):
    done = layered(tmp_path, "fastmcp==4.2.12").run(Path(__file__).parent / "servers/fastmcp_program.py")
    assert done.stdout.splitlines() == ["opened", "7 for Ann of acme", "[(1, 2)]", "closed"], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.14"])
@pytest.mark.parametrize(
    "system",
    [
        *(
            f"{processor}-{libc}"
            for processor in ("x86_64", "aarch64")
            for libc in ("manylinux_2_28", "unknown-linux-musl")
        ),
        *("aarch64-apple-darwin", "x86_64-apple-darwin", "x86_64-pc-windows-msvc"),
    ],
)
def test_a_plain_install_needs_only_wheels(system, python):
    target = ["--python-platform", system, "--python-version", python]
    command = [sys.executable, "-m", "uv", "pip", "compile", "--only-binary", ":all:", *target, "pyproject.toml"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "wasmtime==" in done.stdout, done.stderr
