"""The tree: branches, forks, owners and what the model sees."""

import asyncio

import pytest

from systems import is_private
from toolweave import StorageError, UsageError


@pytest.fixture(params=["file", "memory", "postgres"])
def location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("shared_database")
    return tmp_path if request.param == "file" else None


@pytest.fixture
async def session(engine, location, tmp_path):
    return await engine.session(location, id=tmp_path.name)


async def said(session):
    return [message.get("content") or message.get("summary") for message in await session.context()]


async def test_each_branch_has_its_own_store(engine, session):
    await engine.run('store("n", 1)', session=session)
    fork = session.leaf
    await engine.run('store("n", 2); store("left", true)', session=session)
    left = session.leaf
    await session.branch(fork)
    assert (await engine.run('store("right", true); return load("n")', session=session)).value == 1
    assert await session.store() == {"n": 1, "right": True}
    await session.branch(left)
    assert await session.store() == {"n": 2, "left": True}
    await session.branch(None)
    assert await session.store() == {}


async def test_a_run_commits_to_its_own_branch_though_the_session_moved(engine, session):
    root = await session.add_message({"role": "user", "content": "root"})
    began = await session.add_message({"role": "user", "content": "began"})
    started = asyncio.Event()
    code = 'await tools.slow({ms: 100}); store("n", 1)'
    running = asyncio.create_task(engine.run(code, session=session, progress=lambda _: started.set()))
    await started.wait()
    await session.branch(root)
    await session.add_message({"role": "user", "content": "elsewhere"})
    await running
    assert await session.store() == {}
    assert next(e for e in await session.entries() if e.get("customType") == "codemode-store")["parentId"] == began


async def test_projection_leaves_the_raw_history_as_it_was(session):
    first = await session.add_message({"role": "user", "content": "one"})
    second = await session.add_message({"role": "user", "content": "two"})
    await session.add_entry({"type": "usage", "usage": {"input": 5}})
    before, tip = await session.entries(), session.leaf
    await session.edit(first, "uno")
    assert await said(session) == ["uno", "two"]
    await session.compact("summary", keep_from=second)
    assert await said(session) == ["summary", "two"]
    await session.branch(tip)
    assert await said(session) == ["one", "two"]
    assert (await session.entries())[:3] == before


async def test_an_unchanged_prompt_adds_nothing(engine, session):
    prompt = {"sections": {"a": "A"}, "tools": await engine.definitions()}
    assert await session.set_prompt(**prompt)
    await session.compact("summary")
    assert await session.set_prompt(**prompt) is None


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda s: s.branch("absent"), "no entry 'absent'"),
        (lambda s: s.edit("absent", "x"), "on this branch"),
        (lambda s: s.compact("x", keep_from="absent"), "on this branch"),
        (lambda s: s.add_message({"content": "x"}), "needs a `role`"),
        (lambda s: s.add_message({"role": "user", "content": object()}), "content"),
        (lambda s: s.add_entry({"type": "custom", "customType": "toolweave-run"}), "Only the engine"),
        (lambda s: s.add_entry({"type": "label", "id": "mine"}), "gets its `id`"),
        (lambda s: s.set_prompt(tools=[{}]), "each with a `name`"),
    ],
)
async def test_a_mistake_adds_nothing(session, act, cause):
    with pytest.raises(UsageError, match=cause):
        await act(session)
    assert await session.entries() == []


async def test_at_starts_a_branch_from_an_entry(engine, tmp_path):
    session = await engine.session(tmp_path, id="chat")
    await engine.run('store("n", 1)', session=session)
    middle = session.leaf
    await engine.run('store("n", 2)', session=session)
    earlier = await engine.session(tmp_path / "chat.jsonl", at=middle)
    await engine.run('store("m", load("n"))', session=earlier)
    assert (earlier.id, await earlier.store(), await session.store()) == ("chat", {"n": 1, "m": 1}, {"n": 2})


async def test_a_fork_has_the_branch_and_not_the_runs(engine, session, tmp_path):
    await engine.run('store("n", 1)', session=session, run_id="first")
    fork = await session.fork(tmp_path, id="fork")
    await engine.run('store("n", load("n") + 1)', session=fork)
    assert (await session.store(), await fork.store()) == ({"n": 1}, {"n": 2})
    with pytest.raises(UsageError, match="forked from"):
        await engine.resume("first", session=fork)
    with pytest.raises(UsageError, match="there already"):
        await session.fork(tmp_path, id="fork")


@pytest.mark.parametrize("other", [None, {}, {"user": "bo", "admin": True}, {"user": "ann", "admin": 1}])
async def test_only_its_principal_opens_a_session(engine, tmp_path, other):
    await engine.session(tmp_path, id="s", principal={"user": "ann", "admin": True})
    await engine.session(tmp_path, id="s", principal={"admin": True, "user": "ann"})
    with pytest.raises(UsageError, match="another principal"):
        await engine.session(tmp_path, id="s", principal=other)


@pytest.mark.parametrize("session_id", ["../s", "", ".", "a/b", "s" * 300, 5])
async def test_an_id_cannot_leave_its_folder(engine, tmp_path, session_id):
    with pytest.raises(UsageError, match="A session's id"):
        await engine.session(tmp_path, id=session_id)


async def test_delete_leaves_nothing(engine, tmp_path):
    session = await engine.session(tmp_path, id="s")
    await engine.run('await tools.note({text: "secret"})', session=session)
    assert {is_private(path) for path in tmp_path.rglob("*")} == {True}
    await session.delete()
    with pytest.raises(StorageError, match="deleted"):
        await engine.run("return 1", session=session)
    # What the folder's sessions share may have been saved meanwhile.
    assert {path.name for path in tmp_path.iterdir()} <= {".toolweave-shared"}
