"""Toolweave on Windows Python under Wine: its own tests there, and what takes a second system to see."""

import json
import re
import shutil
import signal
import subprocess
import sys

import httpx
import psutil
import pytest
from mcp import Client, StdioServerParameters

from gateway.serving import User, script, status, text
from ports import wait_until
from servers.starting import HERE as SERVERS
from windows.wine import ROOT, Wine, booted, windows_path

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SUITES = {
    "script cases": ["cases"],
    "sessions": ["sessions", "formats", "scale/test_contract.py"],
    "crashes": ["durable"],
    "windows": ["windows/test_on_windows.py"],
}
ASK_IF_LARGE = '[[rule]]\ntools = "mcp__sdk__echo"\nwhen = "args.a > 100"\naction = "ask"'


@pytest.fixture(scope="module")
def running():
    with booted():
        yield


@pytest.fixture
def wine(running, tmp_path):
    return Wine(tmp_path)


@pytest.fixture
def shop(wine):
    """The options of the example with refunds, which is copied to where commands run."""
    shutil.copytree(ROOT / "examples" / "refunds", wine.folder, dirs_exist_ok=True)
    return ["--tools", "tools.py", "--policy", "policy.toml"]


def on_linux(folder, *arguments):
    command = [sys.executable, "-m", "toolweave", *arguments]
    return subprocess.run(command, cwd=folder, input="", capture_output=True, text=True)


@pytest.mark.parametrize("suite", SUITES)
def test_the_tests_pass_there(wine, suite):
    paths = [f"tests/{path}" for path in SUITES[suite]]
    done = wine.run("-m", "pytest", "-q", "-n0", "--tb=short", "-p", "no:cacheprovider", *paths, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    passed, skipped = (sum(map(int, re.findall(rf"(\d+) {word}", done.stdout))) for word in ("passed", "skipped"))
    assert passed > 10 * skipped


async def test_a_gateway_in_front_of_a_python_server(wine):
    server = {"command": wine.python, "args": [windows_path(SERVERS / "sdk_server.py"), "stdio"]}
    (wine.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"sdk": server}}))
    (wine.folder / "policy.toml").write_text(ASK_IF_LARGE)
    command = wine.command("-m", "toolweave", "serve", "--mcp", "mcp.json", "--policy", "policy.toml")
    # Under Wine, Python takes only a pipe for its standard error.
    piped = ["-c", 'exec "$@" 2> >(cat >&2)', "bash", *command]
    gateway, user = StdioServerParameters(command="bash", args=piped, env=wine.env, cwd=wine.folder), User()
    async with Client(gateway, elicitation_callback=user) as client:
        code = "return store('a', (await tools.mcp__sdk__echo({a: 203})).structuredContent.a)"
        assert (status(await script(client, code)), len(user.questions)) == ("completed", 1)
        assert "203 Grüße 中" in text(await script(client, "return load('a') + ' Grüße 中'"))
        handed = (await script(client, "file('a.csv', 'a\\nb\\r\\n')")).content[-1].text
    (saved,) = wine.folder.glob("local/toolweave/output/*/a.csv")
    assert (saved.read_bytes(), windows_path(saved) in handed) == (b"a\nb\r\n", True)


def test_killing_the_host_leaves_no_process(wine):
    """The worker spins, and the server, which a batch file starts, has a child and outlasts its input."""
    tools = [{"name": "act", "inputSchema": {"type": "object"}}]
    (settings := wine.folder / "server.json").write_text(json.dumps({"tools": tools, "stubborn": 1}))
    (wine.folder / "server.cmd").write_text(f'@"{wine.python}" -IS "{windows_path(SERVERS / "plain_server.py")}" %*')
    server = {"command": ".\\server", "args": [windows_path(settings)]}
    (wine.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"s": server}}))

    def left():
        named = psutil.process_iter(["cmdline"])
        return [one for one in named if windows_path(wine.folder) in " ".join(one.info["cmdline"] or ())]

    code = "await tools.mcp__s__act({mark: 'called'}); for (;;);"
    with wine.start("-m", "toolweave", "run", "--mcp", "mcp.json", "-e", code) as host:
        try:
            wait_until(lambda: (wine.folder / "called").exists() and len(left()) >= 4)
        finally:
            host.kill()
    wait_until(lambda: not left(), 20)


@pytest.mark.parametrize("begins_on", ["windows", "linux"])
def test_a_paused_run_and_a_large_value_move_between_systems(wine, shop, begins_on):
    systems = [wine.cli, lambda *arguments: on_linux(wine.folder, *arguments)]
    first, second = systems if begins_on == "windows" else reversed(systems)
    assert first("run", "--session", "here#Shop", "-e", "store('big', 'é\\n'.repeat(2e6))").returncode == 0
    paused = first("run", "refund.js", "--session", "here#Shop", "--json", *shop)
    assert paused.returncode == 3, paused.stderr
    shutil.move(wine.folder / "here", wine.folder / "there")
    run, session = json.loads(paused.stdout)["run_id"], ["--session", "there#Shop"]

    done = second("resume", run, *session, "--approve", "all", *shop)
    assert done.stdout.strip() == '["fulfilled","fulfilled","fulfilled"]', done.stderr
    assert sorted((wine.folder / "refunds.log").read_text().splitlines()) == ["1 20", "2 150", "3 300"]
    assert second("run", *session, "-e", "return load('big') == 'é\\n'.repeat(2e6)").stdout.strip() == "true"
    assert first("replay", run, *session).stdout == done.stdout
    assert first("session", "verify", "there#Shop").returncode == 0
    assert not any(b"\r" in path.read_bytes() for path in (wine.folder / "there").rglob("*.jsonl"))


def test_the_console_shows_what_waits_and_stops_on_ctrl_c(wine, shop):
    assert wine.cli("run", "refund.js", "--session", "sessions#shop", *shop).returncode == 3
    with wine.start("-m", "toolweave", "console", "--sessions", "sessions", "--port", "0", *shop) as console:
        try:
            link = re.search(r"http://\S+", console.stderr.readline())[0]
            with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as browser:
                wait_until(lambda: "large refunds" in browser.get(link).text)
            console.send_signal(signal.SIGINT)
            assert console.wait(60) == 0
        finally:
            console.kill()


def test_the_compiled_vm_is_kept_but_not_where_others_can_write(wine):
    assert wine.cli("run", "-e", "1").returncode == 0
    (compiled,) = wine.folder.glob("local/toolweave/Cache/compiled/*.cwasm")
    assert re.search(r"ok +cache", wine.cli("diagnose").stdout)
    # Wine shows this as a right that everyone has.
    compiled.parent.chmod(0o777)
    compiled.write_bytes(b"planted")
    assert "can be written by others" in wine.cli("diagnose").stdout
    assert compiled.read_bytes() == b"planted"
