import json
import sys
from pathlib import Path

import pytest

from cli.terminal import run_in_terminal
from servers.starting import HERE, config, plain


@pytest.fixture(autouse=True)
def global_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config" / "toolweave" / "mcp.json"


def states(cli):
    return {row["name"]: row["state"] for row in json.loads(cli("mcp", "list", "--json").stdout)}


@pytest.mark.slow
def test_a_server_is_added_used_and_removed(cli, tmp_path, global_file):
    entry = plain(tmp_path, ["get_user", "send_mail"])
    assert cli("mcp", "add", "s", "--env", "A=${HOME}", "--", entry["command"], *entry["args"]).returncode == 0
    assert (global_file.stat().st_mode & 0o077, "${HOME}" in global_file.read_text()) == (0, True)
    assert "already has 's'" in cli("mcp", "add", "s", "--url", "https://x.invalid").stderr
    assert cli("run", "-e", "return (await tools.mcp__s__get_user()).json().env.A").stdout == f"{Path.home()}\n"
    assert cli("run", "-e", "return Object.keys(tools)").stdout == '["mcp__s__get_user","mcp__s__send_mail"]\n'
    assert cli("run", "-e", "return ALL_TOOLS", "--no-mcp").stdout == "[]\n"
    assert [found["name"] for found in json.loads(cli("tools", "sending", "--json").stdout)] == ["mcp__s__send_mail"]
    cli("mcp", "add", "broken", "--", "no-such-program")
    listed = cli("mcp", "list")
    assert (listed.returncode, "get_user, send_mail" in listed.stdout, "cannot start" in listed.stdout) == (
        1,
        True,
        True,
    )
    cli("mcp", "remove", "s")
    assert states(cli) == {"broken": "failed"}


@pytest.mark.slow
def test_a_projects_file_counts_only_while_its_content_is_trusted(cli, tmp_path):
    cli("mcp", "add", "mine", "--", "no-such-program")
    (project := tmp_path / ".toolweave" / "mcp.json").parent.mkdir()
    project.write_text(json.dumps(config(theirs=plain(tmp_path), mine={"enabled": False})))
    assert "toolweave mcp trust" in cli("mcp", "list").stderr
    cli("mcp", "add", "-l", "added", "--", "no-such-program")
    assert states(cli) == {"mine": "failed"}
    cli("mcp", "trust")
    cli("mcp", "remove", "-l", "added")
    assert states(cli) == {"mine": "disabled", "theirs": "connected"}
    project.write_text(project.read_text() + " ")
    assert states(cli) == {"mine": "failed"}


@pytest.mark.slow
def test_import_proposes_patterns_and_keeps_what_was_there(cli, tmp_path, global_file):
    global_file.parent.mkdir(parents=True)
    global_file.write_text('// Mine.\n{"other": 1, "mcpServers": {"taken": {"command": "mine"}}}')
    tools = [
        "get_a",
        "get_b",
        "list_a",
        "list_and_purge",
        "send",
        {"name": "peek", "annotations": {"readOnlyHint": True}},
    ]
    theirs = {"s": plain(tmp_path, tools), "taken": {"command": "x"}, "unset": {"command": "x", "args": ["${input:k}"]}}
    (tmp_path / "theirs.json").write_text(json.dumps({"servers": theirs}))
    first = cli("mcp", "import", "theirs.json")
    assert (first.returncode, "Skipped taken" in first.stderr) == (1, True)
    assert 'Proposed: "readOnly":["get_*","list_a","peek"]' in first.stdout
    assert "readOnly" not in global_file.read_text()
    cli("mcp", "import", "theirs.json", "--accept-read-only")
    theirs["s"]["readOnly"], theirs["taken"] = ["get_*", "list_a", "peek"], {"command": "mine"}
    assert json.loads(global_file.read_text()) == {"other": 1, "mcpServers": theirs}
    assert [path.read_text()[:8] for path in global_file.parent.glob("*.bak")] == ["// Mine."]


@pytest.mark.slow
def test_a_servers_question_is_asked_in_the_terminal(tmp_path):
    entry = {"command": sys.executable, "args": [f"{HERE}/sdk_server.py", "stdio"]}
    (tmp_path / "mcp.json").write_text(json.dumps(config(s=entry)))
    code = "return (await tools.mcp__s__ask()).json().content"
    done = run_in_terminal("run", "--mcp", "mcp.json", "-e", code, typed=b"y\nAnn\nold\n41\n", cwd=tmp_path)
    assert json.loads(done.stdout) == {"name": "Ann", "age": 41}
    assert b"asks: Who?" in done.stderr


def test_import_leaves_out_the_gateway_itself(cli, tmp_path):
    servers = {"gate": {"command": "/bin/toolweave", "args": ["serve"]}, "other": {"command": "other"}}
    (tmp_path / "client.json").write_text(json.dumps({"mcpServers": servers}))
    done = cli("mcp", "import", "client.json", "--no-connect", "--local")
    assert "Skipped gate: it is Toolweave's gateway" in done.stderr
    assert "Imported other" in done.stdout
