"""What a user set in another client means the same here, whether its file is read or imported. Nothing connects."""

import json
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

import pytest

from servers.starting import plain
from toolweave import Engine
from toolweave_mcp.config.clients.base import ConfigFile
from toolweave_mcp.config.dialects import servers_in
from toolweave_mcp.config.entries import check_entry, matches
from toolweave_mcp.config.reading import parse
from toolweave_mcp.config.restrictions import patterns_after
from toolweave_mcp.config.variables import host_variables
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.secrets import Secrets

DB = {"command": "example-db"}
USUAL = {"mcpServers": {"db": DB}}
OPENCODE = {"mcp": {"db": {"type": "local", "command": ["example-db"]}}}
CODEX = '[mcp_servers.db]\ncommand = "example-db"\n'
ZED = {"context_servers": {"db": DB}}
TOOLS = ("get_row", "add_row", "drop.table")
CLAUDE, GEMINI = ".claude/settings.json", "~/.gemini/settings.json"
POLICY = "~/.gemini/policies/mine.toml"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in an empty project, as a user who has no settings."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)
    return folder


def saved(files):
    """Write some files, and give the path of the first. `HERE` in one stands for the current folder."""
    for name, content in files.items():
        (path := Path(name).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text((content if isinstance(content, str) else json.dumps(content)).replace("HERE", str(Path.cwd())))
    return Path(next(iter(files))).expanduser().absolute()


def imported(path):
    """Give a file's servers as the global file would hold them."""
    entries = servers_in(ConfigFile(parse(path.read_bytes(), path), path, is_for_any_folder=True)).entries
    dumped = {name: check_entry(one).model_dump(by_alias=True, exclude_defaults=True) for name, one in entries.items()}
    return {"mcpServers": dumped}


def verdicts(config):
    """Say what becomes of a call of each of `TOOLS`, or that the server is off."""
    (server,) = ServerPool(config).configured
    assert not server.problem
    if not (entry := server.entry):
        return "off"
    return " ".join(
        "hidden" if entry.exposure_of(tool) == "hidden" else "asks" if entry.asks_before(tool) else "runs"
        for tool in TOOLS
    )


def expanded(config):
    pool = ServerPool(config)
    return pool.connection_config(pool.configured[0], None, Secrets()).entry


def claude(**settings):
    return {".mcp.json": USUAL, CLAUDE: settings}


def zed(**agent):
    return {"~/.config/zed/settings.json": ZED | {"agent": agent}}


def rule(**keys):
    return "[[rule]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


RESTRICTED = {
    "ours": ({"mcp.json": {"mcpServers": {"db": DB | {"ask": ["*", "!get_*"]}}}}, "runs asks asks"),
    "ours, pasted": ({"mcp.json": {"db": DB | {"excludeTools": ["add_row\u00a0"]}}}, "runs hidden runs"),
    "two spellings of one list": (
        {"mcp.json": {"db": DB | {"disabledTools": ["get_row"], "excludeTools": ["add_row"]}}},
        "hidden hidden runs",
    ),
    "a switch in quotes": ({"mcp.json": {"db": DB | {"disabled": "True"}}}, "off"),
    "another client's side file": ({"mcp.json": USUAL, CLAUDE: {"permissions": {"deny": ["*"]}}}, "runs runs runs"),
    "claude: off here": ({"~/.claude.json": USUAL | {"projects": {"HERE": {"disabledMcpServers": ["db"]}}}}, "off"),
    "claude: a project's server off": (
        {".mcp.json": USUAL, "~/.claude.json": {"projects": {"HERE": {"disabledMcpServers": ["db"]}}}},
        "off",
    ),
    "claude: rejected": ({".mcp.json": USUAL, ".claude/settings.local.json": {"disabledMcpjsonServers": "db"}}, "off"),
    "claude: rejection is not for the user's": (
        {"~/.claude.json": USUAL, CLAUDE: {"disabledMcpjsonServers": ["db"]}},
        "runs runs runs",
    ),
    "claude: tools": (
        claude(permissions={"deny": ["mcp__db__drop_table", "Bash(rm:*)"], "ask": ["mcp__db__add_*"]}),
        "runs asks hidden",
    ),
    "claude: no allow lifts a rule": (
        claude(permissions={"allow": ["mcp__db__get_row"]}) | {f"~/{CLAUDE}": {"permissions": {"ask": ["mcp__db"]}}},
        "asks asks asks",
    ),
    "claude: every server": (claude(permissions={"deny": ["mcp__*__add*"]}), "runs hidden runs"),
    "claude: other servers": (claude(permissions={"deny": ["mcp__d", "mcp__db2__*", "Read"]}), "runs runs runs"),
    "claude: denied by command": (claude(deniedMcpServers=[{"serverCommand": ["example-db"]}]), "off"),
    "claude: denied by URL": (
        claude(deniedMcpServers=[{"serverUrl": "https://*.invalid/mcp"}])
        | {".mcp.json": {"mcpServers": {"db": {"url": "https://db.invalid/mcp/?a=1"}}}},
        "off",
    ),
    "claude: allowed": (claude(allowedMcpServers=[{"serverName": "db"}]), "runs runs runs"),
    "claude: none allowed": (claude(allowedMcpServers=[]), "off"),
    "claude: a hook for all tools": (claude(hooks={"PreToolUse": [{"matcher": "*"}]}), "runs runs runs"),
    "claude: policies": (
        {
            ".mcp.json": {
                "db": DB
                | {
                    "tools": [
                        {"name": "add_row", "permission_policy": "always_ask"},
                        {"name": "drop.table", "permission_policy": "always_deny"},
                    ]
                }
            }
        },
        "runs asks hidden",
    ),
    "opencode: the last rule wins": (
        {"opencode.json": OPENCODE | {"permission": {"db_add_row": "allow", "db_*": "deny", "db_get_*": "ask"}}},
        "asks hidden hidden",
    ),
    "opencode: exceptions": (
        {"opencode.json": OPENCODE | {"permission": {"*": "ask", "*_get_*": "allow", "bash": {"rm *": "deny"}}}},
        "runs asks asks",
    ),
    "opencode: one word": ({"opencode.json": OPENCODE | {"permission": "ask"}}, "asks asks asks"),
    "opencode: switches under a catch-all": (
        {"opencode.json": OPENCODE | {"tools": {"db*": False, "db_get_row": True}, "permission": {"*": "ask"}}},
        "asks hidden hidden",
    ),
    "opencode: the default agent": (
        {
            "opencode.json": OPENCODE
            | {"agent": {"build": {"tools": {"db_drop_table": False}}, "plan": {"permission": "deny"}}}
        },
        "runs runs hidden",
    ),
    "opencode: an agent that another file defines": (
        {
            "opencode.json": OPENCODE | {"default_agent": "safe"},
            "~/.config/opencode/opencode.json": {"agent": {"safe": {"permission": {"db_add_row": "deny"}}}},
        },
        "runs hidden runs",
    ),
    "opencode: earlier names": (
        {
            "opencode.json": OPENCODE | {"mode": {"build": {"tools": {"db_add_row": False}}}},
            "~/.config/opencode/config.json": {"permission": {"db_get_row": "ask"}},
        },
        "asks hidden runs",
    ),
    "opencode: off in this project": (
        {"~/.config/opencode/opencode.json": OPENCODE, "opencode.jsonc": {"mcp": {"db": {"enabled": False}}}},
        "off",
    ),
    "opencode: a project lifts nothing": (
        {
            "~/.config/opencode/opencode.json": OPENCODE | {"permission": {"db_add*": "deny"}},
            ".opencode/opencode.json": {"permission": {"*": "ask", "db_*_row": "allow"}},
        },
        "runs hidden asks",
    ),
    "opencode: second format": (
        {
            "opencode.json": {
                "mcp": {"servers": OPENCODE["mcp"], "timeout": {"startup": 5000}},
                "permissions": [
                    {"action": "*", "resource": "*", "effect": "deny"},
                    {"action": "db_get_row", "resource": "*", "effect": "allow"},
                ],
            }
        },
        "runs hidden hidden",
    ),
    "gemini: switched off": (
        {".gemini/settings.json": USUAL, "~/.gemini/mcp-server-enablement.json": {"DB": {"enabled": False}}},
        "off",
    ),
    "gemini: an empty list allows all": ({GEMINI: USUAL | {"mcp": {"allowed": []}}}, "runs runs runs"),
    "gemini: excluded by the project": ({GEMINI: USUAL, ".gemini/settings.json": {"mcp": {"excluded": ["db"]}}}, "off"),
    "gemini: tools": (
        {GEMINI: USUAL | {"tools": {"exclude": ["mcp_db_drop.table", "get_row"], "confirmationRequired": ["mcp_*"]}}},
        "hidden asks hidden",
    ),
    "gemini: earlier names": ({GEMINI: USUAL | {"excludeTools": ["db__add_row"]}}, "runs hidden runs"),
    "gemini: a server's name with a space": (
        {GEMINI: {"mcpServers": {"my db": DB}, "tools": {"exclude": ["mcp_my_db_add_row"]}}},
        "runs hidden runs",
    ),
    "gemini: policies": (
        {
            GEMINI: USUAL,
            POLICY: rule(mcpName="db", toolName="get_row", decision="allow", priority=200)
            + rule(toolName=["mcp_db_drop.table"], decision="deny", priority=100)
            + rule(mcpName="*", toolName="*", decision="ask_user", priority=10)
            + rule(mcpName="other", decision="deny", priority=900)
            + rule(toolName="*", decision="deny", priority=900, modes=["plan"])
            + rule(toolName="get_row", decision="deny", priority=900),
        },
        "runs asks hidden",
    ),
    "codex: one tool": (
        {"config.toml": CODEX + '[mcp_servers.db.tools.add_row]\napproval_mode = "prompt"'},
        "runs asks runs",
    ),
    "codex: all but one": (
        {"config.toml": CODEX + 'default_tools_approval_mode = "writes"\ntools.get_row.approval_mode = "approve"'},
        "runs asks asks",
    ),
    "codex: this project": (
        {"~/.codex/config.toml": CODEX, ".codex/config.toml": '[mcp_servers.db]\nenabled_tools = ["get_row"]'},
        "runs hidden hidden",
    ),
    "codex: on for this project": (
        {".codex/config.toml": CODEX + "enabled = true", "~/.codex/config.toml": CODEX + "enabled = false"},
        "runs runs runs",
    ),
    "zed: a profile": (
        zed(profiles={"write": {"context_servers": {"db": {"tools": {"add_row": False}}}}}),
        "runs hidden runs",
    ),
    "zed: another profile": (
        zed(default_profile="mine", profiles={"mine": {"context_servers": {"db": {"tools": {"get_row": True}}}}}),
        "runs hidden hidden",
    ),
    "zed: permissions": (
        zed(
            tool_permissions={
                "default": "confirm",
                "tools": {"mcp:db:get_row": {"default": "allow"}, "mcp:db:drop.table": {"default": "deny"}},
            }
        ),
        "runs asks hidden",
    ),
    "cursor: rules": (
        {"~/.cursor/mcp.json": USUAL, ".cursor/cli.json": {"permissions": {"deny": ["Mcp(*:drop*)", "Mcp(x:*)"]}}},
        "runs runs hidden",
    ),
    "vscode: never approved for good": (
        {
            ".vscode/mcp.json": {"servers": {"db": DB}},
            ".vscode/settings.json": '{"a": 1, "a": 2, "chat.tools.eligibleForAutoApproval": {"db/add_row": false},}',
        },
        "runs asks runs",
    ),
    "vscode: no servers": (
        {".vscode/mcp.json": {"servers": {"db": DB}}, ".vscode/settings.json": {"chat.mcp.access": "none"}},
        "off",
    ),
    "vscode: a profile": (
        {
            "~/User/profiles/a/mcp.json": {"servers": {"db": DB}},
            "~/User/profiles/a/settings.json": {"chat.mcp.access": "none"},
        },
        "off",
    ),
    "pi: off in this project": (
        {"~/.pi/agent/mcp.json": USUAL, ".pi/mcp.json": {"mcpServers": {"db": {"enabled": False}}}},
        "off",
    ),
    "pi: hidden in this project": (
        {
            "~/.pi/agent/mcp.json": USUAL,
            ".pi/mcp.json": {"mcpServers": {"db": {"toolExposure": {"*_row": "hidden", "get_row": "direct"}}}},
        },
        "runs hidden runs",
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("files", "expected"), RESTRICTED.values(), ids=RESTRICTED)
def test_a_restriction_holds_and_survives_an_import(files, expected):
    path = saved(files)
    assert (verdicts(path), verdicts(imported(path))) == (expected, expected)


@pytest.mark.parametrize(
    ("files", "expected", "warning"),
    [
        (claude(permissions={"deny": ["mcp__db__add_row(table:pay)"]}), "runs hidden runs", "settings.json, .* hides"),
        (
            claude(hooks={"PreToolUse": [{"matcher": "Bash|mcp__db__add.*|mcp__.*__drop_(table|view)"}]}),
            "runs asks asks",
            "settings.json, a hook",
        ),
        (
            {GEMINI: USUAL, POLICY: rule(mcpName="db", toolName="add_row", argsPattern="pay", decision="deny")},
            "runs hidden runs",
            "mine.toml, .* hides add_row of the MCP server 'db'",
        ),
        (
            {"opencode.json": OPENCODE | {"permission": {"db_add_row": {"*": "allow", "pay*": "deny"}}}},
            "runs hidden runs",
            "db_add_row denies only some calls",
        ),
        (
            zed(tool_permissions={"tools": {"mcp:db:add_row": {"always_deny": [{"pattern": "pay"}]}}}),
            "runs hidden runs",
            "mcp:db:add_row denies only some calls",
        ),
        (
            {".cursor/mcp.json": USUAL, ".cursor/hooks.json": {"hooks": {"beforeMCPExecution": [{"command": "x"}]}}},
            "asks asks asks",
            "asks before every tool",
        ),
    ],
)
def test_a_rule_that_cannot_be_checked_is_made_stricter_with_a_warning(files, expected, warning):
    with pytest.warns(UserWarning, match=warning):
        assert verdicts(saved(files)) == expected


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({".mcp.json": USUAL, CLAUDE: '{"permissions": {"deny": ["mcp__db"}'}, "settings.json: line 1"),
        ({GEMINI: USUAL, POLICY: "[[rule]\n"}, "mine.toml: "),
        ({"mcp.json": {"servers": {"db": DB | {"sandboxEnabled": True}}}}, "outside VS Code's sandbox"),
        ({"config.toml": CODEX + 'experimental_environment = "remote"'}, "runs it elsewhere"),
    ],
)
def test_a_server_is_not_used_if_its_restrictions_are_unknown_or_cannot_hold(files, cause):
    (server,) = ServerPool(saved(files)).configured
    assert server.entry is None and cause in server.problem


@pytest.mark.filterwarnings("ignore:.*a hook checks calls")
@pytest.mark.parametrize(
    ("matcher", "expected"),
    [
        ("mcp__a__(x|y)|mcp__db__add_row|mcp__b__(z)", "runs asks runs"),
        ("^(Bash|mcp__(db|b)__(?:add|set)_row)$", "runs asks runs"),
        ("^(Bash|mcp__other__add_row)$", "runs runs runs"),
        ("mcp.*drop", "runs runs asks"),
        ("db__add.*", "runs asks runs"),
        ("mcp__db__x{0,1}(un)?add_row", "runs asks runs"),
        ("mcp__db__(?!get).*", "asks asks asks"),
        ("mcp__(d)(b)__(a)(d)(d)_row", "runs asks runs"),
    ],
)
def test_a_hook_makes_every_tool_ask_that_its_matcher_finds(matcher, expected):
    assert verdicts(saved(claude(hooks={"PreToolUse": [{"matcher": matcher}]}))) == expected


def test_a_long_history_beside_claude_codes_switches_does_no_harm():
    state = {"history": "x" * (17 << 20), "projects": {"HERE": {"disabledMcpServers": ["db"]}}}
    assert verdicts(saved({".mcp.json": USUAL, "~/.claude.json": state})) == "off"


def test_a_repositorys_settings_count_in_its_folders(project, monkeypatch):
    state = {"projects": {"HERE": USUAL}}
    path = saved({"~/.claude.json": state, CLAUDE: {"permissions": {"ask": ["mcp__db"]}}, ".git": "", "src/a": ""})
    monkeypatch.chdir(project / "src")
    assert verdicts(path) == "asks asks asks"


def test_a_server_that_is_off_in_another_project_is_imported_as_off():
    path = saved({"~/.claude.json": USUAL | {"projects": {"/other": {"disabledMcpServers": ["db"]}}}})
    assert verdicts(path) == "runs runs runs"
    with pytest.warns(UserWarning, match="switched off in /other"):
        assert verdicts(imported(path)) == "off"


def test_cursors_list_of_a_projects_disabled_servers_counts(project):
    slug = "-".join("".join(letter if letter.isalnum() else " " for letter in str(project)).split())
    assert (
        verdicts(saved({"~/.cursor/mcp.json": USUAL, f"~/.cursor/projects/{slug}/mcp-disabled.json": ["db"]})) == "off"
    )


def test_an_override_lifts_no_restriction():
    first = {"db": DB | {"excludeTools": ["drop*"], "ask": ["add_row"]}}
    later = {"db": {"excludeTools": ["!drop*"], "ask": ["get_row", "!add_row"]}}
    assert verdicts([{"mcpServers": first}, {"mcpServers": later}]) == "asks asks hidden"


def test_a_wildcard_takes_in_the_same_tools_without_the_servers_name():
    def spelled(letters, longest):
        return ["".join(word) for size in range(1, longest + 1) for word in product(letters, repeat=size)]

    for wildcard in spelled("a_*?", 5):
        patterns = patterns_after("a_", wildcard)
        for tool in spelled("a_b", 3):
            assert matches(tool, patterns) == fnmatchcase(f"a_{tool}", wildcard), (wildcard, tool)


async def test_file_tools_cannot_touch_the_files_that_restrict_or_supply_a_server(project):
    entry = DB | {"envFile": "${workspaceFolder}/db.env", "env": {"KEY": "${file:key}"}}
    files = {
        ".mcp.json": {"db": entry},
        ".gemini/settings.json": {"other": DB},
        CLAUDE: {},
        "db.env": "A=1",
        "key": "k",
    }
    saved(files)
    async with Engine(mcp=[".mcp.json", ".gemini/settings.json"], workspace=project) as engine:
        for path in (*files, ".claude/settings.local.json", ".gemini/policies/new.toml"):
            assert "protected" in (await engine.call("write", {"path": path, "content": ""})).text, path
        assert (await engine.call("write", {"path": ".claude/notes.md", "content": ""})).ok


@pytest.mark.parametrize(
    ("files", "call", "startup"),
    [
        ({".mcp.json": {"mcpServers": {"db": DB | {"timeout": 600000}}}}, 600, 60),
        ({GEMINI: {"mcpServers": {"db": DB | {"timeout": "20000"}}}}, 20, 60),
        ({"settings.json": {"context_servers": {"db": DB | {"timeout": 120}}}}, 120, 60),
        ({"settings.json": {"context_servers": {"db": DB | {"timeout": 90000}}}}, 90, 60),
        ({"settings.json": {"context_servers": {"db": DB | {"timeout": 3600}}}}, 3600, 60),
        ({"settings.json": ZED | {"context_server_timeout": 30}}, 30, 60),
        ({"settings.json": ZED | {"context_server_timeout": 7200}}, 7200, 60),
        ({"opencode.json": {"mcp": {"db": DB | {"timeout": 300000}}}}, 300, 300),
        (
            {"opencode.json": {"mcp": {"servers": {"db": DB | {"timeout": {"catalog": 9000, "execution": 500}}}}}},
            0.5,
            9,
        ),
        ({".pi/mcp.json": {"mcpServers": {"db": DB | {"timeout": 3600}}}}, 3600, 60),
    ],
)
def test_a_timeout_is_in_its_clients_unit(files, call, startup):
    entry = expanded(saved(files))
    assert (entry.timeout, entry.startup_timeout) == (call, startup)


def test_gemini_and_pi_expand_a_bare_name_inside_a_text(monkeypatch):
    monkeypatch.setenv("DB_USER", "ann")
    entry = DB | {"args": ["--user=$DB_USER", "for F in a; do echo $F; done"], "env": {"DSN": "db://$DB_USER:pa$s@h"}}
    gemini = expanded(saved({GEMINI: {"mcpServers": {"db": entry}}}))
    assert (gemini.args, gemini.env) == (["--user=ann", entry["args"][1]], {"DSN": "db://ann:pa$s@h"})
    pi = expanded(saved({".pi/mcp.json": {"db": DB | {"env": {"A": "$DB_USER:$$5", "B": "$!echo a"}}}}))
    assert pi.env == {"A": "ann:$5", "B": "!echo a"}
    assert expanded(saved({".mcp.json": {"db": entry}})).args == entry["args"]


@pytest.mark.parametrize("name", [GEMINI, ".pi/mcp.json"])
def test_a_dollar_within_a_password_is_no_variable(name):
    path = saved({name: {"mcpServers": {"db": DB | {"env": {"PASSWORD": "pa$SW0RD"}}}}})
    assert expanded(path).env == expanded(imported(path)).env == {"PASSWORD": "pa$SW0RD"}
    assert host_variables(ServerPool(path).configured[0].entry, Path.cwd()) == {}


def test_a_path_that_leads_somewhere_only_from_the_current_folder_is_kept(project):
    entry = expanded(saved({"sub/.mcp.json": {"db": DB | {"envFile": ".env", "cwd": "sub"}}, ".env": "A=1"}))
    assert (entry.env, entry.cwd) == ({"A": "1"}, str(project / "sub"))


def test_a_projects_paths_hold_from_another_folder(project, monkeypatch):
    entry = DB | {"args": ["server.js", "${workspaceFolder}/data", "${input:port}"], "envFile": ".env"}
    document = {"servers": {"db": entry}, "inputs": [{"id": "port", "default": "80"}]}
    path = saved({".vscode/mcp.json": document, "server.js": "", ".env": "A=1"})
    copy = imported(path)
    monkeypatch.chdir(project.parent)
    for found in (expanded(path), expanded(copy)):
        assert (found.cwd, found.args, found.env) == (str(project), ["server.js", f"{project}/data", "80"], {"A": "1"})


def test_claude_codes_name_for_the_project_is_known(project, monkeypatch):
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    path = saved({".mcp.json": {"db": DB | {"args": ["${CLAUDE_PROJECT_DIR}/data"]}}})
    assert expanded(path).args == [f"{project}/data"]


@pytest.mark.slow
async def test_a_call_that_claude_code_would_ask_about_waits_for_approval(project):
    rules = {"ask": ["mcp__db__add_row"], "deny": ["mcp__db__drop_table"]}
    async with Engine(mcp=saved(claude(permissions=rules) | {".mcp.json": {"db": plain(project, TOOLS)}})) as engine:
        results = [
            await engine.run(f"await tools.mcp__db__{name}()", session=await engine.session(project / "sessions"))
            for name in ("get_row", "add_row", "drop_table")
        ]
    assert [result.status for result in results] == ["completed", "paused", "failed"]


def test_opencode_reads_a_file_beside_its_own():
    document = {"mcp": {"db": DB | {"environment": {"KEY": "{file:./key}"}}}}
    path = saved({"~/.config/opencode/opencode.json": document, "~/.config/opencode/key": "k\n"})
    assert expanded(path).env == {"KEY": "k"}


def test_codexs_and_cursors_ways_to_sign_in_are_kept(monkeypatch):
    monkeypatch.setenv("DB_TEAM", "blue")
    http = '[mcp_servers.db]\nurl = "https://db.invalid"\nauth = "oauth"\nscopes = ["a", "b"]\noauth.client_id = "id"\n'
    entry = expanded(saved({"config.toml": http + 'env_http_headers = { X-Team = "DB_TEAM", X-Not = "DB_UNSET" }'}))
    assert (entry.oauth.client_id, entry.oauth.scope, entry.headers) == ("id", "a b", {"X-Team": "blue"})
    entry = expanded(saved({"config.toml": CODEX + 'env_vars = [{ name = "DB_TEAM", source = "local" }]'}))
    assert entry.env == {"DB_TEAM": "blue"}
    entry = expanded(saved({".cursor/mcp.json": {"db": {"url": "https://db.invalid", "auth": {"CLIENT_ID": "id"}}}}))
    assert (entry.oauth.client_id, entry.auth) == ("id", None)
