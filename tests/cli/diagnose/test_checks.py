"""What `toolweave diagnose` says of each kind of fault."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

import toolweave_sandbox
from cli.diagnose.files import files_in, unzipped, write
from ports import free_port
from scale.servers import QUOTED_PASSWORD
from servers.starting import config, plain

slow = pytest.mark.slow


def python(code, *arguments, **settings):
    return {"command": sys.executable, "args": ["-IS", "-c", code, *arguments], **settings}


def without_module(monkeypatch, folder, name):
    hiding = f"lambda name, find=util.find_spec: None if name == {name!r} else find(name)"
    write(folder / "site" / "sitecustomize.py", f"from importlib import util\nutil.find_spec = {hiding}\n")
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"))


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
def test_an_apis_skipped_operations_and_ignored_settings_are_warnings(diagnose, tmp_path):
    operation = {"responses": {"200": {"description": "Fine"}}}
    paths = {"/things": {"get": operation, "trace": operation}}
    write(tmp_path / "api.json", {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": paths})
    file = write(tmp_path / "mcp.json", config(shop={"openapi": "api.json", "url": f"http://127.0.0.1:{free_port()}"}))
    code, checks = diagnose("--mcp", file, "--mcp", write(tmp_path / "empty.json", " "))
    assert (code, checks["API shop"]["summary"]) == (0, "It has 1 operation, and 1 more cannot be used.")
    assert "TRACE" in checks["API shop"]["detail"] and "empty.json has no content" in checks["settings"]["detail"]
