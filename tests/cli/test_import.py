"""`toolweave mcp import`: what it keeps, what it asks, and the entry that it prints."""

import json
import os
import re
import tomllib

import pytest
from mcp import Client, StdioServerParameters

from cli.terminal import run_in_terminal
from servers.starting import config, plain
from toolweave_mcp.client.process import CERTIFICATE_VARIABLES

SERVE = ["serve", "--mcp-errors", "throw", "--timers"]
DB = {"command": "example-db", "env": {"KEY": "${DB_KEY}", "BASE": "/srv", "DATA": "${BASE}/data"}}


@pytest.fixture(autouse=True)
def global_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    others = filter(re.compile("(?i)XDG_(DATA|STATE)|CLAUDE_CONFIG|CODEX|.*PROXY").match, os.environ)
    for name in (*others, *CERTIFICATE_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config" / "toolweave" / "mcp.json"


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(document if isinstance(document, str) else json.dumps(document))


def entry_to_paste(done):
    return done.stdout.partition("in place of the imported servers")[2].partition(":\n")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "document", "keys", "reference"),
    [
        (".mcp.json", config(db=DB), ["mcpServers", "toolweave", "env"], "${DB_KEY}"),
        (".cursor/mcp.json", config(db=DB), ["mcpServers", "toolweave", "env"], "${env:DB_KEY}"),
        (".vscode/mcp.json", {"servers": {"db": DB}}, ["servers", "toolweave", "env"], "${env:DB_KEY}"),
        (
            ".vscode/mcp.json",
            {"servers": {"db": DB | {"env": {"KEY": "${input:db-key}"}}}, "inputs": [{"id": "db-key"}]},
            ["servers", "toolweave", "env"],
            "${input:db-key}",
        ),
        ("opencode.json", {"mcp": {"db": DB}}, ["mcp", "toolweave", "environment"], "{env:DB_KEY}"),
        (
            "settings.json",
            {"context_servers": {"db": DB}},
            ["context_servers", "toolweave", "env"],
            "PUT THE VALUE OF DB_KEY HERE",
        ),
    ],
)
def test_the_gateways_entry_is_in_the_clients_own_format(cli, tmp_path, monkeypatch, name, document, keys, reference):
    monkeypatch.setenv("DB_KEY", "hunter2")
    save(tmp_path / name, document)
    done = cli("mcp", "import", name, "--no-connect")
    entry = json.loads(entry_to_paste(done))[keys[0]][keys[1]]
    assert entry[keys[2]] == {"XDG_CONFIG_HOME": str(tmp_path / "config"), "DB_KEY": reference}
    assert entry.get("args", entry["command"])[-4:] == SERVE
    assert "hunter2" not in done.stdout + done.stderr
    save(tmp_path / name, entry_to_paste(done))
    assert "it is Toolweave's gateway" in cli("mcp", "import", name, "--no-connect").stderr


@pytest.mark.slow
def test_the_gateways_entry_has_every_certificate_variable(cli, tmp_path, monkeypatch):
    for name in CERTIFICATE_VARIABLES:
        monkeypatch.setenv(name, "/etc/ours.pem")
    save(tmp_path / ".mcp.json", config(db={"command": "x"}))
    entry = json.loads(entry_to_paste(cli("mcp", "import", ".mcp.json", "--no-connect")))["mcpServers"]["toolweave"]
    assert entry["env"].keys() == {"XDG_CONFIG_HOME", *CERTIFICATE_VARIABLES}


@pytest.mark.slow
async def test_codexs_entry_starts_a_gateway_whose_servers_get_their_variables(cli, tmp_path, global_file, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    earlier = {"url": "${WIKI_URL}", "headers": {"A": "${WIKI_KEY:-}"}, "auth": {"provider": "acme"}}
    save(global_file, config(earlier=earlier))
    server = plain(tmp_path, ["get_user", "wipe"]) | {"env_vars": ["DB_KEY"], "disabled_tools": ["wipe"]}
    lines = [f"{key} = {json.dumps(value)}" for key, value in server.items()]
    off = '[mcp_servers.off]\ncommand = "x"\nenabled = false\nenv_vars = ["UNUSED"]'
    save(tmp_path / "config.toml", "\n".join(["[mcp_servers.db]", *lines, off]))
    entry = tomllib.loads(entry_to_paste(cli("mcp", "import", "config.toml")))["mcp_servers"]["toolweave"]
    assert entry["env_vars"] == ["XDG_CONFIG_HOME", "ACME_API_KEY", "DB_KEY", "WIKI_KEY", "WIKI_URL", "no_proxy"]
    env = {name: value for name, value in (os.environ | {"DB_KEY": "k"}).items() if name in entry["env_vars"]}
    code = "return [(await tools.mcp__db__get_user()).json().env.DB_KEY, ALL_TOOLS.map(tool => tool.name)]"
    async with Client(StdioServerParameters(command=entry["command"], args=entry["args"], env=env)) as client:
        result = await client.call_tool("codemode", {"code": code})
    assert '["k",["mcp__db__get_user"]]' in "".join(block.text for block in result.content)


@pytest.mark.slow
def test_restrictions_are_imported_and_a_server_whose_own_are_unknown_is_not(cli, tmp_path, global_file):
    save(tmp_path / ".mcp.json", config(db={"command": "x"}, old={"command": "x"}))
    save(tmp_path / ".claude/settings.json", "{")
    refused = cli("mcp", "import", ".mcp.json", "--no-connect")
    assert (refused.returncode, entry_to_paste(refused)) == (1, "")
    assert "Skipped db" in refused.stderr and "settings.json" in refused.stderr
    rules = {"deny": ["mcp__db__wipe"], "ask": ["mcp__db__send_*"]}
    save(tmp_path / ".claude/settings.json", {"permissions": rules, "disabledMcpjsonServers": ["old"]})
    done = cli("mcp", "import", ".mcp.json", "--no-connect")
    assert 'Kept: "ask":["send_*"]' in done.stdout and "Imported old, which is switched off" in done.stdout
    assert json.loads(global_file.read_text()) == config(
        db={"command": "x", "excludeTools": ["wipe"], "ask": ["send_*"]}, old={"command": "x", "enabled": False}
    )


@pytest.mark.slow
def test_on_a_terminal_each_proposal_is_offered_and_only_a_yes_saves_it(tmp_path, global_file):
    servers = {name: plain(tmp_path, ["get_a", "get_b", "send"]) for name in ("yes", "enter", "ended")}
    save(tmp_path / "theirs.json", config(**servers))

    def read_only_after(typed):
        done = run_in_terminal("mcp", "import", "theirs.json", typed=typed, cwd=tmp_path)
        assert done.returncode == 0 and b"--accept-read-only" not in done.stdout
        saved = json.loads(global_file.read_text())["mcpServers"]
        return done.stderr.decode(), [entry.get("readOnly") for entry in saved.values()]

    shown, read_only = read_only_after(b"Y\n\n\x04")
    assert "These tools of yes seem to change nothing: get_a, get_b" in shown
    assert read_only == [["get_*"], None, None]
    shown, read_only = read_only_after(b"no\nyes\n")
    assert "tools of yes" not in shown
    assert read_only == [["get_*"], None, ["get_*"]]
