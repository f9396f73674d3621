import asyncio
import errno
import os
import threading

import pytest

from toolweave_bridge.errors import ToolError


async def test_folders_are_made_and_the_content_is_exact(call, root):
    assert await call("write", path="a/b/c.txt", content="é\r\nx\n") == "Wrote a/b/c.txt"
    assert (root / "a/b/c.txt").read_bytes() == "é\r\nx\n".encode()


async def test_permissions_are_kept(call, save, root):
    save({"run.sh": "old"})
    (root / "run.sh").chmod(0o750)
    await call("write", path="run.sh", content="new")
    assert (root / "run.sh").stat().st_mode & 0o777 == 0o750


async def test_a_write_through_a_link_keeps_the_link(call, save, root):
    save({"target": "old"})
    (root / "link").symlink_to("target")
    await call("write", path="link", content="new")
    assert (root / "link").is_symlink()
    assert (root / "target").read_text() == "new"


async def test_an_open_reader_keeps_the_whole_old_text(call, save, root):
    save({"a": "old"})
    with (root / "a").open() as reader:
        await call("write", path="a", content="new")
        assert reader.read() == "old"


@pytest.mark.parametrize("step", ["fchmod", "fsync", "replace"])
async def test_a_failed_write_leaves_the_old_file_and_no_draft(call, save, root, monkeypatch, step):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, "full")

    save({"a": "old"})
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(ToolError, match="Cannot write a: no space left"):
        await call("write", path="a", content="new")
    assert {path.name: path.read_text() for path in root.iterdir()} == {"a": "old"}


async def test_a_write_cancelled_before_its_rename_changes_nothing(call, save, root, monkeypatch):
    syncing, cancelled = threading.Event(), threading.Event()

    def slow_sync(descriptor):
        syncing.set()
        cancelled.wait()

    save({"a": "old"})
    monkeypatch.setattr(os, "fsync", slow_sync)
    task = asyncio.create_task(call("write", path="a", content="new"))
    await asyncio.to_thread(syncing.wait)
    task.cancel()
    await asyncio.wait([task])
    cancelled.set()
    # The edit waits for the write's lock, and finds its text only if the write gave up.
    await call("edit", path="a", oldText="old", newText="older")
    assert {path.name: path.read_text() for path in root.iterdir()} == {"a": "older"}


@pytest.mark.parametrize("path", ["folder", "new/", "."])
async def test_a_folder_cannot_be_written(call, save, path):
    save({"folder/a": ""})
    with pytest.raises(ToolError, match="it is a folder"):
        await call("write", path=path, content="")
