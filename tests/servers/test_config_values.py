"""An entry's variables, `envFile` and `headersHelper`, and files that were spoiled by pasting or saving."""

import json

import pytest

from toolweave import Engine, UsageError
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.secrets import Secrets

URL = "https://db.example.invalid/mcp"
JSON, TOML = '{"mcpServers": {\n"db": {"command": "x"}}}', '[mcp_servers.db]\ncommand = "x"\n'


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FROM_HOST", "host")


def expanded(secrets=None, **entry):
    pool = ServerPool({"mcpServers": {"db": entry}})
    assert not pool.configured[0].problem
    return pool.connection_config(pool.configured[0], None, secrets or Secrets()).entry


def problem(**entry):
    return ServerPool({"mcpServers": {"db": entry}}).configured[0].problem


def test_an_entry_supplies_its_own_variables(tmp_path):
    (tmp_path / ".env").write_text("BASE=/srv\nTOKEN=filed")
    env = {"LOGS": "${DATA}/logs", "DATA": "${BASE}/data", "TOKEN": "${TOKEN}", "FROM_HOST": "own"}
    entry = expanded(command="x", args=["${LOGS}", "${FROM_HOST}"], env=env, envFile=".env")
    assert (entry.args, entry.env["TOKEN"]) == (["/srv/data/logs", "host"], "filed")
    assert expanded(url=URL, headers={"A": "${KEY}"}, env={"KEY": "k", "UNUSED": "${UNSET}"}).headers == {"A": "k"}


def test_a_command_that_is_referred_to_runs_once(tmp_path):
    entry = expanded(command="x", args=["${A}"], env={"B": "${A}", "A": "!echo ran >> log; echo a"})
    assert (entry.args, entry.env["B"], (tmp_path / "log").read_text()) == (["a"], "a", "ran\n")


@pytest.mark.parametrize(
    "arguments",
    [
        ["mcp-remote", URL, "--header", "Authorization:${OWN}"],
        ["-lc", '. ./secrets && exec server "${SOURCED}" ${1} ${NAME%.txt} ${OWN}'],
        ["-e", "console.log(`${process.pid} began`)"],
        ["for file in a b; do echo ${file}; done"],
        ["run", "-e", "PORT=80", "image", "--port=${PORT}"],
    ],
)
def test_what_the_program_expands_itself_is_left_to_it(arguments):
    assert expanded(command="x", args=arguments, env={"OWN": "a; b"}).args == arguments


@pytest.mark.parametrize(
    "entry",
    [
        {"args": ["--root", "${UNSET}/data"]},
        {"args": ["run", "-e", "UNSET=${UNSET}"]},
        {"args": ["-c", "${UNSET}"]},
        {"args": ["-c", "server ${env:UNSET}"]},
        {"env": {"UNSET": "${UNSET}"}},
        {"env": {"UNSET": "${OTHER}", "OTHER": "${UNSET}"}},
        {"envFile": "${UNSET}/.env"},
    ],
)
def test_a_variable_that_nothing_supplies_is_named(entry):
    assert "variable UNSET is not set" in problem(command="x", **entry)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_env_file_is_read_as_people_write_it(tmp_path, newline):
    lines = ["\ufeff# Keys", "", "export A = one # first", 'B="${A}\ntwo"', "C='${UNSET}'"]
    (tmp_path / ".env").write_text("\n".join([*lines, "D=${UNSET:-d}-${FROM_HOST}", "E=pa$s"]), newline=newline)
    expected = {"A": "one", "B": "one\ntwo", "C": "${UNSET}", "D": "d-host", "E": "pa$s"}
    assert expanded(command="x", envFile=".env").env == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'A=1\n\nKEY="hunter2\nB=2', "line 3 has an unclosed quote"),
        (b'KEY="hunter2\nB="2"', "line 1 has an unclosed quote"),
        (b"A=1\nKEY=hunter2${UNSET}", "line 2 uses the variable UNSET, which is not set"),
        ("KEY=\u201chunter2\u201d".encode(), "line 1 has a left double quotation mark"),
        ("\u200bKEY=hunter2".encode(), "line 1 has a zero width space"),
        ("KEY=hunter2".encode("utf-16-le"), "it is not UTF-8"),
    ],
)
def test_a_fault_in_an_env_file_is_named_without_its_text(tmp_path, content, cause):
    (tmp_path / ".env").write_bytes(content)
    told = problem(command="x", envFile=".env")
    assert f".env: {cause}" in told and "hunter2" not in told


@pytest.mark.parametrize(
    ("line", "cause"),
    [("KEY: hunter2", "not like NAME=value"), ("set -a", "not like NAME=value"), ("```env", "a Markdown fence")],
)
def test_a_line_of_an_env_file_that_sets_nothing_is_named_and_spoils_no_other(tmp_path, line, cause):
    (tmp_path / ".env").write_text(f"A=1\n\n{line}\nB=2")
    with pytest.warns(UserWarning, match=rf"^In \.env, line 3 is {cause}, so it sets no variable$"):
        assert expanded(command="x", envFile=".env").env == {"A": "1", "B": "2"}


def test_a_default_comes_before_the_entrys_own_variable():
    entry = expanded(command="x", args=["${PORT:-80}", "-c", "serve ${PORT:-80}"], env={"PORT": "90"})
    assert entry.args == ["80", "-c", "serve 80"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"envFile": "a\0b"}, "no file can have that name"),
        ({"env": {"A": "${file:a\0b}"}}, "no file can have that name"),
        ({"args": ["a\0b"]}, "has a NUL character"),
        ({"env": {f"A{n}": f"${{A{n + 1}}}" for n in range(2000)}}, "too long a chain"),
    ],
)
def test_a_value_that_the_system_cannot_take_spoils_only_its_entry(entry, cause):
    assert cause in problem(command="x", **entry)


def test_a_headers_helper_runs_for_each_connection_and_its_headers_win(tmp_path):
    printed = '{\\"authorization\\": \\"Bearer long-token\\", \\"To\\": \\"$CLAUDE_CODE_MCP_SERVER_NAME '
    helper = f'echo ran >> log; echo "{printed}$CLAUDE_CODE_MCP_SERVER_URL\\"}}"'
    secrets = Secrets()
    entry = expanded(secrets, url=URL, headersHelper=helper, headers={"Authorization": "old", "Team": "blue"})
    assert entry.headers == {"Team": "blue", "authorization": "Bearer long-token", "To": f"db {URL}"}
    assert (secrets.mask("long-token"), (tmp_path / "log").read_text()) == ("[secret]", "ran\n")


@pytest.mark.parametrize(
    ("helper", "cause"),
    [
        ("echo hunter2; exit 3", "exited with 3"),
        (r"printf 'hunter2\377'", "not text"),
        ("echo hunter2\0", "NUL"),
        ("echo hunter2", "JSON object"),
        ("echo '{\"A\": 1}'", "JSON object"),
    ],
)
def test_a_headers_helper_that_fails_is_named_without_its_output(helper, cause):
    with pytest.raises(UsageError, match=f"`headersHelper` .*{cause}") as raised:
        expanded(url=URL, headersHelper=helper)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("mcp.json", f"Paste this:\n```json\n{JSON}\n```".encode(), "line 2 is a Markdown fence"),
        ("config.toml", f"```toml\n{TOML}```".encode(), "line 1 is a Markdown fence"),
        ("config.toml", TOML.replace(" =", "\u00a0=").encode(), "line 2 has a no-break space"),
        ("mcp.json", JSON.replace('"x"', "\u201cx\u201d").encode(), "line 2 has a left double quotation mark"),
        ("mcp.json", JSON.replace('"db"', '\u200b"db"').encode(), "line 2 has a zero width space"),
        ("mcp.json", JSON[1:-1].encode(), "it begins with a key"),
        ("mcp.json", JSON.encode("utf-16-le"), "it is not UTF-8"),
        ("config.toml", f"# Caf\u00e9\n{TOML}".encode("cp1252"), "it is not UTF-8"),
    ],
)
def test_a_spoiled_file_is_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}: {cause}"):
        Engine(mcp=name)


@pytest.mark.parametrize(
    "entry", [{"command": "npx\u00a0"}, {"url": f"{URL}\u00a0x"}, {"url": URL, "headers": {"A": "Bearer\u00a0x"}}]
)
def test_a_no_break_space_in_a_value_is_named_with_the_file(tmp_path, entry):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"db": entry}}))
    told = ServerPool("mcp.json").configured[0].problem
    assert "a no-break space (U+00A0)" in told and "mcp.json" in told


def test_no_break_spaces_between_the_values_of_json_do_no_harm(tmp_path):
    (tmp_path / "mcp.json").write_text(JSON.replace(" ", "\u00a0"), encoding="utf-8")
    assert ServerPool("mcp.json").configured[0].entry.command == "x"


@pytest.mark.parametrize("content", ["", "\ufeff \r\n", "// To do\n/* later */"])
def test_a_file_with_no_content_is_named(tmp_path, content):
    (tmp_path / "mcp.json").write_text(content, encoding="utf-8")
    with pytest.warns(UserWarning, match=r"mcp\.json has no content"):
        assert ServerPool("mcp.json").configured == []


def test_an_env_file_with_no_content_is_named(tmp_path):
    (tmp_path / ".env").write_text("\n")
    with pytest.warns(UserWarning, match=r"\.env has no content"):
        assert problem(command="x", envFile=".env") is None
