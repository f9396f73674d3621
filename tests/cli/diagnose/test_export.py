"""What an export holds, and that no credential gets into it or into a quoted line."""

import base64
import json
import re
import sqlite3
import sys
from contextlib import closing, contextmanager
from hashlib import sha256
from urllib.parse import quote

import pytest

from cli.diagnose.files import files_in, unzipped, write
from openapi.serving import serving
from ports import free_port
from scale.servers import PASSWORD, QUOTED_PASSWORD
from servers.starting import config, over_http
from servers.test_credentials import log_in
from toolweave._cli.diagnose.credentials import Credentials
from toolweave._storage.locations import storage_at

slow = pytest.mark.slow


# It writes all that it was given to standard error, in several encodings, and exits.
TELLTALE = """
import base64, json, os, sys, urllib.parse
told = os.environ[sys.argv[1]] if sys.argv[1] in os.environ else " ".join(sys.argv[1:])
print("told", told, json.dumps(told), urllib.parse.quote(told, ""), told.encode().hex(), file=sys.stderr)
print("told", *(base64.b64encode(b"x" * n + told.encode()).decode() for n in range(3)), file=sys.stderr)
sys.exit(3)
"""


TOOLS = '''
from toolweave import tool

@tool(secret=["pin"])
def unlock(door: str, pin: str) -> str:
    """Unlock a door."""
    return f"{door} opened with {pin}"

@tool(read_only=True)
def echo(text: str) -> str:
    """Repeat a text."""
    return text
'''


@contextmanager
def repeating_server():
    """An HTTP server that refuses each request, and repeats its path and credentials."""

    def refuse(got):
        told = [value for name, value in got.headers.items() if name.lower().startswith(("x-", "auth"))]
        return 400, {"Content-Type": "text/plain"}, " ".join(["told", got.target, *told]).encode()

    with serving() as server:
        server.answer = refuse
        yield f"127.0.0.1:{server.server_port}"


@slow
def test_an_export_is_private_lists_its_members_and_replaces_nothing(cli, tmp_path):
    cli("run", "--session", "chat.jsonl", "-e", "return 'a private matter'")
    shown = cli("diagnose", "--session", "chat.jsonl", "--export").stdout
    members = unzipped(file := tmp_path / "toolweave-diagnosis.zip")
    assert list(members) == ["checks.json", "system.json", "configuration.json"]
    assert all(f"{len(text):,} bytes  {name}" in shown for name, text in members.items())
    assert "It holds no session" in shown and "a private matter" not in str(members)
    assert file.stat().st_mode & 0o777 == 0o600
    before = file.read_bytes()
    (tmp_path / "link.zip").symlink_to("elsewhere")
    for arguments, said in [
        (["--export"], "is there already"),
        (["--export", "link.zip"], "is there already"),
        (["--export", "no/folder.zip"], "Cannot write no/folder.zip: No such file"),
        (["--export", "new.zip", "--include-session"], "names one session"),
        (["--export", "new.zip", "--include-session", "--session", "."], "names one session"),
    ]:
        done = cli("diagnose", *arguments)
        assert done.returncode == 2 and said in done.stderr
    assert file.read_bytes() == before and not (tmp_path / "elsewhere").exists()


@slow
def test_a_damaged_session_is_exported_masked_and_left_as_it_is(cli, diagnose, tmp_path):
    script = "await tools.unlock({door: 'front', pin: inputs.p})"
    tools = write(tmp_path / "tools.py", TOOLS)
    cli("run", "--tools", tools, "--session", "in/s.jsonl", "--run-id", "r", "--input", "p=swordfish", "-e", script)
    journal = tmp_path / "in/s.jsonl.runs/r.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b"front", b"back") + b'{"type":"call","data":{"pin":"torn-pin')
    before = files_in(tmp_path / "in")
    code, checks = diagnose("--session", "in/s.jsonl", "--export", "out.zip", "--include-session")
    assert (code, checks["session"]["summary"], files_in(tmp_path / "in")) == (1, "It has 1 fault.", before)
    exported = unzipped(tmp_path / "out.zip")["session/runs/r.jsonl"]
    assert "back opened with [secret]" in exported and "swordfish" not in exported and "torn-pin" not in exported


@slow
def test_a_file_that_is_no_session_is_not_exported(diagnose, tmp_path):
    write(tmp_path / "tokens.json", '{"a-gateway-token-of-ann": {"user": "ann"}}\n')
    code, checks = diagnose("--session", "tokens.json", "--export", "out.zip", "--include-session")
    assert (code, checks["export"]["status"]) == (1, "failed")
    assert "a-gateway-token" not in str(unzipped(tmp_path / "out.zip")) + str(checks)


class Planted(dict):
    """Makes a credential for each place. They have no digits, so that only knowing one can mask it."""

    def __missing__(self, place):
        letters = "".join(chr(ord("g") + byte % 20) for byte in sha256(place.encode()).digest()[:14])
        return self.setdefault(place, f"Q{letters}")

    def awkward(self, place):
        """Make one that each way of escaping changes."""
        return self.setdefault(place, f'{Planted()[place]}"/ &ü')

    def found_in(self, text):
        def forms(secret):
            core = secret[:15].encode()
            in_base64 = (base64.b64encode(bytes(n) + core).decode()[4:-4] for n in range(3))
            return core.decode(), core.hex(), *in_base64

        return [place for place, secret in self.items() if any(form in text for form in forms(secret))]


def plant_on_machine(secret, home, monkeypatch):
    variables = {
        "OPENAI_API_KEY": secret["provider's key"],
        "INNOCENT": secret.awkward("variable with a plain name"),
        "REFERRED": secret["variable that an entry refers to"],
        "PGPASSWORD": secret["PGPASSWORD"],
        "DATABASE_URL": f"postgresql://app:{secret['URL in a variable']}@127.0.0.1/app",
        "HTTPS_PROXY": f"http://ann:{secret['proxy']}@127.0.0.1:{free_port()}",
        "NO_PROXY": "127.0.0.1",
        "OPENAI_BASE_URL": f"http://127.0.0.1/{secret['path of a base URL']}/v1",
        "NOTIFY": f"http://127.0.0.1/services/{secret['webhook']}",
        "TEMPORAL_API_KEY": secret["Temporal's key"],
        "TEMPORAL_TLS_CLIENT_KEY_PATH": str(write(home / "client.key", f"-----BEGIN\n{secret['TLS key']}\n-----END")),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    write(home / ".pgpass", f"other:5432:*:app:{secret['.pgpass']}\n")
    write(home / ".pg_service.conf", f"[other]\npassword={secret['service file']}\n")
    write(home / "config/temporalio/temporal.toml", f'[profile.default]\napi_key = "{secret["temporal.toml"]}"\n')
    (folder := home / "data/toolweave/credentials").mkdir(parents=True)
    tokens = {"tokens": {"access_token": secret["access token"], "refresh_token": secret["refresh token"]}}
    with closing(sqlite3.connect(folder / "oauth.sqlite3")) as store, store:
        store.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB, expires_at REAL)")
        store.execute("INSERT INTO entries VALUES ('k', ?, 1e99)", [json.dumps(tokens)])


def plant_in_servers(secret, folder, host):
    def printing(name, text):
        return f"cat {write(folder / name, text)}"

    telltale = str(write(folder / "telltale.py", TELLTALE))

    def telling(*arguments, **settings):
        return {"command": sys.executable, "args": ["-IS", telltale, *arguments], **settings}

    basic = base64.b64encode(f"ann:{secret['Basic header']}".encode()).decode()
    servers = config(
        env=telling("PLAIN", env={"PLAIN": secret.awkward("env")}),
        referred=telling("PLAIN", env={"PLAIN": "${REFERRED}"}),
        default=telling("PLAIN", env={"PLAIN": f"${{NOT_SET_ANYWHERE:-{secret['default']}}}"}),
        passed=telling("INNOCENT", passEnv=["INNOCENT"]),
        env_file=telling("PLAIN", envFile=str(write(folder / "env", f"PLAIN={secret['envFile']}"))),
        file=telling("PLAIN", env={"PLAIN": f"${{file:{write(folder / 'value', secret['file'])}}}"}),
        output=telling("PLAIN", env={"PLAIN": "!" + printing("output", secret["output of a command"])}),
        args=telling(secret["argument"], "--token", secret["option"], f"--with={secret['joined option']}"),
        pasted={"command": f"no-such-program --api-key {secret['command']}"},
        url={
            "url": f"http://ann:{secret['userinfo']}@{host}/{secret['path']}?by=a@b&q={secret['query']}#{secret['fragment']}"
        },
        headers={"url": f"http://{host}", "headers": {"Authorization": f"Basic {basic}", "X-Id": secret["header"]}},
        helper={
            "url": f"http://{host}",
            "headersHelper": f"PASS={secret['helper']} " + printing("headers", {"X-Id": secret["helper's output"]}),
        },
        oauth={"url": f"http://{host}", "oauth": {"clientId": "id", "clientSecret": secret["client secret"]}},
        api={
            "openapi": f"http://{host}/api.json?v={secret['URL of a document']}",
            "url": f"http://{host}",
            "security": {"scheme": secret["security"]},
        },
        off={"enabled": False, "command": "x", "envFile": str(write(folder / "off", f"A={secret['unused envFile']}"))},
        invalid={"url": 5, "bearer": secret["unknown key"]},
    )
    broken = f'{{"mcpServers": {{"s": {{"args": ["{secret["unparsable file"]}"'
    return "--mcp", write(folder / "mcp.json", servers), "--mcp", write(folder / "broken.json", broken)


async def add_lines(storage, secret):
    """Add a user's message, and a subagent's conversation, which repeat a secret argument of a run."""

    def message(text):
        content = {"role": "user", "content": text, "timestamp": 0}
        entry = {"type": "message", "id": "m", "parentId": None, "timestamp": "2026-01-01T00:00:00.000Z"}
        return json.dumps(entry | {"message": content}).encode()

    lines = []
    await storage.append(lines.extend, lambda: [message(f"The user says {secret['secret argument']}")])
    journal = await storage.claim("subagent.one")
    said = f"The subagent says {secret['secret argument']} and unlock({{pin: '{secret['call that never ran']}'}})"
    names = ["STRIPE_KEY", "SMTP_PASS", "export MYSQL_PWD", "JWT_SECRET"]
    read = "".join(f"{name}=ab;{secret[f'{name} in a file that was read']}\n" for name in names)
    read += f'DB_PASSWORD="{(word := secret["word in a file that was read"])}" # new\nIt is {word}'
    journal.append([lines[0], b"\n", message(said), b"\n", message(read), b"\n", message(json.dumps(read)), b"\n"])
    await journal.sync()
    await journal.close()


@slow
async def test_credentials_in_every_place_stay_out_of_the_export(cli, tmp_path, home, monkeypatch, place):
    secret, session = Planted(), "{}#{}".format(*place)
    tools = ("--tools", write(tmp_path / "tools.py", TOOLS))
    plant_on_machine(secret, home, monkeypatch)
    with repeating_server() as host:
        servers = plant_in_servers(secret, tmp_path, host)
        # A tool has repeated each of those, where nothing but its value tells what it is.
        repeated = list(secret.values())
        spellings = [*repeated, *map(quote, repeated), *(base64.b64encode(f"a{s}".encode()).decode() for s in repeated)]
        principal = json.dumps({"user": "ann", "claims": {"id": secret["principal"]}})
        script = f"""
            await tools.unlock({{door: "front", pin: {json.dumps(secret.awkward("secret argument"))}}});
            await tools.unlock({{door: "back", pin: "Key " + inputs.part}});
            await tools.echo({{text: inputs.text}});
            await tools.echo({{text: JSON.stringify({{access_token: "{secret["token in a result"]}"}})}});
            file("copy.txt", inputs.text);
            store("kept", inputs.text);
            throw new Error("Gave up on " + inputs.text);
        """
        inputs = ("--input", f"text=ordinary words {' '.join(spellings)}", "--input", f"part={secret['part of one']}")
        modules = ("--module", f"m={write(tmp_path / secret['recorded option'] / 'm.js', 'export default 1')}")
        run = cli("run", *tools, *inputs, *modules, "--principal", principal, "--session", session, "-e", script)
        assert "Gave up on" in run.stdout
        await add_lines(storage := storage_at(*place), secret)
        recorded = b"".join([await storage.read_journal(name) for name in await storage.journals()]).decode()
        assert secret.found_in(recorded) == list(secret)

        # Nothing names these to the command, and it must not go looking for them.
        write(home / "state/toolweave/log/mcp.log", f"INFO [s] {secret['mcp.log']}")
        write(tmp_path / "tokens.json", {secret["gateway's tokens"]: {"user": "ann"}})
        write(tmp_path / "reviewers.json", {secret["console's tokens"]: {"user": "bob"}})
        options = (*tools, *servers, "--principal", principal, "--session", session)
        without = cli("diagnose", *options, "--json", "--export", "without.zip")
        asked = cli("diagnose", *options, "--export", "with.zip", "--include-session")

    exported = unzipped(tmp_path / "with.zip")
    everything = {"without": unzipped(tmp_path / "without.zip"), "with": exported}
    everything |= {"JSON": without.stdout + without.stderr, "text": asked.stdout + asked.stderr}
    assert {name: secret.found_in(str(output)) for name, output in everything.items()} == {
        name: [] for name in everything
    }
    assert PASSWORD not in str(everything) and QUOTED_PASSWORD not in str(everything)

    # The servers did repeat them, and what is no secret is still there.
    details = {check["name"]: check["detail"] for check in json.loads(without.stdout)["checks"]}
    for name in (
        "env",
        "referred",
        "default",
        "passed",
        "env_file",
        "file",
        "output",
        "args",
        "url",
        "headers",
        "helper",
    ):
        assert "[secret]" in details[f"server {name}"].partition("told")[2], name
    assert "told" not in str(exported)
    assert "It holds the conversation" in asked.stdout
    assert "The user says [secret]" in exported["session/session.jsonl"]
    assert "The subagent says [secret]" in exported["session/subagent.one.jsonl"]
    (journal,) = (text for name, text in exported.items() if name.startswith("session/runs/"))
    assert "front opened with [secret]" in journal and "ordinary words" in journal
    first, *_, last = map(json.loads, journal.splitlines())
    assert (first["type"], last["type"], last["hash"]) == ("start", "outcome", "[left out]")


@slow
def test_a_sign_in_is_asked_for_and_its_tokens_are_masked(cli, diagnose, tmp_path, home):
    with over_http("oauth") as server:
        file = write(tmp_path / "mcp.json", config(a={"url": server.url}))
        assert "toolweave mcp login a" in diagnose("--mcp", file)[1]["server a"]["remedy"]
        log_in(file, "a", pastes=True)
        stored = (home / "data/toolweave/credentials/oauth.sqlite3").read_bytes().decode("latin-1")
        access, refresh = set(re.findall(r"secret-[0-9a-f]{16}", stored))
        cli("run", "--no-mcp", "--session", "s.jsonl", "-e", f"store('said', '{access}, {refresh}')")
        assert diagnose("--mcp", file, "--session", "s.jsonl", "--export", "out.zip", "--include-session")[0] == 0
    exported = str(unzipped(tmp_path / "out.zip"))
    assert "[secret], [secret]" in exported and access not in exported and refresh not in exported


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("GET https://ann:pw@example.com/a/b?c=d failed", "GET https://example.com/… failed"),
        ("at postgresql://ann:p/w@x@db:5432/app", "at postgresql://db:5432/…"),
        ("at https://example.com:8/a?by=ann@word", "at https://example.com:8/…"),
        ("sent Bearer abcdefghij", "sent Bearer [secret]"),
        ("bad key a1b2c3d4e5f6a7b8c9d0e1", "bad key [secret]"),
        ("No module named 'a_module_with_a_long_name'", "No module named 'a_module_with_a_long_name'"),
    ],
)
def test_what_only_looks_like_a_credential_is_masked_in_an_error(text, masked):
    assert Credentials().masked(text) == masked


def test_what_helps_to_mend_a_server_is_not_masked(tmp_path):
    credentials, arguments = (
        Credentials(),
        ["-m", "my_server", "--directory", "@scope/server-files", "server.py", str(tmp_path.parent)],
    )
    credentials.add_entry({"command": "no-such-program", "args": [*arguments, "open-sesame"], "env": {"AUTH": "false"}})
    text = " ".join(["no-such-program", "false", *arguments])
    assert credentials.masked(f"{text} open-sesame") == f"{text} [secret]"
