import os

import pytest

from toolweave._workspace.access import Access
from toolweave._workspace.workspace import Workspace
from toolweave_bridge.errors import ToolError

ARGUMENTS = {
    "read": {},
    "write": {"content": "changed"},
    "edit": {"oldText": "private", "newText": "changed"},
    "grep": {"pattern": "private"},
    "find": {"pattern": "*"},
    "ls": {},
}


@pytest.fixture
def outside(root):
    # The name begins with the workspace's, which a comparison of prefixes would accept.
    folder = root.with_name(f"{root.name}-other")
    folder.mkdir()
    (folder / "file").write_text("private")
    return folder


@pytest.mark.parametrize("name", ARGUMENTS)
async def test_no_path_leads_outside(call, root, outside, name):
    (root / "to-file").symlink_to(outside / "file")
    (root / "to-folder").symlink_to(outside)
    (root / "dangling").symlink_to(outside / "new")
    for path in (f"../{outside.name}/file", str(outside), "to-file", "to-folder/file", "to-folder/..", "dangling"):
        with pytest.raises(ToolError, match="outside the workspace"):
            await call(name, path=path, **ARGUMENTS[name])
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "private"}


async def test_searches_follow_no_link(call, root, outside):
    (root / "to-file").symlink_to(outside / "file")
    (root / "to-folder").symlink_to(outside)
    assert await call("grep", pattern="private") == "No matches found"
    assert await call("find", pattern="*") == await call("ls") == "to-file\nto-folder"


@pytest.mark.parametrize("name", ["read", "write", "edit", "grep"])
async def test_a_link_that_appears_after_the_check_is_not_followed(call, save, root, outside, monkeypatch, name):
    resolve = Access._resolve

    def resolve_then_swap(*arguments, **options):
        real = resolve(*arguments, **options)
        (root / "folder").rename(root / "moved")
        (root / "folder").symlink_to(outside)
        return real

    save({"folder/file": ""})
    monkeypatch.setattr(Access, "_resolve", resolve_then_swap)
    with pytest.raises(ToolError, match="folder/file"):
        await call(name, path="folder/file", **ARGUMENTS[name])
    assert (outside / "file").read_text() == "private"


async def test_a_link_loop_is_an_error(call, root):
    (root / "loop").symlink_to("loop")
    with pytest.raises(ToolError, match="Cannot read loop"):
        await call("read", path="loop")


async def test_the_root_may_be_a_link(save, root):
    save({"a": "text"})
    alias = root.with_name("alias")
    alias.symlink_to(root)
    read = Workspace(alias).tools(shell=False)[0]
    assert await read.handler(path=str(alias / "a")) == "text"


@pytest.mark.parametrize("name", ARGUMENTS)
async def test_protected_paths_are_refused_under_every_name(call, workspace, save, root, name):
    save({"policy.toml": "private", "runs/1": "private"})
    for path in ("policy.toml", "runs", "later"):
        workspace.protect(root / path)
    (root / "link").symlink_to("policy.toml")
    for path in ("policy.toml", "POLICY.toml", "link", "runs", "runs/1", "runs/new", "later", "x/../policy.toml"):
        with pytest.raises(ToolError, match="it is protected"):
            await call(name, path=path, **ARGUMENTS[name])


async def test_protected_paths_are_not_listed_or_searched(call, workspace, save, root):
    save({"policy.toml": "private", "runs/1": "private", "open": ""})
    workspace.protect(root / "policy.toml")
    workspace.protect(root / "runs")
    assert await call("ls") == await call("find", pattern="*") == "open"
    assert await call("grep", pattern="private", glob="*") == "No matches found"


async def test_a_hard_link_to_a_protected_file_is_protected(call, workspace, root, outside):
    workspace.protect(outside)
    (root / "copy").hardlink_to(outside / "file")
    with pytest.raises(ToolError, match="it is protected"):
        await call("read", path="copy")


async def test_a_file_cannot_take_the_place_of_a_protected_paths_folder(root):
    write = Workspace(root, protect=[root / "state/chat.jsonl"]).tools(shell=False)[1]
    with pytest.raises(ToolError, match="folder of a protected path"):
        await write.handler(path="state", content="")


@pytest.mark.parametrize("name", ["write", "edit"])
@pytest.mark.parametrize("path", [".git/config", ".GIT/config", "inner/.git", "link/config"])
async def test_git_may_be_read_but_not_changed(call, save, root, name, path):
    save({".git/config": "private"})
    (root / "link").symlink_to(".git")
    with pytest.raises(ToolError, match=r"nothing in \.git"):
        await call(name, path=path, **ARGUMENTS[name])
    assert await call("read", path=".git/config") == "private"


@pytest.mark.parametrize("name", ARGUMENTS)
async def test_a_fifo_is_refused(call, root, name):
    os.mkfifo(root / "pipe")
    with pytest.raises(ToolError, match=r"not a (regular file|directory)"):
        await call(name, path="pipe", **ARGUMENTS[name])


async def test_a_search_passes_over_fifos(call, save, root):
    save({"a": "x"})
    os.mkfifo(root / "pipe")
    os.mkfifo(root / ".gitignore")
    assert await call("grep", pattern="x") == "a:1: x"
