"""`identity`: which members of a principal say who it is, and what follows when the others change."""

import pytest

from servers.starting import config, over_http
from toolweave import Context, Decision, Engine, Policy, UsageError, tool
from toolweave._conversations import Conversations
from toolweave_bridge.values.encoding import digest_of

ADMIN, VIEWER = {"user": "ann", "role": "admin"}, {"user": "ann", "role": "viewer"}
BOB = {"user": "bob", "role": "admin"}
POLICY = Policy(
    rules=[
        {"tools": "erase", "when": 'principal.role != "admin"', "action": "deny"},
        {"tools": "confirm", "action": "ask"},
        {"tools": "pay", "max_calls": 2, "per": "session", "action": "allow"},
    ]
)


@tool(read_only=True)
async def role(ctx: Context) -> str:
    return ctx.principal["role"]


@tool(read_only=True)
async def profile():
    return {"nickname": "A"}


@tool
async def confirm() -> None: ...


@tool
async def erase() -> None: ...


@tool
async def pay() -> None: ...


TOOLS = [role, profile, confirm, erase, pay]


@pytest.fixture(scope="module")
async def engine():
    async with Engine(tools=TOOLS, policy=POLICY, identity=["user"]) as opened:
        yield opened


def approving(paused):
    return {call.id: Decision("approve") for call in paused.pending}


async def test_a_session_is_its_owners_in_any_role(engine, place):
    location, name = place
    await engine.run('store("a", 1)', session=await engine.session(location, id=name, principal=ADMIN))
    session = await engine.session(location, id=name, principal=VIEWER)
    assert (await engine.run('return [load("a"), await tools.role({})]', session=session)).value == [1, "viewer"]
    for other in (BOB, None, {"user": ["ann"]}):
        with pytest.raises(UsageError, match="belongs to another principal"):
            await engine.session(location, id=name, principal=other)
    with pytest.raises(UsageError, match="belongs to another principal"):
        await Engine().session(location, id=name, principal=VIEWER)


async def test_only_a_change_is_recorded(engine, tmp_path):
    for principal in (ADMIN, ADMIN, VIEWER, dict(reversed(VIEWER.items())), ADMIN):
        session = await engine.session(tmp_path, id="s", principal=principal)
    assert [entry["data"]["principal"] for entry in await session.entries()] == [VIEWER, ADMIN]


@pytest.mark.parametrize("unknown", [{}, {"role": "guest"}, {"user": None}, {"user": ""}, {"user": []}])
async def test_a_principal_that_does_not_say_who_it_is_owns_nothing(engine, tmp_path, unknown):
    await Engine().session(tmp_path, id="older", principal=unknown)
    for use in (
        lambda: engine.session(tmp_path, id="older", principal=unknown),
        lambda: engine.session(tmp_path, id="new", principal=unknown),
        lambda: engine.sessions(tmp_path, principal=unknown),
        lambda: engine.waiting(tmp_path, principal=unknown),
    ):
        with pytest.raises(UsageError, match="'user', which `identity` names"):
            await use()
    with pytest.raises(UsageError, match="another principal"):
        await engine.session(tmp_path, id="older")
    assert [one.id for one in await engine.sessions(tmp_path)] == ["older"]


async def test_values_that_python_takes_for_equal_are_different_people(engine, tmp_path):
    await engine.session(tmp_path, id="zero", principal={"user": 0})
    for other in (False, "0"):
        with pytest.raises(UsageError, match="another principal"):
            await engine.session(tmp_path, id="zero", principal={"user": other})


@pytest.mark.parametrize("bad", ["user", [], [""], [1], True, {"user": "ann"}, b"user"])
def test_a_bad_identity_is_refused(bad):
    with pytest.raises(UsageError, match="`identity` takes"):
        Engine(identity=bad)


@pytest.mark.parametrize(
    ("first", "later", "erased"), [(ADMIN, VIEWER, "denied"), (VIEWER, ADMIN, "denied"), (ADMIN, ADMIN, "ok")]
)
async def test_a_resumed_run_has_the_rights_that_both_roles_have(engine, place, first, later, erased):
    code = "await tools.confirm({}); await tools.erase({}).catch(() => {}); return tools.role({})"
    paused = await engine.run(code, session=await engine.session(place[0], id=place[1], principal=first))
    session = await engine.session(place[0], id=place[1], principal=later)
    result = await engine.resume(paused.run_id, session=session, decisions=approving(paused))
    assert (result.value, result.calls[1].status) == (later["role"], erased)
    assert (await engine.replay(paused.run_id, session=session)).value == later["role"]
    assert all(finding.ok for finding in await engine.verify(session))


async def test_an_approval_does_not_outweigh_a_demotion(tmp_path):
    rules = [{"tools": "erase", "when": 'principal.role == "admin"', "action": "ask"}]
    options = {"tools": TOOLS, "policy": Policy(default="deny", rules=rules), "identity": ["user"]}
    async with Engine(**options) as engine:
        paused = await engine.call(
            "erase", session=await engine.session(tmp_path, id="s", principal=ADMIN), call_id="c"
        )
    async with Engine(**options, approver=lambda _: Decision("approve")) as engine:
        retried = await engine.call(
            "erase", session=await engine.session(tmp_path, id="s", principal=VIEWER), call_id="c"
        )
    assert (paused.status, retried.calls[0].status) == ("paused", "denied")


@pytest.mark.parametrize("identity", [["user"], None])
async def test_an_inbox_that_was_listed_before_a_demotion_does_not_undo_it(engine, tmp_path, identity):
    code = "await tools.confirm({}); await tools.erase({}).catch(() => {}); return tools.role({})"
    await engine.run(code, session=await engine.session(tmp_path, id="s", principal=ADMIN))
    async with Engine(tools=TOOLS, policy=POLICY, identity=identity) as inbox:
        [waiting] = await inbox.waiting(tmp_path)
        await engine.session(tmp_path, id="s", principal=VIEWER)
        session = await inbox.session(tmp_path, id=waiting.session_id, as_owner=True)
        result = await inbox.resume(waiting.run_id, session=session, decisions={waiting.call.id: Decision("approve")})
        assert [one.principal for one in await inbox.sessions(tmp_path)] == [VIEWER]
    assert (result.value, result.calls[1].status) == ("viewer", "denied")


async def test_a_cap_counts_each_call_once_across_roles(engine, tmp_path):
    code = "await tools.pay({}); await tools.confirm({}); await tools.pay({}); await tools.pay({})"
    paused = await engine.run(code, session=await engine.session(tmp_path, id="s", principal=ADMIN))
    session = await engine.session(tmp_path, id="s", principal=VIEWER)
    result = await engine.resume(paused.run_id, session=session, decisions=approving(paused))
    assert [call.status for call in result.calls] == ["ok", "ok", "ok", "denied"]


async def test_a_fork_has_the_latest_role_even_from_an_earlier_entry(engine, tmp_path):
    entry = await (await engine.session(tmp_path, id="s", principal=ADMIN)).add_message({"role": "user"})
    session = await engine.session(tmp_path, id="s", principal=VIEWER, at=entry)
    assert (session.leaf, (await session.fork(tmp_path, id="fork")).principal) == (entry, VIEWER)
    assert {one.id: one.principal for one in await engine.sessions(tmp_path)} == {"s": VIEWER, "fork": VIEWER}


async def test_shapes_go_by_identity(tmp_path):
    async def knows(engine, principal):
        session = await engine.session(tmp_path, id=principal["user"], principal=principal)
        return "nickname" in (await engine.run('return api("profile")', session=session)).text

    async with Engine(tools=TOOLS, identity=["user"]) as engine:
        await engine.run("await tools.profile({})", session=await engine.session(tmp_path, id="ann", principal=ADMIN))
    async with Engine(tools=TOOLS, identity=["user"]) as engine:
        assert (await knows(engine, VIEWER), await knows(engine, BOB)) == (True, False)


async def test_a_servers_token_is_that_of_the_present_role():
    code = "const who = async () => [...(await tools.mcp__s__whoami({})).content[0].text].reverse().join('');"
    code += "return [await who(), await tools.confirm({}), await who()]"
    with over_http("http") as server:
        async with Engine(
            tools=TOOLS,
            policy=POLICY,
            mcp=config(s={"url": server.url}),
            credentials=lambda asked: asked.principal and asked.principal["role"],
            identity=["user"],
        ) as engine:
            conversations = Conversations(engine, None)
            session = await conversations.open(ADMIN, conversations.id_of(ADMIN, "chat"))
            paused = await engine.run(code, session=session)
            session = await conversations.open(VIEWER, conversations.id_of(VIEWER, "chat"))
            result = await engine.resume(paused.run_id, session=session, decisions=approving(paused))
    assert result.value == ["Bearer admin", None, "Bearer viewer"]


async def test_a_conversation_that_is_older_than_the_setting_goes_on(engine, place):
    async def opened(conversations, principal):
        return await conversations.open(principal, conversations.id_of(principal, place[1]))

    older = await opened(Conversations(Engine(), place[0]), ADMIN)
    assert older.id == digest_of([ADMIN, place[1]])[:24]
    assert (await opened(Conversations(engine, place[0]), ADMIN)).id == older.id
    restarted = Conversations(engine, place[0])
    for principal in (VIEWER, ADMIN):
        session = await opened(restarted, principal)
        assert (session.id, session.principal) == (older.id, principal)
    assert (await opened(restarted, BOB)).id != older.id


async def test_a_host_that_works_as_the_owner_follows_a_change_of_role(engine, place):
    worker = Conversations(engine, place[0])
    for principal in (ADMIN, VIEWER):
        await engine.session(place[0], id=place[1], principal=principal)
        async with worker.as_its_owner(place[1], create=False) as session:
            assert session.principal == principal
