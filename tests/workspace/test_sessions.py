"""Sessions and journals are out of reach, even inside the workspace."""

import os

import pytest

from toolweave import Engine, ToolError


@pytest.fixture(params=["chat.jsonl", "chat"])
async def name(request, root):
    async with Engine() as engine:
        await engine.run('store("secret", 1)', session=await engine.session(root / request.param), run_id="r")
    os.link(root / request.param, root / "linked")
    os.link(root / f"{request.param}.runs" / "r.jsonl", root / "linked-journal")
    return request.param


async def test_they_cannot_be_read_changed_or_added_to(call, root, name):
    before = {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}
    for path in (name, f"{name}.runs/r.jsonl", f"{name}.runs/a/b", f"{name}.torn", "linked", "linked-journal"):
        for tool, arguments in (("read", {}), ("write", {"content": ""}), ("edit", {"oldText": "t", "newText": ""})):
            with pytest.raises(ToolError, match="protected"):
                await call(tool, path=path, **arguments)
    assert await call("grep", pattern="secret") == "No matches found"
    assert "r.jsonl" not in await call("find", pattern="*")
    assert before == {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize("start", ["", "\ufeff", "\n" * 10_000])
async def test_a_session_cannot_be_forged(call, root, start):
    with pytest.raises(ToolError, match="pass for a session"):
        await call("write", path="new.jsonl", content=start + '{"id": "x", "version": 3, "typ\\u0065": "session"}\n')
    with pytest.raises(ToolError, match="protected"):
        await call("write", path="new.jsonl.runs/r.jsonl", content="")
    assert list(root.iterdir()) == []


async def test_lookalikes_are_ordinary_files(call):
    for path in ("log.jsonl", "test.runs/log.jsonl"):
        await call("write", path=path, content='{"type":"session","id":"visit 1"}\n')
        assert "visit 1" in await call("read", path=path)
