"""Listing sessions and waiting calls, checking a script and verifying a session, from Python."""

import asyncio
import pwd
import shutil

import pytest

from toolweave import Decision, Engine, Policy, UsageError, tool
from toolweave._sessions.state import SessionState
from toolweave._storage.locations import storage_at

ANN, BOB = {"user": "ann", "role": "admin"}, {"user": "bob", "role": "admin"}
DEMOTED = ANN | {"role": "viewer"}
POLICY = Policy(rules=[{"tools": "pay", "action": "ask"}, {"tools": "erase", "action": "deny"}])


@tool
async def pay(amount: int) -> int:
    return amount


@tool
async def erase() -> None: ...


@pytest.fixture(scope="module")
async def engine():
    async with Engine(tools=[pay, erase], policy=POLICY, identity=["user"]) as opened:
        yield opened


@pytest.fixture(params=["files", "postgres"])
def location(request, tmp_path):
    return tmp_path / "sessions" if request.param == "files" else request.getfixturevalue("postgres").new_database()


async def paying(engine, location, name, principal, *amounts):
    session = await engine.session(location, id=name, principal=principal)
    code = "return Promise.all(inputs.amounts.map(amount => tools.pay({amount})))"
    return await engine.run(code, session=session, inputs={"amounts": amounts})


async def test_sessions_are_listed_newest_first_for_everyone_or_for_one(engine, location):
    assert await engine.sessions(location) == await engine.waiting(location) == []
    for name, principal in (("a", ANN), ("b", BOB), ("nobody", None), ("c", ANN), ("a", DEMOTED)):
        session = await engine.session(location, id=name, principal=principal)
        await session.add_message({"role": "user", "content": f"About {name}"})
        await engine.run("1", session=session)
        # A file's time is only as fine as the kernel's tick.
        await asyncio.sleep(0.02)

    async def ids(**options):
        return [one.id for one in await engine.sessions(location, **options)]

    # The first is read from the files, and the second from the cache.
    for _ in range(2):
        assert await ids(principal=ANN) == ["a", "c"]
        assert (await ids(principal=BOB, limit=1), await ids(principal=None)) == (["b"], ["nobody"])
        assert (await ids(limit=2), await ids(limit=None)) == (["a", "c"], ["a", "c", "nobody", "b"])
    newest, *_ = await engine.sessions(location)
    assert (newest.principal, newest.title, newest.runs, newest.error) == (DEMOTED, "About a", 2, None)
    for other in (engine, Engine()):
        for one in await other.sessions(location):
            assert (await other.session(location, id=one.id, as_owner=True)).principal == one.principal


async def test_a_waiting_call_is_enough_to_resume_its_run(engine, location):
    await paying(engine, location, "a", ANN, 1, 2)
    await paying(engine, location, "finished", ANN)
    await paying(engine, location, "b", BOB, 3)
    await engine.session(location, id="a", principal=DEMOTED)
    waiting = await engine.waiting(location)
    assert [(one.session_id, one.principal, one.call.arguments["amount"]) for one in waiting] == [
        ("a", DEMOTED, 1),
        ("a", DEMOTED, 2),
        ("b", BOB, 3),
    ]
    assert await engine.waiting(location, principal=BOB) == waiting[2:]
    assert await engine.waiting(location, principal=None) == []
    for done, one in enumerate(waiting, 1):
        session = await engine.session(location, id=one.session_id, as_owner=True)
        result = await engine.resume(one.run_id, session=session, decisions={one.call.id: Decision("approve")})
        assert [left.call.id for left in await engine.waiting(location)] == [left.call.id for left in waiting[done:]]
    assert result.value == [3]


async def test_a_crash_is_found_though_the_sessions_file_has_not_changed(tmp_path):
    @tool
    async def send() -> None:
        shutil.copytree(tmp_path / "live/s.jsonl.runs", tmp_path / "crashed/s.jsonl.runs")

    async with Engine(tools=[send]) as engine:
        session = await engine.session(tmp_path / "live", id="s")
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
        assert await engine.waiting(tmp_path / "crashed") == []
        await engine.run("await tools.send({})", session=session)
        assert [one.call.reason for one in await engine.waiting(tmp_path / "crashed")] == ["uncertain"]


async def test_only_sessions_with_an_unfinished_run_are_opened(engine, location, monkeypatch):
    await paying(engine, location, "finished", ANN)
    await (await engine.session(location, id="finished", principal=ANN)).fork(location, id="fork")
    await paying(engine, location, "paused", ANN, 1)
    await paying(engine, location, "another", BOB, 1)
    opened, original = [], SessionState.open_in_thread
    monkeypatch.setattr(SessionState, "open_in_thread", lambda self: opened.append(self) or original(self))
    await engine.waiting(location, principal=ANN)
    assert [session.header.id for session in opened] == ["paused"]


async def test_damage_hides_nothing_else(engine, location):
    for name in ("session", "journal", "sound"):
        await paying(engine, location, name, ANN, 1)
    await storage_at(location, "session").append(lambda _: None, lambda: [b"}{"])
    await (storage := storage_at(location, "journal")).read(lambda _: None)
    claim = await storage.claim(*await storage.journals())
    claim.append([b"}{\n"])
    await claim.sync()
    await claim.close()
    await paying(engine, location, "journal-too", BOB)

    errors = {one.id: one.error for one in await engine.sessions(location, principal=ANN)}
    assert "is damaged" in errors.pop("session") and errors == {"journal": None, "sound": None}
    with pytest.warns(UserWarning, match="is damaged") as warned:
        assert [one.session_id for one in await engine.waiting(location)] == ["sound"]
    assert len(warned) == 2
    assert await engine.waiting(location, principal=BOB) == []
    with pytest.warns(UserWarning, match="is damaged"):
        session = await engine.session(location, id="journal", principal=ANN)
    [finding] = await engine.verify(session)
    assert (finding.ok, "is damaged" in finding.detail) == (False, True)


async def test_a_user_with_no_home_can_list_a_folder(engine, tmp_path, monkeypatch):
    await paying(engine, tmp_path, "s", ANN, 1)
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert [one.id for one in await engine.sessions(tmp_path)] == ["s"]
    assert [one.session_id for one in await engine.waiting(tmp_path)] == ["s"]


async def test_other_files_and_a_torn_line_are_passed_over(engine, tmp_path):
    await paying(engine, tmp_path, "s", ANN)
    with (tmp_path / "s.jsonl").open("ab") as file:
        file.write(b'{"type": "mess')
    for name, content in {"empty": b"", "data": b'{"a": 1}\n', "binary": b"\xff\x00"}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(content)
    (tmp_path / "folder.jsonl").mkdir()
    for options in ({"principal": ANN}, {}):
        assert [(one.id, one.runs, one.error) for one in await engine.sessions(tmp_path, **options)] == [("s", 1, None)]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda engine: engine.sessions(None), "folder of sessions or"),
        (lambda engine: engine.waiting(""), "folder of sessions or"),
        (lambda engine: engine.waiting(__file__), "not a folder"),
        (lambda engine: engine.sessions(".", limit=0), "limit"),
        (lambda engine: engine.sessions(".", principal="ann"), "JSON object"),
        (lambda engine: engine.session(as_owner=True), "needs the location"),
        (lambda engine: engine.session(".", id="a", as_owner=True, principal=ANN), "takes no `principal`"),
        (lambda engine: engine.session(".", id="never-made", as_owner=True), "There is no session"),
        (lambda engine: engine.verify("chat.jsonl"), "session"),
        (lambda engine: engine.check(b"1"), "str"),
        (lambda engine: Engine().check("1"), "not open"),
    ],
)
async def test_the_callers_mistakes_raise(engine, mistake, cause):
    with pytest.raises(UsageError, match=cause):
        await mistake(engine)


async def test_a_check_goes_by_the_tools_of_the_session_and_the_run(engine):
    code = "await tools.pay({amount: 1})"
    found = await engine.check(code)
    assert (found.ok, found.tools[0].lines, found.tools[0].verdicts[0]["action"]) == (True, [1], "ask")
    session = await engine.session(tools=["erase"])
    for narrowed in (await engine.check(code, session=session), await engine.check(code, tools=[])):
        assert not narrowed.ok and narrowed.tools[0].problem
    assert not (await engine.check("await tools.erase({})")).ok
    assert await session.entries() == []


@pytest.mark.parametrize(
    ("code", "is_import"),
    [
        ('import yaml from "yaml"', True),
        ('const a = 1\nimport {\n  load,\n} from "yaml"', True),
        ('let a; import * as yaml from "yaml"', True),
        ('import "yaml"', True),
        ("const important = ;", False),
        ("importance = ;", False),
    ],
)
async def test_a_check_says_why_an_import_does_not_compile(engine, code, is_import):
    found = await engine.check(code)
    assert (found.ok, "No module is granted" in found.error.message) == (False, is_import)
