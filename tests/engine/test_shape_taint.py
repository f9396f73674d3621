"""For a rule's `after`, being shown a learned shape is receiving from its tool."""

import shutil

import pytest

from toolweave import Context, Decision, Engine, Policy, tool

ASK = {"tools": "confirm", "action": "ask"}
NO_MAIL = {"tools": "mail", "after": "crm", "action": "deny"}
MAIL = "return tools.mail().catch(() => 'denied')"


@tool(read_only=True)
async def crm():
    """List customers."""
    return [{"id": 1}]


@tool(read_only=True)
async def report(ctx: Context):
    return {"rows": await ctx.call("crm")}


@tool(read_only=True)
async def weather():
    return {"degrees": 20}


@tool(read_only=True)
async def echo(value: dict):
    return value


@tool
async def mail() -> str:
    """Send mail."""
    return "sent"


@tool
async def confirm() -> None:
    pass


@tool(idempotent=True)
async def snapshot(ctx: Context) -> None:
    """Copy the sessions' folder, which leaves it as a crash at this moment would."""
    if ctx.deps:
        shutil.copytree(*ctx.deps)


def under(*rules):
    return Engine(
        tools=[crm, report, weather, echo, mail, confirm, snapshot], policy=Policy(default="allow", rules=rules)
    )


async def teach(engine):
    assert (await engine.run("await tools.crm(); await tools.report(); await tools.weather()")).ok


@pytest.fixture(scope="module")
async def engine():
    async with under(NO_MAIL) as opened:
        await teach(opened)
        yield opened


@pytest.mark.parametrize(
    ("lookup", "outcome"),
    [
        ('api("crm")', "denied"),
        ('api("customers")', "denied"),
        ('describeTool("crm")', "denied"),
        ('searchTools("customers")', "denied"),
        ('api("report")', "denied"),
        ('api("weather")', "sent"),
        ('api("mail crm")', "sent"),
        ('searchTools("mail crm")', "sent"),
        ("api()", "sent"),
    ],
)
async def test_a_shape_taints_its_run_and_its_branch(engine, lookup, outcome):
    assert (await engine.run(f"await {lookup}; {MAIL}")).value == outcome
    session = await engine.session()
    await engine.run(f"await {lookup}; throw 1", session=session)
    assert (await engine.run(MAIL, session=session)).value == outcome
    await session.branch(None)
    assert (await engine.run(MAIL, session=session)).value == "sent"


async def test_tool_search_taints(engine):
    session = await engine.session()
    assert "observed" in (await engine.call("tool_search", {"query": "customers"}, session=session)).text
    assert (await engine.run(MAIL, session=session)).value == "denied"


async def test_guarded_data_gets_into_no_other_tools_shape():
    async with under(NO_MAIL) as engine:
        await engine.run("await tools.crm(); await tools.echo({value: {Ann: 1}})")
        assert "Ann" not in (await engine.run('return api("echo")')).value
        await engine.run("await tools.echo({value: {Bob: 1}})")
        assert "Bob" in (await engine.run('return api("echo")')).value


async def test_a_declaration_with_no_shape_does_not_taint():
    async with under(NO_MAIL) as engine:
        assert (await engine.run(f'await api("crm"); {MAIL}')).value == "sent"


async def test_a_saved_shape_keeps_the_tools_that_it_came_from(tmp_path):
    async with under() as engine:
        await engine.call("report", session=await engine.session(tmp_path, id="first"))
    async with under(NO_MAIL) as engine:
        session = await engine.session(tmp_path, id="second")
        assert (await engine.run(f'await api("report"); {MAIL}', session=session)).value == "denied"


async def test_the_output_of_a_run_that_was_shown_a_shape_taints_its_reader(tmp_path):
    async with under() as engine:
        await teach(engine)
        await engine.run('return api("crm")', session=await engine.session(tmp_path, id="s"), run_id="shown")
    async with under(NO_MAIL) as engine:
        session = await engine.session(tmp_path, id="s")
        assert (await engine.run(MAIL, session=session)).value == "sent"
        assert (await engine.run(f'await readOutput("shown"); {MAIL}', session=session)).value == "denied"


# With no rule at first, the session records nothing, and only the journal knows what was shown.
RULES_AT_FIRST = pytest.mark.parametrize("at_first", [[NO_MAIL], []], ids=["same rule", "new rule"])
LOOKUPS = pytest.mark.parametrize(("name", "outcome"), [("crm", "denied"), ("weather", "sent")])


@RULES_AT_FIRST
@LOOKUPS
async def test_taint_outlasts_a_pause(tmp_path, at_first, name, outcome):
    async with under(ASK, *at_first) as engine:
        await teach(engine)
        code = f'await api("{name}"); await tools.confirm(); {MAIL}'
        paused = await engine.run(code, session=await engine.session(tmp_path, id="s"))
    [waiting] = paused.pending
    async with under(ASK, NO_MAIL) as engine:
        session, decisions = await engine.session(tmp_path, id="s"), {waiting.id: Decision("approve")}
        assert (await engine.resume(paused.run_id, session=session, decisions=decisions)).value == outcome


@RULES_AT_FIRST
@LOOKUPS
async def test_taint_outlasts_a_crash(tmp_path, at_first, name, outcome):
    (live := tmp_path / "live").mkdir()
    async with under(*at_first) as engine:
        await teach(engine)
        code, session = f'await api("{name}"); await tools.snapshot(); {MAIL}', await engine.session(live, id="s")
        await engine.run(code, session=session, deps=(live, tmp_path / "crashed"))
    async with under(NO_MAIL) as engine:
        session = await engine.session(tmp_path / "crashed", id="s")
        [crashed] = await engine.unfinished(session)
        assert (await engine.resume(crashed.run_id, session=session)).value == outcome
