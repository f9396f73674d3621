"""Configuration as other clients save it. Nothing here connects."""

import json
import re
from pathlib import Path

import pytest

from toolweave import Engine, UsageError
from toolweave_mcp.config.places import global_file
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.secrets import Secrets

SAMPLES = Path(__file__).with_name("configs")
TOKEN = "token-value"
WIKI = "https://wiki.example.invalid/mcp"
SOME_TOOLS = {"include_tools": ["read", "write"], "exclude_tools": ["write"]}
NOTES = {"command": "example-notes", "args": ["--root", "notes"]}

# Some of each entry's settings, None if it is switched off, or why it cannot be used.
EXPECTED = {
    "claude_desktop.json": {
        "notes": {"args": ["--root", "/srv/example/My Notes"]},
        "win-wrapped": {"args": ["/c", "example-win", "C:\\Example\\data"]},
        "shell-wrapped": {"command": "bash"},
        "no-args": {"env": {"EXTRA_HEADERS": '{"X-Team": "blue"}'}},
    },
    "claude_desktop_no_servers.json": {},
    "codex_config.toml": {
        "team-notes": {"env": {"EXAMPLE_TOKEN": TOKEN, "LOG_LEVEL": "warn"}, "timeout": 90, **SOME_TOOLS},
        "wikiDocs": {"headers": {"X-Team": "blue", "X-Tenant": "acme", "Authorization": f"Bearer {TOKEN}"}},
        "parked": None,
    },
    "codex_no_servers.toml": {},
    "cursor_mcp.json": {
        "tickets": {"args": ["/project/tickets.db"]},
        "parked": None,
        "wiki": {"url": f"{WIKI}?space=demo", "headers": {"X-Key": TOKEN}},
        "old-sse": {"type": None},
    },
    "gemini_settings.json": {
        "notes": {"timeout": 20, "trust_hints": False, **SOME_TOOLS},
        "wiki": {"url": WIKI, "type": "http"},
        "old-sse": {"type": None},
        "parked": None,
    },
    "opencode.jsonc": {
        "notes": {"args": ["--root", "./notes"], "env": {"NOTES_KEY": TOKEN}, "startup_timeout": 8},
        "wiki": {"headers": {"Authorization": f"Bearer {TOKEN}"}, "oauth": False, "exposure": "hidden"},
        "parked": None,
    },
    "vscode_mcp.jsonc": {
        "wiki": "the environment variable TENANT_NAME is not set",
        "notes": {"env": {"NOTES_KEY": "wiki-key"}},
        "untyped": {"args": ["./out/main.js"]},
    },
    "zed_nested_command.json": {"notes": NOTES | {"env": {"LOG_LEVEL": "warn"}}},
    "zed_settings.jsonc": {
        "notes": NOTES,
        "plain": {},
        "wiki": {"url": WIKI},
        "packaged": "needs a `command` or a `url`",
    },
}
SAVED = {
    "as it is": lambda text: text,
    "byte order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "trailing commas": lambda text: re.sub(r'(?<!\\)(["e}\]])(\s+[}\]]|(?<=")\])', r"\1,\2", text),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
def test_each_clients_file_loads(sample, how, tmp_path, monkeypatch):
    for name, value in {"EXAMPLE_TOKEN": TOKEN, "EXAMPLE_TENANT": "acme", "WIKI_KEY": "wiki-key"}.items():
        monkeypatch.setenv(name, value)
    text = SAVED[how](sample.read_text())
    # TOML allows them only in arrays.
    (tmp_path / sample.name).write_bytes((text.replace(", }", " }") if sample.suffix == ".toml" else text).encode())
    server_pool, expected = ServerPool(tmp_path / sample.name, workspace="/project"), EXPECTED[sample.name]
    assert [one.name for one in server_pool.configured] == list(expected)
    for one in server_pool.configured:
        if isinstance(wanted := expected[one.name], dict):
            assert server_pool.connection_config(one, None, Secrets()).entry.model_dump(include=set(wanted)) == wanted
        else:
            assert one.entry is None
            assert wanted in one.problem if wanted else not one.problem


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("npx server", "must be an object"),
        ({"command": "x", "url": "https://x.invalid"}, "not both"),
        ({"command": "x", "excludeTool": ["a"]}, "Did you mean 'excludeTools'"),
        ({"command": "x", "args": "a b"}, "args: Input should be a valid list"),
        ({"command": "x", "rate": "often"}, "30/minute"),
        ({"command": "x", "exposure": "all"}, "exposure: Input should be"),
        ({"url": "x.invalid"}, "must be like https"),
        ({"url": "https://x.invalid", "headers": {"A": "b\r\nC: d"}}, "one line"),
        ({"url": "http://x.invalid", "auth": {"provider": "p"}}, "only to HTTPS"),
    ],
)
def test_a_bad_entry_is_named_and_spoils_no_other(entry, cause):
    bad, good = ServerPool({"mcpServers": {"bad": entry, "good": {"command": "x"}}}).configured
    assert bad.problem.startswith("The MCP server 'bad' cannot be used") and cause in bad.problem
    assert good.entry


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n"mcpServers": {,}}', "line 2"),
        (b'{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' is given twice"),
        (b'{"mcpservers": {"a": {"command": "x"}}}', "should be 'mcpServers'"),
        (b'{"mcpServers": []}', "must be an object"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, cause):
    (tmp_path / "mcp.json").write_bytes(content)
    with pytest.raises(UsageError, match=f"mcp.json: .*{cause}"):
        Engine(mcp=tmp_path / "mcp.json")


def test_only_the_global_file_may_send_a_providers_token(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    global_file().parent.mkdir()
    for path in (global_file(), tmp_path / "other.json"):
        path.write_text(json.dumps({"mcpServers": {"s": {"url": "https://x.invalid", "auth": {"provider": "p"}}}}))
    assert ServerPool(True).configured[0].entry
    assert "`auth` is allowed only in" in ServerPool(tmp_path / "other.json").configured[0].problem
    assert ServerPool(None).configured == []


async def test_file_tools_cannot_touch_configuration_or_credentials(tmp_path, monkeypatch):
    for kind in ("CONFIG", "DATA"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / kind))
    (tmp_path / "mcp.json").write_text("{}")
    async with Engine(mcp=tmp_path / "mcp.json", workspace=tmp_path) as engine:
        for path in ("mcp.json", ".toolweave/mcp.json", "CONFIG/toolweave/trusted/x", "DATA/toolweave/credentials/x"):
            assert "protected" in (await engine.call("write", {"path": path, "content": ""})).text


def test_an_override_hides_no_less_than_the_entry_did():
    first = {"s": {"command": "x", "toolExposure": {"wipe": "hidden"}, "excludeTools": ["a"]}}
    later = {"s": {"toolExposure": {"*": "direct"}, "excludeTools": ["b"]}}
    entry = ServerPool([{"mcpServers": first}, {"mcpServers": later}]).configured[0].entry
    assert [entry.exposure_of(name) for name in ("wipe", "a", "b", "c")] == ["hidden"] * 3 + ["direct"]


def test_claude_codes_servers_for_this_project_count():
    projects = {str(Path.cwd()): {"mcpServers": {"here": {"command": "x", "timeout": 30}}}}
    here, pasted = ServerPool({"projects": projects, "mcpServers": {"b": {"command": "x", "trust": True}}}).configured[
        ::-1
    ]
    assert (here.entry.timeout, pasted.name) == (30, "b")
