"""A run that pauses, crashes or is cut off inside a saved script goes on there."""

import asyncio
import itertools

import pytest

from durable import bank
from saved.shop import ASKS_ABOUT_LARGE
from toolweave import Decision, Engine, Limits, UsageError

APPROVE = Decision("approve")
ONE_BY_ONE = """
const began = Date.now(), lucky = Math.random();
text(`begun ${began} ${lucky}`);
const results = [];
for (const amount of await tools.orders()) results.push(await tools.refund({amount}).catch(() => "refused"));
text(`ended ${began} ${lucky}`);
store("results", results);
return results;
"""


def approvals(result):
    return {call.id: APPROVE for call in result.pending}


@pytest.mark.parametrize("way", ["script", "call", "nested"])
async def test_it_pauses_inside_and_goes_on_in_another_engine(shop, place, way):
    shop.save("job", ONE_BY_ONE)
    shop.save("outer", "return tools.job()")
    async with shop.engine(ASKS_ABOUT_LARGE) as engine:
        session = await engine.session(place[0], id=place[1])
        if way == "call":
            result = await engine.call("job", session=session)
        else:
            result = await engine.run(f"return tools.{'job' if way == 'script' else 'outer'}()", session=session)
    assert [(call.tool, call.arguments) for call in result.pending] == [("refund", {"amount": 150})]
    assert "- job" not in result.text and "- refund" in result.text
    async with shop.engine(ASKS_ABOUT_LARGE) as engine:
        assert (await engine.replay(result.run_id, session=session)).status == "paused"
        result = await engine.resume(result.run_id, session=session, decisions=approvals(result))
        [waiting] = result.pending
        result = await engine.resume(result.run_id, session=session, decisions={waiting.id: Decision("deny")})
        assert result.value == ["paid 20", "paid 150", "refused"] == (await session.store())["results"]
        begun, ended = (item.text.split() for item in result.output)
        assert begun[1:] == ended[1:]
        assert len({call.id for call in result.calls}) == len(result.calls) == result.usage.calls
        replayed = await engine.replay(result.run_id, session=session)
        assert (replayed.value, replayed.output) == (result.value, result.output)
        assert [finding.ok for finding in await engine.verify(session)] == [True]
    assert shop.paid == [20, 150]


@pytest.mark.parametrize("asks_first", [False, True])
@pytest.mark.parametrize("change", ["edited", "broken", "deleted", "not granted"])
@pytest.mark.filterwarnings("ignore:The saved script", "ignore:In the policy")
async def test_an_edit_changes_no_paused_run(shop, change, asks_first):
    policy = ASKS_ABOUT_LARGE + '[[rule]]\ntools = "job"\naction = "ask"' * asks_first
    shop.save("job", "return tools.refund({amount: 200})", ["refund"])
    async with shop.engine(policy) as engine:
        session = await engine.session()
        result = await engine.run("return [await tools.job(), await tools.job()]", session=session)
    shop.save("job", "return tools.refund({amount: 1})", inputs={"required": ["more"]})
    if change == "broken":
        (shop.folder / "job.js").write_text("// @tool: {")
    elif change == "deleted":
        (shop.folder / "job.js").unlink()
    async with shop.engine(policy, **{"scripts": None} if change == "not granted" else {}) as engine:
        asked = []
        while result.pending:
            asked += (call.tool for call in result.pending)
            result = await engine.resume(result.run_id, session=session, decisions=approvals(result))
    assert result.value == ["paid 200"] * 2
    assert asked == (["job", "refund"] if asks_first else ["refund"]) * 2


async def test_it_does_not_go_on_without_the_tools_that_it_names(shop):
    shop.save("job", "await tools.refund({amount: 200}); return tools.orders()")
    async with shop.engine(ASKS_ABOUT_LARGE) as engine:
        result = await engine.call("job", session=(session := await engine.session()))
    async with Engine(tools=[shop.refund], scripts=shop.folder) as engine:
        with pytest.raises(UsageError, match="not granted now: orders"):
            await engine.resume(result.run_id, session=session, decisions=approvals(result))
    assert not shop.paid


async def test_many_pause_together_while_the_caller_goes_on(shop):
    shop.save("job", "return tools.refund({amount: inputs.amount})")
    code = """
    const jobs = Promise.all(Array.from({length: 12}, (_, n) => tools.job({amount: 95 + n})));
    await tools.wait({ms: 50});
    await tools.refund({amount: 1});
    return jobs;
    """
    async with shop.engine(ASKS_ABOUT_LARGE, limits=Limits(cost=20)) as engine:
        result = await engine.run(code, session=(session := await engine.session()))
        assert len(result.pending) == 6 and sorted(shop.paid) == [1, *range(95, 101)]
        result = await engine.resume(result.run_id, session=session, decisions={result.pending[2].id: APPROVE})
        assert len(result.pending) == 5
        result = await engine.resume(result.run_id, session=session, decisions=approvals(result))
    assert result.value == [f"paid {95 + n}" for n in range(12)] and sorted(shop.paid) == [1, *range(95, 107)]


async def test_its_own_limits_count_over_all_attempts(shop):
    shop.save("job", "for (;;) await tools.refund({amount: 200})", limits={"cost": 2})
    shop.save("counted", "for (;;) await tools.refund({amount: 300})", limits={"calls": 2})
    async with shop.engine(ASKS_ABOUT_LARGE) as engine:
        code = "return [await tools.job().catch(String), await tools.counted().catch(String)]"
        result = await engine.run(code, session=(session := await engine.session()))
        while result.pending:
            result = await engine.resume(result.run_id, session=session, decisions=approvals(result))
    assert shop.paid == [200, 200, 300, 300]
    assert "`cost` limit" in result.value[0] and "`calls` limit" in result.value[1]


async def test_a_script_that_has_begun_is_not_judged_again(shop):
    shop.save("job", "await tools.orders(); return tools.refund({amount: 200})")
    policy = ASKS_ABOUT_LARGE + '[[rule]]\ntools = "job"\nafter = "orders"\naction = "deny"'
    async with shop.engine(policy) as engine:
        result = await engine.call("job", session=(session := await engine.session()))
        assert (await engine.resume(result.run_id, session=session, decisions=approvals(result))).ok


async def test_calls_that_wait_end_with_a_caller_that_does_not(shop):
    shop.save("job", "return tools.refund({amount: 200})")
    async with shop.engine(ASKS_ABOUT_LARGE) as engine:
        session = await engine.session()
        result = await engine.run("await Promise.race([tools.job(), tools.wait({ms: 300})])", session=session)
        assert [call.status for call in result.calls] == ["cancelled", "ok", "cancelled"]
        assert not (result.pending or await engine.unfinished(session))
        paused = await engine.run("await tools.job()", session=session)
        await engine.cancel(paused.run_id, session=session)
        with pytest.raises(UsageError, match="does not wait"):
            await engine.resume(paused.run_id, session=session, decisions=approvals(paused))
    assert not shop.paid


async def test_beneath_a_python_tool_it_cannot_pause(shop):
    shop.save("job", "return tools.refund({amount: 200})")
    async with shop.engine(ASKS_ABOUT_LARGE) as engine:
        result = await engine.call("relay", {"name": "job"}, session=await engine.session())
    assert "needs approval" in result.error.message


async def test_closing_the_engine_tells_it_nothing(shop):
    shop.save("job", "await tools.refund({amount: 1}); return tools.wait({ms: 500}).then(() => 'waited', () => 'told')")
    async with shop.engine() as engine:
        session = await engine.session()
        waits = asyncio.Event()
        progress = lambda report: report.call.tool == "wait" and waits.set()  # noqa: E731
        running = asyncio.ensure_future(engine.run("return tools.job()", session=session, progress=progress))
        await waits.wait()
    assert (result := await running).error.kind == "aborted"
    async with shop.engine() as engine:
        assert (await engine.resume(result.run_id, session=session)).value == "waited"
    assert shop.paid == [1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torn line")
@pytest.mark.parametrize("share", [0.5, 1])
async def test_a_kill_at_any_write_to_disk_repeats_no_payment(tmp_path, share):
    for number in itertools.count(1):
        (scripts := (folder := tmp_path / str(number)) / "scripts").mkdir(parents=True)
        (scripts / "inner.js").write_text(f'// @tool: {{"tools": ["*"]}}\ntext("begun");{bank.SCRIPT}')
        (scripts / "outer.js").write_text('// @tool: {"tools": ["*"]}\nreturn tools.inner()')
        code = 'const done = await tools.outer(); await tools.pay({to: "last"}); return done'
        if not await bank.was_killed(str(folder), code=code, die_at=[number, share]):
            break
        async with Engine(tools=bank.TOOLS, scripts=scripts) as engine:
            session = await engine.session(folder, id="s")
            result = await engine.run(code, session=session, run_id="run", deps=folder)
            while result.pending:
                paid = bank.marks(folder)
                assert {(call.tool, call.reason) for call in result.pending} == {("pay", "uncertain")}
                decisions = {
                    call.id: Decision("resolve", value="paid") if call.arguments["to"] in paid else Decision("retry")
                    for call in result.pending
                }
                result = await engine.resume("run", session=session, decisions=decisions, deps=folder)
            assert (result.value, [item.text for item in result.output]) == ("done", ["begun"])
            assert await session.store() == bank.STORED
            assert (await engine.replay("run", session=session)).ok
        marks = sorted(bank.marks(folder))
        assert marks[:4] == ["first 1", "first 2", "first 3", "last"] and len(marks) == 5
    assert number > 10


async def test_its_time_stands_still_while_it_is_held_and_others_work(shop):
    shop.save("job", "return tools.refund({amount: 200})", limits={"timeout": 1})
    code = "const job = tools.job(); await tools.wait({ms: 1200}); await tools.orders(); return job"
    async with shop.engine(ASKS_ABOUT_LARGE) as engine:
        result = await engine.run(code, session=(session := await engine.session()))
        assert (await engine.resume(result.run_id, session=session, decisions=approvals(result))).value == "paid 200"
