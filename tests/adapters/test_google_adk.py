"""The example runs on the real ADK, with a scripted model.

ADK holds OpenTelemetry and websockets below the versions in constraints.txt, so it gets an environment of its own.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
ADK = "google-adk==2.17.1"
SERVER = """
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool()
def orders() -> str:
    return "none"

server.run()
"""
PROGRAM = """
import asyncio, sys
import google_adk
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types
from toolweave import Engine

case, server, code = sys.argv[1:]

class WithServer(Engine):
    def __init__(self, tools=()):
        shop = {"command": sys.executable, "args": ["-c", server], "readOnly": ["orders"]}
        super().__init__(mcp={"mcpServers": {"shop": shop}})

    async def __aenter__(self):
        await super().__aenter__()
        # The instructions take their example from a server only once it has connected.
        [status] = await self.servers()
        assert status.tools, status
        return self

if server:
    google_adk.Engine = WithServer

class Scripted(BaseLlm):
    async def generate_content_async(self, request, stream=False):
        print(request.config.system_instruction)
        declared = request.config.tools[0].function_declarations[0]
        assert "code" in declared.parameters_json_schema["properties"]
        if told := request.contents[-1].parts[0].function_response:
            part = types.Part(text=told.response["result"])
        else:
            part = types.Part.from_function_call(name=declared.name, args={"code": code})
        yield LlmResponse(content=types.Content(role="model", parts=[part]))

async def with_a_string(model):
    async with WithServer() as engine:
        agent = LlmAgent(name="shop", model=model, instruction=await engine.instructions())
        await InMemoryRunner(agent).run_debug("How many?")

model = Scripted(model="scripted")
asyncio.run(google_adk.main(model, "How many?") if case == "example" else with_a_string(model))
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Give a Python that has ADK and what Toolweave needs."""
    folder = tmp_path_factory.mktemp("adk")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = [sys.executable, "-m", "pip", "--python", folder, "install", "--quiet", "--no-compile"]
    subprocess.run([*install, ADK, *SETTINGS["project"]["dependencies"]], check=True)
    [site] = folder.glob("lib/*/site-packages")
    packages = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    # Workers start in isolated mode, which ignores PYTHONPATH.
    (site / "toolweave.pth").write_text("\n".join(str((ROOT / package).parent) for package in packages))
    (described := site / "toolweave-0.dist-info").mkdir()
    (described / "METADATA").write_text(f"Name: toolweave\nVersion: {SETTINGS['project']['version']}\n")
    return folder / "bin/python"


def run(python, folder, case, *, server="", code=""):
    settings = {"PYTHONPATH": str(ROOT / "examples"), "TMPDIR": str(folder), "OTEL_SDK_DISABLED": "true"}
    command = [python, "-c", PROGRAM, case, server, code]
    return subprocess.run(command, env=os.environ | settings, cwd=folder, capture_output=True, text=True)


def test_the_example_runs_a_script(python, tmp_path):
    code = "file('a.txt', 'kept'); return `${(await tools.orders({})).length} orders`"
    ended = run(python, tmp_path, "example", code=code)
    assert "100 orders" in ended.stdout, ended.stderr
    [file] = tmp_path.glob("*/a.txt")
    assert file.read_text() == "kept"


def test_adk_takes_braces_in_a_string_for_a_template(python, tmp_path):
    assert "Context variable not found: `data`" in run(python, tmp_path, "string", server=SERVER).stderr


def test_the_example_keeps_the_braces(python, tmp_path):
    ended = run(python, tmp_path, "example", server=SERVER, code="return 6 * 7")
    assert "const {data} =" in ended.stdout and "\n42" in ended.stdout, ended.stderr
