"""The manual's examples run, and print what the pages show.

- A block that follows "... as `NAME`:" is a file, and is saved under that name.
- In a `console` block, a line that starts with `$ ` is a command, and the lines beneath are all that it prints.
- A page's other `python` blocks are joined into one program, which must succeed.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These tell the reader to work in a copy of examples/refunds. The others start in an empty folder.
USE_THE_REFUNDS_EXAMPLE = {"README.md", "cli.md", "observing.md", "policy.md", "saved-scripts.md"}

BLOCK = re.compile(r"(?:\bas\s`(?P<file>[\w.]+)`:\n\n)?^```(?P<language>\w+)\n(?P<body>.*?)^```", re.DOTALL | re.M)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
RANDOM_ID = re.compile(r"\b[0-9a-f]{16}\b")
TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC")


def python_examples(text):
    return [block["body"] for block in BLOCK.finditer(text) if block["language"] == "python" and not block["file"]]


def follow(text, folder):
    """Save a page's files and run its commands in order, as a reader would, and compare what they print."""
    real_ids = {}

    def with_real_ids(shown):
        return RANDOM_ID.sub(lambda found: real_ids.get(found[0], found[0]), shown)

    for block in BLOCK.finditer(text):
        if block["file"]:
            (folder / block["file"]).write_text(block["body"])
        elif block["language"] == "console":
            assert block["body"].startswith("$ ")
            for command, shown in COMMAND.findall(block["body"]):
                printed = run_in_shell(with_real_ids(command), folder)
                # An id on the page stands for the one that was printed where it first appears.
                for on_page, real in zip(RANDOM_ID.findall(shown), RANDOM_ID.findall(printed), strict=False):
                    real_ids.setdefault(on_page, real)
                assert TIME.sub("TIME", printed) == TIME.sub("TIME", with_real_ids(shown)), command


def run_in_shell(command, folder):
    """Give all that a command prints, with this environment's `python` and `toolweave` first on the path."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


@pytest.mark.parametrize("page", [page for page in PAGES if python_examples(page.read_text())], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path):
    for block in BLOCK.finditer(page.read_text()):
        if block["file"]:
            (tmp_path / block["file"]).write_text(block["body"])
    (tmp_path / "example.py").write_text("\n".join(python_examples(page.read_text())))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda p: p.name)
def test_commands_print_what_the_page_shows(page, tmp_path):
    if page.name in USE_THE_REFUNDS_EXAMPLE:
        shutil.copytree(ROOT / "examples" / "refunds", tmp_path, dirs_exist_ok=True)
    follow(page.read_text(), tmp_path)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("cat note.txt", "one\nthree\n"),
        ("cat note.txt", "one\n"),
        ("cat note.txt missing.txt", "one\ntwo\n"),
        (f"echo {'a' * 16} {'b' * 16}", f"{'c' * 16} {'c' * 16}\n"),
    ],
    ids=["a wrong line", "a missing line", "an error", "one id for two"],
)
def test_a_page_that_shows_other_output_fails(command, shown, tmp_path):
    page = "Save this as `note.txt`:\n\n```text\none\ntwo\n```\n\n```console\n$ {}\n{}```\n"
    follow(page.format("cat note.txt", "one\ntwo\n"), tmp_path)
    with pytest.raises(AssertionError):
        follow(page.format(command, shown), tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_architecture_page_uses_the_codes_real_names():
    prose = BLOCK.sub("", (ROOT / "docs" / "architecture.md").read_text())
    folders = ("engine", "mcp_client", "bridge", "sandbox", "system", "tests")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".js", ".c")]
    files = [path for path in files if "node_modules" not in path.parts]
    source = "\n".join(path.read_text() for path in files if not path.is_relative_to(ROOT / "tests"))
    classes = dict(re.findall(r"^class (\w+)(.*?)(?=^\S|\Z)", source, re.DOTALL | re.MULTILINE))
    for name in re.findall(r"`([\w./]+)`", prose):
        owner, _, member = name.rpartition(".")
        if name.endswith((".py", ".js", ".c")):
            assert any(str(path).endswith(f"/{name}") for path in files), name
        elif re.fullmatch(r"([A-Z][a-z]+)+", name):
            assert name in classes, name
        elif re.fullmatch(r"([A-Z][a-z]+)+", owner):
            assert f"def {member}(" in classes.get(owner, ""), name
        elif "_" in name and "/" not in name and name != "__main__":
            assert re.search(rf"\b{name.rpartition('.')[2]}\b", source), name
