"""The store across runs."""

import asyncio

import pytest

from toolweave import Context, Limits, tool


@tool(read_only=True)
async def meet(ctx: Context):
    await ctx.deps.wait()


TOOLS = [meet]


async def test_the_store_lasts_for_its_session_alone(engine):
    session = await engine.session()
    await engine.run('store("a", {id: 2n ** 70n}); store("b", 1)', session=session)
    assert (await engine.run('store("b", undefined); return load("a")', session=session)).value == {"id": 2**70}
    (await session.store())["a"].clear()
    assert await session.store() == {"a": {"id": 2**70}}
    for other in (await engine.session(), None, None):
        assert (await engine.run('const a = load("a"); store("a", 1); return !a', session=other)).value is True


@pytest.mark.parametrize("ending", ["throw 1", "await tools.meet()", "return Array(1000).fill(Array(1000).fill({}))"])
async def test_a_failed_run_commits_nothing(engine, ending):
    session = await engine.session(limits=Limits(calls=0))
    result = await engine.run(f'store("a", 1); {ending}', session=session)
    assert (result.status, await session.store()) == ("failed", {})


async def test_a_run_reads_the_store_as_it_began_and_the_later_write_wins(engine):
    session, barrier = await engine.session(), asyncio.Barrier(2)
    code = 'await tools.meet(); await tools.meet(); store("both", "slow"); store("slow", load("quick") ?? "unseen")'
    slow = asyncio.create_task(engine.run(code, session=session, deps=barrier))
    await barrier.wait()
    await engine.run('store("both", "quick"); store("quick", 1)', session=session)
    await barrier.wait()
    await slow
    assert await session.store() == {"both": "slow", "quick": 1, "slow": "unseen"}


async def test_the_stores_limit_counts_earlier_runs(engine):
    session = await engine.session(limits=Limits(store=1 << 20))
    code = 'try { store(inputs.key, "x".repeat(250000)); return "kept" } catch (error) { return error.name }'
    outcomes = [(await engine.run(code, session=session, inputs={"key": key})).value for key in "abcde"]
    assert outcomes == ["kept"] * 4 + ["RangeError"]


async def test_a_session_keeps_its_own_copy_of_the_principal(engine):
    principal = {"roles": ["reader"]}
    session = await engine.session(principal=principal)
    principal["roles"].append("admin")
    assert session.principal == {"roles": ["reader"]}
