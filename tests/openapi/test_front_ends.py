"""What the command line, the gateway, the prompts and the traces say of an API."""

import json
import os
import subprocess
import sys

import pytest
from mcp import ClientSession
from mcp.client.stdio import StdioServerParameters, stdio_client

from openapi.serving import THINGS, config, operation
from servers.starting import plain
from toolweave import Engine

FLAWED = THINGS | {
    "paths": THINGS["paths"] | {"/echo": {"trace": operation("echo")}},
    "components": {"securitySchemes": {"key": {"type": "apiKey", "in": "query", "name": "k"}}},
}
CALL = "return (await tools.api__shop__list()).data"


@pytest.fixture
def python(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/shop.json").write_text(json.dumps(FLAWED))
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path / "config"), "KEY": "the-api-key"}

    def python(*arguments, folder="project", **variables):
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path / folder, env=environment | variables, capture_output=True, text=True
        )

    return python


@pytest.fixture
def cli(python):
    return lambda *arguments, **options: python("-m", "toolweave", *arguments, **options)


async def test_a_model_is_told_of_an_api_and_of_no_server(open_shop):
    engine = (await open_shop()).engine
    told = await engine.instructions()
    assert "tools.api__name__operation" in told and "- api__shop (tools: 4): The shop" in told
    assert "const {data} = await tools.api__shop__" in told and "MCP" not in told
    async with Engine() as bare:
        assert await engine.definitions() == await bare.definitions()
        assert "API" not in await bare.instructions()
    for subject in ('"shop"', '"shop", "list things"', '"shop list"', '"listing of things"'):
        assert "api__shop__list(args?: {}): Promise<" in (await engine.run(f"return api({subject})")).value
    assert (await engine.run("return ALL_TOOLS.length")).value == 4
    assert "await tools.api__shop__list(" in (await engine.run("await shop.list()")).text
    assert "its body in `.data`" in (await engine.run("JSON.parse(await tools.api__shop__list())")).text


async def test_an_api_and_a_server_work_side_by_side(tmp_path, server):
    async with Engine(mcp=[config(tmp_path, THINGS, server.url), {"mcpServers": {"s": plain(tmp_path)}}]) as engine:
        result = await engine.run(f"await tools.mcp__s__act(); {CALL}")
        told = await engine.instructions()
    assert (result.value, "the MCP servers below" in told, "the HTTP APIs below" in told) == ({"ok": True}, True, True)


def test_an_api_is_added_listed_and_called_from_any_folder(cli, server, tmp_path):
    added = cli("mcp", "add", "shop", "--openapi", "shop.json", "--url", server.url, "--security", "key=${KEY}")
    assert added.returncode == 0, added.stderr
    listed = cli("mcp", "list", folder=".")
    assert (listed.returncode, listed.stdout.splitlines()) == (
        0,
        [
            f"shop: API, loaded, operations: 4 ({tmp_path}/config/toolweave/mcp.json)",
            "  list (read-only), peek (read-only), create, get (read-only)",
            "  Skipped TRACE /echo (echo): TRACE would send the credentials back",
        ],
    )
    shown = cli("tools", "things")
    assert "api__shop__list(" in shown.stdout and "operations skipped in shop: 1" in shown.stderr
    assert json.loads(cli("run", "-e", CALL, folder=".").stdout) == {"ok": True}
    assert server.targets == ["/things?k=the-api-key"]
    assert "has no sign-in" in cli("mcp", "login", "shop").stderr


def test_a_projects_entry_keeps_a_relative_path_and_an_import_does_not(cli, server, tmp_path):
    cli("mcp", "add", "shop", "--local", "--openapi", "shop.json", "--url", server.url, "--header", "X-A: ${KEY}")
    saved = json.loads((tmp_path / "project/.toolweave/mcp.json").read_text())
    assert saved["mcpServers"]["shop"]["openapi"] == "../shop.json"
    assert cli("run", "-e", CALL).returncode == 0
    imported = cli("mcp", "import", "project/.toolweave/mcp.json", folder=".")
    assert "Imported shop" in imported.stdout and '"KEY": "${KEY}"' in imported.stdout
    assert cli("run", "-e", CALL, folder=".").returncode == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--openapi shop.json", "--openapi needs --url"),
        ("--openapi none.json --url http://127.0.0.1", "there is no file 'none.json'"),
        ("--security a=b --url http://127.0.0.1", "--security needs --openapi"),
    ],
)
def test_a_faulty_addition_is_told(cli, options, cause):
    done = cli("mcp", "add", "shop", *options.split())
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_an_api_needs_no_sdk(cli, server, tmp_path):
    (old := tmp_path / "old/mcp-1.0.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Metadata-Version: 2.1\nName: mcp\nVersion: 1.0")
    (tmp_path / "old/mcp.py").write_text("raise ImportError('the SDK was imported')")
    for command in (
        ["mcp", "add", "shop", "--openapi", "shop.json", "--url", server.url],
        ["mcp", "list"],
        ["run", "-e", CALL],
    ):
        done = cli(*command, PYTHONPATH=str(old.parent))
        assert (done.returncode, done.stderr) == (0, "")


def test_an_engine_with_no_api_imports_nothing_for_one(python):
    code = "import sys, toolweave; toolweave.run('1'); print([m for m in sys.modules if 'openapi' in m or m == 'yaml'])"
    assert python("-c", code).stdout == "[]\n"


TRACED = """
import json, sys, toolweave
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from toolweave_bridge.telemetry.background import flush

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(exporter := InMemorySpanExporter()))
toolweave.run("for (const _ of [1, 2]) await tools.api__shop__list()", mcp=json.loads(sys.argv[1]))
flush()
print(json.dumps([dict(span.attributes) for span in exporter.get_finished_spans() if "api__" in span.name]))
"""


@pytest.mark.slow
def test_a_trace_does_not_take_a_call_for_mcps(python, server, tmp_path):
    spans = json.loads(python("-c", TRACED, json.dumps(config(tmp_path, THINGS, server.url))).stdout)
    assert [(span["gen_ai.tool.type"], "mcp.method.name" in span) for span in spans] == [("extension", False)] * 2


@pytest.mark.slow
async def test_the_gateway_serves_an_api(server, tmp_path):
    (file := tmp_path / "apis.json").write_text(json.dumps(config(tmp_path, THINGS, server.url)))
    command = ["-m", "toolweave", "serve", "--mcp", str(file)]
    program = StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ), cwd=tmp_path)
    async with stdio_client(program, errlog=subprocess.DEVNULL) as streams, ClientSession(*streams) as client:
        await client.initialize()
        description = (await client.list_tools()).tools[0].description
        found = await client.call_tool("tool_search", {"query": "list the things"})
        result = await client.call_tool("codemode", {"code": CALL})
    assert "The APIs: shop." in description[:2000] and "MCP" not in description
    assert "api__shop__list(" in found.content[0].text and '{"ok":true}' in result.content[0].text


def test_a_run_that_used_an_api_is_saved_and_tested(cli, server, tmp_path):
    assert cli("mcp", "add", "shop", "--openapi", "shop.json", "--url", server.url).returncode == 0
    code = "return (await tools.api__shop__create({body: 1})).data"
    assert cli("run", "-e", code, "--session", "s.jsonl", "--run-id", "first").returncode == 0
    assert cli("script", "save", "job", "--session", "s.jsonl", "first", "--test").returncode == 0
    assert (cli("script", "test").stdout, len(server.received)) == ("job: passed, calls: 1\n", 1)
    assert cli("run", "job").stdout == '{"ok":true}\n'
    (tmp_path / "project/shop.json").write_text(
        json.dumps(THINGS).replace('"schema": {}', '"schema": {"type": "object"}')
    )
    assert "schema of api__shop__create no longer fits" in cli("script", "test").stdout
