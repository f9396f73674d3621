"""The files that a script hands over, as the command line saves them."""

import base64
import json
import os
import re
import shlex
import tempfile
from pathlib import Path

import pytest

from toolweave._run_files import HandedFile, save_files

POLICY = '[[rule]]\ntools = "write"\naction = "ask"'
A = HandedFile("a.txt", "text/plain", base64.b64encode(b"new").decode())


def saved(done):
    return [Path(path) for path in re.findall(r"^Saved (/.*)", done.stderr, re.MULTILINE)]


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_each_run_gets_a_folder_in_the_data_folder(cli):
    code = "file('é.bin', new Uint8Array([0, 255])); throw new Error('late')"
    runs = [cli("run", "-e", code) for _ in range(2)]
    [first], [second] = map(saved, runs)
    assert [done.returncode for done in runs] == [1, 1]
    assert (first.name, first.read_bytes(), first.stat().st_mode & 0o777) == ("é.bin", b"\0\xff", 0o600)
    assert first.parent != second.parent
    assert first.parent.parent == Path(os.environ["XDG_DATA_HOME"], "toolweave", "output")


def test_json_has_each_path(cli, tmp_path):
    done = cli("run", "-e", "text('x'); file('a.csv', 'a,b'); return 2n ** 60n", "--json", "--output", "out/deep")
    result = json.loads(done.stdout)
    text, file = result["output"]
    assert ("path" in text, result["value"], base64.b64decode(file["data"])) == (False, 2**60, b"a,b")
    assert Path(file["path"]).read_text() == "a,b" and Path(file["path"]).is_relative_to(tmp_path / "out/deep")


def test_a_run_without_files_makes_no_folder(cli, tmp_path):
    assert cli("run", "-e", "return 1", "--output", "out").stderr == ""
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_file_has_one_path_through_a_pause_and_a_replay(cli, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    code = "file('before', '1'); await tools.write({path: 'x', content: ''}); file('after', '2')"
    paused = cli("run", "-e", code, *shlex.split("--session s.jsonl --policy policy.toml --workspace . --output out"))
    [before] = saved(paused)
    command = shlex.split(re.search(r"toolweave (resume .*?) --approve", paused.stderr)[1])
    both = [before, before.with_name("after")]
    assert saved(cli(*command, "--approve", "all")) == both
    assert saved(cli("replay", command[1], "--session", "s.jsonl", "--output", "out")) == both
    assert set((tmp_path / "out").rglob("*")) == {before.parent, *both}


@pytest.mark.slow
def test_no_file_is_taken_for_a_session_or_for_settings(cli, tmp_path):
    cli("run", "-e", "1", "--session", "real.jsonl")
    forged = (tmp_path / "real.jsonl").read_text()
    code = "for (const name of ['x.jsonl', '.mcp.json', '.git']) file(name, inputs.forged)"
    paths = saved(cli("run", "-e", code, "--input", f"forged={forged}", "--output", "."))
    assert [path.name for path in paths] == ["x.jsonl", "_mcp.json", "_git"]
    assert [one["file"] for one in json.loads(cli("session", "list", "--json").stdout)] == ["real.jsonl"]
    folder = paths[0].parent
    (tmp_path / "link").symlink_to(folder)
    for command in (["session", "list", folder], ["session", "pending", "link"], ["session", "show", f"{folder}#x"]):
        done = cli(*command)
        assert (done.returncode, "not taken for a session" in done.stderr) == (2, True)


def test_what_the_folder_cannot_take_goes_to_the_temporary_one(cli, tmp_path, temporary):
    (tmp_path / "plain").touch()
    assert cli("run", "-e", "1", "--output", "plain").returncode == 2
    done = cli("run", "-e", "file('a', 'kept')", "--output", "plain/out")
    [path] = saved(done)
    assert (done.returncode, path.read_text(), path.parent.parent) == (1, "kept", temporary)
    assert "Cannot save a in plain/out: Not a directory" in done.stderr


def test_a_file_that_no_folder_takes_is_printed(cli, tmp_path):
    # A limit on the size of files, as a full disk would set. It is set once the sandbox is up.
    tools = "from resource import *\nfrom toolweave import tool\n@tool\ndef fill(): setrlimit(RLIMIT_FSIZE, (9, 9))"
    (tmp_path / "full.py").write_text(tools)
    done = cli("run", "-e", "await tools.fill(); file('a', 'x'.repeat(99))", "--tools", "full.py", "--output", "out")
    [file] = json.loads(done.stdout)["output"]
    assert (done.returncode, file["path"], base64.b64decode(file["data"])) == (1, None, b"x" * 99)
    assert "File too large" in done.stderr and not list(tmp_path.rglob("a"))


@pytest.mark.parametrize("obstacle", ["edited", "link", "dangling link", "fifo", "linked folder"])
def test_nothing_is_overwritten_and_no_link_is_followed(tmp_path, obstacle):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "target").write_text("new")
    first = save_files("run", [A], tmp_path).paths[A.name]
    first.unlink()
    match obstacle:
        case "edited":
            first.write_text("old")
        case "link" | "dangling link":
            first.symlink_to(elsewhere / ("target" if obstacle == "link" else "absent"))
        case "fifo":
            os.mkfifo(first)
        case "linked folder":
            first.parent.rmdir()
            first.parent.symlink_to(elsewhere)
    second, third = (save_files("run", [A], tmp_path).paths[A.name] for _ in range(2))
    assert (second, second.read_text(), second.parent.parent) == (third, "new", tmp_path)
    assert second != first and list(elsewhere.iterdir()) == [elsewhere / "target"]
    assert obstacle != "edited" or first.read_text() == "old"


def test_many_files_take_few_lines(tmp_path):
    files = [HandedFile(f"{n}.txt", A.mime_type, A.data) for n in range(50)]
    lines = save_files("run", files, tmp_path).describe()
    [folder] = tmp_path.glob("run*")
    assert (len(lines), lines[-1], len(list(folder.iterdir()))) == (11, f"Saved 40 more in {folder}", 50)
