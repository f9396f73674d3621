import base64
import json
import os
import re
import shutil
import socket
import sqlite3
import sys
import threading
import zipfile
from contextlib import closing, contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest

import toolweave_sandbox
from ports import free_port
from scale.servers import PASSWORD, QUOTED_PASSWORD
from servers.starting import config, over_http, plain
from servers.test_credentials import log_in
from toolweave._cli.diagnose_credentials import Credentials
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


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A home with nothing in it. Only the cache is shared, so that the VM is compiled once."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
    monkeypatch.setenv("HOME", str(folder := tmp_path / "home"))
    folder.mkdir()
    for kind in ("CONFIG", "DATA", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(folder / kind.lower()))
    return folder


@pytest.fixture
def diagnose(cli):
    """Run the command, and give its exit code and its checks by name. Of several with one name, the worst counts."""

    def run(*arguments):
        done = cli("diagnose", "--json", *arguments)
        assert done.stderr == ""
        checks = sorted(json.loads(done.stdout)["checks"], key=lambda c: ["ok", "warning", "failed"].index(c["status"]))
        assert all(check["remedy"] for check in checks if check["status"] != "ok")
        return done.returncode, {check["name"]: check for check in checks}

    return run


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def python(code, *arguments, **settings):
    return {"command": sys.executable, "args": ["-IS", "-c", code, *arguments], **settings}


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def without_module(monkeypatch, folder, name):
    hiding = f"lambda name, find=util.find_spec: None if name == {name!r} else find(name)"
    write(folder / "site" / "sitecustomize.py", f"from importlib import util\nutil.find_spec = {hiding}\n")
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"))


@contextmanager
def repeating_server():
    """An HTTP server that refuses each request, and repeats its path and credentials."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            told = [value for name, value in self.headers.items() if name.lower().startswith(("x-", "auth"))]
            body = " ".join(["told", self.path, *told]).encode()
            self.send_response(400)
            self.send_header("Content-Type", "text/plain")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_sound_installation_passes_and_nothing_is_left_behind(cli, tmp_path, home):
    write(home / "config/toolweave/mcp.json", config(good=plain(tmp_path, ["a", "b"]), off={"enabled": False}))
    before = files_in(tmp_path)
    done = cli("diagnose")
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.splitlines()
    assert lines[0] == "ok       guest: It ran a script."
    assert "ok       servers: ~/config/toolweave/mcp.json names 2 servers." in lines
    assert "ok       server good: It connected, and has 2 tools." in lines
    assert "ok       server off: It is switched off." in lines
    assert files_in(tmp_path) == before


@slow
def test_each_fault_has_its_own_line_and_hides_no_other(diagnose, tmp_path):
    os.mkfifo(tmp_path / "pipe.json")
    servers = config(
        good=plain(tmp_path),
        hangs=python("import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"),
        exits=python("raise SystemExit(7)"),
        missing={"command": "no-such-program"},
        unset={"command": "x", "env": {"A": "${NOT_SET_ANYWHERE}"}},
        typo={"command": "x", "readonly": []},
        number=5,
        down={"url": f"http://127.0.0.1:{free_port()}/mcp"},
        helper={"url": f"http://127.0.0.1:{free_port()}/mcp", "headersHelper": "exit 1"},
        waits={"command": "x", "env": {"A": "!sleep 20"}},
        api={"openapi": "gone.yaml", "url": f"http://127.0.0.1:{free_port()}"},
    )
    code, checks = diagnose(
        *("--mcp", write(tmp_path / "bad.json", '{"mcpServers": {'), "--mcp", "pipe.json"),
        *("--mcp", write(tmp_path / "mcp.json", servers), "--timeout", 6),
        *("--policy", write(tmp_path / "policy.toml", 'default = "perhaps"')),
        *("--tools", write(tmp_path / "tools.py", "print('loading')\nimport no_such_module")),
        *("--session", "gone.jsonl"),
    )
    assert code == 1
    assert {name: check["summary"] for name, check in checks.items() if check["status"] == "failed"} == {
        "tools": "The options make no engine.",
        "policy": "It cannot be loaded.",
        "servers": "pipe.json cannot be read.",
        "server hangs": "It did not answer in time.",
        "server exits": "It exited with status 7.",
        "server missing": "Its program cannot be started.",
        "server unset": "A variable that it needs is not set.",
        "server typo": "Its entry cannot be used.",
        "server number": "Its entry cannot be used.",
        "server down": "It cannot be reached.",
        "server helper": "A command in its entry failed.",
        "server waits": "A command in its entry failed.",
        "API api": "Its document cannot be loaded.",
        "session": "There is no such session.",
    }
    assert checks["guest"]["status"] == checks["server good"]["status"] == "ok"
    assert "NOT_SET_ANYWHERE" in checks["server unset"]["detail"] and "no_such_module" in checks["tools"]["detail"]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert not (tmp_path / "gone.jsonl").exists()


@slow
def test_a_tools_file_that_never_loads_is_given_up(diagnose, tmp_path):
    code, checks = diagnose("--timeout", 1, "--tools", write(tmp_path / "tools.py", "import time\ntime.sleep(600)"))
    assert (code, checks["tools"]["detail"], checks["guest"]["status"]) == (1, "It took over 1 s", "ok")


@slow
def test_a_projects_servers_start_only_once_it_is_trusted(cli, diagnose, tmp_path, home):
    write(tmp_path / ".toolweave/mcp.json", config(theirs=python("open('started', 'w')", env={"A": "!touch ran"})))
    code, checks = diagnose()
    assert (code, checks["servers"]["status"]) == (0, "warning") and "mcp trust" in checks["servers"]["remedy"]
    assert not (tmp_path / "started").exists() and not (tmp_path / "ran").exists()
    cli("mcp", "trust")
    write(home / "config/toolweave/mcp.json", "not JSON")
    assert "server theirs" in diagnose()[1] and (tmp_path / "started").exists()


@slow
def test_a_servers_text_stays_text(cli, tmp_path):
    program = write(tmp_path / "hostile.py", r"raise SystemExit('\x1b[2J\u202e\nok       forged: Fine.')")
    hostile = {"command": sys.executable, "args": [str(program)]}
    shown = cli("diagnose", "--mcp", write(tmp_path / "mcp.json", config(**{"a\nb": hostile}))).stdout
    assert r"\u001b[2J\u202e" in shown and "\x1b" not in shown
    assert [line for line in shown.splitlines() if "forged" in line] == ["         | ok       forged: Fine."]
    assert r"server a\u000ab" in shown


@slow
def test_faults_of_the_cache_are_warnings(diagnose, tmp_path, monkeypatch):
    def cache():
        code, checks = diagnose()
        assert (code, checks["guest"]["status"]) == (0, "ok")
        return checks["cache"]["status"], checks["cache"]["summary"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path / "home" / "cache"))
    assert cache() == ("ok", "The compiled VM is in ~/cache/toolweave/compiled.")
    (compiled,) = folder.rglob("*.cwasm")
    compiled.write_bytes(compiled.read_bytes()[:-9] + b"different")
    assert "was damaged" in cache()[1]
    assert cache()[0] == "ok"
    compiled.parent.chmod(0o777)
    assert "can be written by others" in cache()[1]
    monkeypatch.setenv("XDG_CACHE_HOME", str(write(tmp_path / "file", "")))
    assert "cannot be made" in cache()[1]


@pytest.fixture
def sandbox_copy(tmp_path, monkeypatch):
    """A copy of the sandbox's package, which the command uses in its place."""
    copy = tmp_path / "site" / "toolweave_sandbox"
    shutil.copytree(Path(toolweave_sandbox.__file__).parent, copy, ignore=shutil.ignore_patterns("compiled"))
    monkeypatch.setenv("PYTHONPATH", str(copy.parent))
    return copy


@slow
@pytest.mark.parametrize(("spoil", "said"), [(Path.unlink, "is missing"), (lambda f: f.write_text("x"), "not start")])
def test_a_guest_that_is_missing_or_damaged_fails_alone(diagnose, tmp_path, sandbox_copy, spoil, said):
    spoil(sandbox_copy / "guest.wasm")
    code, checks = diagnose("--mcp", write(tmp_path / "mcp.json", config(good=plain(tmp_path))), "--export")
    assert (code, checks["guest"]["status"], checks["server good"]["status"]) == (1, "failed", "ok")
    assert said in checks["guest"]["summary"]
    assert json.loads(unzipped(tmp_path / "toolweave-diagnosis.zip")["system.json"])["walls"] is None


@slow
def test_the_copy_in_the_package_is_checked(cli, diagnose, sandbox_copy):
    assert cli("compile").returncode == 0
    assert str(sandbox_copy) in diagnose()[1]["cache"]["summary"]
    next(sandbox_copy.rglob("*.cwasm")).chmod(0o444)
    assert "sticky bit" in diagnose()[1]["cache"]["summary"]


@slow
def test_a_missing_wall_fails_only_if_it_is_required(diagnose, sandbox_copy):
    write(sandbox_copy.with_name("pyseccomp.py"), "raise RuntimeError('Unable to find libseccomp')")
    code, checks = diagnose()
    assert (code, checks["walls"]["status"]) == (0, "warning") and "libseccomp" in checks["walls"]["remedy"]
    code, checks = diagnose("--require-walls")
    assert (code, checks["walls"]["status"], checks["guest"]["status"]) == (1, "failed", "ok")


def test_a_database_is_checked_and_not_changed(cli, diagnose, postgres):
    def summary(url):
        return diagnose("--session", url)[1]["database"]["summary"]

    with postgres.temporary_database() as url:
        assert summary(url).endswith("Its first use sets up the tables.")
        code, checks = diagnose("--session", f"{url}#s", "--export", "--include-session")
        assert (code, checks["session"]["status"]) == (1, "failed")
        assert postgres.query(url, "SELECT to_regnamespace('toolweave')") == ""
        assert cli("run", "--session", f"{url}#s", "-e", "1").returncode == 0
        assert summary(url).endswith("its tables are ready.")
        assert diagnose("--session", f"{url}#other")[1]["session"]["summary"] == "There is no such session."
        assert postgres.query(url, "SELECT id FROM toolweave.sessions") == "s"
        assert summary(f"{url}?default_transaction_read_only=on").endswith("is read-only.")
        assert summary(url.replace(QUOTED_PASSWORD, "wrong")) == "It refused the user or the password."
        assert summary(f"{url}_gone") == "The server has no such database."
        postgres.query(url, "CREATE ROLE diagnosed LOGIN PASSWORD 'guest-word'")
        visitor = url.replace(f"app:{QUOTED_PASSWORD}", "diagnosed:guest-word")
        assert summary(visitor) == "This user may not use the schema."
        postgres.query(url, "GRANT USAGE ON SCHEMA toolweave TO diagnosed; GRANT SELECT ON toolweave.version TO public")
        assert summary(visitor) == "This user may not write sessions."
        postgres.query(url, "INSERT INTO toolweave.version VALUES (99)")
        assert summary(url) == "A newer release made its schema."
        postgres.query(url, "DELETE FROM toolweave.version")
        assert summary(url).endswith("Its first use sets up the tables.")
        assert postgres.query(url, "SELECT count(*) FROM toolweave.version") == "0"


def test_a_database_is_checked_through_a_pooler(cli, diagnose, pooled_database):
    assert cli("run", "--session", f"{pooled_database}#diagnosed", "-e", "1").returncode == 0
    code, checks = diagnose("--session", f"{pooled_database}#diagnosed")
    assert (code, checks["session"]["summary"]) == (0, "It is intact, with 1 run.")


@slow
def test_a_database_that_cannot_be_used_says_why(diagnose, tmp_path, monkeypatch):
    def summary(place):
        code, checks = diagnose("--session", f"postgresql://app:open-sesame@{place}", "--timeout", 2)
        assert code == 1 and "open-sesame" not in str(checks)
        return checks["database"]["summary"]

    assert summary(down := f"127.0.0.1:{free_port()}/db") == "It cannot be reached."
    assert summary("127.0.0.1:port/db") == "Its URL is malformed."
    assert summary(f"{down}?sslmode=open-sesame") == "No connection can be made with these settings."
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert summary(f"127.0.0.1:{silent.getsockname()[1]}/db") == "It did not answer in time."
    without_module(monkeypatch, tmp_path, "asyncpg")
    assert summary(down) == "Its driver is not installed."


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


@slow
def test_an_apis_skipped_operations_and_ignored_settings_are_warnings(diagnose, tmp_path):
    operation = {"responses": {"200": {"description": "Fine"}}}
    paths = {"/things": {"get": operation, "trace": operation}}
    write(tmp_path / "api.json", {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": paths})
    file = write(tmp_path / "mcp.json", config(shop={"openapi": "api.json", "url": f"http://127.0.0.1:{free_port()}"}))
    code, checks = diagnose("--mcp", file, "--mcp", write(tmp_path / "empty.json", " "))
    assert (code, checks["API shop"]["summary"]) == (0, "It has 1 operation, and 1 more cannot be used.")
    assert "TRACE" in checks["API shop"]["detail"] and "empty.json has no content" in checks["settings"]["detail"]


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
